"""Losses and evaluations that are written with loops, chunks and arithmetic on the labels."""

import pytest
import torch
from tiny_runs import StepModule, call_seeded, make_dataset, make_loader, make_mlp, sample_reference_passes, validate
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from torchmetrics.classification import BinaryAccuracy
from torchmetrics.text import WordErrorRate

from lightning_mcdu import MCDropoutError

X, Y = make_dataset(17).tensors  # the last batch has one sample


def compute_cross_entropy(module, x, y, *_):
    return F.cross_entropy(module(x), y)


def assert_scores(module, tensors, logits, labels):
    """The only output has the negative log-likelihood of these logits and labels."""
    [result] = validate(module, make_loader(TensorDataset(*tensors)))["val"].outputs.values()
    assert result.summary["dropout_off_nll"] == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-4)
    return result


def sum_over_samples(z, y):
    shifted = [row - row.max() for row in z]
    return sum(row.exp().sum().log() - row[label] for row, label in zip(shifted, y, strict=True))


def average_over_present_classes(z, y):
    return -sum(z.log_softmax(1)[y == label, label].mean() for label in y.unique().tolist())


def smooth_with_gaussian(z, y):
    weights = (-((torch.arange(z.shape[1]) - y[:, None]) ** 2).float()).exp()
    return -(weights / weights.sum(1, keepdim=True) * z.log_softmax(1)).sum()


def log_errors(z, y):
    rows = (z.argmax(1) != y).nonzero()[:, 0].tolist()
    return sum((F.cross_entropy(z[row][None], y[row][None]) for row in rows), torch.zeros(()))


def compute_calibration_error(z, y):
    confidences, classes = z.softmax(1).max(1)
    bins = [(confidences > low) & (confidences <= low + 0.5) for low in (0, 0.5)]
    return sum((confidences[rows].mean() - (classes == y)[rows].float().mean()).abs() for rows in bins if rows.any())


@pytest.mark.parametrize(
    "evaluate",
    [sum_over_samples, average_over_present_classes, smooth_with_gaussian, log_errors, compute_calibration_error],
)
def test_every_sample_keeps_its_label(evaluate):
    module = StepModule(make_mlp(4), compute_cross_entropy, lambda m, x, y: evaluate(m(x), y))
    assert_scores(module, (X, Y), module.eval()(X), Y)


def test_a_scale_that_is_applied_to_the_numerator_and_the_denominator_is_kept():
    def compute_loss(module, x, y):
        cosines, is_label = module(x), F.one_hot(y, 3).bool()
        numerator = 12 * (cosines[is_label] - 0.35)
        return -(numerator - (numerator.exp() + (12 * cosines[~is_label].view(-1, 2)).exp().sum(1)).log()).mean()

    module = StepModule(make_mlp(3, nn.Tanh()), compute_loss)
    assert_scores(module, (X, Y), 12 * module.eval()(X), Y)


def test_a_one_hot_row_of_zeros_is_no_label():
    is_labelled = X[:, 3] > 0
    module = StepModule(make_mlp(), lambda m, x, y: -(y * m(x).log_softmax(1)).sum())
    assert_scores(module, (X, F.one_hot(Y) * is_labelled[:, None]), module.eval()(X)[is_labelled], Y[is_labelled])


@pytest.mark.parametrize("chunk_length", [1, 3, 4])
def test_chunks_of_the_positions_are_joined(chunk_length):
    def compute_loss(module, x, y):
        chunks = zip(x.split(chunk_length, 1), y.split(chunk_length, 1), strict=True)
        return sum(F.cross_entropy(module(x).flatten(0, 1), y.flatten(), ignore_index=0) for x, y in chunks)

    x, y = call_seeded(lambda: (torch.randn(17, 8, 4), torch.randint(3, (17, 8))))
    module = StepModule(make_mlp(), compute_loss)
    assert assert_scores(module, (x, y), module.eval()(x)[y > 0], y[y > 0]).info.task == "tokens"


def test_the_labels_of_validation_stand_for_the_sparse_ones_of_training():
    module = StepModule(
        make_mlp(), compute_cross_entropy, lambda m, x, _, y: ((m(x).argmax(1) == 1) & (y == 1)).float().mean()
    )
    assert_scores(module, (X, Y.where(X[:, 3] > 0, -100), Y), module.eval()(X), Y)


