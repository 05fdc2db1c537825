"""The thumbnails and texts that a Trainer stores, as the tab then shows them."""

import datetime
import random

import pytest
import torch
from board_runs import BoardClient, Pictures, decode_image, make_image_model
from lightning.pytorch.strategies import DDPStrategy
from tiny_runs import Stream, fit, make_callback, make_loader, validate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import Subset

from lightning_mcdu import ActivePool
from lightning_mcdu.reporting import sample_store
from lightning_mcdu.trainer import sample_consumer


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return BoardClient(tmp_path, set="mcdu/val")


@pytest.fixture
def small_budget(monkeypatch):
    """A budget for 16 samples."""
    monkeypatch.setattr(sample_store, "BUDGET_BYTES", 16 * sample_store.MIN_CHARGED_BYTES)


def assert_contents(samples, data):
    """Each sample's id must be its position in ``data``."""
    assert samples
    for sample in samples:
        assert sample["text"] == data.texts[int(sample["id"])]
        assert decode_image(sample["image"]).equal(data.pixels[int(sample["id"])].byte())


def list_shards(tmp_path, name="val"):
    return list(tmp_path.glob(f"mcdu/.samples/{name}/shard-*"))


def train(data, *callbacks, **options):
    model = make_image_model()
    fit(model, *callbacks, train=make_loader(Pictures(16, seed=9)), val=make_loader(data), **options)
    return model


def test_a_set_is_stored_once_for_all_validations_and_calls(tmp_path, client):
    train(data := Pictures(40), make_callback(), max_epochs=3)
    validate(make_image_model(), make_loader(Pictures(40)))
    assert len(client.list_validation_names()) == 4
    for name in client.list_validation_names():
        assert_contents(client.list_samples(validation=name), data)
    assert len(list(tmp_path.glob("mcdu/.samples/val/*"))) == 2  # one shard and one table


def test_other_data_under_the_same_name_gets_its_own_contents(client):
    datasets = [Pictures(20, seed) for seed in range(2)]
    for data in datasets:
        validate(make_image_model(), make_loader(data))
    for name, data in zip(client.list_validation_names(), datasets, strict=True):
        assert_contents(client.list_samples(validation=name), data)


def test_a_dataset_that_changes_in_place_never_shows_another_sample(client):
    data = Pictures(40)
    subset = Subset(data, list(range(20)))
    model = make_image_model()
    model.on_train_epoch_end = lambda: setattr(subset, "indices", list(range(20, 40)))
    fit(model, make_callback(), train=make_loader(data), val=make_loader(subset), max_epochs=3)
    for name in client.list_validation_names():
        assert_contents(client.list_samples(validation=name), data)
    first, *_, last = client.list_validation_names()
    assert len(client.get_json("sample", validation=first, index=0)["timeline"]) == 1
    assert client.get_json("overview", validation=last, baseline=first)["comparison"]["matched_count"] == 0


class ShuffledStream(Stream):
    def __iter__(self):
        return (self.data[position] for position in random.sample(range(len(self.data)), len(self.data)))


def test_a_shuffled_stream_is_stored_once(tmp_path, client):
    data = Pictures(30)
    callback = make_callback(id_fn=lambda batch: list(map(data.texts.index, batch[2])))
    train(ShuffledStream(data), callback, max_epochs=2)
    for name in client.list_validation_names():
        assert_contents(client.list_samples(validation=name), data)
    assert len(list_shards(tmp_path)) == 1


def test_a_pool_whose_scored_subset_changes(client):
    pool = ActivePool(data := Pictures(60, seed=1), [0, 1])
    train(Pictures(8), make_callback(pool=pool, max_samples=30), max_epochs=2)
    client.defaults["set"] = "mcdu/pool"
    for name in client.list_validation_names():
        assert_contents(client.list_samples(validation=name), data)


def test_beyond_the_budget_the_leading_samples_of_each_list_are_stored(client, small_budget):
    data = Pictures(300)
    train(data, make_callback(pool=data, num_picks=30), max_epochs=2)
    for set_key in ("mcdu/val", "mcdu/pool"):
        for name in client.list_validation_names():
            client.defaults |= {"set": set_key, "validation": name}
            lists = client.get_json("overview")["lists"]
            for key in (each["key"] for each in lists):
                assert_contents(client.get_json("samples", list=key)["samples"][: 30 if key == "picks" else 24], data)
            stored = [sample for sample in client.list_samples() if sample["image"]]
            assert_contents(stored, data)
            assert len(stored) <= 16 + 30 + 24 * (len(lists) - 1)


