"""Every task against loops over its elements."""

import math

import numpy as np
import pytest
import torch
from naive_scores import (
    LAYOUTS,
    REDUCED_SCORES,
    SCORES,
    assert_close,
    assert_results_close,
    compute_probabilities,
    compute_reference_scores,
    compute_result,
    make_inputs,
)
from torch.distributions import Normal
from torch.nn.functional import cross_entropy, one_hot, pad

from lightning_mcdu import MCDropoutError, MCDropoutUncertainty
from lightning_mcdu.tasks import get_task_type, scorer

_REDUCTIONS = {"mean": np.mean, "max": np.max, "sum": np.sum}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_scores_and_cross_tab_of_a_partly_labelled_set(layout):
    task, logits, target = make_inputs(layout)
    target[torch.rand(target.shape) < 0.25] = -100
    target[0] = -100
    labels = target.reshape(len(target), -1).numpy()
    elements = [
        [compute_reference_scores(probs) for probs in sample] for sample in compute_probabilities(layout, logits)
    ]
    labelled_pairs = [
        [(s, y) for s, y in zip(*sample, strict=True) if y >= 0] for sample in zip(elements, labels, strict=True)
    ]
    counted = [
        [scores for scores, _ in pairs] or all_scores
        for pairs, all_scores in zip(labelled_pairs, elements, strict=True)
    ]
    for reduction, reduce in _REDUCTIONS.items():
        result = compute_result(logits, target, task, reduction=reduction)
        for name in SCORES:
            expected = [
                (reduce if name in REDUCED_SCORES else np.mean)([s[name] for s in sample]) for sample in counted
            ]
            assert_close(result.columns[name], expected, rtol=1e-6, name=name)
            assert_close(result.summary[name], np.mean(expected), rtol=1e-6, name=name)

    assert_close(
        result.error, [np.mean([s["pred"] != y for s, y in pairs]) if pairs else np.nan for pairs in labelled_pairs]
    )
    for name, outcome in (("correct", True), ("incorrect", False)):
        entropies = [
            s["predictive_entropy"] for pairs in labelled_pairs for s, y in pairs if (s["pred"] == y) == outcome
        ]
        assert result.summary[f"num_{name}"] == len(entropies)
        assert_close(result.summary.get(f"entropy_{name}", np.nan), np.mean(entropies) if entropies else np.nan)
    assert_close(result.summary["accuracy"], result.summary["num_correct"] / (labels >= 0).sum())


