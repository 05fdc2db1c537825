import copy
import gc
import pickle
import shutil
import tracemalloc
import uuid
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scored_sets import make_result

from lightning_mcdu import load_result
from lightning_mcdu.reporting.maps import MapStore


def make_maps(index, side=3):
    """Each sample's maps hold its index."""
    planes = index[:, None, None].expand(-1, side, side)
    return {"pred": planes, "aleatoric": planes / 2, "epistemic": planes * torch.nan}


def write_samples(store, index):
    store.write(torch.as_tensor(index), make_maps(torch.as_tensor(index)))
    return store


def read_pred_values(store):
    return {index: int(maps["pred"][0, 0]) for index, maps in store.items()}


@pytest.fixture(params=["local", "memory"])
def root(request, tmp_path):
    return f"{tmp_path if request.param == 'local' else f'memory://{uuid.uuid4().hex}'}/run[1]"


def test_a_store_is_a_mapping_by_index(root):
    store = MapStore(root)
    assert store == {}
    write_samples(write_samples(store, [10, 2]), [2, -1])
    assert list(read_pred_values(store).items()) == [(-1, -1), (2, 2), (10, 10)]
    assert store[torch.tensor(10)]["aleatoric"].equal(torch.full((3, 3), 5.0))
    assert [key in store for key in (2, 3, "2")] == [True, False, False]
    with pytest.raises(KeyError, match="no maps of sample 3"):
        store[3]
    assert pickle.loads(pickle.dumps(store)) == store == dict(store)
    store.discard()
    assert len(store) == 0


@pytest.mark.parametrize("seed", range(4))
def test_renumbering_follows_any_mapping_and_drops_the_rest(root, seed):
    generator = torch.Generator().manual_seed(seed)
    old, new = (torch.randperm(12, generator=generator)[:9] for _ in range(2))
    store = write_samples(MapStore(root), range(11))
    store.renumber(old, new)
    assert read_pred_values(store) == {
        to: index for index, to in zip(old.tolist(), new.tolist(), strict=True) if index < 11
    }


def test_temporary_store_is_removed_on_collection_and_its_copies_are_independent():
    store = write_samples(MapStore.create_temporary(), [4, 5])
    directory, pickled, copied = Path(store.directory), pickle.dumps(store), copy.deepcopy(store)
    assert directory.exists()
    del store
    gc.collect()
    assert not directory.exists()
    assert read_pred_values(pickle.loads(pickled)) == read_pred_values(copied) == {4: 4, 5: 5}


def test_maps_are_exported_and_compared(root):
    result = make_result("segmentation", 4)
    result = replace(result, maps=write_samples(MapStore.create_temporary(), result.index))
    loaded = load_result(result.save(root))
    assert loaded == result == load_result(loaded.save(root))
    result.maps.write(torch.tensor([3]), make_maps(torch.tensor([8])))
    assert loaded != result
    assert loaded.maps != result.maps


def test_maps_are_read_lazily_and_relative_to_their_export(tmp_path):
    result = make_result("segmentation", 4)
    replace(result, maps=write_samples(MapStore.create_temporary(), result.index)).save(tmp_path / "first")
    shutil.move(tmp_path / "first", export := tmp_path / "second")
    (export / "maps/3.npz").write_bytes(b"PK\x03\x04 cut short")
    maps = load_result(export).maps
    with np.load(export / "maps/6.npz") as arrays:
        assert np.array_equal(arrays["pred"], maps[6]["pred"])
    with pytest.raises(ValueError, match=r"3\.npz' is damaged"):
        maps[3]


def test_saving_holds_few_samples_in_memory(tmp_path):
    result, store = make_result("segmentation", 60), MapStore.create_temporary()
    store.write(result.index, make_maps(result.index, 128))
    tracemalloc.start()
    replace(result, maps=store).save(tmp_path / "export")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10 * sum(part.nbytes for part in store[0].values())
