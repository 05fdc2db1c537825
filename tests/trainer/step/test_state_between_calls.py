"""Dropout noise reaches the prediction also by way of attributes, containers and hooks."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from user_step_reference import Expected, UserModule, assert_scored_correctly, draw_label, make_mlp


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.state, self.history = make_mlp(6, 4), 0.0, []

    def forward(self, x):
        self.state = 0.5 * self.state + self.net(x)
        return self.state.tanh()


class InPlaceCell(Cell):
    def forward(self, x):
        self.state += self.net(x)
        return self.state.tanh()


class ListCell(Cell):
    def forward(self, x):
        self.history.append(self.net(x))
        return sum(self.history)


class Reader(nn.Linear):
    def forward(self, x):
        return super().forward(x) + 3 * self.memory


class ResetBeforeLoop(UserModule):
    input_fields = (0,)
    cell_class = Cell

    def __init__(self):
        super().__init__()
        self.cell, self.head = self.cell_class(), nn.Linear(4, 4)

    def make_sample(self):
        return torch.randn(6), draw_label(4)

    def compute_logits(self, x):
        self.cell.state, self.cell.history = 0.0, []
        return self.head(sum(self.cell(x.roll(shift, 1)) for shift in range(3)))

    def compute_loss(self, batch):
        return F.cross_entropy(self.compute_logits(batch[0]), batch[1])

    def predict_step(self, batch, batch_idx):
        return self.compute_logits(batch[0])

    def compute_expected(self, batch):
        return [Expected("multiclass", self.compute_logits(batch[0]), batch[1])]


class ChangedInPlace(ResetBeforeLoop):
    cell_class = InPlaceCell


class FilledList(ResetBeforeLoop):
    cell_class = ListCell


class ListResetAfterLoop(FilledList):
    def compute_logits(self, x):
        logits = self.head(sum(self.cell(x.roll(shift, 1)) for shift in range(3)))
        self.cell.history = []
        return logits


class ConstantInput(ResetBeforeLoop):
    def compute_logits(self, x):
        self.cell.state = 0.0
        return self.head(sum(self.cell(x) for _ in range(4)))


class DetachedState(ResetBeforeLoop):
    def compute_logits(self, x):
        self.cell.state, outputs = 0.0, []
        for shift in range(3):
            outputs.append(self.cell(x.roll(shift, 1)))
            self.cell.state = self.cell.state.detach()
        return self.head(sum(outputs))


class OutputInAttribute(ResetBeforeLoop):
    def __init__(self):
        super().__init__()
        self.head = Reader(6, 4)

    def compute_logits(self, x):
        self.head.memory = self.cell.net(x)
        return self.head(x)


class HookedFeatures(ResetBeforeLoop):
    def __init__(self):
        super().__init__()
        self.features = {}
        self.cell.net.register_forward_hook(lambda _, args, output: self.features.update(last=2 * output))

    def forward(self, x):
        self.cell.net(x)
        return self.head(self.features["last"])

    def compute_logits(self, x):
        return self(x)


@pytest.mark.parametrize(
    "module_class",
    [
        ResetBeforeLoop,
        ChangedInPlace,
        FilledList,
        ListResetAfterLoop,
        ConstantInput,
        DetachedState,
        OutputInAttribute,
        HookedFeatures,
    ],
)
def test_the_scores_equal_those_of_a_loop(module_class):
    assert_scored_correctly(module_class)
