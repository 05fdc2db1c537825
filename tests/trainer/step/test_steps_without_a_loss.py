"""Validation has no loss, so that `training_step` tells the prediction, but not always the labels."""

import pytest
import torch
from sklearn.metrics import accuracy_score
from tiny_runs import (
    Classifier,
    StepModule,
    call_seeded,
    estimate,
    make_callback,
    make_loader,
    make_mlp,
    make_trainer,
    validate,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from torchmetrics.classification import MulticlassJaccardIndex

from lightning_mcdu import MCDropoutError

X, OTHER_X, Y, OTHER_Y = call_seeded(lambda: (*(3 * torch.randn(2, 17, 4)), *torch.randint(3, (2, 17))))
IMAGES, MASKS = call_seeded(lambda: (torch.randn(9, 2, 8, 8), torch.randint(3, (9, 8, 8))))

# Ways to evaluate a prediction that no recording shows.
EVALUATIONS = {
    "scikit-learn": lambda m, z, y: torch.tensor(accuracy_score(y.flatten(), z.argmax(1).flatten())),
    "lists": lambda m, z, y: m.losses.append((z.argmax(1).tolist(), y.tolist())),
    "stored tensors": lambda m, z, y: m.losses.append((z.argmax(1), y)),
    "stored copies": lambda m, z, y: m.losses.append((z.argmax(1), y.clone())),
}
parametrize_evaluation = pytest.mark.parametrize("evaluate", EVALUATIONS.values(), ids=EVALUATIONS)


def validate_columns(module, *columns):
    return validate(module, make_loader(TensorDataset(*columns)))["val"]


def assert_scored(result, logits, labels):
    assert result.summary["dropout_off_nll"] == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-5)


def make_segmenter(*first_layers):
    return call_seeded(lambda: nn.Sequential(*first_layers, nn.Dropout(), nn.Conv2d(2, 3, 3, padding=1))).eval()


@parametrize_evaluation
def test_the_labels_of_other_samples_are_not_used(evaluate):
    module = StepModule(
        make_mlp(), lambda m, x, y, *_: F.cross_entropy(m(x), y), lambda m, _, __, x, y: evaluate(m, m(x), y)
    )
    with pytest.warns(UserWarning, match="found no target"):
        assert validate_columns(module, X, Y, OTHER_X, OTHER_Y).target is None


@parametrize_evaluation
def test_clean_labels_stand_for_the_noisy_ones_of_training(evaluate):
    noisy_labels = Y.where(torch.arange(17) < 8, OTHER_Y)
    module = StepModule(
        make_mlp(), lambda m, x, y, _: F.cross_entropy(m(x), y), lambda m, x, _, y: evaluate(m, m(x), y)
    )
    assert_scored(validate_columns(module, X, noisy_labels, Y), module.eval()(X), Y)


@parametrize_evaluation
def test_groups_beside_the_labels_change_nothing(evaluate):
    def evaluate_groups(module, x, y, groups):
        module.losses.append(groups.tolist())
        return evaluate(module, module(x), y)

    module = StepModule(make_mlp(), lambda m, x, y, _: F.cross_entropy(m(x), y), evaluate_groups)
    assert_scored(validate_columns(module, X, Y, OTHER_Y), module.eval()(X), Y)


