"""Precisions, hooks, loops and loaders."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import FSDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import CombinedLoader
from tiny_runs import (
    Classifier,
    Stream,
    assert_results_close,
    call_seeded,
    estimate,
    fit,
    make_callback,
    make_dataset,
    make_loader,
    make_mlp,
    make_trainer,
    noop_step,
    validate,
)
from torch.utils.data import Subset
from zoo import script_model

from lightning_mcdu.trainer.namespaces import get_classes

X, Y = make_dataset().tensors


@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [
        ("64-true", torch.float64, 1e-5),
        ("bf16-mixed", torch.bfloat16, 0.03),
        ("bf16-true", torch.bfloat16, 0.03),
        ("16-true", torch.float16, 0.01),
    ],
)
def test_each_precision(precision, dtype, tolerance):
    recorded = set()

    class Noting(Classifier):
        def forward(self, x):
            recorded.add((output := self.net(x)).dtype)
            return output

    results = validate(Noting(), options={"precision": precision}, pool=X)
    assert recorded == {dtype}
    assert torch.get_default_dtype() == torch.float32
    for result in results.values():
        torch.testing.assert_close(result.bald, estimate(make_mlp()).bald, atol=tolerance, rtol=0)
    halved = Classifier(step=lambda m, b: torch.nn.functional.cross_entropy(m(b[0] / 2), b[1]))
    result = validate(halved, options={"precision": precision})["val"]
    torch.testing.assert_close(result.bald, estimate(make_mlp(), X / 2).bald, atol=tolerance, rtol=0)


class Hooks:
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + 1, batch[1]

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch[0] * 2, batch[1]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        augments = self.trainer.training or getattr(self, "training", False)
        return batch[0] - 3 + augments, batch[1]


class Data(L.LightningDataModule):
    def __init__(self, shuffle):
        super().__init__()
        self.shuffle = shuffle

    def train_dataloader(self):
        return make_loader()

    def val_dataloader(self):
        return make_loader(shuffle=self.shuffle)

    def pool_dataloader(self):
        return make_loader()


class HookedData(Hooks, Data):
    pass


class HookedModule(Hooks, Classifier):
    pass


@pytest.mark.parametrize(("module", "data"), [(HookedModule, Data), (Classifier, HookedData)])
@pytest.mark.parametrize(("shuffle", "limit"), [(False, 1.0), (True, 1.0), (False, 0)])
def test_transfer_hooks_apply_once_and_as_in_validation(module, data, shuffle, limit):
    make_trainer(callback := make_callback(), limit_val_batches=limit).fit(model := module(), data(shuffle))
    expected = estimate(model.net, (X + 1) * 2 - 3)
    assert set(callback.results) == ({"val", "pool"} if limit else {"pool"})
    for result in callback.results.values():
        torch.testing.assert_close(result.bald, expected.bald)


@pytest.mark.parametrize("order", [1, -1])
def test_scores_belong_to_the_averaged_weights(order):
    model, callback, raw = Classifier(), make_callback(pool=X), Classifier()
    keep = LambdaCallback(on_train_batch_end=lambda *_: raw.load_state_dict(model.state_dict()))
    fit(model, *[callback, L.pytorch.callbacks.WeightAveraging()][::order], keep, max_epochs=2)
    for result in callback.results.values():
        torch.testing.assert_close(result.bald, estimate(model).bald)
        assert not torch.allclose(result.bald, estimate(raw).bald, atol=1e-3)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("each_epoch", [False, True])
def test_without_validation_the_pool_is_scored_with_the_averaged_weights(order, each_epoch):
    class Averaging(L.pytorch.callbacks.WeightAveraging):
        def should_update(self, step_idx=None, epoch_idx=None):
            return (epoch_idx if each_epoch else step_idx) is not None

    model, callback, plain, earlier = Classifier(), make_callback(pool=X), Classifier(), []
    keep = LambdaCallback(on_train_epoch_start=lambda *_: earlier.append(callback.results.get("pool")))
    call_seeded(lambda: fit(model, *[callback, Averaging()][::order], keep, val=(), max_epochs=2))
    torch.testing.assert_close(callback.results["pool"].bald, estimate(model).bald)
    call_seeded(lambda: fit(plain, Averaging(), val=(), max_epochs=2))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=0, rtol=0)
    if not each_epoch:
        after_one = Classifier()
        call_seeded(lambda: fit(after_one, Averaging(), val=()))
        torch.testing.assert_close(earlier[1].bald, estimate(after_one).bald)


@pytest.mark.parametrize("val", [None, ()])
def test_weights_that_are_replaced_at_the_end_of_training_are_scored(val):
    averaging = L.pytorch.callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=1)
    fit(model := Classifier(), callback := make_callback(pool=X), averaging, val=val, max_epochs=3)
    for result in callback.results.values():
        torch.testing.assert_close(result.bald, estimate(model).bald)


def test_validate_and_test_return_the_scalars():
    run, model = make_trainer(callback := make_callback(pool=X)), Classifier()
    [tested] = run.test(model, make_loader(make_dataset(9, 1)), verbose=False)
    assert set(callback.results) == {"test"}
    [validated] = run.validate(model, make_loader(), verbose=False)
    assert tested["mcdu/test/bald"] == pytest.approx(estimate(model, make_dataset(9, 1)).summary["bald"])
    assert validated["mcdu/val/bald"] == pytest.approx(estimate(model).summary["bald"])
    assert len(run.predict(model, torch.utils.data.DataLoader(X, 8))) == 3


@pytest.mark.parametrize(
    ("pack", "names"),
    [
        (lambda *two: list(two), ["val_0", "val_1"]),
        (lambda a, b: {"clean": a, "a/b": b}, ["val_clean", "val_a/b"]),
        (lambda a, b: CombinedLoader({"a": a, "b": b}, "sequential"), ["val_a", "val_b"]),
    ],
)
def test_several_loaders(pack, names):
    data, model, callback = [make_dataset(), make_dataset(5, 1)], Classifier(), make_callback()
    run = fit(model, callback, val=pack(*map(make_loader, data)))
    assert list(callback.results) == names
    for name, own in zip(names, data, strict=True):
        assert_results_close(callback.results[name], estimate(model, own))
        assert run.callback_metrics[f"mcdu/{name}/num_samples"] == len(own)


def test_zipped_loaders_are_one_stream():
    zipped = lambda: CombinedLoader({"a": make_loader(), "b": make_loader(make_dataset(30, 1))}, "min_size")  # noqa: E731
    with pytest.raises(ValueError, match="forward_fn"):
        validate(Classifier(step=noop_step), zipped())
    functions = {"forward_fn": lambda model, batch: model(batch["a"][0]), "target_fn": lambda batch: batch["a"][1]}
    result = validate(Classifier(step=noop_step), zipped(), **functions)["val"]
    assert not result.info.indexed
    assert_results_close(result, estimate(make_mlp()))


def test_a_step_that_fetches_its_own_batches():
    class Fetching(Classifier):
        def validation_step(self, dataloader_iter):
            for _ in range(2):
                x, y = next(dataloader_iter)[0]
                self.losses.append(len(x))
                torch.nn.functional.cross_entropy(self(2 * x), y)

    result = validate(model := Fetching())["val"]
    assert model.losses == [8, 8, 5]
    assert_results_close(result, estimate(make_mlp(), torch.utils.data.TensorDataset(2 * X, Y)))
    with pytest.raises(ValueError, match="dataloader_iter"):
        validate(Fetching(), make_loader(Stream(make_dataset())))


def test_a_loop_that_ends_early_loses_no_sample():
    def stop(module, batch):
        module(batch[0])
        raise StopIteration

    assert_results_close(validate(Classifier(step=stop))["val"], estimate(make_mlp()))


@pytest.mark.parametrize("stream", [False, True])
def test_limit_val_batches(stream):
    data = make_loader(Stream(make_dataset()) if stream else None)
    result = validate(Classifier(), data, {"limit_val_batches": 2})["val"]
    assert_results_close(result, estimate(make_mlp(), Subset(make_dataset(), range(16))))


@pytest.mark.parametrize(
    ("settings", "options", "exports"),
    [
        ({}, {"val_check_interval": 1}, ["0-step=1", "0-step=2", "0-step=3"]),
        ({"every_n_epochs": 2}, {"max_epochs": 4}, ["1-step=6", "3-step=12"]),
        ({"every_n_epochs": 2}, {"max_epochs": 3, "val": ()}, ["1-step=6", "2-step=9"]),
        ({}, {"max_epochs": 3, "check_val_every_n_epoch": 2, "num_sanity_val_steps": 0}, ["1-step=6", "2-step=9"]),
        ({}, {"limit_val_batches": 0}, ["0-step=3"]),
    ],
)
def test_when_the_pool_is_scored(settings, options, exports, tmp_path):
    fit(Classifier(), make_callback(pool=X, **settings), **options)
    assert sorted(path.name for path in tmp_path.glob("mcdu/pool/*")) == [f"epoch={each}" for each in exports]


def test_two_instances():
    first, second = make_callback(pool=X), make_callback(temperature=2, name="warm")
    run = fit(model := Classifier(), first, second)
    assert_results_close(first.results["val"], estimate(model))
    assert_results_close(second.results["val"], estimate(model, temperature=2))
    assert run.callback_metrics["mcdu/val/bald"] != run.callback_metrics["warm/val/bald"]


@pytest.mark.parametrize("variant", [FSDPStrategy, L.pytorch.strategies.DeepSpeedStrategy])
def test_sharded_strategies_are_refused(variant, monkeypatch):
    stub_strategy = type(variant.__name__, (SingleDeviceStrategy,), {})  # the real ones need GPUs or other packages
    assert variant in get_classes("strategies", variant.__name__)
    monkeypatch.setattr(L.pytorch.strategies, variant.__name__, stub_strategy)
    with pytest.raises(ValueError, match=f"does not support {variant.__name__}"):
        validate(Classifier(), options={"strategy": stub_strategy("cpu")})


@pytest.mark.parametrize("variant", ["compiled", "scripted"])
def test_compiled_and_scripted_modules_train_as_without_the_callback(variant):
    def train(*callbacks):
        model = Classifier(script_model(make_mlp(), None)[0]) if variant == "scripted" else Classifier(step=noop_step)
        call_seeded(lambda: fit(torch.compile(model, backend="eager") if variant == "compiled" else model, *callbacks))
        return model.state_dict()

    torch.testing.assert_close(train(callback := make_callback(pool=X)), train(), rtol=0, atol=0)
    assert all(result.bald.min() > 0 for result in callback.results.values())
