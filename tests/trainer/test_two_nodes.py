"""DDP with ``num_nodes=2``: two launchers on loopback, each with its own working directory."""

import pickle
import warnings
from pathlib import Path

import pytest
import torch
from launching import TIMEOUT, find_free_port, launch_ranks, set_up_rank
from lightning.pytorch.strategies import DDPStrategy
from tiny_runs import (
    Classifier,
    assert_results_close,
    call_seeded,
    estimate,
    fit,
    make_callback,
    make_dataset,
    make_loader,
    noop_step,
    validate,
)
from torch import nn
from torch.utils.data import TensorDataset

from lightning_mcdu import load_result

POOL = make_dataset(13, 1).tensors[0]


def make_options():
    return {"strategy": DDPStrategy(timeout=TIMEOUT), "devices": 1, "num_nodes": 2}


def validate_segmentation(options, **settings):
    def make_case():
        net = nn.Sequential(nn.Conv2d(1, 4, 1), nn.Dropout(0.3), nn.Conv2d(4, 3, 1))
        data = TensorDataset(torch.randn(5, 1, 4, 4), torch.randint(3, (5, 4, 4)))
        return Classifier(net, noop_step), make_loader(data, 2)

    return validate(*call_seeded(make_case), options, task="segmentation", keep_predictions=True, **settings)["val"]


def _run_node(node_rank, port, directory):
    (directory / f"node {node_rank}").mkdir()
    set_up_rank(port, directory / f"node {node_rank}", NODE_RANK=node_rank)
    model, callback = Classifier(), make_callback(pool=POOL)
    trainer = fit(model, callback, **make_options())
    assert (trainer.global_rank, trainer.local_rank, trainer.world_size) == (node_rank, 0, 2)
    validate_segmentation(make_options(), export_dir=directory / "shared")
    unshared = [_export_to_unshared_storage(node_rank, "all")]
    # The only sample is that of node 0 with the first seed, and that of node 1 with the second.
    unshared += [_export_to_unshared_storage(node_rank, seed, max_samples=1, seed=seed) for seed in (0, 5)]
    Path("outcome.pickle").write_bytes(pickle.dumps((model.net, callback.results, unshared)))


def _export_to_unshared_storage(node_rank, name, **settings):
    """Return the export's number of samples and of maps, and the warnings. Each process has its own ``memory://``."""
    with warnings.catch_warnings(record=True, action="always") as records:
        validate_segmentation(make_options(), export_dir=f"memory://{name}", **settings)
    if node_rank:
        return None
    result = load_result(f"memory://{name}/val/epoch=0-step=0")
    return len(result), len(result.maps), " ".join(str(record.message) for record in records)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("nodes")
    launch_ranks(_run_node, find_free_port(), directory, count=2)
    return directory


def load_outcome(directory, node_rank):
    return pickle.loads((directory / f"node {node_rank}/outcome.pickle").read_bytes())


def load_only_export(export_directory):
    [path] = export_directory.iterdir()
    return load_result(path)


def test_first_node_writes_one_complete_export_with_true_indices(directory):
    net, results, _ = load_outcome(directory, 0)
    assert results == load_outcome(directory, 1)[1]
    assert not (directory / "node 1/mcdu").exists()
    validation, pool = (load_only_export(directory / "node 0/mcdu" / name) for name in ("val", "pool"))
    assert validation.index.tolist() == list(range(21))
    assert_results_close(validation, estimate(net))
    assert pool.index.tolist() == list(range(13))
    torch.testing.assert_close(pool.bald, estimate(net, POOL).bald)


def test_maps_on_shared_storage_are_whole(directory):
    maps, expected_maps = load_only_export(directory / "shared/val").maps, validate_segmentation({}).maps
    assert list(maps) == list(range(5))
    torch.testing.assert_close(dict(maps), dict(expected_maps))


def test_maps_on_unshared_storage_give_a_warning(directory):
    outcomes = load_outcome(directory, 0)[2]
    assert {(5, 3), (1, 0), (1, 1)} == {(sample_count, map_count) for sample_count, map_count, _ in outcomes}
    for sample_count, map_count, messages in outcomes:
        assert ("`export_dir` must be on storage that they share" in messages) == (map_count < sample_count)