def test_groups_that_validation_reads_are_not_taken_for_labels():
    module = StepModule(
        make_mlp(),
        compute_cross_entropy,
        lambda m, x, _, groups: ((m(x).argmax(1) == 1) & (groups == 1)).float().mean(),
    )
    assert_scores(module, (X, Y, torch.arange(17) % 3), module.eval()(X), Y)


def test_a_rare_attribute_is_not_taken_for_rare_labels():
    labels, attribute = (torch.arange(17) % 8 == 0).long(), (torch.arange(17) % 8 == 1).long()
    module = StepModule(make_mlp(), compute_cross_entropy, lambda m, x, _, group: (m(x).argmax(1) * group).sum())
    assert_scores(module, (X, labels, attribute), module.eval()(X), labels)


def test_a_loop_over_all_samples_may_follow_a_decision():
    def compute_loss(module, x, y):
        logits = module(x)
        assert not logits.isnan().any()
        return sum(F.cross_entropy(logits[row], y[row]) for row in range(len(y)))

    module = StepModule(make_mlp(), compute_loss)
    assert_scores(module, (X, Y), module.eval()(X), Y)


def test_overlapping_positions_are_separate_outputs():
    def compute_loss(module, x, y):
        logits = module(x).mT
        return F.cross_entropy(logits[..., :-1], y[:, 1:]) + 0.3 * F.cross_entropy(logits[..., :-2], y[:, 2:])

    x, y = call_seeded(lambda: (torch.randn(16, 6, 4), torch.randint(3, (16, 6))))
    module = StepModule(make_mlp(), compute_loss)
    summary = validate(module, make_loader(TensorDataset(x, y)))["val"].summary
    assert summary["dropout_off_nll"] == pytest.approx(F.cross_entropy(module.eval()(x)[:, :-1].mT, y[:, 1:]).item())


def test_a_log_rate_and_a_mean_from_one_head_are_separate_outputs():
    def compute_loss(module, x, y):
        output = module(x)
        return F.mse_loss(output[:, 0], y[:, 0]) + 0.5 * F.poisson_nll_loss(output[:, 1], y[:, 1])

    module, targets = StepModule(make_mlp(2), compute_loss), torch.stack([X[:, 0], Y], 1)
    outputs = validate(module, make_loader(TensorDataset(X, targets)))["val"].outputs.values()
    mean, log_rate = module.eval()(X).T
    expected = [F.mse_loss(mean, X[:, 0]).sqrt().item(), F.mse_loss(log_rate.exp(), Y.float()).sqrt().item()]
    assert [output.summary["dropout_off_rmse"] for output in outputs] == pytest.approx(expected, rel=1e-4)


def test_validation_may_keep_only_some_classes():
    classes = torch.tensor([1, 2, 5])
    module = StepModule(
        make_mlp(6), compute_cross_entropy, lambda m, x, _, y: (m(x)[:, classes].argmax(1) == y).float().mean()
    )
    assert_scores(module, (X, classes[Y], Y), module.eval()(X)[:, classes], Y)


def test_an_ensemble_that_is_validated_by_its_mean_is_one_output():
    def predict(module, x):
        return torch.stack([member(x) for member in module.net]).mean(0)

    module = StepModule(
        nn.ModuleList(make_mlp(seed=seed) for seed in range(3)),
        lambda m, x, y: sum(F.cross_entropy(member(x), y) for member in m.net),
        lambda m, x, y: (predict(m, x).argmax(1) == y).float().mean(),
    )
    assert_scores(module, (X, Y), predict(module.eval(), X), Y)


class LinkPredictor(nn.Module):
    def __init__(self):
        super().__init__()
        self.entities, self.relations, self.dropout = nn.Embedding(5, 4), nn.Embedding(5, 4), nn.Dropout()

    def forward(self, heads, relations):
        return self.dropout(self.entities(heads) * self.relations(relations)) @ self.entities.weight.T


