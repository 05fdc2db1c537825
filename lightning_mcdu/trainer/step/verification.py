"""Checking that a program, with dropout off, computes the predictions that the step did."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_mcdu.batch_tree import clone_batch
from lightning_mcdu.data.batches import FORWARD_FN_HINT
from lightning_mcdu.errors import MCDropoutError, describe_error
from lightning_mcdu.sampling.discovery.tracing import compute_distance
from lightning_mcdu.sampling.limits import is_out_of_memory
from lightning_mcdu.trainer.step.calling import Step
from lightning_mcdu.trainer.step.graph import StepGraph
from lightning_mcdu.trainer.step.hooks import ForwardHooks
from lightning_mcdu.trainer.step.program import OutputValues, Program, ProgramPlan
from lightning_mcdu.trainer.step.subgraph import take_sample

_log = logging.getLogger(__name__)

_MAX_COMPARED_ELEMENTS = 2**20
_FULL_TOLERANCE, _HALF_TOLERANCE = 5e-3, 5e-2  # relative; compiled code and fused kernels round differently


class _ComparedOutput(NamedTuple):
    shape: torch.Size
    elements: Tensor  # a subsample, if the output is large


def find_verified_plan(step: Step, graph: StepGraph, outputs: OutputValues, size: int) -> ProgramPlan:
    """Return the cheapest plan whose program reproduces ``outputs``.

    Raises:
        MCDropoutError: If none does.
    """
    expected = [_subsample_if_large(value.data) for values in outputs.values() for value in values]
    if any(each.shape.numel() > _MAX_COMPARED_ELEMENTS for each in expected):
        graph.release_predictions()  # so that the calls of the model need no more memory than the step did
    reason = "gives other values than in the step"
    for plan in _list_plans(step.hooks, graph, outputs, size):
        try:
            program = Program(step.module, graph, plan, outputs, size)
            if _reproduces_outputs(step, graph, plan, program, expected):
                return plan
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, MCDropoutError):
                raise
            reason = f"fails ({describe_error(error)})"
            _log.debug("A program %s.", reason)
    raise MCDropoutError(
        f"Calling the modules as `{step.name}` does {reason}, so the step changes them in a way that cannot be "
        f"recorded. {FORWARD_FN_HINT}, made as the step makes them."
    )


def _list_plans(hooks: ForwardHooks, graph: StepGraph, outputs: OutputValues, size: int) -> Iterator[ProgramPlan]:
    plan = ProgramPlan(graph, outputs, size, omits_labels=True)
    yield plan
    if plan.omitted_indices:
        yield (plan := ProgramPlan(graph, outputs, size, omits_labels=False))
    if hooks.activate_unseen():
        yield plan


def _reproduces_outputs(
    step: Step,
    graph: StepGraph,
    plan: ProgramPlan,
    program: Program,
    expected: list[_ComparedOutput],
) -> bool:
    results: list[_ComparedOutput] = []

    def run_program() -> None:
        inputs = clone_batch(plan.read_inputs(graph))
        with step.hooks.activate_on_read():
            outputs = program(inputs)
        results[:] = [_subsample_if_large(tensor) for tensors in outputs.values() for tensor in tensors]

    def is_close() -> bool:
        return all(map(_are_close, results, expected, strict=True))

    with step.hooks.track_copies():  # the isolated model holds copies of its tensors
        may_vary = any(step.run_isolated(run_program, runs_step=False)) or program.has_recorded_noise
    if is_close():
        return True
    if stateful := _find_modules_with_state(program) - step.parts.stateful:  # their calls may have read that
        step.parts.stateful |= stateful
        return _reproduces_outputs(step, graph, plan, program, expected)
    if may_vary:
        return not plan.omitted_indices
    # A trace takes torch's transformer layers off their fused kernels.
    step.run_isolated(run_program, is_traced=False, runs_step=False)
    return is_close()


def _find_modules_with_state(program: Program) -> set[nn.Module]:
    return {call.module for call in program.module_calls if call.attributes and call.attributes.get_values(True)}


def _subsample_if_large(tensor: Tensor) -> _ComparedOutput:
    is_large = tensor.numel() > _MAX_COMPARED_ELEMENTS
    return _ComparedOutput(tensor.shape, take_sample(tensor).clone() if is_large else tensor)


def _are_close(actual_output: _ComparedOutput, expected_output: _ComparedOutput) -> bool:
    if actual_output.shape != expected_output.shape:
        return False
    result, expected = actual_output.elements, expected_output.elements
    is_half = expected.dtype in (torch.float16, torch.bfloat16)
    magnitude = compute_distance(expected.nan_to_num(0, 0, 0), torch.zeros_like(expected))
    return compute_distance(result, expected) <= (_HALF_TOLERANCE if is_half else _FULL_TOLERANCE) * magnitude
