"""Steps and hooks whose handling no other test tells from a simpler one."""

from typing import TYPE_CHECKING

import pytest
import torch
from tiny_runs import (
    Classifier,
    StepModule,
    assert_results_close,
    call_seeded,
    estimate,
    make_dataset,
    make_loader,
    make_mlp,
    validate,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAccuracy

from lightning_mcdu import MCDropoutError

if TYPE_CHECKING:
    from torch import Tensor

X, Y = make_dataset().tensors


def test_the_annotations_of_forward_are_not_evaluated():
    class Annotated(Classifier):
        def forward(self, x: Tensor) -> Tensor:
            return self.net(x)

    assert_results_close(validate(Annotated())["val"], estimate(make_mlp()))
    assert_results_close(estimate(Annotated()), estimate(make_mlp()))


def test_a_batch_may_be_a_frozendict():
    batches = [frozendict(x=x, labels=y) for x, y in make_loader()]
    assert_results_close(estimate(make_mlp(), batches), estimate(make_mlp()))


def test_one_loss_on_each_column_scores_them_all():
    def step(m, b):
        output = m(b[0])
        return sum(F.mse_loss(output[:, column], b[1][:, column]) for column in range(3))

    result = validate(Classifier(step=step), make_loader(TensorDataset(X, X[:, :3])))["val"]
    assert result.summary["dropout_off_rmse"] == pytest.approx(F.mse_loss(make_mlp().eval()(X), X[:, :3]).sqrt().item())


TOKENS, TAGS = call_seeded(lambda: (torch.randn(9, 3, 4), torch.randint(3, (9, 3))))


@pytest.mark.filterwarnings("error:MC dropout")
@pytest.mark.parametrize("scale", [None, 2])
@pytest.mark.parametrize(
    ("inputs", "target", "parts"),
    [
        (TOKENS, TAGS, lambda y: [(slice(None), time) for time in range(3)]),
        (X, Y, lambda y: [slice(start, start + 3) for start in range(0, len(y), 3)]),
        (X, 0 * Y, lambda y: [slice(start, start + 4) for start in range(0, len(y), 4)]),
    ],
)
def test_a_loss_on_each_time_step_or_chunk_scores_them_all(inputs, target, parts, scale):
    def step(m, b):
        output = m(b[0] * scale if scale else b[0])
        return sum(nn.CrossEntropyLoss(reduction="sum")(output[part], b[1][part]) for part in parts(b[1]))

    results = validate(model := Classifier(step=step), make_loader(TensorDataset(inputs, target)), pool=inputs)
    assert results["val"].summary["dropout_off_nll"] == pytest.approx(sum(model.losses) / target.numel(), rel=1e-4)
    assert [result.index.tolist() for result in results.values()] == [list(range(len(inputs)))] * 2


def in_chunks(m, b):
    return sum(F.cross_entropy(m(x), y) for x, y in zip(b[0].split(4), b[1].split(4), strict=True))


@pytest.mark.parametrize("target", [Y, 0 * Y])
def test_chunks_that_are_predicted_one_by_one_are_joined(target):
    model = Classifier(step=in_chunks)
    model.net[1].p = 1e-9
    results = validate(model, make_loader(TensorDataset(X, target)), pool=X)
    assert results["val"].target.equal(target)
    for result in results.values():
        torch.testing.assert_close(result.confidence, make_mlp().eval()(X).softmax(1).amax(1))


def test_groups_of_classes_in_one_output_are_several_predictions():
    def step(m, b):
        output = m(b[0])
        return F.cross_entropy(output[:, :3], b[1][:, 0]) + F.cross_entropy(output[:, 3:], b[1][:, 1])

    data = make_loader(TensorDataset(X, torch.stack([Y, 2 - Y], 1)))
    with pytest.warns(UserWarning, match="scores 2 outputs"):
        result = validate(Classifier(make_mlp(6), step), data)["val"]
    assert [output.target.tolist() for output in result.outputs.values()] == [Y.tolist(), (2 - Y).tolist()]


def test_a_target_of_log_probabilities():
    soft = X[:, :3].softmax(1)
    model = Classifier(step=lambda m, b: F.kl_div(m(b[0]).log_softmax(1), b[1], reduction="sum", log_target=True))
    for result in validate(
        model, make_loader(TensorDataset(X, soft.log())), probes={"p": TensorDataset(X, soft.log())}
    ).values():
        assert result.summary["dropout_off_nll"] == pytest.approx(
            F.cross_entropy(make_mlp().eval()(X), soft).item(), rel=1e-4
        )


@pytest.mark.parametrize("decide", [lambda z: z > 0, lambda z: (z.sigmoid() >= 0.5).float()])
def test_a_thresholded_output_that_a_metric_is_given(decide):
    model = Classifier(make_mlp(1), lambda m, b: m.metric.update(decide(2 * m(b[0])[:, 0]), b[1]))
    model.metric, target = BinaryAccuracy(), (Y > 0).float()
    nll = F.binary_cross_entropy_with_logits(2 * make_mlp(1).eval()(X)[:, 0], target).item()
    assert validate(model, make_loader(TensorDataset(X, target)))["val"].summary["dropout_off_nll"] == pytest.approx(
        nll, rel=1e-4
    )


def test_a_hook_that_adds_dropout_in_train_mode_only_is_not_muted():
    def hook(module, args, output):
        if module.training:
            return F.dropout(output, 0.5)

    model = Classifier(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3)))
    model.net[0].register_forward_hook(hook)
    assert validate(model)["val"].bald.min() > 0