@pytest.mark.parametrize(
    ("layout", "reduction"), [*((layout, "mean") for layout in (*LAYOUTS, "regression")), ("2d", "max"), ("2d", "sum")]
)
def test_neither_batches_nor_chunks_nor_blocks_change_a_result(layout, reduction, monkeypatch):
    task, preds, target = (
        make_inputs(layout) if layout in LAYOUTS else (layout, torch.randn(5, 8, 15), torch.randn(8, 15))
    )
    missing = math.nan if task == "regression" else -100
    target[0] = missing
    target.view(8, -1)[1, : target[0].numel() // 2] = missing  # some of its blocks have no label
    preds.view(5, 8, -1)[3, 2, -1] = math.nan  # only its last block is not finite
    metrics = [MCDropoutUncertainty(task, "logits", reduction=reduction, keep_predictions=True) for _ in range(3)]
    unsplit, in_blocks, in_chunks = metrics
    unsplit.update(preds, target, torch.arange(8), dropout_off=preds[0])
    monkeypatch.setattr(scorer, "_CPU_BLOCK_SIZE", 4 * preds[0, 0].numel())  # half a sample at most
    for index in torch.randperm(8).split([1, 0, 7]):
        in_blocks.update(preds[:, index], target[index], index, dropout_off=preds[0, index])
        outputs = unsplit.task.extract_prediction(preds[:, index])
        in_chunks.update(iter(outputs.split([1, 4])), target[index], index, dropout_off=outputs[0])
    expected = unsplit.result()
    for result in (in_blocks.result(), in_chunks.result()):
        assert_results_close(result, expected)
        torch.testing.assert_close(result.tables, expected.tables, atol=2e-5, rtol=0)
        torch.testing.assert_close(result.gallery, expected.gallery)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(
    ("task", "shape", "axis"), [("binary", (), 2), ("segmentation", (3, 4), 2), ("tokens", (5,), 3)]
)
def test_one_logit_equals_two(task, shape, axis, soft):
    torch.manual_seed(0)
    logits, target = 3 * torch.randn(6, 9, *shape), torch.rand(9, *shape)
    target = target if soft else target.round().long()
    two = compute_result(torch.stack([torch.zeros_like(logits), logits], axis), target, task, temperature=2)
    for one in (logits, logits.unsqueeze(axis)):
        assert_results_close(compute_result(one, target, task, temperature=2), two)


def test_each_label_of_a_multilabel_task_equals_two_logits():
    _, logits, target = make_inputs("multilabel")
    two = compute_result(torch.stack([torch.zeros_like(logits), logits], -1), target, "tokens")
    assert_results_close(compute_result(logits, target, "multilabel"), two)


@pytest.mark.parametrize("reduction", _REDUCTIONS)
@pytest.mark.parametrize("padding_value", [0.0, -7.0, math.nan, math.inf])
@pytest.mark.parametrize("head", ["logits", "probs"])
def test_padding_does_not_affect_scores(head, padding_value, reduction):
    _, logits, target = make_inputs("tokens")
    preds = logits if head == "logits" else logits.softmax(-1)
    padded, mask = pad(preds, (0, 0, 0, 3), value=padding_value), pad(torch.ones_like(target), (0, 3))
    settings = {"task": "tokens", "head": head, "reduction": reduction}
    labelled = compute_result(preds, target, **settings)
    assert_results_close(compute_result(padded, pad(target, (0, 3), value=-100), **settings), labelled)
    assert_results_close(
        compute_result(padded, pad(target, (0, 3), value=-1), attention_mask=mask, **settings), labelled
    )
    assert_results_close(compute_result(padded, attention_mask=mask, **settings), compute_result(preds, **settings))


@pytest.mark.parametrize("length", [1, 4])
def test_fully_padded_sequence_scores_zero(length):
    result = compute_result(torch.randn(5, 1, length, 3), task="tokens", attention_mask=torch.zeros(1, length))
    assert result.bald.tolist() == result.predictive_entropy.tolist() == [0]


def test_ignored_pixels_do_not_affect_scores_and_are_zero_in_the_maps():
    task, logits, target = make_inputs("2d")
    padded, labels = pad(logits, (0, 2), value=math.nan), pad(target, (0, 2), value=255).to(torch.uint8)
    assert_results_close(compute_result(padded, labels, task, ignore_index=255), compute_result(logits, target, task))
    metric, maps = MCDropoutUncertainty(task, "logits", ignore_index=255), {}
    metric.map_writer = lambda _, written: maps.update(written)
    metric.update(padded, labels)
    bald = [
        [compute_reference_scores(probs)["bald"] for probs in sample] for sample in compute_probabilities("2d", logits)
    ]
    assert_close(maps["epistemic"], pad(torch.tensor(bald).view(8, 4, 5), (0, 2)))


def test_a_uint8_label_is_not_mistaken_for_a_negative_ignore_index():
    assert compute_result(torch.randn(2, 1, 200), torch.tensor([156], dtype=torch.uint8)).target.tolist() == [156]


@pytest.mark.parametrize("ignore_index", [-100, 0, 1])
@pytest.mark.parametrize("layout", ["multiclass", "2d", "tokens", "tokens many classes"])
def test_one_hot_targets_equal_class_indices(layout, ignore_index):
    task, logits, target = make_inputs(layout)
    _, shape, axis = LAYOUTS[layout]
    rows = one_hot(target, shape[axis]).movedim(-1, axis + 1)
    task = None if task == "multiclass" else task
    expected = compute_result(logits, target, task, ignore_index=ignore_index)
    assert_results_close(compute_result(logits, rows, task, ignore_index=ignore_index), expected)


@pytest.mark.parametrize("layout", ["multiclass", "binary", "multilabel", "2d", "one channel", "tokens"])
def test_soft_targets(layout):
    task, logits, _ = make_inputs(layout)
    axis, target_logits = LAYOUTS[layout][2], torch.randn_like(logits[0])
    target = target_logits.sigmoid() if axis is None else target_logits.softmax(axis + 1)
    target[0], target[1] = math.nan, -100
    mean, soft = (
        torch.tensor(compute_probabilities(layout, z).mean(2))[2:].flatten(0, 1) for z in (logits, target_logits[None])
    )
    summary = compute_result(logits, target, task).summary
    assert_close(summary["nll"], cross_entropy(mean.log(), soft))
    assert_close(summary["brier"], (mean - soft).square().sum(1).mean())
    assert summary["num_correct"] == (mean.argmax(1) == soft.argmax(1)).sum()


@pytest.mark.parametrize("layout", ["multiclass", "2d", "regression"])
def test_batches_without_targets_count_as_unlabelled(layout):
    task, preds, target = make_inputs(layout) if layout in LAYOUTS else (layout, torch.randn(5, 8), torch.randn(8))
    metric = MCDropoutUncertainty(task, "logits")
    metric.update(preds[:, :3])
    assert not {"accuracy", "rmse"} & metric.compute().keys()
    metric.update(preds[:, 3:], target[3:])
    target[:3] = math.nan if task == "regression" else -100
    assert_results_close(metric.result(), compute_result(preds, target, task))


@pytest.mark.parametrize("head", ["logits", "probs", "log_probs"])
@pytest.mark.parametrize("layout", ["multiclass", "binary", "multilabel", "2d", "tokens many classes"])
def test_non_finite_samples_are_counted_and_excluded(layout, head):
    task, preds, target = make_inputs(layout)
    axis = LAYOUTS[layout][2]
    if head != "logits":
        preds = preds.sigmoid() if axis is None else preds.softmax(axis + 2)
        preds = preds.log() if head == "log_probs" else preds
    preds.view(5, 8, -1)[2, 6:, 0] = torch.tensor([math.nan, math.inf])
    result, clean = compute_result(preds, target, task, head), compute_result(preds[:, :6], target[:6], task, head)
    assert result.summary == pytest.approx(clean.summary | {"num_non_finite": 2}, abs=1e-6)
    assert_close(result.tables["by_class"], clean.tables["by_class"], 1e-5)
    assert sorted(result.queue.tolist()) == list(range(6))


@pytest.mark.parametrize("task", [None, "multilabel", "regression"])
def test_dataset_with_only_non_finite_samples(task):
    result = compute_result(torch.full((3, 2, 2), math.nan), torch.eye(2), task)
    assert result.summary == {"num_samples": 0, "num_non_finite": 2}
    assert len(result.queue) == 0


@pytest.mark.parametrize("reduction", _REDUCTIONS)
@pytest.mark.parametrize("shape", [(), (1,), (3,), (2, 4)])
def test_regression_variances(shape, reduction):
    torch.manual_seed(0)
    means, variances, target = torch.randn(6, 9, *shape), torch.rand(6, 9, *shape), torch.randn(9, *shape)
    target[torch.rand(target.shape) < 0.3] = math.nan
    counts = [row.isfinite() | row.isnan().all() for row in target.view(9, -1)]
    parts = {"epistemic": means.double().var(0, correction=0), "aleatoric": variances.double().mean(0)}
    parts["predictive"] = parts["epistemic"] + parts["aleatoric"]
    result = compute_result((means, variances), target, "regression", reduction=reduction)
    for name, part in parts.items():
        expected = [
            _REDUCTIONS[reduction](row[mask].numpy()) for row, mask in zip(part.view(9, -1), counts, strict=True)
        ]
        assert_close(result.columns[f"{name}_variance"], expected, rtol=1e-6)
    assert_close(result.error, (means.mean(0) - target).view(9, -1).square().nanmean(1).sqrt())
    assert torch.equal(result.queue, result.epistemic_variance.argsort(descending=True))
    assert ("pred" in result.columns) == (math.prod(shape) == 1)
    assert_results_close(
        compute_result(Normal(means, variances.sqrt()), target, "regression", reduction=reduction), result
    )

    without_variance = compute_result(means, target, "regression", reduction=reduction)
    assert torch.equal(without_variance.epistemic_variance, result.epistemic_variance)
    assert "aleatoric_variance" not in without_variance.columns


def test_regression_with_one_variance_for_all_and_a_non_finite_mean():
    means = torch.tensor([[1.0, math.inf, 0.0], [3.0, 0.0, 0.0]])
    result = compute_result((means, torch.tensor(0.5)), task="regression")
    assert (result.index.tolist(), result.pred.tolist()) == ([0, 2], [2, 0])
    assert (result.predictive_variance.tolist(), result.info.num_non_finite) == ([1.5, 0.5], 1)


@pytest.mark.parametrize("classes", [3, 40])
def test_a_task_with_one_class_a_sample_gives_probabilities(classes):
    logits = torch.randn(5, 4, classes)
    assert_close(get_task_type(None)(temperature=2).compute_probabilities(logits), (logits / 2).softmax(-1))
    assert_close(get_task_type("binary")().compute_probabilities(logits[..., 0])[..., 1], logits[..., 0].sigmoid())
    with pytest.raises(MCDropoutError, match="one class for each sample"):
        get_task_type("multilabel")().compute_probabilities(logits)


@pytest.mark.parametrize("task", [None, "tokens"])
def test_head_is_detected_from_values_only_for_derived_outputs(task):
    logits = torch.randn(4, 3) if task is None else torch.randn(4, 5, 3)
    detect_head = get_task_type(task)().detect_head
    outputs = {"logits": logits, "probs": logits.softmax(-1), "log_probs": logits.log_softmax(-1)}
    assert [detect_head("derived", example) for example in outputs.values()] == list(outputs)
    assert (detect_head(None, outputs["probs"]), detect_head("log_probs", logits)) == ("logits", "log_probs")
    assert get_task_type("regression")().detect_head("derived", outputs["probs"]) == "logits"


@pytest.mark.parametrize("shape", [(3, 4, 5), (3, 2, 4, 5)])
def test_overlapping_masks_score_as_a_label_for_each_pixel(shape):
    torch.manual_seed(0)
    logits, target = 2 * torch.randn(5, 6, *shape), torch.randint(2, (6, *shape))
    result, flat = (
        compute_result(logits, target, "multilabel"),
        compute_result(logits.flatten(2), target.flatten(1), "multilabel"),
    )
    assert_results_close(result, flat)
    assert_close(result.tables["by_class"], flat.tables["by_class"].view(3, -1, 4).sum(1))
    assert (result.info.num_classes, result.gallery["pred"].shape) == (3, (6, 4, 5))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_target_prob_is_the_geometric_mean_over_labelled_elements(layout):
    task, logits, target = make_inputs(layout)
    logits[:, 1] *= 8
    target[2:][torch.rand(target[2:].shape) < 0.25] = -100
    target[0] = -100
    labels, means = target.reshape(8, -1).numpy(), compute_probabilities(layout, logits).mean(2)
    label_probs = [
        [probs[y] for probs, y in zip(*sample, strict=True) if y >= 0] for sample in zip(means, labels, strict=True)
    ]
    expected = [np.exp(np.log(probs).mean()) if probs else np.nan for probs in label_probs]
    assert_close(compute_result(logits, target, task).target_prob, expected, atol=0, rtol=2e-5)


@pytest.mark.parametrize("chunk", [1, 3])
def test_a_tiny_target_prob_is_precise(chunk):
    logits = torch.tensor([[0.0, 60], [0, 61], [0, 70]])[:, None]
    result = compute_result(iter(logits.split(chunk)), torch.tensor([[0.9, 0.1]]), "multiclass")
    assert_close(result.target_prob, [np.exp([-60.0, -61, -70]).mean()], atol=0, rtol=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dropout_off_is_scored_like_a_single_pass(layout):
    task, logits, target = make_inputs(layout, samples=40)
    target[torch.rand(target.shape) < 0.25] = -100
    settings = {"temperature": 1.5, "reduction": "max"}
    for labels in (target, None):
        metric = MCDropoutUncertainty(task, "logits", **settings)
        metric.update(logits[1:], labels, dropout_off=logits[0])
        result, single = metric.result(), compute_result(logits[:1], labels, task, **settings)
        assert_close(result.dropout_off_entropy, single.predictive_entropy)
        assert_close(result.dropout_off_confidence, single.confidence)
        names = ("accuracy", "nll", "ece", "error_auroc") if labels is not None else ()
        expected = compute_result(logits[1:], labels, task, **settings).summary
        expected |= {f"dropout_off_{name}": single.summary[name] for name in names}
        assert result.summary == pytest.approx(expected, abs=2e-5)


def test_dropout_off_in_regression_and_in_only_some_batches():
    torch.manual_seed(0)
    means, target = torch.randn(5, 9, 2), torch.randn(9, 2)
    target[0, 0] = math.nan
    metric = MCDropoutUncertainty("regression")
    metric.update((means, means.exp()), target, dropout_off=(means[0], means[0].exp()))
    assert_close(metric.compute()["dropout_off_rmse"], (means[0] - target).square().nanmean().sqrt())

    metric = MCDropoutUncertainty(head="logits")
    metric.update(means[:, :4], torch.zeros(4), dropout_off=means[0, :4])
    metric.update(means[:, 4:], torch.zeros(5))
    assert metric.result().dropout_off_entropy.isnan().tolist() == [False] * 4 + [True] * 5
    assert "dropout_off_accuracy" not in metric.compute()
