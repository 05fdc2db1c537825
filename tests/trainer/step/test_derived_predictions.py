"""Steps that slice, pool, rescale or average a model's outputs, against a loop in plain torch."""

import pytest
import torch
import torch.nn.functional as F
from tiny_runs import StepModule, call_seeded, make_loader, validate
from torch import nn
from user_step_reference import (
    Expected,
    UserModule,
    assert_matches_reference,
    assert_scored_correctly,
    compute_references,
    draw_label,
    fit_module,
    make_mlp,
    make_samples,
    to_two_logits,
)


class NestedRegions(UserModule):
    """Each channel has a loss of its own, against a region that is derived from one map of labels."""

    input_fields = (0,)
    channels = tuple(slice(channel, channel + 1) for channel in range(3))

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv3d(1, 8, 1), nn.Dropout(0.3), nn.Conv3d(8, 3, 1))

    def make_sample(self):
        return torch.randn(1, 2, 4, 4), torch.randint(4, (1, 2, 4, 4))

    def compute_loss(self, batch):
        logits = self(batch[0])
        parts = [logits[:, channel] for channel in self.channels]
        regions = [(batch[1] > level).float().view_as(parts[0]) for level in range(3)]
        return sum(map(F.binary_cross_entropy_with_logits, parts, regions, strict=True))

    def predict_step(self, batch):
        return self(batch[0])

    def compute_expected(self, batch):
        regions = torch.cat([batch[1] > level for level in range(3)], 1)
        return [Expected("multilabel", to_two_logits(self(batch[0])), regions.long())]


class NestedRegionsWithoutChannelAxis(NestedRegions):
    channels = (0, 1, 2)


class HorizonInTwoUnits(UserModule):
    def __init__(self):
        super().__init__()
        self.net = make_mlp(6, 6)

    def make_sample(self):
        return torch.randn(6), torch.randn(6)

    def compute_loss(self, batch):
        forecast, target = self(batch[0])[:, -3:], batch[1][:, -3:]
        return F.mse_loss(forecast, target) + 0.5 * F.l1_loss(3 * forecast + 2, 3 * target + 2)

    def compute_expected(self, batch):
        return [Expected("regression", self(batch[0])[:, -3:], batch[1][:, -3:])]


class MissingTargetsUnderMask(UserModule):
    def __init__(self):
        super().__init__()
        self.net = make_mlp(6, 2)

    def make_sample(self):
        target = (2 + torch.randn(7, 2)).where(torch.rand(7, 2) < 0.8, torch.nan)
        return torch.randn(7, 6), target, torch.arange(7) < torch.randint(4, 8, ())

    def compute_loss(self, batch):
        x, target, mask = batch
        losses = F.l1_loss(self(x)[mask], target[mask], reduction="none")
        return losses[~losses.isnan()].mean()

    def compute_expected(self, batch):
        x, target, mask = batch
        return [Expected("regression", self(x), target, mask[..., None] & ~target.isnan())]


class PooledFrames(UserModule):
    """Training labels each frame with the class of its clip, and validation averages the frames."""

    input_fields = (0,)

    def __init__(self):
        super().__init__()
        self.net = make_mlp(6, 3)

    def make_sample(self):
        return torch.randn(3, 6), draw_label(3)

    def compute_loss(self, batch):
        return F.cross_entropy(self(batch[0]).flatten(0, 1), batch[1].repeat_interleave(3))

    def validation_step(self, batch, batch_idx):
        self.log("accuracy", (self(batch[0]).softmax(-1).mean(1).argmax(1) == batch[1]).float().mean())

    def predict_step(self, batch):
        return self(batch[0])

    def compute_expected(self, batch):
        return [Expected("multiclass", self(batch[0]).softmax(-1).mean(1).log(), batch[1])]


class PooledLogits(PooledFrames):
    def validation_step(self, batch, batch_idx):
        self.log("accuracy", (self(batch[0]).mean(1).argmax(1) == batch[1]).float().mean())

    def compute_expected(self, batch):
        return [Expected("multiclass", self(batch[0]).mean(1), batch[1])]


class RescaledRatings(UserModule):
    """`predict_step` has the units of validation. A vector from two inputs may be a loss, so `forward` is expanded."""

    input_fields = (0, 1)

    def __init__(self):
        super().__init__()
        self.net = make_mlp(6, 1)

    def make_sample(self):
        return torch.randn(3), torch.randn(3), 1 + 4 * torch.rand(())

    def forward(self, user, item):
        return self.net(torch.cat([user, item], 1))[:, 0].sigmoid()

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(*batch[:2]), (batch[2] - 1) / 4)

    def compute_loss(self, batch):
        return F.mse_loss(self.predict_step(batch), batch[2])

    def predict_step(self, batch):
        return 1 + 4 * self(*batch[:2])

    def compute_expected(self, batch):
        return [Expected("regression", self.predict_step(batch), batch[2])]