def test_labels_may_be_a_column_of_the_only_input():
    triples = call_seeded(lambda: torch.randint(5, (17, 3)))
    module = StepModule(
        call_seeded(LinkPredictor),
        lambda m, triples: F.cross_entropy(m.net(triples[:, 0], triples[:, 1]), triples[:, 2]),
        lambda m, triples: m.net(triples[:, 0], triples[:, 1]).argsort(1).sum(),
    )
    assert_scores(module, (triples,), module.net.eval()(triples[:, 0], triples[:, 1]), triples[:, 2])


def assert_rmse(module, tensors, prediction, target):
    [result] = validate(module, make_loader(TensorDataset(*tensors)))["val"].outputs.values()
    assert result.summary["dropout_off_rmse"] == pytest.approx(F.mse_loss(prediction, target).sqrt().item(), rel=1e-4)
    return result


def test_chunks_of_a_regression_may_have_unequal_lengths():
    def compute_loss(module, x, y):
        return sum(F.l1_loss(module(x)[..., 0], y) for x, y in zip(x.chunk(3, 1), y.chunk(3, 1), strict=True))

    x, y = call_seeded(lambda: (torch.randn(17, 10, 4), torch.randn(17, 10)))
    module = StepModule(make_mlp(1), compute_loss)
    assert_rmse(module, (x, y), module.eval()(x)[..., 0], y)


def test_terms_with_complementary_masks_label_all_elements():
    def compute_loss(module, x, mask):
        output = module(x * mask)
        return 6 * F.l1_loss((1 - mask) * output, (1 - mask) * x) + F.l1_loss(mask * output, mask * x)

    mask = (X.flip(0) > 0).float()
    module = StepModule(make_mlp(4), compute_loss)
    assert_rmse(module, (X, mask), module.eval()(X * mask), X)


def test_the_variance_of_a_gaussian_crps_is_kept():
    def compute_loss(module, x, y):
        output = module(x)
        mean, deviation = output[:, 0], F.softplus(output[:, 1])
        z, normal = (y - mean) / deviation, torch.distributions.Normal(0, 1)
        return (deviation * (z * (2 * normal.cdf(z) - 1) + 2 * normal.log_prob(z).exp() - torch.pi**-0.5)).mean()

    module = StepModule(make_mlp(2), compute_loss)
    module.net[1].p = 1e-9
    result = assert_rmse(module, (X, X[:, 0]), module.eval()(X)[:, 0], X[:, 0])
    torch.testing.assert_close(result.aleatoric_variance, F.softplus(module(X)[:, 1]).square().detach())


def test_tiles_of_binary_masks_are_a_segmentation():
    def compute_loss(module, x, y):
        tiles = zip(x.chunk(2, 3), y.chunk(2, 3), strict=True)
        return sum(F.binary_cross_entropy_with_logits(module(x), y) for x, y in tiles)

    images = call_seeded(lambda: torch.randn(17, 3, 4, 6))
    module = StepModule(call_seeded(lambda: nn.Sequential(nn.Dropout(), nn.Conv2d(3, 1, 1))), compute_loss)
    masks = (images[:, :1] > 0).long()
    logits = F.pad(module.eval()(images), (0, 0, 0, 0, 1, 0))
    assert assert_scores(module, (images, masks.float()), logits, masks[:, 0]).info.task == "segmentation"


@pytest.mark.parametrize("reduce", [torch.median, torch.max, lambda errors: errors.quantile(0.9)])
def test_an_order_statistic_of_the_errors_is_no_mask(reduce):
    module = StepModule(make_mlp(1), lambda m, x, y: reduce((m(x)[:, 0] - y).abs()))
    assert_rmse(module, (X, X[:, 0]), module.eval()(X)[:, 0], X[:, 0])


def compute_binary_cross_entropy(module, x, y, *_):
    return F.binary_cross_entropy_with_logits(module(x)[:, 0], y)


def test_logits_that_lie_between_0_and_1_are_no_probabilities():
    module, labels = StepModule(make_mlp(1), compute_binary_cross_entropy), (Y > 0).long()
    nn.init.uniform_(module.net[2].weight, -0.01, 0.01)
    nn.init.constant_(module.net[2].bias, 0.3)
    assert (module.eval()(X) - 0.5).abs().max() < 0.5
    assert_scores(module, (X, labels.float()), F.pad(module(X), (1, 0)), labels)


