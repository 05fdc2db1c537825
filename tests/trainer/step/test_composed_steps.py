"""Steps that are composed at random, each compared with a plain loop of passes."""

import random
from dataclasses import dataclass

import lightning as L
import pytest
import torch
from tiny_runs import call_seeded, make_callback, make_trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

SAMPLE_COUNT, POSITION_COUNT, OUTPUT_COUNT = 23, 5, 3
CLASS_ORDER = torch.tensor([2, 0, 1])

PREPROCESSING = {
    "none": lambda x: x,
    "standardised": lambda x: (x - 0.5) / 2,
    "in place": lambda x: x.mul_(0.5),
    "reshaped": lambda x: x.flatten(1).view(len(x), *x.shape[1:]).clamp(-2, 2),
    "through NumPy": lambda x: torch.from_numpy(x.numpy() * 0.5),
}
HEADS = {
    "forward": lambda module, x: module(x),
    "submodules": lambda module, x: module.head(module.body(x)),
    "temperature": lambda module, x: module(x) / 0.5,
    "cosine": lambda module, x: 4 * F.normalize(module.body(x), dim=-1) @ F.normalize(module.head.weight).T,
    "residual": lambda module, x: module(x) + x[..., :OUTPUT_COUNT],
    "two views": lambda module, x: (module(x) + module(x.flip(-1))) / 2,
}


def compute_focal_losses(z, y):
    log_probs = z.log_softmax(-1).gather(-1, y[..., None])[..., 0]
    return -((1 - log_probs.exp()) ** 2) * log_probs


# Each gives a loss for each label.
LOSSES = {
    "softmax": {
        "cross_entropy": lambda z, y: F.cross_entropy(z.movedim(-1, 1), y, reduction="none"),
        "flat": lambda z, y: F.cross_entropy(z.reshape(-1, OUTPUT_COUNT), y.flatten(), reduction="none").view(y.shape),
        "logsumexp": lambda z, y: z.logsumexp(-1) - z.gather(-1, y[..., None])[..., 0],
        "smoothed": lambda z, y: -((0.9 * F.one_hot(y, OUTPUT_COUNT) + 0.1 / 3) * z.log_softmax(-1)).sum(-1),
        "logarithm": lambda z, y: -(F.one_hot(y, OUTPUT_COUNT) * (z.softmax(-1) + 1e-9).log()).sum(-1),
        "focal": compute_focal_losses,
    },
    "sigmoid": {
        "with logits": lambda z, y: F.binary_cross_entropy_with_logits(z, y, reduction="none"),
        "of probabilities": lambda z, y: F.binary_cross_entropy(z.sigmoid(), y, reduction="none"),
        "written out": lambda z, y: -y * z.sigmoid().log() - (1 - y) * (1 - z.sigmoid()).log(),
        "signed": lambda z, y: F.softplus(-(2 * y - 1) * z),
        "smoothed": lambda z, y: F.binary_cross_entropy_with_logits(z, 0.9 * y + 0.05, reduction="none"),
    },
    "regression": {
        "mse_loss": lambda z, y: F.mse_loss(z, y, reduction="none"),
        "absolute": lambda z, y: (y - z).abs(),
        "huber_loss": lambda z, y: F.huber_loss(z, y, reduction="none"),
        "relative": lambda z, y: ((z - y) / (y.abs() + 1)) ** 2,
    },
}
# Each is a pair: how the dataset stores a label, and how the step decodes it.
CODINGS = {
    "softmax": {
        "plain": (lambda y: y, lambda y: y),
        "from 1": (lambda y: y + 1, lambda y: y - 1),
        "remapped": (lambda y: CLASS_ORDER.argsort()[y], lambda y: CLASS_ORDER[y]),
        "one-hot": (lambda y: F.one_hot(y, OUTPUT_COUNT), lambda y: y.argmax(-1)),
    },
    "sigmoid": {
        "plain": (lambda y: y, lambda y: y),
        "boolean": (lambda y: y.bool(), lambda y: y.float()),
        "inverted": (lambda y: 1 - y, lambda y: 1 - y),
    },
    "regression": {"plain": (lambda y: y, lambda y: y), "rescaled": (lambda y: 10 * y + 3, lambda y: (y - 3) / 10)},
}
REDUCTIONS = {
    "unmasked": lambda loss, z, y, mask: loss(z, y).mean(),
    "chunks": lambda loss, z, y, mask: sum(loss(*pair).sum() for pair in zip(z.split(3), y.split(3), strict=True)),
    "product": lambda loss, z, y, mask: (0.5 * loss(z, y) * mask.float()).sum() / mask.sum(),
    "where": lambda loss, z, y, mask: torch.where(mask, loss(z, y), 0).sum(),
    "masked_fill": lambda loss, z, y, mask: loss(z, y).masked_fill(~mask, 0).sum(),
    "selected losses": lambda loss, z, y, mask: loss(z, y)[mask].mean(),
    "selected inputs": lambda loss, z, y, mask: loss(z[mask], y[mask]).mean(),
}


