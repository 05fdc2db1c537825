"""What can be known early raises before training. After that no fault in scoring ends ``fit``, and nothing is lost."""

import copy
import math
import pickle

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from tiny_runs import (
    Classifier,
    SampleDataset,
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
)
from torch import nn
from torch.utils.data import TensorDataset

from lightning_mcdu import MCDropoutError, load_result

X, Y = make_dataset().tensors


@pytest.mark.parametrize(
    ("options", "val"),
    [
        ({}, make_loader()),
        ({}, None),
        ({}, make_loader(Stream(make_dataset()))),
        ({"check_val_every_n_epoch": 2}, make_loader()),
    ],
    ids=["validation", "none", "a stream", "later"],
)
@pytest.mark.parametrize("lazy", [False, True])
def test_without_a_sanity_check_a_bad_pool_raises_before_training(options, val, lazy):
    run = make_trainer(make_callback(pool=X[:, :2]), num_sanity_val_steps=0, **options)
    with pytest.raises(MCDropoutError, match="set 'pool'"):
        run.fit(Classifier(nn.Sequential(nn.LazyLinear(4), make_mlp()) if lazy else None), make_loader(), val)
    assert run.global_step == 0


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_lazy_layers_get_the_weights_of_a_run_without_the_callback(sanity_steps):
    def train_weights(*callbacks):
        model = Classifier(nn.Sequential(nn.LazyLinear(4), make_mlp()))
        call_seeded(lambda: fit(model, *callbacks, num_sanity_val_steps=sanity_steps), seed=5)
        return model.state_dict()

    torch.testing.assert_close(train_weights(make_callback(pool=X)), train_weights(), rtol=0, atol=0)


def test_unreadable_samples_and_bad_labels_are_left_out_counted_and_named():
    def shape(x, y, index):
        if index in (2, 17):
            raise OSError("bad sector")
        return x, y + 9 * (index == 12)

    callback = make_callback(probes={"scans": SampleDataset(shape=shape)})
    with pytest.warns(UserWarning, match="MC dropout") as caught:
        fit(model := Classifier(), callback, max_epochs=2)
    result, messages = callback.results["scans"], "\n".join(str(each.message) for each in caught)
    assert (result.info.unreadable, result.info.invalid_labels) == ((2, 17), (12,))
    assert (result.summary["num_unreadable"], result.summary["num_correct"] + result.summary["num_incorrect"]) == (
        2,
        18,
    )
    assert messages.count("samples 2, 17 of the set 'scans'") == messages.count("samples 12 of the set 'scans'") == 1
    assert "bad sector" in messages
    torch.testing.assert_close(result.bald, estimate(model).bald[result.index])
    with pytest.raises(OSError, match="bad sector"):
        estimate(model, SampleDataset(shape=shape))


def test_a_set_that_fails_is_skipped_that_once_and_its_monitor_gets_nan():
    class Flaky(Classifier):
        def pool_dataloader(self):
            return make_loader(X) if self.current_epoch != 1 else 1 / 0

    recorded = []
    record_hook = LambdaCallback(on_train_epoch_end=lambda run, _: recorded.append(dict(run.callback_metrics)))
    with pytest.warns(UserWarning, match="skipped the set 'pool'.*ZeroDivisionError") as caught:
        fit(
            Flaky(),
            make_callback(),
            record_hook,
            ModelCheckpoint(monitor="mcdu/pool/bald"),
            enable_checkpointing=True,
            max_epochs=3,
        )
    assert sum("MC dropout" in str(each.message) for each in caught) == 1
    assert [math.isnan(each["mcdu/pool/bald"]) for each in recorded] == [False, True, False]
    assert ["mcdu/pool/margin" in each for each in recorded] == [True, False, True]
    assert all("mcdu/val/bald" in each for each in recorded)


class FaultInjection:
    def reset(self, failing_call):
        self.failing_call = failing_call
        self.call_count = 0

    def count_call(self):
        self.call_count += 1
        if self.call_count == self.failing_call:
            raise RuntimeError("injected")


@pytest.mark.filterwarnings("ignore:MC dropout")
@pytest.mark.parametrize("replayed", [False, True])
def test_a_failure_at_any_call_of_the_model_leaves_training_as_it_was(replayed):
    class Failing(Classifier):
        def forward(self, x):
            if "optimizers" in vars(self) and self.global_step:  # it is muted, so the call is not the Trainer's
                injection.count_call()
            return self.net(x + torch.rand(()) * self.training)

    def train(failing_call, *callbacks):
        injection.reset(failing_call)
        model.load_state_dict(initial_weights)
        model.losses = []
        call_seeded(lambda: fit(model, *callbacks, train=data, val=data, max_epochs=2, num_sanity_val_steps=0))
        return copy.deepcopy((model.state_dict(), model.losses))

    # All runs share the model, so that only the first one runs the sampler's trials.
    model = Failing(step=(lambda m, b: nn.functional.cross_entropy(m(b[0] / 2), b[1])) if replayed else None)
    initial_weights = copy.deepcopy(model.state_dict())
    data = make_loader(make_dataset(4))
    injection = FaultInjection()
    expected = train(0)
    train(0, make_callback(2, pool=X[:4]))
    call_count = injection.call_count
    assert call_count > 3
    for failing_call in range(1, call_count + 1, 1 + replayed):
        torch.testing.assert_close(train(failing_call, make_callback(2, pool=X[:4])), expected, rtol=0, atol=0)
        assert injection.call_count >= failing_call


