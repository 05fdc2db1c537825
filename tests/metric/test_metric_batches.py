"""The optional arguments of ``update``, and its operation count and memory use."""

import weakref

import pytest
import torch
from naive_scores import (
    LAYOUTS,
    assert_close,
    assert_results_close,
    compute_probabilities,
    compute_reference_scores,
    compute_result,
    make_inputs,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_mcdu import MCDropoutError, MCDropoutUncertainty
from lightning_mcdu.record import RunInfo
from lightning_mcdu.tasks import scorer


@pytest.mark.parametrize("failure_site", ["passes", "map_writer"])
def test_failed_update_leaves_the_state_unchanged(failure_site):
    task, logits, target = make_inputs("2d")
    metric = MCDropoutUncertainty(task, "logits")
    metric.update(logits[:, :4], target[:4], torch.arange(4))
    before = metric.result()

    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    def iterate_chunks():
        yield logits[:2, 4:]
        yield raise_out_of_memory() if failure_site == "passes" else logits[2:, 4:]

    metric.map_writer = raise_out_of_memory
    with pytest.raises(torch.OutOfMemoryError):
        metric.update(iterate_chunks(), target[4:], torch.arange(4, 8))
    assert metric.result() == before
    metric.map_writer = None
    metric.update(logits[:, 4:], target[4:], torch.arange(4, 8))
    assert_results_close(metric.result(), compute_result(logits, target, task))


@pytest.mark.parametrize("head", ["logits", "probs"])
def test_chunks_are_neither_retained_nor_modified(head):
    probs, weak_references = torch.randn(6, 4, 40).softmax(-1), []

    def iterate_chunks():
        for part in probs.split(2):
            assert all(chunk() is None for chunk in weak_references)
            owner = [part.clone()]
            weak_references.append(weakref.ref(owner[0]))
            yield owner.pop()

    original = probs.clone()
    assert_results_close(compute_result(iterate_chunks(), head=head), compute_result(probs, head=head))
    assert torch.equal(probs, original)


@pytest.mark.parametrize("layout", ["multiclass", "multilabel", "2d"])
def test_without_validation_a_label_out_of_range_is_missing_and_listed(layout):
    task, logits, target = make_inputs(layout)
    target.view(8, -1)[[2, 5], 0] = torch.tensor([-1, 99])
    metric = MCDropoutUncertainty(task, "logits", validate_args=False)
    metric.update(logits, target, torch.arange(10, 18))
    metric.raise_faults()
    with pytest.raises(MCDropoutError, match="Labels must be"):
        metric.raise_faults(labels=True)
    result = metric.result()
    target.view(8, -1)[[2, 5], 0] = -100
    assert result.summary == pytest.approx(compute_result(logits, target, task).summary | {"num_invalid_labels": 2})
    assert result.info.invalid_labels == (12, 15)


def test_without_validation_other_checks_are_deferred_to_raise_faults():
    metric = MCDropoutUncertainty(validate_args=False)
    for value in (0.9, 0.5):
        metric.update(torch.full((2, 3, 2), value))
    assert len(metric.result()) == 6
    with pytest.raises(MCDropoutError, match="contradict head"):
        metric.raise_faults()
    metric.reset()
    metric.raise_faults()


@pytest.mark.parametrize("head", ["logits", "probs"])
@pytest.mark.parametrize("layout", [*LAYOUTS, "regression"])
def test_without_validation_no_value_is_read_from_the_device(layout, head):
    task, preds, target = make_inputs(layout) if layout in LAYOUTS else (layout, torch.randn(5, 8), torch.randn(8))
    metric = MCDropoutUncertainty(task, head, validate_args=False, keep_predictions=True).to("meta")
    outputs = metric.task.extract_prediction(preds.to("meta"))  # a meta tensor has no values, so reading one raises
    extras = {
        "dropout_off": outputs[0],
        "ids": torch.arange(8, device="meta"),
        "images": torch.rand(8, 1, 4, 4).to("meta"),
    }
    for start in (0, 4):
        metric.update(iter(outputs.split(3)), target, torch.arange(start, start + 8), **extras)
    assert [rows.device.type for rows in metric.rows] == ["meta", "meta"]


def test_tensor_subclass_does_not_propagate_to_the_result():
    class TensorSubclass(torch.Tensor):
        pass

    task, logits, target = make_inputs("2d")
    metric, written = MCDropoutUncertainty(task, "logits"), []
    metric.map_writer = lambda index, maps: written.extend([index, *maps.values()])
    inputs = {"target": target, "index": torch.arange(8), "ids": torch.arange(8), "dropout_off": logits[0]}
    subclassed = {name: value.as_subclass(TensorSubclass) for name, value in (inputs | {"images": logits[0]}).items()}
    metric.update(iter(logits.as_subclass(TensorSubclass).split(2)), **subclassed)
    result = metric.result()
    parts = [result.columns, result.tables, result.gallery, result.id, result.queue, written, metric.compute()]
    assert {type(leaf) for leaf in tree_leaves(parts)} == {torch.Tensor}


def test_ids_and_previews_follow_their_samples():
    probs, metric = torch.tensor([[0.5, 0.0], [0.5, 1.0]]), MCDropoutUncertainty(top_k=2)
    metric.update(probs, index=[50, 40], ids=torch.tensor([-7, 2**50]))
    metric.update(probs * 0.5, index=[30, 20])
    assert metric.result().id.tolist() == [20, 30, 2**50, -7]
    metric.update(probs, index=[10, 0], ids=["ä\n", ""], previews=["\ud800", "long " * 100])
    result = metric.result()
    assert result.id == ("", "ä\n", "20", "30", str(2**50), "-7")
    assert result.previews == {0: ("long " * 40)[:199] + "…"}
    assert metric.get_previews(torch.tensor([10, 20, 99])) == {10: "\ud800"}

    result = metric.result(RunInfo(name="val", task="other"), renumber=True)
    assert (result.index.tolist(), result.id[2:4], result.queue.tolist()) == (list(range(6)), ("2", "3"), [0, 4])
    assert (result.info.name, result.info.task, result.info.indexed) == ("val", "binary", False)
    assert metric.get_previews(torch.tensor([1])) == {1: "\ud800"}


def test_a_model_without_stochastic_layers_has_no_queue():
    metric = MCDropoutUncertainty()
    metric.update(torch.rand(1, 5), images=torch.rand(5, 1, 4, 4))
    result = metric.result(RunInfo(sites=()))
    assert (len(result.queue), len(result.picks), result.gallery) == (0, 0, {})
    assert not {"bald", "top_variance", "flip_rate"} & result.summary.keys()


@pytest.mark.parametrize("indexed", [False, True])
def test_the_gallery_shows_the_queue(indexed):
    task, logits, target = make_inputs("3d", samples=30)
    images, metric = torch.rand(30, 1, 2, 3, 2), MCDropoutUncertainty(task, "logits", top_k=25)
    for rows in torch.arange(30).split(7):
        metric.update(logits[:, rows], target[rows], rows if indexed else None, images=images[rows])
    result = metric.result()
    gallery_index = result.queue[:20]
    middle = images[gallery_index, 0, 1]
    middle = middle - middle.amin((1, 2), keepdim=True)
    assert_close(result.gallery["image"][:, 0], 255 * middle / middle.amax((1, 2), keepdim=True), 0.51)
    assert torch.equal(result.gallery["pred"], logits.softmax(2).mean(0).argmax(1)[gallery_index, 1])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_keep_predictions_stores_probs_or_writes_maps(layout):
    task, logits, _ = make_inputs(layout)
    metric, written = MCDropoutUncertainty(task, "logits", keep_predictions=True), []
    metric.map_writer = lambda index, maps: written.append((index, maps))
    metric.update(logits, index=torch.arange(8).flip(0))
    result, probs = metric.result(), compute_probabilities(layout, logits)
    if task in ("segmentation", "tokens"):
        ((index, maps),) = written
        assert (index.tolist(), "probs" in result.columns, metric.task.has_maps) == ([*range(8)][::-1], False, True)
        for name, score in (("pred", "pred"), ("aleatoric", "expected_entropy"), ("epistemic", "bald")):
            assert_close(
                maps[name].flatten(1), [[compute_reference_scores(item)[score] for item in sample] for sample in probs]
            )
    else:
        assert not written
        assert_close(result.probs.flip(0), probs.mean(2)[..., 1] if task == "multilabel" else probs.mean(2)[:, 0])


class _CostCounter(TorchDispatchMode):
    """Counts operations, the values that they process, and the peak of the bytes that they have allocated."""

    def __init__(self):
        super().__init__()
        self.calls = self.values = self.peak = 0
        self._live = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view and isinstance(result, torch.Tensor):
            inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            self.calls += 1
            self.values += max(item.numel() for item in [result, *([] if "gather" in function.__name__ else inputs)])
            if all(item.untyped_storage() is not result.untyped_storage() for item in inputs):
                self._live[result.untyped_storage()] = result.untyped_storage().nbytes()
                self.peak = max(self.peak, sum(self._live.values()))
        return result


def test_update_has_bounded_memory_traffic_and_operation_count():
    probs, metric = torch.randn(30, 64, 100).softmax(-1), MCDropoutUncertainty()
    with _CostCounter() as costs:
        metric.update(probs)
    assert 7 < costs.values / probs.numel() < 8.5
    assert costs.calls < 90


@pytest.mark.parametrize(("task", "shape"), [("tokens", (64, 4000)), ("segmentation", (16, 16, 32, 32))])
def test_working_memory_for_one_large_sample(task, shape, monkeypatch):
    monkeypatch.setattr(scorer, "_CPU_BLOCK_SIZE", 2**17)
    logits = torch.randn(4, 1, *shape)
    target, one_pass = logits[0].argmax(-1 if task == "tokens" else 1), logits[0].nbytes
    peaks = []
    for preds in (logits, iter(logits.split(1))):
        metric = MCDropoutUncertainty(task, "logits", top_k=0)
        with _CostCounter() as costs:
            metric.update(preds, target)
        peaks.append(costs.peak - 2.5 * metric.tallies[1].nbytes)  # the tables, whose size is fixed
    assert peaks[0] < 16 * 2**17
    assert one_pass < peaks[1] < 3.5 * one_pass
