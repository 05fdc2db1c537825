"""The trials are repeated when the model has changed in a way that they could not see, and only then."""

import pytest
import torch
from sampling_tools import collect_passes, make_sampler
from torch import nn
from torch.nn import functional as F
from zoo import Custom

USES = {
    "sum": (lambda hidden, vector: hidden + vector, True),
    "in-place sum": (lambda hidden, vector: hidden.add_(vector), True),
    "sum after a cast": (lambda hidden, vector: hidden + vector.double(), True),
    "linear offset": (lambda hidden, vector: F.linear(hidden, torch.eye(6), vector), True),
    "norm offset": (lambda hidden, vector: F.layer_norm(hidden, (6,), None, vector), True),
    "product": (lambda hidden, vector: hidden * vector, False),
    "product after tanh": (lambda hidden, vector: hidden * vector.tanh(), False),
    "norm scale": (lambda hidden, vector: F.layer_norm(hidden, (6,), vector), False),
    "addcmul": (lambda hidden, vector: torch.addcmul(hidden, hidden.sin(), vector), False),
    "sum and product": (lambda hidden, vector: hidden * vector + vector, False),
}


@pytest.mark.parametrize("parameter_name", ["bias", "gamma"])
@pytest.mark.parametrize("use", USES)
def test_growth_of_a_zero_parameter_invalidates_the_plan_unless_it_is_an_offset(use, parameter_name):
    apply_parameter, is_offset = USES[use]

    def forward(self, x):
        return self.drop(x) + apply_parameter(self.drop(x), getattr(self, parameter_name))

    parameter = nn.Parameter(torch.zeros(6))
    model = Custom(forward, drop=nn.Dropout(), **{parameter_name: parameter})
    inputs = (torch.randn(5, 6),)
    first_plan = make_sampler(model, inputs).plan
    assert not parameter.any()
    parameter.data.fill_(0.5)
    assert (make_sampler(model, inputs).plan is first_plan) == is_offset


def test_plan_expires_when_the_number_of_scored_samples_has_grown():
    model = nn.Sequential(nn.Dropout(), nn.Linear(2, 2))
    inputs = (torch.randn(2**14, 2),)
    plans = []
    for _ in range(9):
        sampler = make_sampler(model, inputs, is_volatile=True)
        collect_passes(sampler, inputs, 2)
        plans.append(sampler.plan)
    assert [index for index in range(1, 9) if plans[index] is not plans[index - 1]] == [2, 8]


def test_change_in_eval_mode_only_is_detected_by_the_next_full_check():
    settings = {"returns_probs": False}

    def forward(self, x):
        return self.drop(x).softmax(1) if settings["returns_probs"] and not self.training else self.drop(x)

    model = Custom(forward, drop=nn.Dropout())
    inputs = (torch.randn(2**12, 2),)
    sampler = make_sampler(model, inputs, is_volatile=True)
    collect_passes(sampler, inputs, 2)
    settings["returns_probs"] = True
    assert sampler.get_output_origin() is None
    assert make_sampler(model, inputs, is_volatile=True).get_output_origin() == "probs"