def test_rounded_probabilities_are_compared_with_the_labels_of_validation():
    module = StepModule(
        make_mlp(1), compute_binary_cross_entropy, lambda m, x, _, y: (m(x)[:, 0].sigmoid().round() == y).float().mean()
    )
    labels = (Y > 0).long()
    assert_scores(module, (X, X[:, 3].sigmoid(), labels), F.pad(module.eval()(X), (1, 0)), labels)


def test_a_metric_of_coarser_classes_does_not_give_the_labels():
    def evaluate(module, x, y):
        groups = torch.tensor([1, 0, 1])
        return module.accuracy(groups[module(x).argmax(1)], groups[y])

    module = StepModule(make_mlp(), compute_cross_entropy, evaluate)
    module.accuracy = BinaryAccuracy()
    assert_scores(module, (X, Y), module.eval()(X), Y)


def test_a_threshold_on_a_similarity_makes_it_no_logit():
    module = StepModule(
        make_mlp(),
        lambda m, x, y: F.cosine_embedding_loss(m(x), m(x.flip(1)), y),
        lambda m, x, y: ((F.cosine_similarity(m(x), m(x.flip(1))) > 0.6) == (y > 0)).float().mean(),
    )
    with pytest.raises(MCDropoutError, match="no loss or metric"):
        validate(module, make_loader(TensorDataset(X, X[:, 0].sign())))


def test_a_mask_may_be_computed_from_binary_labels():
    def find_examined(clicks):
        return clicks.cumsum(1) - clicks == 0

    clicks = (X > 1).float()
    module = StepModule(
        make_mlp(4), lambda m, x, y: F.binary_cross_entropy_with_logits(m(x), y, find_examined(y).float())
    )
    mask = find_examined(clicks)
    assert_scores(module, (X, clicks), F.pad(module.eval()(X)[mask][:, None], (1, 0)), clicks[mask].long())


def test_several_columns_may_share_one_variance():
    def compute_loss(module, x, y):
        output = module(x)
        return ((output[:, :2] - y).square().sum(1) / output[:, 2].exp() + 2 * output[:, 2]).mean()

    module = StepModule(make_mlp(3), compute_loss)
    module.net[1].p = 1e-9
    result = assert_rmse(module, (X, X[:, :2]), module.eval()(X)[:, :2], X[:, :2])
    torch.testing.assert_close(result.aleatoric_variance, module(X)[:, 2].exp().detach())


class ScalingForecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = make_mlp(2)
        self.layers[1].p = 1e-9

    def forward(self, past):
        scale = past.std(1)
        output = self.layers(past / scale[:, None])
        return output[:, 0], output[:, 1].exp(), scale


def test_a_module_may_return_the_scale_of_its_inputs_for_a_likelihood():
    def compute_loss(module, x, y):
        mean, deviation, scale = module(x)
        return -torch.distributions.Normal(mean * scale, deviation * scale).log_prob(y).mean()

    module = StepModule(ScalingForecaster(), compute_loss)
    mean, deviation, scale = module.eval()(X)
    result = assert_rmse(module, (X, X[:, 0]), mean * scale, X[:, 0])
    torch.testing.assert_close(result.aleatoric_variance, (deviation * scale).square().detach())


@pytest.mark.parametrize(("class_weight", "task"), [(0.05, "regression"), (0.5, "multiclass")])
def test_classes_with_a_small_weight_are_not_the_primary_output(class_weight, task):
    def compute_loss(module, x, y):
        return class_weight * F.cross_entropy(module(x), y) + F.mse_loss(module.other(x[:, :1]), x[:, 1:2])

    assert validate(StepModule(make_mlp(), compute_loss))["val"].info.task == task


@pytest.mark.parametrize("block_width", [2, 3])
def test_blocks_of_labels_are_one_multilabel_output(block_width):
    def compute_loss(module, x, y):
        blocks = list(zip(module(x).split(block_width, 1), y.split(block_width, 1), strict=True))
        return sum(F.binary_cross_entropy_with_logits(*block, reduction="sum") for block in reversed(blocks))

    module, labels = StepModule(make_mlp(4), compute_loss), (X > 0).long()
    logits = F.pad(module.eval()(X).view(-1, 1), (1, 0))
    assert assert_scores(module, (X, labels.float()), logits, labels.flatten()).info.task == "multilabel"


