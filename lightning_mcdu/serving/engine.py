"""Route a request to the traced graph if it fits, and to the sampler otherwise."""

import logging
from dataclasses import replace
from typing import override

import torch
from torch import nn

from lightning_mcdu import rng
from lightning_mcdu.batch_tree import get_tensors
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.scoring.settings import Settings
from lightning_mcdu.serving.arguments import Arguments
from lightning_mcdu.serving.internals import break_graph, is_fake
from lightning_mcdu.serving.passes import Passes, SampledPasses, are_close
from lightning_mcdu.serving.program import StackedProgram, build_program
from lightning_mcdu.serving.reading import OutputKey
from lightning_mcdu.serving.tracing import describe_trace_error

_log = logging.getLogger(__name__)


def is_being_exported(arguments: Arguments) -> bool:
    """Return whether ``torch.export`` passed ``arguments``. Its own flag is also set by other threads' exports."""
    return any(map(is_fake, get_tensors(arguments)))


class Engine(nn.Module):
    """Computes the passes of requests. Constructing it runs the sampler's trials, and traces the model on ``example``.

    The arguments are those of ``SampledPasses``.

    Attributes:
        task: The task, with its head detected.
        example_outputs: ``Passes.outputs`` of ``example``.
        stochastic_modules: The names of the modules whose noise is enabled.
        program: The traced graph, or ``None`` if the model cannot be traced.
    """

    def __init__(
        self, model: nn.Module, example: Arguments, settings: Settings, frozen: list[str] | None, output_key: OutputKey
    ) -> None:
        super().__init__()
        self.example = example
        self.program: StackedProgram | None = None
        with rng.LOCK, torch.inference_mode(False), torch.no_grad():
            sampled = SampledPasses(model, example, settings, frozen, output_key)
            self.example_outputs = sampled.run(example).outputs
            try:
                program = build_program(sampled, example)
            except Exception as error:
                _log.info("The model is served without a graph.", exc_info=True)
                self._fallback_reason = describe_trace_error(error, model)
            else:
                self.program = program
                self._fallback_reason = (
                    f"it was traced for other arguments ({program.spec.describe()}). Only the batch size may vary: pad "
                    "the inputs to one shape, and pass an example to `prepare`."
                )
        self.task = replace(settings.default_task, head=sampled.head)
        self.stochastic_modules = sorted({site.module for site in sampled.sampler.plan.supplied_sites})
        self._run_sampled = torch.compiler.disable(sampled.run)

    def may_be_stale(self, model: nn.Module) -> bool:
        """Return whether the weights may have changed. Without a graph this is true, since a sampler may cache some."""
        return self.program is None or not are_close(model, self(self.example).outputs, self.example_outputs)

    @override
    def forward(self, arguments: Arguments) -> Passes:
        """Return the passes of a request."""
        if self.program is not None and (tensors := self.program.spec.match_tensors(arguments)) is not None:
            passes: Passes = self.program(tensors)
            return passes
        if torch.compiler.is_dynamo_compiling():
            break_graph(f"The predictor cannot be compiled: {self._fallback_reason}")
        elif is_being_exported(arguments):
            raise MCDropoutError(f"The predictor cannot be exported: {self._fallback_reason}")
        passes = self._run_sampled(arguments)
        return passes
