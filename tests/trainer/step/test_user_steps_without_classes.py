"""Steps without class labels: their outputs are embeddings, ranking scores, action values, policies or hazards."""

import pytest
import torch
import torch.nn.functional as F
from user_step_reference import UserModule, draw_label, fit_module, make_mlp, make_samples

from lightning_mcdu import MCDropoutError


class Encoder(UserModule):
    output_size = 4
    permitted_task = "regression"
    has_regression_target = False

    def __init__(self):
        super().__init__()
        self.net = make_mlp(6, self.output_size)

    def make_sample(self):
        return torch.randn(6), torch.randn(6), torch.randn(6)


class SimClr(Encoder):
    def compute_loss(self, batch):
        features = self(torch.cat(batch[:2]))
        similarity = F.cosine_similarity(features[:, None], features[None], dim=-1)
        diagonal = torch.eye(len(features), dtype=torch.bool)
        similarity = similarity.masked_fill(diagonal, -9e15) / 0.1
        return (-similarity[diagonal.roll(len(features) // 2, 0)] + similarity.logsumexp(-1)).mean()


class Clip(Encoder):
    def compute_loss(self, batch):
        logits = 10 * F.normalize(self(batch[0])) @ F.normalize(self(batch[1])).T
        labels = torch.arange(len(logits))
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


class Triplets(Encoder):
    def compute_loss(self, batch):
        anchor, positive, negative = (self(x) for x in batch)
        return F.relu((anchor - positive).pow(2).sum(1) - (anchor - negative).pow(2).sum(1) + 1).mean()


class SupervisedContrastive(Encoder):
    def make_sample(self):
        return torch.randn(6), draw_label(4)

    def compute_loss(self, batch):
        x, y = batch
        features = F.normalize(self(x))
        others = 1 - torch.eye(len(y))
        positives = (y[:, None] == y[None]) * others
        logits = features @ features.T / 0.1
        log_probs = logits - torch.log((logits.exp() * others).sum(1, keepdim=True) + 1e-8)
        return -((positives * log_probs).sum(1) / positives.sum(1).clamp(min=1)).mean()


class PairwiseRanking(Encoder):
    output_size = 1

    def compute_loss(self, batch):
        user, positive, negative = batch
        return -F.logsigmoid(self(user * positive) - self(user * negative)).mean()


class DeepQLearning(Encoder):
    has_regression_target = True

    def make_sample(self):
        return torch.randn(6), draw_label(4), torch.randn(()), draw_label(2).bool(), torch.randn(6)

    def compute_loss(self, batch):
        states, actions, rewards, dones, next_states = batch
        values = self(states).gather(1, actions.unsqueeze(-1)).squeeze(-1)
        with torch.no_grad():
            next_values = self(next_states).max(1)[0]
            next_values[dones] = 0.0
        return F.mse_loss(values, rewards + 0.99 * next_values)


class PolicyGradient(Encoder):
    permitted_task = "multiclass"  # the policy is a categorical distribution, but its actions are not labels

    def make_sample(self):
        return torch.randn(6), draw_label(4), torch.randn(())

    def compute_loss(self, batch):
        states, actions, advantages = batch
        policy = torch.distributions.Categorical(logits=self(states))
        return -(policy.log_prob(actions) * advantages).mean() - 0.01 * policy.entropy().mean()


class CoxSurvival(Encoder):
    output_size = 1

    def make_sample(self):
        return torch.randn(6), 10 * torch.rand(()), draw_label(2).float()

    def compute_loss(self, batch):
        x, durations, events = batch
        order = durations.argsort(descending=True)
        risk = self(x).view(-1)[order]
        return -((risk - risk.logcumsumexp(0)) * events[order]).sum() / (events.sum() + 1e-7)


class ExponentialSurvival(CoxSurvival):
    def compute_loss(self, batch):
        x, durations, events = batch
        log_hazard = self(x).squeeze(1)
        return (log_hazard.exp() * durations - events * log_hazard).mean()


class BarlowTwins(Encoder):
    def compute_loss(self, batch):
        first, second = (F.normalize(self(x), dim=0) for x in batch[:2])
        return (first.T @ second - torch.eye(4)).pow(2).sum()


@pytest.mark.parametrize(
    "module_class",
    [
        SimClr,
        Clip,
        Triplets,
        SupervisedContrastive,
        PairwiseRanking,
        DeepQLearning,
        PolicyGradient,
        CoxSurvival,
        ExponentialSurvival,
        BarlowTwins,
    ],
)
def test_step_is_refused_or_scored_without_false_labels(module_class):
    torch.manual_seed(0)
    module = module_class()
    try:
        _, callback = fit_module(module, make_samples(module))
    except MCDropoutError as error:
        refusal = str(error)
    else:
        refusal = None
    if refusal is not None:
        assert module.global_step == 0
        assert "forward_fn" in refusal
        return
    for result in callback.results["val"].outputs.values():
        assert result.info.task == module.permitted_task, result.info.watched
        assert "accuracy" not in result.summary, result.info.watched
        assert module.has_regression_target or "rmse" not in result.summary, result.info.watched


def test_refusal_names_a_failure_of_autograd(monkeypatch):
    def raise_error(*args, **kwargs):
        raise RuntimeError("forked")

    monkeypatch.setattr(torch.autograd, "grad", raise_error)
    module = Triplets()
    with pytest.raises(MCDropoutError, match=r"autograd fails.*forked.*forward_fn"):
        fit_module(module, make_samples(module))
