"""Training predicts each position, and validation evaluates some of them without a loss."""

import pytest
import torch
from tiny_runs import StepModule, call_seeded, make_loader, make_mlp, validate
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from torchmetrics.functional import accuracy

X, Y = call_seeded(lambda: (3 * torch.randn(13, 5, 4), torch.randint(3, (13, 5))))
LOGITS = make_mlp().eval()(X).detach()

SELECTIONS = {
    "last position": lambda values, x: values[:, -1],
    "crop": lambda values, x: values[:, 1:][:, :-1],
    "position from the input": lambda values, x: values[torch.arange(len(x)), x[..., 0].argmax(1)],
}
METRICS = {
    "hit rate": lambda z, y: (z.topk(2).indices == y[..., None]).any(-1).float().mean(),
    "reciprocal rank": lambda z, y: (1 / (z >= z.gather(-1, y[..., None])).sum(-1)).mean(),
    "accuracy": lambda z, y: (z.argmax(-1) == y).float().mean(),
    "functional": lambda z, y: accuracy(z.movedim(-1, 1), y, "multiclass", num_classes=3, top_k=2),
}


def validate_tagger(evaluate, **settings):
    module = StepModule(make_mlp(), lambda m, x, y: F.cross_entropy(m(x).mT, y), evaluate)
    data = TensorDataset(X, Y)
    return validate(module, make_loader(data, 4), probes={"probe": data}, **settings).values()


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("selection", SELECTIONS)
def test_only_those_positions_are_scored(selection, metric):
    select = SELECTIONS[selection]
    expected = F.cross_entropy(select(LOGITS, X).movedim(-1, 1), select(Y, X)).item()
    for result in validate_tagger(lambda m, x, y: METRICS[metric](select(m(x), x), select(y, x))):
        assert result.info.task == ("tokens" if selection == "crop" else "multiclass")
        assert result.summary["dropout_off_nll"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("metric", ["hit rate", "reciprocal rank", "accuracy"])
def test_a_metric_against_other_labels_takes_none_from_training(metric):
    module = StepModule(
        make_mlp(),
        lambda m, x, y, _: F.cross_entropy(m(x).mT, y),
        lambda m, x, _, y: METRICS[metric](m(x)[:, -1], y),
    )
    result = validate(module, make_loader(TensorDataset(X, Y, Y[:, 0]), 4))["val"]
    assert result.summary["dropout_off_nll"] == pytest.approx(F.cross_entropy(LOGITS[:, -1], Y[:, 0]).item(), rel=1e-5)


@pytest.mark.parametrize(
    "compute_metric",
    [lambda z, y: METRICS["hit rate"](z, y - 1)[None] * 0, lambda z, y: (z.topk(2).indices + 1 == y[:, None]).sum()],
    ids=["independent of the rank", "other class numbers"],
)
def test_a_metric_that_verifies_no_labels_leaves_them_to_target_fn(compute_metric):
    module = StepModule(
        make_mlp(),
        lambda m, x, y, _: F.cross_entropy(m(x).mT, y),
        lambda m, x, _, y: compute_metric(m(x)[:, -1], y),
    )
    loader = make_loader(TensorDataset(X, Y, Y[:, 0] + 1), 4)
    with pytest.warns(UserWarning, match="found no target"):
        result = validate(module, loader)["val"]
    assert (result.info.task, result.target) == ("multiclass", None)
    result = validate(module, loader, task="multiclass", target_fn=lambda batch: batch[2] - 1)["val"]
    assert result.summary["dropout_off_nll"] == pytest.approx(F.cross_entropy(LOGITS[:, -1], Y[:, 0]).item(), rel=1e-5)


def compute_two_hit_rates(module, x, y):
    logits = module(x)
    return METRICS["hit rate"](logits[:, -1], y[:, -1]) + METRICS["hit rate"](logits, y)


def compute_overlap_and_pooled_accuracy(module, x, y):
    logits = module(x)
    return (logits.argmax(-1) * y).sum() + METRICS["accuracy"](logits.mean(1), y[:, 0])


OTHER_SELECTIONS = {
    "a preview": lambda m, x, y: m.losses.append(torch.stack([m(x)[:, 2].argmax(-1), y[:, 2]])),
    "one class": lambda m, x, y: ((m(x)[..., 1] > 0) & (y == 1)).sum(),
    "some samples": lambda m, x, y: METRICS["hit rate"](m(x)[:2], y[:2]),
    "a position from the labels": lambda m, x, y: METRICS["hit rate"](m(x)[torch.arange(len(x)), y.argmax(1)], y[:, 0]),
    "a length from the labels": lambda m, x, y: METRICS["hit rate"](m(x)[:, : int(y.max())], y[:, : int(y.max())]),
    "a pooled accuracy beside an overlap": compute_overlap_and_pooled_accuracy,
    "beside all positions": compute_two_hit_rates,
}


@pytest.mark.parametrize("case", OTHER_SELECTIONS)
def test_other_selections_leave_all_positions(case):
    for result in validate_tagger(OTHER_SELECTIONS[case]):
        assert result.summary["dropout_off_nll"] == pytest.approx(F.cross_entropy(LOGITS.mT, Y).item(), rel=1e-5)


@pytest.mark.parametrize("settings", [{"task": "tokens"}, {"target_fn": lambda batch: batch[1]}])
def test_keywords_that_describe_all_positions_keep_them(settings):
    for result in validate_tagger(lambda m, x, y: METRICS["accuracy"](m(x)[:, -1], y[:, -1]), **settings):
        assert result.summary["dropout_off_nll"] == pytest.approx(F.cross_entropy(LOGITS.mT, Y).item(), rel=1e-5)


@pytest.mark.parametrize("select", [lambda y: 1, lambda y: slice(1, None), lambda y: y[0] > 0])
def test_a_metric_of_some_labels_leaves_the_others(select):
    def compute_loss(module, x, y):
        return F.binary_cross_entropy_with_logits(module(x), y)

    def count_hits(module, x, y):
        return ((module(x)[:, select(y)] > 0) & (y[:, select(y)] > 0)).sum()

    x, y = X[:, 0], (Y[:, :3] > 0).float()
    result = validate(StepModule(make_mlp(), compute_loss, count_hits), make_loader(TensorDataset(x, y), 4))["val"]
    assert result.summary["dropout_off_nll"] == pytest.approx(compute_loss(make_mlp().eval(), x, y).item(), rel=1e-5)


def test_a_hard_iou_of_a_crop_scores_the_crop():
    images, masks = call_seeded(lambda: (torch.randn(9, 2, 8, 8), torch.randint(2, (9, 1, 8, 8)).float()))
    net = call_seeded(lambda: torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Conv2d(2, 1, 1)))

    def compute_iou(module, x, y):
        predicted, truth = module(x)[..., 2:-2, 2:-2] > 0, y[..., 2:-2, 2:-2] > 0.5
        return (predicted & truth).sum() / (predicted | truth).sum()

    module = StepModule(net, lambda m, x, y: F.binary_cross_entropy_with_logits(m(x), y), compute_iou)
    result = validate(module, make_loader(TensorDataset(images, masks), 4))["val"]
    expected = F.binary_cross_entropy_with_logits(net.eval()(images)[..., 2:-2, 2:-2], masks[..., 2:-2, 2:-2])
    assert result.summary["dropout_off_nll"] == pytest.approx(expected.item(), rel=1e-5)
