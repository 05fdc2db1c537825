"""Tabular and graph models as users write them, against a loop in plain torch."""

from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from sklearn.metrics import accuracy_score, f1_score
from torch import nn
from user_step_reference import Expected, UserModule, assert_scored_correctly, draw_label, make_mlp, to_two_logits


class Classifier(UserModule):
    def __init__(self):
        super().__init__()
        self.net = make_mlp(6, 3)

    def make_sample(self):
        return torch.randn(6), draw_label(3)

    def compute_loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def compute_expected(self, batch):
        return [Expected("multiclass", self.net(batch[0]), batch[1])]


class ScikitLearnMetric(Classifier):
    input_fields = (0,)

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.log("val_accuracy", accuracy_score(y.cpu().numpy(), self(x).cpu().numpy().argmax(axis=1)))


class CollectedOutputs(Classifier):
    def on_validation_epoch_start(self):
        self.predictions = []
        self.labels = []

    def validation_step(self, batch, batch_idx):
        self.predictions.extend(self(batch[0]).argmax(1).tolist())
        self.labels.extend(batch[1].tolist())

    def on_validation_epoch_end(self):
        assert len(self.labels) == (16 if self.trainer.sanity_checking else 25)
        self.log("val_f1", f1_score(self.labels, self.predictions, average="macro"))


class StarRatings(Classifier):
    def __init__(self):
        super().__init__()
        self.metrics = torchmetrics.MetricCollection(
            [torchmetrics.Accuracy("multiclass", num_classes=3), torchmetrics.F1Score("multiclass", num_classes=3)]
        )

    def make_sample(self):
        return torch.randn(6), draw_label(3).float() + 1

    def compute_loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1].long() - 1, weight=torch.tensor([0.2, 1.0, 3.0]))

    def validation_step(self, batch, batch_idx):
        self.log_dict(self.metrics(self(batch[0]).softmax(1), batch[1].long() - 1))

    def compute_expected(self, batch):
        return [Expected("multiclass", self.net(batch[0]), batch[1] - 1)]


class EmaContext(Classifier):
    input_fields = (0,)

    def __init__(self):
        super().__init__()
        self.shadow = [parameter.detach().clone() for parameter in self.parameters()]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        for average, parameter in zip(self.shadow, self.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.1)

    @contextmanager
    def use_average_weights(self):
        backup = [parameter.detach().clone() for parameter in self.parameters()]
        for parameter, average in zip(self.parameters(), self.shadow, strict=True):
            parameter.data.copy_(average)
        try:
            yield
        finally:
            for parameter, original in zip(self.parameters(), backup, strict=True):
                parameter.data.copy_(original)

    def validation_step(self, batch, batch_idx):
        with self.use_average_weights():
            self.log("val_loss", self.compute_loss(batch))

    def predict_step(self, batch, batch_idx):
        with self.use_average_weights():
            return self(batch[0])

    def compute_expected(self, batch):
        with self.use_average_weights():
            return super().compute_expected(batch)


