"""The state that the callback keeps across calls of the Trainer, and saves in checkpoints."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.record import RunInfo
from lightning_mcdu.result import UncertaintyResult
from lightning_mcdu.scoring.reference_holder import ReferenceHolder
from lightning_mcdu.trainer.pools import PoolFinder
from lightning_mcdu.trainer.step.references import Reference

STATE_VERSION = 2  # version 1 has no "reference"


class CallbackState:
    """What one ``fit`` leaves for later calls of the Trainer.

    Attributes:
        pool_finder: Finds the pool, and keeps its labels.
        results: The latest result of each dataset, by name.
        reference_holder: Has the latest validation's reference for ``novelty`` and ``error_prob``.
        frozen_modules: The names of the modules that were in eval mode in training, or ``None`` if unknown.
        latest_info: The ``info`` of the latest validation or test.
        has_trained: Whether a training step has run.
        step_reference: The outputs that the latest validation or test verified, which ``predict`` scores too.
    """

    def __init__(self, pool_finder: PoolFinder, results: dict[str, UncertaintyResult]) -> None:
        self.pool_finder = pool_finder
        self.results = results
        self.reference_holder = ReferenceHolder()
        self.frozen_modules: list[str] | None = None
        self.latest_info: RunInfo | None = None
        self.has_trained = False
        self.step_reference: Reference | None = None
        self._module: weakref.ref[nn.Module] | None = None

    def attach(self, module: nn.Module) -> None:
        """Bind the state to ``module``, and discard the mode flags and the step reference of any other module."""
        if self._module is not None and self._module() is not module:
            self.frozen_modules = None
            self.step_reference = None
        self._module = weakref.ref(module)

    def set_step_reference(self, reference: Reference) -> None:
        """Record the outputs that a step was verified to evaluate."""
        self.step_reference = reference

    def record_results(self, results: Sequence[UncertaintyResult]) -> None:
        """Store the results of one evaluation."""
        self.results.update((str(result.info.name), result) for result in results)
        infos = (result.info for result in results if result.info.role in ("val", "test"))
        self.latest_info = next(infos, self.latest_info)

    def state_dict(self) -> dict[str, Any]:
        """Return the part of the state that a checkpoint holds."""
        return {
            "format_version": STATE_VERSION,
            "frozen": self.frozen_modules,
            "pool": self.pool_finder.state_dict(),
            "reference": self.reference_holder.state_dict(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the result of ``state_dict``."""
        if state_dict["format_version"] > STATE_VERSION:
            raise MCDropoutError("This checkpoint was written by a newer lightning_mcdu. Upgrade the package.")
        self.frozen_modules = state_dict["frozen"]
        self.pool_finder.load_state_dict(state_dict["pool"])
        self.reference_holder.load_state_dict(state_dict.get("reference"))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_module": None, "step_reference": None}