class AveragedViews(PooledFrames):
    """`predict_step` returns arrays, and computes the spread of the views after their mean."""

    def make_sample(self):
        return torch.randn(6), draw_label(3)

    def compute_loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def predict_views(self, x):
        return torch.stack([self(view).softmax(1) for view in (x, x.flip(1))])

    def validation_step(self, batch, batch_idx):
        self.log("accuracy", (self.predict_views(batch[0]).mean(0).argmax(1) == batch[1]).float().mean())

    def predict_step(self, batch):
        views = self.predict_views(batch[0])
        return views.mean(0).numpy(), views.std(0).numpy()

    def compute_expected(self, batch):
        return [Expected("multiclass", self.predict_views(batch[0]).mean(0).log(), batch[1])]


class StackedCrops(PooledFrames):
    """Validation averages the crops of one call."""

    def compute_loss(self, batch):
        return F.cross_entropy(self(batch[0][:, 0]), batch[1])

    def predict_step(self, batch):
        return self(batch[0].flatten(0, 1)).view(len(batch[0]), 3, -1).mean(1)

    def validation_step(self, batch, batch_idx):
        self.log("accuracy", (self.predict_step(batch).argmax(1) == batch[1]).float().mean())

    def compute_expected(self, batch):
        return [Expected("multiclass", self.predict_step(batch), batch[1])]


class StackedStages(UserModule):
    def __init__(self):
        super().__init__()
        self.net, self.refine = make_mlp(6, 3), make_mlp(3, 3)

    def make_sample(self):
        return torch.randn(6), draw_label(3)

    def forward(self, x):
        logits = self.net(x)
        return torch.stack([logits, self.refine(logits)])

    def compute_loss(self, batch):
        return sum(F.cross_entropy(logits, batch[1]) for logits in self(batch[0]))

    def compute_expected(self, batch):
        return [Expected("multiclass", self(batch[0])[-1], batch[1])]


class NewClassesInTraining(UserModule):
    def __init__(self):
        super().__init__()
        self.net = make_mlp(6, 5)

    def make_sample(self):
        return torch.randn(6), 2 + draw_label(3)

    def compute_loss(self, batch):
        return F.cross_entropy(self(batch[0])[:, 2:], batch[1] - 2)

    def validation_step(self, batch, batch_idx):
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def compute_expected(self, batch):
        return [Expected("multiclass", self(batch[0]), batch[1])]


class CensoredTargets(HorizonInTwoUnits):
    input_fields = (0,)

    def make_sample(self):
        return torch.randn(6), torch.randn(6), torch.rand(6) < 0.3

    def compute_loss(self, batch):
        x, target, is_upper_bound = batch
        prediction = self(x)
        return F.mse_loss(torch.where((prediction < target) & is_upper_bound, target, prediction), target)

    def predict_step(self, batch):
        return self(batch[0])

    def compute_expected(self, batch):
        return [Expected("regression", self(batch[0]), batch[1])]


class LoopOverSamples(HorizonInTwoUnits):
    def pool_rows(self, x):
        return torch.stack([row.topk(3).values.mean() for row in self(x)])

    def compute_loss(self, batch):
        return F.mse_loss(self.pool_rows(batch[0]), batch[1][:, 0])

    def compute_expected(self, batch):
        return [Expected("regression", self.pool_rows(batch[0]), batch[1][:, 0])]


def test_a_loop_over_the_samples_serves_a_pool_batch_of_another_size():
    module = call_seeded(LoopOverSamples)
    samples = call_seeded(lambda: make_samples(module))
    _, callback = fit_module(module, samples, pool=[sample[:1] for sample in samples])
    (reference,) = compute_references(module, samples)
    assert_matches_reference(callback.results["pool"], reference, module.tolerance, labelled=False)