@pytest.mark.parametrize("ids", [torch.arange(17), torch.arange(17) // 4], ids=["samples", "videos"])
def test_ids_are_no_labels(ids):
    module = StepModule(
        make_mlp(20),
        lambda m, x, y, _: F.cross_entropy(m(x), y),
        lambda m, x, _, index: EVALUATIONS["lists"](m, m(x), index),
    )
    assert_scored(validate_columns(module, X, Y, ids), module.eval()(X), Y)


@parametrize_evaluation
def test_training_may_join_labelled_and_unlabelled_samples(evaluate):
    def compute_loss(module, x, y, unlabelled):
        logits, weak, strong = module(torch.cat([x, unlabelled, 2 * unlabelled])).chunk(3)
        return F.cross_entropy(logits, y) + F.cross_entropy(strong, weak.argmax(1))

    module = StepModule(make_mlp(), compute_loss, lambda m, x, y, _: evaluate(m, m(x), y))
    assert_scored(validate_columns(module, X, Y, OTHER_X), module.eval()(X), Y)


@parametrize_evaluation
def test_a_model_may_return_an_auxiliary_output_in_train_mode(evaluate):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.auxiliary = make_mlp(), make_mlp(seed=1)

        def forward(self, x):
            return (self.main(x), self.auxiliary(x)) if self.training else self.main(x)

    def compute_loss(module, x, y):
        logits, auxiliary = module(x)
        return F.cross_entropy(logits, y) + 0.4 * F.cross_entropy(auxiliary, y)

    module = StepModule(Network(), compute_loss, lambda m, x, y: evaluate(m, m(x), y))
    result = validate_columns(module, X, Y)
    assert_scored(result, module.eval()(X), Y)
    assert len(result.outputs) == 1


def test_a_siamese_model_keeps_the_order_of_its_inputs():
    module = StepModule(
        make_mlp(),
        lambda m, left, right, y: F.cross_entropy(m(left) - m(right), y),
        lambda m, left, right, y: m.losses.append((m(right), m(left), y)),
    )
    assert_scored(validate_columns(module, X, OTHER_X, Y), module.eval()(X) - module(OTHER_X), Y)


@parametrize_evaluation
def test_merged_windows_get_the_labels_that_the_step_reads(evaluate):
    def merge_windows(model, x):
        return torch.cat([model(window) for window in x.split(4, -1)], -1)

    module = StepModule(
        make_segmenter(),
        lambda m, x, y: F.cross_entropy(m(x[..., :4]), y[..., :4]),
        lambda m, x, y: evaluate(m, merge_windows(m, x), y),
    )
    assert_scored(validate_columns(module, IMAGES, MASKS), merge_windows(module.eval(), IMAGES), MASKS)


def test_upsampled_logits_are_scored_in_validation_and_prediction():
    def upsample_logits(model, x):
        return F.interpolate(model(x), x.shape[2:], mode="bilinear")

    module = StepModule(
        make_segmenter(nn.AvgPool2d(2)),
        lambda m, x, y: F.cross_entropy(m(x), y[:, ::2, ::2]),
        lambda m, x, y: m.metric(upsample_logits(m, x).argmax(1), y),
    )
    module.metric = MulticlassJaccardIndex(3)
    module.predict_step = lambda batch, batch_idx: upsample_logits(module, batch[0]).argmax(1)
    callback = make_callback()
    trainer = make_trainer(callback)
    trainer.validate(module, make_loader(TensorDataset(IMAGES, MASKS)), verbose=False)
    trainer.predict(module, make_loader(TensorDataset(IMAGES)))
    assert_scored(callback.results["val"], upsample_logits(module.eval(), IMAGES), MASKS)
    torch.testing.assert_close(callback.results["predict"].bald, callback.results["val"].bald)


def test_the_unlabelled_samples_of_a_joined_batch_get_no_labels():
    module = StepModule(
        make_mlp(),
        lambda m, x, y, unlabelled: F.cross_entropy(m(torch.cat([x, unlabelled]))[: len(x)], y),
        lambda m, x, y, unlabelled: m.losses.append(m(unlabelled).argmax(1)),
    )
    with pytest.warns(UserWarning, match="found no target"):
        assert validate_columns(module, X, Y, OTHER_X).target is None


@pytest.mark.parametrize(
    "evaluate",
    [
        lambda z, y: (y[(z @ z.T - 1e4 * torch.eye(len(z))).argmax(1)] == y).float().mean(),
        lambda z, y: (torch.cdist(z, torch.eye(3)).argmin(1) == y).float().mean(),
    ],
    ids=["nearest sample", "nearest prototype"],
)
def test_a_retrieval_metric_verifies_no_classes(evaluate):
    module = StepModule(make_mlp(), lambda m, x, y: m(x).norm(dim=1).mean(), lambda m, x, y: evaluate(m(x), y))
    with pytest.raises(MCDropoutError, match="no loss or metric that verifies it"):
        validate_columns(module, X, Y)
    module.loss = lambda m, x, y: F.cross_entropy(m(x), y)
    assert_scored(validate_columns(module, X, Y), module.eval()(X), Y)


def test_the_mask_of_an_accuracy_of_averaged_views_holds():
    def average_views(model, x):
        return (model(x).softmax(1) + model(2 * x).softmax(1)) / 2

    module = StepModule(
        make_segmenter(),
        lambda m, x, y: F.cross_entropy(m(x), y),
        lambda m, x, y: (average_views(m, x).argmax(1) == y)[y > 0].float().mean(),
    )
    expected = average_views(module.eval(), IMAGES).log()
    assert_scored(validate_columns(module, IMAGES, MASKS), expected, MASKS.where(MASKS > 0, -100))


def test_prediction_may_omit_the_views_of_validation():
    module = StepModule(
        make_mlp(),
        lambda m, x, y: F.cross_entropy(m(x), y),
        lambda m, x, y: F.cross_entropy(m(torch.cat([x, -x])).view(2, len(x), -1).mean(0), y),
    )
    module.predict_step = lambda batch, batch_idx: module(batch[0])
    callback = make_callback()
    trainer = make_trainer(callback)
    trainer.validate(module, make_loader(TensorDataset(X, Y)), verbose=False)
    trainer.predict(module, make_loader(TensorDataset(X)))
    torch.testing.assert_close(callback.results["predict"].bald, estimate(module.net, X).bald, atol=1e-5, rtol=0)


@pytest.mark.parametrize("skips_empty_columns", [False, True])
def test_training_may_have_a_loss_for_each_column(skips_empty_columns):
    def compute_loss(module, x, y):
        columns = [(z, labels, labels >= 0) for z, labels in zip(module(x).unbind(1), y.unbind(1), strict=True)]
        if skips_empty_columns:
            columns = [(z, labels, mask) for z, labels, mask in columns if mask.any()]
        return sum(
            F.binary_cross_entropy_with_logits(z[mask], labels[mask], reduction="sum") for z, labels, mask in columns
        )

    labels = (OTHER_X[:, :3] > 0).float().where(X[:, :3] < 3, -1)
    labels[8:16, 1] = -1
    module = StepModule(make_mlp(), compute_loss, lambda m, x, y: m.losses.append((m(x), y)))
    expected = F.binary_cross_entropy_with_logits(module.eval()(X)[labels >= 0], labels[labels >= 0]).item()
    assert validate_columns(module, X, labels).summary["dropout_off_nll"] == pytest.approx(expected, rel=1e-5)


def test_training_may_store_its_losses_and_derive_its_labels():
    def compute_loss(module, x, y):
        module.losses.append(F.cross_entropy(module(x), y - 1))
        return module.losses[-1]

    module = StepModule(make_mlp(), compute_loss, lambda m, x, y: m.losses.append((m(x), y)))
    assert_scored(validate_columns(module, X, Y + 1), module.eval()(X), Y)


def test_regressed_action_values_are_no_logits():
    module = StepModule(
        make_mlp(),
        lambda m, x, _, values: F.mse_loss(m(x), values),
        lambda m, x, y, _: (m(x).argmax(1) == y).float().mean(),
    )
    expected = F.mse_loss(module.eval()(X), OTHER_X[:, :3]).sqrt().item()
    assert validate_columns(module, X, Y, OTHER_X[:, :3]).summary["dropout_off_rmse"] == pytest.approx(
        expected, rel=1e-5
    )


def test_a_loop_over_the_classes_of_each_training_batch_keeps_all_labels():
    def compute_loss(module, x, y):
        logits = module(x)
        return sum(F.cross_entropy(logits[y == label], y[y == label]) for label in y.unique().tolist())

    labels = Y.where(torch.arange(17) >= 8, 0)
    module = StepModule(make_mlp(), compute_loss, lambda m, x, y: m.losses.append((m(x), y)))
    assert_scored(validate_columns(module, X, labels), module.eval()(X), labels)


def test_targets_that_training_mixes_on_a_schedule_are_not_used():
    def compute_loss(module, x, y):
        module.losses.append(None)
        weight = 0.6 + 0.1 / len(module.losses)
        return F.mse_loss(module(x.lerp(x.flip(0), weight)), y.lerp(y.flip(0), weight))

    module = StepModule(make_mlp(), compute_loss, lambda m, x, y: m.losses.append((m(x), y)))
    with pytest.warns(UserWarning, match="found no target"):
        assert "dropout_off_rmse" not in validate_columns(module, X, OTHER_X[:, :3]).summary


def test_prediction_names_the_outputs_by_the_labels_of_validation():
    class TwoTasks(Classifier):
        def forward(self, x):
            return self.net(x).split([2, 1], 1)

        def predict_step(self, batch):
            return self(batch["x"])

    def compute_loss(module, batch):
        logits, age = module(batch["x"])
        return F.cross_entropy(logits, batch["kind"]) + F.l1_loss(age, batch["age"])

    samples = [{"x": x, "kind": y % 2, "age": x[:1]} for x, y in zip(X, Y, strict=True)]
    module, callback = TwoTasks(step=compute_loss), make_callback()
    trainer = make_trainer(callback)
    trainer.validate(module, make_loader(samples), verbose=False)
    trainer.predict(module, make_loader([{"x": x} for x in X]))
    assert list(callback.results["predict"].outputs) == list(callback.results["val"].outputs) == ["kind", "age"]
