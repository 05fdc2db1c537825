"""The metric behaves as torchmetrics users expect."""

import pickle

import lightning as L
import pytest
import torch
from matplotlib import pyplot
from naive_scores import LAYOUTS, assert_results_close, compute_result, make_inputs
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection
from zoo import script_model

from lightning_mcdu import MCDropoutUncertainty


def _to_floats(summary):
    return {name: float(value) for name, value in summary.items()}


def _count_state_bytes(metric):
    states = [state if isinstance(state, list) else [state] for state in metric.metric_state.values()]
    return sum(tensor.untyped_storage().nbytes() for state in states for tensor in state)


@pytest.mark.parametrize("on_step", [False, True])
@pytest.mark.parametrize("layout", ["multiclass", "2d"])
def test_forward_returns_the_batch_summary_and_accumulates(layout, on_step):
    task, logits, target = make_inputs(layout)
    metric = MCDropoutUncertainty(task, "logits", dist_sync_on_step=on_step)
    for part in (slice(0, 3), slice(3, 8)):
        summary = metric(logits[:, part], target=target[part])
        assert _to_floats(summary) == pytest.approx(compute_result(logits[:, part], target[part], task).summary)
    assert_results_close(metric.result(), compute_result(logits, target, task))
    assert all(value.shape == () for value in metric.compute().values())


def test_clone_pickle_and_reset():
    task, logits, target = make_inputs("2d")
    metric = MCDropoutUncertainty(task, "logits")
    metric.update(logits, target)
    before, copies = metric.result(), [metric.clone(), pickle.loads(pickle.dumps(metric))]
    metric.reset()
    assert metric.result().summary == {"num_samples": 0}
    metric.update(logits[:, :, :2], target.clamp_max(1))
    assert metric.result() == compute_result(logits[:, :, :2], target.clamp_max(1), task)
    for copy in copies:
        assert copy.result() == before
        copy.update(logits, target)
        assert copy.compute()["num_samples"] == 16


def test_samples_are_ordered_by_index_and_count_once():
    probs = torch.tensor([[0.5, 0.1, 0.1, 0.0, 0.3], [0.5, 0.9, 0.9, 1.0, 0.7]])
    metric = MCDropoutUncertainty(top_k=2, num_picks=9)
    metric.update(probs, index=torch.tensor([2**40, 0, 7, 0, 3, 0, 7, 0, 1, 0])[::2])
    result = metric.result()
    assert result.index.tolist() == [1, 3, 7, 2**40]
    assert (result.queue.tolist(), result.picks.tolist()) == ([3, 7], [3, 7, 1, 2**40])
    assert result.info.indexed
    assert not compute_result(probs).info.indexed


@pytest.mark.parametrize("method", ["update", "forward"])
def test_collection_shares_state_only_between_equal_settings(method):
    settings = {"a": {}, "b": {"top_k": 3}, "warm": {"temperature": 2}, "zero": {"ignore_index": 0}}
    collection = MetricCollection({name: MCDropoutUncertainty(**keywords) for name, keywords in settings.items()})
    _, logits, target = make_inputs("multiclass")
    probs = logits.softmax(-1)
    probs[:, 0], target[:2] = torch.eye(4)[1], torch.tensor([1, 0])  # no setting changes the first batch's scores
    collection.update(probs[:, :1], target[:1])
    for part in (slice(1, 4), slice(4, 8)):
        getattr(collection, method)(probs[:, part], target[part])
    assert sorted(collection.compute_groups.values()) == [["a", "b"], ["warm"], ["zero"]]
    computed = _to_floats(collection.compute())
    for name, keywords in settings.items():
        expected = compute_result(probs, target, head="probs", **keywords)
        assert {key: computed[f"{name}_{key}"] for key in expected.summary} == pytest.approx(expected.summary, abs=1e-6)
        assert torch.equal(collection[name].result().queue, expected.queue)


@pytest.mark.parametrize("layout", ["multiclass", "2d"])
def test_half_precision_context_does_not_round_scores(layout):
    task, logits, target = make_inputs(layout)
    expected, metric = compute_result(logits, target, task), MCDropoutUncertainty(task, "logits")
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            metric.update(logits, target)
            torch.nn.Sequential(metric).to(torch.bfloat16)
            metric.set_dtype(torch.bfloat16)
            result, summary = metric.result(), metric.compute()
    finally:
        torch.set_default_dtype(torch.float32)
    assert result == expected
    assert _to_floats(summary) == pytest.approx(expected.summary)