def test_a_keyboard_interrupt_in_scoring_gets_through():
    def interrupt(result):
        if result.info.step:
            raise KeyboardInterrupt
        return result.bald

    with pytest.raises((KeyboardInterrupt, SystemExit)):
        fit(Classifier(), make_callback(pool=X, acquisition=interrupt))


ENDINGS = {
    "last epoch": lambda: ([], {"max_epochs": 2}),
    "early stopping": lambda: ([EarlyStopping("val_loss", min_delta=1e9, patience=1)], {"max_epochs": 9}),
    "within an epoch": lambda: ([], {"max_epochs": None, "max_steps": 4}),
    "averaged at the end": lambda: (
        [LambdaCallback(on_train_end=lambda _, module: module.net[2].weight.data.mul_(2))],
        {"max_epochs": None, "max_steps": 4, "val": ()},
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_final_weights_are_scored(ending, tmp_path):
    callbacks, options = ENDINGS[ending]()
    run = fit(model := Classifier(), callback := make_callback(pool=X, every_n_epochs=5), *callbacks, **options)
    assert set(callback.results) == ({"pool"} if "val" in options else {"val", "pool"})
    for name, result in callback.results.items():
        torch.testing.assert_close(result.bald, estimate(model).bald)
        [directory] = (tmp_path / "mcdu" / name).iterdir()
        assert (directory.name, load_result(directory)) == (f"epoch=1-step={run.global_step}", result)


def test_the_final_weights_are_scored_after_earlier_ones():
    fit(model := Classifier(), callback := make_callback(every_n_epochs=2), max_epochs=None, max_steps=8)
    assert callback.results["val"].info.step == 8
    assert_results_close(callback.results["val"], estimate(model))


class Serving(Classifier):
    def __init__(self, predict, net=None):
        super().__init__(net)
        self.predict = predict

    def predict_step(self, batch):
        return self.predict(self, batch)


@pytest.mark.parametrize(
    ("predict", "scale"),
    [
        (lambda m, x: m(x), 1),
        (lambda m, x: m(x).softmax(1).max(1), 1),
        (lambda m, x: m(x / 2).softmax(1), 0.5),
        (lambda m, x: {"class": m(x / 2).argmax(1), "input": x}, 0.5),
    ],
)
@pytest.mark.parametrize("shuffle", [False, True])
def test_predict_scores_and_exports_its_data(predict, scale, shuffle, tmp_path):
    predictions = make_trainer(callback := make_callback()).predict(Serving(predict), make_loader(X, shuffle=shuffle))
    assert len(predictions) == 3
    assert_results_close(callback.results["predict"], estimate(make_mlp(), X * scale), 1e-4)
    assert load_result(tmp_path / "mcdu/predict/epoch=0-step=0") == callback.results["predict"]


def test_predict_takes_the_task_from_the_module_s_other_steps():
    class Regressor(Serving):
        def training_step(self, batch):
            return nn.functional.l1_loss(self(batch[0]), batch[1])

    make_trainer(callback := make_callback()).predict(Regressor(lambda m, x: m(x), make_mlp(2)), make_loader(X))
    assert callback.results["predict"].info.task == "regression"


def test_predict_does_not_take_embeddings_for_scores():
    with pytest.warns(UserWarning, match="skipped the set 'predict'.*no loss or metric.*forward_fn"):
        predictions = make_trainer(callback := make_callback()).predict(
            Serving(lambda m, x: m.net[0](x)), make_loader(X)
        )
    assert (len(predictions), callback.results) == (3, {})


def test_predict_step_may_return_a_result():
    model = Serving(lambda m, x: estimate(m, x))
    predictions = make_trainer(callback := make_callback()).predict(model, make_loader(X, 21))
    assert_results_close(predictions[0], estimate(make_mlp(), X))
    assert_results_close(callback.results["predict"], estimate(make_mlp(), X))


def test_a_run_leaves_the_callback_picklable_and_the_loader_as_it_was():
    val = make_loader(TensorDataset(X, Y), shuffle=True)
    sampler = val.sampler
    fit(Classifier(), callback := make_callback(), val=val)
    assert val.sampler is val.batch_sampler.sampler is sampler
    assert pickle.loads(pickle.dumps(callback)).results == callback.results