def test_a_step_may_iterate_over_the_rows_of_a_shorter_last_batch():
    def evaluate(module, x, y):
        module.rows = [row.tolist() for row in module(x)]

    module = StepModule(make_mlp(), compute_cross_entropy, evaluate)
    assert_scores(module, (X[:14], Y[:14]), module.eval()(X[:14]), Y[:14])


@pytest.mark.parametrize("applies_softmax", [False, True])
def test_a_dice_loss_without_the_background_has_all_classes(applies_softmax):
    def compute_loss(module, x, y):
        probs = (module(x) if applies_softmax else module(x).softmax(1))[:, 1:]
        one_hot = F.one_hot(y, 3).movedim(-1, 1)[:, 1:]
        return 1 - (2 * (probs * one_hot).sum((2, 3)) / ((probs + one_hot).sum((2, 3)) + 1)).mean()

    x, y = call_seeded(lambda: (torch.randn(9, 2, 6, 6), torch.randint(3, (9, 6, 6))))
    net = call_seeded(lambda: torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Conv2d(2, 3, 1))).eval()
    module = StepModule(torch.nn.Sequential(net, torch.nn.Softmax(1)) if applies_softmax else net, compute_loss)
    assert assert_scores(module, (x, y), net(x), y).info.task == "segmentation"


@pytest.mark.parametrize("threshold", [0, 0.6, 1.2, 2.5])
def test_a_loss_may_keep_only_the_samples_above_a_threshold(threshold):
    def compute_loss(module, x, y):
        losses = F.cross_entropy(module(x), y, reduction="none")
        return losses[losses > threshold].sum()

    module = StepModule(make_mlp(), compute_loss)
    assert_scores(module, (X, Y), module.eval()(X), Y)


def test_columns_with_disjoint_masks_are_separate_outputs():
    def compute_loss(module, x, y, treatment):
        control, treated = module(x).unbind(1)
        return ((1 - treatment) * (control - y) ** 2).sum() + (treatment * (treated - y) ** 2).sum()

    module, is_treated = StepModule(make_mlp(2), compute_loss), torch.arange(17) % 2 == 1
    outputs = validate(module, make_loader(TensorDataset(X, X[:, 0], is_treated.float())))["val"].outputs.values()
    errors = module.eval()(X) - X[:, :1]
    expected = [
        errors[~is_treated, 0].square().mean().sqrt().item(),
        errors[is_treated, 1].square().mean().sqrt().item(),
    ]
    assert [output.summary["dropout_off_rmse"] for output in outputs] == pytest.approx(expected, rel=1e-4)


def test_a_model_that_gets_the_whole_batch_keeps_its_variance():
    class BatchModule(StepModule):
        def forward(self, x, y):
            mean, raw_variance = self.net(x).unbind(1)
            return mean, F.softplus(raw_variance)

    def compute_loss(module, x, y):
        mean, variance = module(x, y)
        return (variance.log() + (y - mean) ** 2 / variance).mean()

    module = BatchModule(make_mlp(2), compute_loss)
    result = validate(module, make_loader(TensorDataset(X, X[:, 0])))["val"]
    expected = F.softplus(sample_reference_passes(module.net, X)[..., 1]).mean(0)
    torch.testing.assert_close(result.aleatoric_variance, expected, check_dtype=False, rtol=1e-4, atol=1e-5)


def test_a_metric_may_take_two_texts():
    def evaluate(module, x, y):
        return F.cross_entropy(module(x), y) + module.word_error_rate("one text", "another text")

    module = StepModule(make_mlp(), evaluate)
    module.word_error_rate = WordErrorRate()
    assert_scores(module, (X, Y), module.eval()(X), Y)


def test_an_autoencoder_may_return_only_its_loss():
    class Autoencoder(StepModule):
        def forward(self, x):
            return F.mse_loss(self.net(x), x)

    module = Autoencoder(make_mlp(4), lambda m, x: m(x))
    result = validate(module, make_loader(TensorDataset(X)))["val"]
    assert result.summary["dropout_off_rmse"] == pytest.approx(module.eval()(X).sqrt().item(), rel=1e-5)