def test_each_evaluated_node_gets_its_own_passes():
    graph = {"x": X, "y": Y, "val": torch.arange(21) % 3 == 1}
    model = Classifier(step=lambda m, g: F.cross_entropy(m(g["x"])[g["val"]], g["y"][g["val"]]))
    result = validate(model, DataLoader([graph], batch_size=None))["val"]
    torch.testing.assert_close(result.bald, estimate(make_mlp()).bald[1::3])


def test_a_margin_is_removed_from_the_scored_prediction():
    model = Classifier(step=lambda m, b: F.cross_entropy(m(b[0]) - F.one_hot(b[1], 3), b[1]))
    results = validate(model, pool=X)
    assert_results_close(results["val"], estimate(make_mlp()))
    torch.testing.assert_close(results["pool"].bald, results["val"].bald)


def test_dropout_in_a_rare_branch_is_not_taken_for_part_of_the_trunk():
    class Rare(nn.Module):
        def forward(self, x):
            rows = x[:, 0] > 50
            return x.index_put((rows,), F.dropout(x[rows], 0.5, self.training)) if rows.any() else x

    inputs = X.clone()
    inputs[18, 0] = 60
    model = Classifier(nn.Sequential(Rare(), *make_mlp()))
    model.net[2].p = 1e-6
    result = validate(model, make_loader(TensorDataset(inputs, Y)))["val"]
    assert (result.bald > 1e-3).nonzero().tolist() == [[18]]


@pytest.mark.parametrize("labels_each_position", [False, True])
def test_a_batch_may_be_a_list_of_sequences_of_unequal_length(labels_each_position):
    def collate(samples):
        sequences, *labels = zip(*samples, strict=True)
        return sequences, *(each if labels_each_position else torch.stack(each) for each in labels)

    def compute_loss(module, sequences, labels):
        if labels_each_position:
            labels = torch.stack([each[len(sequence) - 1] for each, sequence in zip(labels, sequences, strict=True)])
        return F.cross_entropy(torch.stack([module(sequence).mean(0) for sequence in sequences]), labels)

    sequences = call_seeded(lambda: [3 * torch.randn(2 + index * 3 % 5, 4) for index in range(11)])
    labels = [each[:, :3].argmax(1) if labels_each_position else each[-1, :3].argmax() for each in sequences]
    samples = list(zip(sequences, labels, strict=True))
    module = StepModule(make_mlp(), compute_loss)
    results = validate(
        module,
        make_loader(samples, 4, collate_fn=collate),
        pool=make_loader([(each,) for each in sequences], 5, collate_fn=collate),
        probes={"probe": make_loader(samples, 3, collate_fn=collate)},
        num_passes=200,
    )
    logits = torch.stack([module.eval()(each).mean(0) for each in sequences])
    expected = F.cross_entropy(logits, torch.stack([each[-1, :3].argmax() for each in sequences])).item()
    assert results["val"].summary["dropout_off_nll"] == pytest.approx(expected, rel=1e-5)
    assert results["probe"].summary["dropout_off_nll"] == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(results["pool"].confidence, results["val"].confidence, atol=0.05, rtol=0)


def test_rows_that_are_no_samples_may_follow_the_classes():
    def compute_loss(module, x, y):
        return -module(x[0]).T.log_softmax(0).gather(0, y).mean()

    x, y = make_dataset(9).tensors
    module = StepModule(make_mlp(), compute_loss)
    result = validate(module, make_loader([(x[None], y[None])], None))["val"]
    assert result.summary["dropout_off_nll"] == pytest.approx(F.cross_entropy(module.eval()(x), y).item(), rel=1e-5)


@pytest.mark.parametrize("reads_weight", [False, True])
def test_a_pool_may_lack_the_fields_that_a_model_of_whole_batches_does_not_read(reads_weight):
    class BatchModule(Classifier):
        def forward(self, batch):
            return self.net(batch["x"] * (batch["weight"][:, None] if reads_weight else 1))

    def compute_loss(module, batch):
        return ((module(batch) - batch["y"]).square().mean(1) * batch["weight"]).mean()

    samples = [{"x": x, "y": x[:3], "weight": 1 + y} for x, y in make_dataset()]
    arguments = BatchModule(step=compute_loss), make_loader(samples)
    pool = [{"x": sample["x"]} for sample in samples]
    if reads_weight:
        with pytest.raises(MCDropoutError, match="takes its inputs from"):
            validate(*arguments, pool=pool)
    else:
        results = validate(*arguments, pool=pool)
        torch.testing.assert_close(results["pool"].epistemic_variance, results["val"].epistemic_variance)