class ManualAdversarialTraining(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        x, y = batch
        x = x.clone().requires_grad_()
        self.optimizers().zero_grad()
        self.manual_backward(F.cross_entropy(self(x), y))
        self.manual_backward(F.cross_entropy(self(x.detach() + 0.1 * x.grad.sign()), y))
        self.optimizers().step()

    def validation_step(self, batch, batch_idx):
        accuracy = torchmetrics.functional.accuracy(self(batch[0]), batch[1], task="multiclass", num_classes=3)
        self.log("val_accuracy", accuracy)


class HeadSelectedByAttribute(Classifier):
    input_fields = (0,)

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleDict({"pretext": nn.Linear(3, 3), "downstream": nn.Linear(3, 3)})
        self.active_head = "pretext"

    def forward(self, x):
        return self.heads[self.active_head](self.net(x))

    def classify_inputs(self, x):
        self.active_head = "downstream"
        logits = self(x)
        self.active_head = "pretext"
        return logits

    def compute_loss(self, batch):
        return F.cross_entropy(self.classify_inputs(batch[0]), batch[1])

    def predict_step(self, batch, batch_idx):
        return self.classify_inputs(batch[0])

    def compute_expected(self, batch):
        return [Expected("multiclass", self.heads["downstream"](self.net(batch[0])), batch[1])]


@dataclass
class GraphBatch:
    x: torch.Tensor
    edge_index: torch.Tensor
    graph_index: torch.Tensor
    y: torch.Tensor


class GraphClassifier(Classifier):
    @staticmethod
    def collate(samples):
        nodes, labels = zip(*samples, strict=True)
        graph_index = torch.repeat_interleave(torch.tensor([len(graph) for graph in nodes]))
        sources = (graph_index[:-1] == graph_index[1:]).nonzero()[:, 0]
        return GraphBatch(torch.cat(nodes), torch.stack([sources, sources + 1]), graph_index, torch.stack(labels))

    def make_sample(self):
        return torch.randn(int(torch.randint(2, 6, ())), 6), draw_label(3)

    def forward(self, data):
        hidden = self.net[:3](data.x)
        hidden = hidden.index_add(0, data.edge_index[1], hidden[data.edge_index[0]])
        pooled = hidden.new_zeros(int(data.graph_index.max()) + 1, 24).index_add_(0, data.graph_index, hidden)
        return F.log_softmax(self.net[3](pooled), dim=-1)

    def compute_loss(self, batch):
        return F.nll_loss(self(batch), batch.y)

    def compute_expected(self, batch):
        return [Expected("multiclass", self(batch), batch.y)]


class SqueezedBinary(UserModule):
    input_fields = (0,)

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(make_mlp(6, 1), nn.Sigmoid())

    def make_sample(self):
        return torch.randn(6), draw_label(2)

    def compute_loss(self, batch):
        return nn.BCELoss()(self(batch[0]).squeeze(), batch[1].float().squeeze())

    def predict_step(self, batch, batch_idx):
        return self(batch[0]).squeeze()

    def compute_expected(self, batch):
        return [Expected("binary", to_two_logits(self.net[0](batch[0])[:, 0]), batch[1])]


class NestedClickBatch(UserModule):
    input_fields = ("features",)

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 3)
        self.net = nn.Sequential(nn.BatchNorm1d(9), make_mlp(9, 1))

    def make_sample(self):
        features = {"dense": torch.randn(6), "city": draw_label(5)}
        return {"features": features, "labels": {"click": draw_label(2).float(), "weight": 0.5 + torch.rand(())}}

    def forward(self, features):
        return self.net(torch.cat([features["dense"], self.embedding(features["city"])], 1))[:, 0]

    def compute_loss(self, batch):
        labels = batch["labels"]
        smoothed = labels["click"] * 0.9 + 0.05
        return F.binary_cross_entropy_with_logits(self(batch["features"]), smoothed, weight=labels["weight"])

    def predict_step(self, batch, batch_idx):
        return self(batch["features"]).sigmoid()

    def compute_expected(self, batch):
        return [Expected("binary", to_two_logits(self(batch["features"])), batch["labels"]["click"])]


class LearnedTaskWeights(UserModule):
    input_fields = (0,)

    def __init__(self):
        super().__init__()
        self.net = make_mlp(6, 4)
        self.log_variances = nn.Parameter(torch.zeros(2))

    def make_sample(self):
        return torch.randn(6), draw_label(3), torch.randn(())

    def forward(self, x):
        output = self.net(x)
        return {"species": output[:, :3], "age": output[:, 3]}

    def compute_loss(self, batch):
        x, species, age = batch
        output = self(x)
        losses = torch.stack([F.cross_entropy(output["species"], species), 0.1 * F.l1_loss(output["age"], age)])
        return (torch.exp(-self.log_variances) * losses + self.log_variances).sum()

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def compute_expected(self, batch):
        output = self.net(batch[0])
        return [Expected("multiclass", output[:, :3], batch[1]), Expected("regression", output[:, 3], batch[2])]