@dataclass
class Recipe:
    family: str
    has_positions: bool
    preprocessing: str
    head: str
    loss: str
    coding: str
    reduction: str
    only_collects: bool


def draw_recipe(seed):
    choose = random.Random(seed).choice
    family = choose(list(LOSSES))
    parts = (PREPROCESSING, HEADS, LOSSES[family], CODINGS[family], REDUCTIONS)
    has_positions = family != "sigmoid" and choose([False, True])
    recipe = Recipe(family, has_positions, *(choose(list(part)) for part in parts), choose([False, False, True]))
    recipe.only_collects &= recipe.head != "two views"
    return recipe


class ComposedModule(L.LightningModule):
    def __init__(self, recipe):
        super().__init__()
        self.recipe = recipe
        self.body = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Dropout(0.3))
        self.head = nn.Linear(32, OUTPUT_COUNT)
        self.collected = []

    def forward(self, x):
        return self.head(self.body(x))

    def predict(self, x):
        return HEADS[self.recipe.head](self, PREPROCESSING[self.recipe.preprocessing](x))

    def training_step(self, batch):
        recipe, (x, y, mask) = self.recipe, batch
        target = CODINGS[recipe.family][recipe.coding][1](y)
        return REDUCTIONS[recipe.reduction](LOSSES[recipe.family][recipe.loss], self.predict(x), target, mask)

    def validation_step(self, batch):
        self.collected.append(self.predict(batch[0]) if self.recipe.only_collects else self.training_step(batch))


def make_data(recipe):
    rows = (SAMPLE_COUNT, POSITION_COUNT) if recipe.has_positions else (SAMPLE_COUNT,)
    targets = {
        "softmax": torch.randint(OUTPUT_COUNT, rows),
        "sigmoid": torch.randint(2, (*rows, OUTPUT_COUNT)).float(),
        "regression": torch.randn(*rows, OUTPUT_COUNT),
    }
    target = targets[recipe.family]
    is_masked = recipe.reduction not in ("unmasked", "chunks")
    return 2 * torch.randn(*rows, 4), target, torch.rand(target.shape) > 0.3 * is_masked


def compute_epistemic_scores(family, passes):
    """Return the score of each element, for `passes` of shape `[passes, ..., outputs]`."""
    if family == "regression":
        return passes.var(0)
    probs = (passes if family == "softmax" else torch.stack([0 * passes, passes], -1)).softmax(-1)
    return torch.special.entr(probs.mean(0)).sum(-1) - torch.special.entr(probs).sum(-1).mean(0)


@pytest.mark.parametrize("seed", range(60))
def test_a_composed_step_is_scored_as_a_loop_scores_it(seed):
    recipe = draw_recipe(seed)
    module = call_seeded(lambda: ComposedModule(recipe), seed)
    x, target, mask = call_seeded(lambda: make_data(recipe), seed)
    data = TensorDataset(x, CODINGS[recipe.family][recipe.coding][0](target), mask)
    callback = make_callback(64, pool=x, acquisition="bald")
    make_trainer(callback).validate(module, DataLoader(data, 8), verbose=False)
    summary, pool = callback.results["val"].summary, callback.results["pool"]
    assert len(module.collected) == 3, recipe

    with torch.no_grad():
        plain = module.eval().predict(x.clone())[mask]
        passes = call_seeded(lambda: torch.stack([module.train().predict(x.clone()) for _ in range(200)]))
    if recipe.family == "regression":
        assert summary["dropout_off_rmse"] == pytest.approx(F.mse_loss(plain, target[mask]).sqrt().item(), rel=1e-4), (
            recipe
        )
    else:
        loss = F.cross_entropy if recipe.family == "softmax" else F.binary_cross_entropy_with_logits
        assert summary["num_correct"] + summary["num_incorrect"] == mask.sum(), recipe
        assert summary["dropout_off_nll"] == pytest.approx(loss(plain, target[mask]).item(), rel=1e-3), recipe
    expected = compute_epistemic_scores(recipe.family, passes).reshape(SAMPLE_COUNT, -1).mean(1)
    assert pool.epistemic.mean().item() == pytest.approx(expected.mean().item(), rel=0.15), recipe