class AdjustedTrainingLogits(NewClassesInTraining):
    def compute_loss(self, batch):
        return F.cross_entropy(self(batch[0]) + torch.tensor([9.0, 3, 1, 0, 0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("top_2", self(batch[0]).topk(2).indices.t().eq(batch[1]).float().sum())


class SparseColumns(UserModule):
    """The first batch has no label in the last column, and the last batch only one label."""

    def __init__(self):
        super().__init__()
        self.net = make_mlp(6, 3)
        self.sample_count = 0

    def make_sample(self):
        self.sample_count += 1
        is_labelled = torch.tensor([True, self.sample_count % 2 == 0, 8 < self.sample_count < 20])
        return torch.randn(6), torch.randint(2, (3,)).float().where(is_labelled, -1)

    def compute_loss(self, batch):
        loss = 0
        for logits, labels in zip(self(batch[0]).T, batch[1].T, strict=True):
            if (mask := labels >= 0).any():
                loss = loss + F.binary_cross_entropy_with_logits(logits[mask], labels[mask])
        return loss

    def compute_expected(self, batch):
        return [Expected("multilabel", to_two_logits(self(batch[0])), batch[1].long(), batch[1] >= 0)]


class SkippedLoss(UserModule):
    """A batch without labels for the second head skips its loss, as the last one does."""

    def __init__(self):
        super().__init__()
        self.net, self.other = make_mlp(6, 3), make_mlp(6, 4)
        self.sample_count = 0

    def make_sample(self):
        self.sample_count += 1
        return torch.randn(6), draw_label(3), draw_label(4) if self.sample_count % 2 == 0 else torch.tensor(-1)

    def compute_loss(self, batch):
        x, labels, other_labels = batch
        logits, other_logits, mask = self.net(x), self.other(x), other_labels >= 0
        loss = F.cross_entropy(logits, labels)
        return loss + 0.5 * F.cross_entropy(other_logits[mask], other_labels[mask]) if mask.any() else loss

    def compute_expected(self, batch):
        x, labels, other_labels = batch
        return [
            Expected("multiclass", self.net(x), labels),
            Expected("multiclass", self.other(x), other_labels, other_labels >= 0),
        ]


class PooledInsideForward(UserModule):
    """`forward` gets the labels too, so only the analysis of `training_step` looks into it."""

    input_fields = ("frames",)

    def __init__(self):
        super().__init__()
        self.net, self.logits = make_mlp(6, 4), []

    def make_sample(self):
        return {"frames": torch.randn(5, 6), "label": draw_label(4)}

    def forward(self, batch):
        return self.net(batch["frames"]).mean(1)

    def compute_loss(self, batch):
        return F.cross_entropy(self(batch), batch["label"])

    def validation_step(self, batch):
        self.logits.append(self(batch))

    def compute_expected(self, batch):
        return [Expected("multiclass", self(batch), batch["label"])]


class MeanOfSigmoids(UserModule):
    """Each member has a loss of its own, and validation thresholds their mean."""

    input_fields = (0,)

    def __init__(self):
        super().__init__()
        self.members, self.decisions = nn.ModuleList(make_mlp(6, 3) for _ in range(2)), []

    def make_sample(self):
        return torch.randn(6), torch.randint(2, (3,))

    def forward(self, x):
        return (self.members[0](x).sigmoid() + self.members[1](x).sigmoid()) / 2

    def compute_loss(self, batch):
        return sum(F.binary_cross_entropy_with_logits(member(batch[0]), batch[1].float()) for member in self.members)

    def validation_step(self, batch):
        self.decisions.append(self.predict_step(batch))

    def predict_step(self, batch):
        return self(batch[0]) > 0.5

    def compute_expected(self, batch):
        return [Expected("multilabel", to_two_logits(self(batch[0]).logit()), batch[1])]


class GeneratorWithCritic(UserModule):
    """The critic's label is one number from Python, expanded to the batch."""

    def __init__(self):
        super().__init__()
        self.net, self.critic = make_mlp(6, 3), nn.Linear(3, 1)

    def make_sample(self):
        return torch.randn(6), torch.randn(3)

    def compute_loss(self, batch):
        logits = self.critic(output := self(batch[0]))
        adversarial_loss = F.binary_cross_entropy_with_logits(logits, torch.tensor(1.0).expand_as(logits))
        return F.mse_loss(output, batch[1]) + adversarial_loss

    def compute_expected(self, batch):
        return [Expected("regression", self(batch[0]), batch[1])]


@pytest.mark.parametrize(
    "module_class",
    [
        NestedRegions,
        NestedRegionsWithoutChannelAxis,
        HorizonInTwoUnits,
        MissingTargetsUnderMask,
        PooledFrames,
        PooledLogits,
        RescaledRatings,
        AveragedViews,
        StackedCrops,
        StackedStages,
        NewClassesInTraining,
        CensoredTargets,
        AdjustedTrainingLogits,
        SparseColumns,
        SkippedLoss,
        PooledInsideForward,
        MeanOfSigmoids,
        GeneratorWithCritic,
    ],
)
def test_the_step_s_prediction_is_scored(module_class):
    assert_scored_correctly(module_class)


class RefinedNet(nn.Module):
    def __init__(self, order):
        super().__init__()
        self.coarse, self.refine, self.order = make_mlp(4, 3), nn.Linear(3, 3), order

    def forward(self, x):
        coarse = self.coarse(x)
        return (2 * coarse, coarse + self.refine(coarse))[:: self.order]


@pytest.mark.parametrize("order", [1, -1])
def test_the_deepest_of_equally_weighted_outputs_is_primary(order):
    net, loader = call_seeded(lambda: RefinedNet(order)), make_loader()
    module = StepModule(net, lambda m, x, y: sum(F.cross_entropy(logits, y) for logits in m(x)))
    result = validate(module, loader)["val"]
    inputs, labels = loader.dataset.tensors
    expected = F.cross_entropy(net.eval()(inputs)[::order][1], labels)
    assert len(result.outputs) == 2
    assert result.summary["dropout_off_nll"] == pytest.approx(expected.item(), rel=1e-5)