class GaussianLogVariance(UserModule):
    input_fields = (0,)

    def __init__(self):
        super().__init__()
        self.net = make_mlp(6, 2)

    def make_sample(self):
        return torch.randn(6), 3 * torch.randn(1)

    def compute_loss(self, batch):
        mean, log_variance = self(batch[0]).chunk(2, dim=1)
        return (0.5 * torch.exp(-log_variance) * (batch[1] - mean) ** 2 + 0.5 * log_variance).mean()

    def predict_step(self, batch, batch_idx):
        mean, log_variance = self(batch[0]).chunk(2, dim=1)
        return mean, (0.5 * log_variance).exp()

    def compute_expected(self, batch):
        output = self.net(batch[0])
        return [Expected("regression", output[:, :1], batch[1], variance=output[:, 1:].exp())]


class NormalDistribution(GaussianLogVariance):
    input_fields = None

    def compute_loss(self, batch):
        output = self(batch[0])
        distribution = torch.distributions.Normal(output[:, :1], F.softplus(output[:, 1:]) + 1)
        return -distribution.log_prob(batch[1]).mean()

    def compute_expected(self, batch):
        output = self.net(batch[0])
        return [Expected("regression", output[:, :1], batch[1], variance=(F.softplus(output[:, 1:]) + 1) ** 2)]


class Quantiles(Classifier):
    def make_sample(self):
        return torch.randn(6), torch.randn(())

    def compute_loss(self, batch):
        predictions = self(batch[0])
        losses = []
        for index, quantile in enumerate((0.1, 0.5, 0.9)):
            errors = batch[1] - predictions[:, index]
            losses.append(torch.max((quantile - 1) * errors, quantile * errors).unsqueeze(1))
        return torch.cat(losses, dim=1).sum(1).mean()

    def compute_expected(self, batch):
        return [Expected("regression", self.net(batch[0])[:, 1], batch[1])]


class MissingAssays(Classifier):
    def make_sample(self):
        assays = torch.randn(3)
        assays[draw_label(3)] = torch.nan
        return torch.randn(6), assays

    def compute_loss(self, batch):
        x, y = batch
        return ((self(x) - torch.nan_to_num(y)) ** 2 * ~torch.isnan(y)).sum() / (~torch.isnan(y)).sum()

    def compute_expected(self, batch):
        return [Expected("regression", self.net(batch[0]), batch[1], batch[1].isfinite())]


class VariationalAutoencoder(UserModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(6, 4)
        self.decoder = make_mlp(2, 6)

    def make_sample(self):
        return torch.randn(6), draw_label(3)

    def compute_loss(self, batch):
        x, _ = batch
        mean, log_variance = self.encoder(x).chunk(2, 1)
        latent = mean + torch.randn_like(mean) * (0.5 * log_variance).exp() if self.training else mean
        divergence = -0.5 * torch.sum(1 + log_variance - mean.pow(2) - log_variance.exp())
        return F.mse_loss(self.decoder(latent), x, reduction="sum") + divergence

    def compute_expected(self, batch):
        return [Expected("regression", self.decoder(self.encoder(batch[0])[:, :2]), batch[0])]


@pytest.mark.parametrize(
    "module_class",
    [
        ScikitLearnMetric,
        CollectedOutputs,
        StarRatings,
        EmaContext,
        ManualAdversarialTraining,
        HeadSelectedByAttribute,
        GraphClassifier,
        SqueezedBinary,
        NestedClickBatch,
        LearnedTaskWeights,
        GaussianLogVariance,
        NormalDistribution,
        Quantiles,
        MissingAssays,
        VariationalAutoencoder,
    ],
)
def test_scores_match_reference(module_class):
    assert_scored_correctly(module_class)