def test_state_from_inference_mode_can_be_updated_outside_it():
    task, logits, target = make_inputs("2d")
    with torch.inference_mode():
        metric = MCDropoutUncertainty(task, "logits")
        metric.reset()
        metric.update(logits[:, :3], target[:3])
    metric.update(logits[:, 3:].requires_grad_(), target[3:])
    assert_results_close(metric.result(), compute_result(logits, target, task))


@pytest.mark.parametrize("layout", [*LAYOUTS, "regression"])
def test_state_grows_by_100_bytes_a_sample_at_most(layout):
    task, preds, target = (
        make_inputs(layout) if layout in LAYOUTS else (layout, torch.randn(5, 8, 50), torch.randn(8, 50))
    )
    metric = MCDropoutUncertainty(task, "logits")
    metric.update(preds, target)
    before = _count_state_bytes(metric)
    metric.update(preds, target)
    metric(preds, target)
    assert 0 < _count_state_bytes(metric) - before <= 100 * 16


def test_many_small_batches_keep_their_order_in_few_tensors():
    logits, metric = torch.randn(3, 200, 2), MCDropoutUncertainty(head="logits")
    for one in logits.split(1, 1):
        metric.update(one)
    assert len(metric.rows) <= 64
    assert_results_close(metric.result(), compute_result(logits))


def test_merge_state_rejects_other_settings_and_other_models():
    task, logits, target = make_inputs("2d")
    first, second, empty = (MCDropoutUncertainty(task, "logits") for _ in range(3))
    first.update(logits[:, :3], target[:3], torch.arange(3))
    assert first.compute()["num_samples"] == 3
    second.update(logits[:, 3:], target[3:], torch.arange(3, 8))
    first.merge_state(second)
    empty.merge_state(first.metric_state)
    narrower = MCDropoutUncertainty(task, "logits")
    narrower.update(logits[:, :, :2])
    rejected = [
        (MCDropoutUncertainty(task, "logits", 2), "`temperature`"),
        (narrower, "different models"),
        ({}, "state"),
    ]
    for other, message in rejected:
        with pytest.raises(ValueError, match=message):
            first.merge_state(other)
    for merged in (first, empty):
        assert _to_floats(merged.compute()) == pytest.approx(compute_result(logits, target, task).summary, abs=1e-6)


def test_persistent_state_round_trips():
    task, logits, target = make_inputs("2d")
    saved, loaded = (MCDropoutUncertainty(task, "logits") for _ in range(2))
    saved.persistent(True)
    saved.update(logits, target, torch.arange(8), previews=list("abcdefgh"))
    loaded.update(logits, target, torch.arange(8, 16))
    loaded.update(logits[:, :1], target[:1], torch.tensor([16]))
    loaded.load_state_dict(saved.state_dict())
    for metric in (saved, loaded):
        metric.update(logits, target, torch.arange(4, 12))
    assert loaded.result() == saved.result()


def test_a_module_that_holds_the_metric_can_be_scripted_and_exported():
    module = torch.nn.Linear(2, 2)
    module.uncertainty = MCDropoutUncertainty()
    module.uncertainty.update(torch.rand(3, 4))
    x = torch.ones(2)
    assert torch.equal(script_model(module, None)[0](x), module(x))
    assert torch.equal(torch.export.export(module, (x,)).module()(x), module(x))


def test_plot_draws_the_scores_of_one_summary_or_of_several():
    _, logits, target = make_inputs("multiclass")
    metric = MCDropoutUncertainty(head="logits")
    steps = [metric(logits, target) for _ in range(3)]
    plotted = {line.get_label(): line.get_ydata() for line in metric.plot()[1].lines}
    assert plotted["bald"] == pytest.approx([float(metric.compute()["bald"])])
    assert "num_samples" not in plotted
    assert {len(line.get_ydata()) for line in metric.plot(steps)[1].lines} == {3}
    pyplot.close("all")


class _LoggingModule(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.uncertainty = MCDropoutUncertainty(head="logits")

    def validation_step(self, batch):
        self.uncertainty.update(batch[0].transpose(0, 1), batch[1])

    def on_validation_epoch_end(self):
        self.log_dict(self.uncertainty.compute())
        self.uncertainty.reset()


def test_logging_from_a_lightning_module():
    _, logits, target = make_inputs("multiclass")
    loader = DataLoader(list(zip(logits.transpose(0, 1), target, strict=True)), batch_size=3)
    trainer, module = L.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False), _LoggingModule()
    for _ in range(2):
        (logged,) = trainer.validate(module, loader, verbose=False)
        assert logged == pytest.approx(compute_result(logits, target).summary, abs=1e-6)
