"""A duplicated index counts once, within a batch, across batches and across merged metrics."""

import pytest
import torch
from naive_scores import assert_results_close, compute_result, make_inputs

from lightning_mcdu import MCDropoutUncertainty
from lightning_mcdu.record import RunInfo


def _assert_results_and_tables_close(result, expected):
    assert_results_close(result, expected)
    torch.testing.assert_close((result.tables, result.gallery), (expected.tables, expected.gallery), atol=1e-5, rtol=0)


def _make_metric(task, logits, target, *batches, **settings):
    metric = MCDropoutUncertainty(task, "logits", **settings)
    for index in map(torch.tensor, batches):
        metric.update(logits[:, index], target[index], index)
    return metric


@pytest.mark.parametrize("sync_on_compute", [False, True])
@pytest.mark.parametrize("layout", ["multiclass", "multilabel", "2d", "tokens"])
def test_first_duplicate_on_one_rank_counts(layout, sync_on_compute):
    task, logits, target = make_inputs(layout, samples=60)
    index = torch.cat([torch.randperm(20), torch.randint(20, (40,))])[torch.randperm(60)]
    first = [index.tolist().index(number) for number in range(20)]
    metric = MCDropoutUncertainty(task, "logits", sync_on_compute=sync_on_compute)
    for number, rows in enumerate(torch.arange(60).split([25, 1, 4, 20, 10])):
        (metric if number % 2 else metric.update)(logits[:, rows], target[rows], index[rows])
    _assert_results_and_tables_close(metric.result(), compute_result(logits[:, first], target[first], task))


def test_forward_summarises_its_batch_even_if_it_was_seen_before():
    task, logits, target = make_inputs("2d")
    metric, index = _make_metric(task, logits, target, [0, 1, 2]), torch.tensor([1, 2, 3, 3])
    summary = {name: float(value) for name, value in metric(logits[:, index], target[index], index).items()}
    assert summary == pytest.approx(compute_result(logits[:, 1:4], target[1:4], task).summary, abs=1e-6)


def test_tables_and_columns_count_the_same_duplicate():
    task, logits, target = make_inputs("2d", samples=30)
    padded = _make_metric(task, logits, target, list(range(15)), top_k=0)
    padded.update(-logits[:, 15:16], target[15:16], torch.tensor([15]))  # other masks give other scores
    other = _make_metric(task, logits, target, list(range(15, 30)), top_k=0)
    other.merge_state(padded)
    _assert_results_and_tables_close(other.result(), compute_result(logits, target, task, top_k=0))


def test_tables_are_omitted_instead_of_double_counted():
    task, logits, target = make_inputs("2d", samples=30)
    metric = _make_metric(task, logits, target, list(range(20)))
    metric.merge_state(_make_metric(task, logits, target, list(range(5, 30))))
    with pytest.warns(UserWarning, match="would count twice"):
        result = metric.result()
    expected = compute_result(logits, target, task).summary
    assert expected.keys() - result.summary.keys() == {"error_auroc", "aurc", "ece"}
    assert result.summary == pytest.approx({name: expected[name] for name in result.summary}, abs=1e-6)
    assert not result.tables


def test_deduplication_state_does_not_grow_with_pixel_count():
    def count_state_bytes(side, batches):
        metric = MCDropoutUncertainty("segmentation", "logits", top_k=0)
        for index in torch.arange(10 * batches).split(10):
            metric.update(torch.randn(2, 10, 2, side, side), torch.randint(2, (10, side, side)), index)
        chunks = [chunk for state in metric.metric_state.values() for chunk in state]
        return sum(chunk.untyped_storage().nbytes() for chunk in chunks)

    assert count_state_bytes(2, 2) == count_state_bytes(32, 2) >= count_state_bytes(32, 4) - 20 * 100


def test_adaptive_stages_rank_the_samples_with_the_most_passes():
    torch.manual_seed(0)
    logits, images = torch.randn(9, 12, 3), torch.rand(12, 3, 4, 4)
    metric, candidates = MCDropoutUncertainty(head="logits", top_k=3), torch.tensor([2, 5, 7, 11])
    metric.update(5 * logits[:2], torch.zeros(12), torch.arange(12), images=images)
    for index in candidates.split(2):
        metric.update(logits[:, index], torch.zeros(2), index, images=images[index])
    reference = MCDropoutUncertainty(head="logits", top_k=3)
    reference.update(logits[:, candidates], None, candidates, images=images[candidates])
    result, expected = metric.result(RunInfo(adaptive=True)), reference.result()
    assert result.summary == pytest.approx({"num_samples": 12, "passes": (8 * 2 + 4 * 9) / 12})
    assert (result.queue.tolist(), result.tables, result.info.num_passes) == (expected.queue.tolist(), {}, 9)
    assert torch.equal(result.gallery["image"], expected.gallery["image"])
    assert torch.equal(metric.get_local_columns()["bald"], result.bald)
    torch.testing.assert_close(result.bald[candidates], expected.bald)