def test_training_is_unchanged_by_reloading(client, small_budget):
    class RandomPictures(Pictures):
        def __getitem__(self, index):
            image, *rest = super().__getitem__(index)
            return image + torch.rand(()), *rest

    weights = []
    for callbacks in ([], [make_callback()]):
        torch.manual_seed(0)
        weights.append(train(RandomPictures(60), *callbacks, max_epochs=2).state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_top_k_0_and_data_without_images_or_texts_store_nothing(tmp_path, client):
    validate(make_image_model(), make_loader(Pictures(20)), top_k=0)
    images, labels, _ = next(iter(make_loader(Pictures(20))))
    validate(make_image_model(), make_loader(list(zip(images.flatten(1), labels, strict=True))))
    assert len(client.list_validation_names()) == 2
    assert [path for path in tmp_path.rglob("*") if "samples" in path.name] == []


@pytest.mark.parametrize("fault", ["capture", "write"])
def test_a_fault_is_one_warning_and_the_set_is_still_exported(tmp_path, client, monkeypatch, fault):
    if fault == "capture":
        monkeypatch.setattr(sample_consumer, "make_thumbnails", lambda images: 1 / 0)
    else:
        (tmp_path / "mcdu").mkdir()
        (tmp_path / "mcdu/.samples").touch()
    with pytest.warns(UserWarning, match="could not store thumbnails") as caught:
        train(Pictures(20), make_callback(), max_epochs=2)
    assert sum("MC dropout" in str(warning.message) for warning in caught) == 1
    assert len(client.list_validation_names()) == 2


def test_a_damaged_store_leaves_the_scores_and_the_gallery(tmp_path, client):
    validate(make_image_model(), make_loader(data := Pictures(20)))
    list_shards(tmp_path)[0].write_bytes(b"damaged")
    page = client.get_json("samples", validation="epoch=0-step=0", list="queue")
    assert "could not be read" in page["warning"]
    assert page["total"] == 20
    assert_contents(page["samples"][:10], data)


def test_only_the_first_validation_runs_operations_for_each_batch(client, monkeypatch):
    operation_counts = []
    update = sample_consumer.SampleConsumer.update

    class OperationCounter(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operation_counts[-1] += not function.is_view
            return function(*args, **kwargs or {})

    def count_update(consumer, block):
        operation_counts.append(0)
        with OperationCounter():
            update(consumer, block)

    monkeypatch.setattr(sample_consumer.SampleConsumer, "update", count_update)
    train(Pictures(8), make_callback(), max_epochs=3)
    assert 0 < operation_counts[0] <= 10
    assert operation_counts[1:] == [0, 0]


@pytest.mark.parametrize(
    ("shape", "expected_shape"),
    [((2, 3, 192, 96), (2, 3, 96, 48)), ((2, 5, 8, 8), (2, 1, 8, 8)), ((2, 1, 7, 9, 9), (2, 1, 9, 9))],
)
def test_thumbnails_are_small_and_leave_their_input_unchanged(shape, expected_shape):
    images = torch.randn(shape)
    original = images.clone()
    thumbnails = sample_consumer.make_thumbnails(images)
    assert (thumbnails.shape, thumbnails.min(), thumbnails.max()) == (expected_shape, 0, 255)
    assert images.equal(original)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_two_ranks(client, monkeypatch):
    for name in ("MASTER_ADDR", "MASTER_PORT", "CUDA_MODULE_LOADING"):  # which the launcher sets
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    monkeypatch.setattr(sample_store, "BUDGET_BYTES", 64 * sample_store.MIN_CHARGED_BYTES)
    data = Pictures(201)
    small = Subset(data, range(21))
    strategy = DDPStrategy(start_method="fork", timeout=datetime.timedelta(seconds=90))
    options = {"strategy": strategy, "devices": 2}
    probes = {"small": small, "stream": Stream(small)}
    # With `forward_fn`, the ranks need no autograd, which may be unusable after a fork.
    validate(make_image_model(), make_loader(data), options, probes=probes, forward_fn=lambda net, batch: net(batch[0]))
    client.defaults["validation"] = "epoch=0-step=0"
    for key in ("queue", "suspects"):
        assert_contents(client.get_json("samples", list=key)["samples"][:24], data)
    for name in ("small", "stream"):
        samples = client.list_samples(set=f"mcdu/{name}")
        assert len(samples) == 21
        assert_contents(samples, data)
