"""An executor is one class in the registry, and is used only if it reproduces the outputs of the loop."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from lightning_mcdu import estimate_uncertainty
from lightning_mcdu.sampling.executors import registry
from lightning_mcdu.sampling.executors.protocol import Executor


@dataclass(frozen=True)
class ReversedExecutor(Executor):
    """Runs the passes from the last to the first."""

    name = "reversed"

    def run(self, request):
        passes = [request.run_pass(position) for position in reversed(request.positions)]
        return [torch.stack(leaves).flip(0) for leaves in zip(*passes, strict=True)]


class MisorderedExecutor(ReversedExecutor):
    """Returns the passes in the wrong order."""

    name = "misordered"

    def run(self, request):
        return [leaf.flip(0) for leaf in super().run(request)]


class BiasedExecutor(ReversedExecutor):
    """Returns outputs that are 0.1% too large."""

    name = "biased"

    def run(self, request):
        return [1.001 * leaf for leaf in super().run(request)]


class TwoPassExecutor(ReversedExecutor):
    """Passes its verification, which has two passes, and raises for more."""

    name = "two passes"

    def run(self, request):
        if len(request.positions) > 2:
            raise NotImplementedError("more than two passes")
        return super().run(request)


def estimate_new_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Dropout(), nn.Linear(16, 3))
    return estimate_uncertainty(model, torch.randn(20, 6))


@pytest.mark.parametrize(
    ("executor_type", "expected_path", "expected_fallbacks"),
    [
        (ReversedExecutor, "reversed", ()),
        (MisorderedExecutor, "vectorised", ("misordered: it gave other numbers than the plain loop in a trial",)),
        (BiasedExecutor, "vectorised", ("biased: it gave other numbers than the plain loop in a trial",)),
        (TwoPassExecutor, "loop", ("two passes: NotImplementedError: more than two passes",)),
    ],
)
def test_registered_executor_is_used_only_if_it_matches_the_loop(
    executor_type, expected_path, expected_fallbacks, monkeypatch
):
    expected = estimate_new_model()
    monkeypatch.setattr(registry, "EXECUTORS", [executor_type, *registry.EXECUTORS])
    result = estimate_new_model()
    assert result.info.path == expected_path
    assert result.info.fallbacks == expected_fallbacks
    torch.testing.assert_close(result.bald, expected.bald)
