"""Tracing one call of a model without side effects, and comparing the outputs of traces."""

import pickle
import random
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from lightning_mcdu.batch_tree import clone_batch, get_tensors
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.patching import wrap_forwards
from lightning_mcdu.sampling.discovery.augmentation import find_augmentation_draws
from lightning_mcdu.sampling.discovery.graph import TraceGraph
from lightning_mcdu.sampling.discovery.tracer import Tracer
from lightning_mcdu.sampling.heap import trim_heap
from lightning_mcdu.sampling.internals import get_buffers
from lightning_mcdu.sampling.noise.handlers import HANDLERS
from lightning_mcdu.sampling.noise.interception import Draw, Interceptor, NoiseConfig
from lightning_mcdu.sampling.noise.masks import Masks, Slots
from lightning_mcdu.sampling.state.modules import BASE_ATTRIBUTES, ModuleState
from lightning_mcdu.sampling.state.weights import WeightGuard

Attribute = tuple[str, str]  # the name of a module, and the name of one of its attributes

_NEUTRAL_UNIFORMS = (1 - 2**-8, 2**-8)  # one of them keeps every layer under LayerDrop, whichever way it compares
_MAX_CONTAINER_LENGTH = 256


class TraceTarget(Protocol):
    """The part of ``ModelAdapter`` that a trace uses."""

    model: nn.Module
    call: Callable[[Any], Any]
    device: torch.device
    modules: dict[str, nn.Module]
    names_by_id: dict[int, str]
    train_mode: frozenset[str]
    last_draws: list[Draw]

    def enable_noise(self, noise_config: NoiseConfig, seed: int, /, trial: bool) -> AbstractContextManager[ModuleState]:
        """Apply ``noise_config``, and restore the model and the generators on exit."""


@dataclass
class Trace:
    """The record of one call of a model."""

    output: Tensor
    draws: list[Draw]
    graph: TraceGraph
    tracer: Tracer
    buffers: list[Tensor]  # the model's buffers after the call
    is_stateful: bool  # whether it changed a buffer, a parameter, an attribute, or an object that a module holds
    host_state: bytes  # the state of Python's and NumPy's generators after the call
    uses_untraced_rng: bool  # whether it drew from those, or in an extension that bypasses the dispatcher
    is_approximate: bool  # whether a muted draw had no mean that leaves the output unchanged
    stored_tensors: dict[Attribute, list[Tensor]]  # the tensors that it assigned to attributes

    def get_structure(self) -> object:
        """Return a comparable summary of the operations, draws and side effects, without any tensor values."""
        sites = [draw.site for draw in self.draws]
        side_effects = self.is_stateful, self.tracer.guard.written, self.uses_untraced_rng
        return self.tracer.operations, self.tracer.half_precision, self.output.shape, sites, side_effects


def trace_call(
    adapter: TraceTarget,
    batch: Any,
    noise_config: NoiseConfig,
    supply: tuple[Masks, Slots] | None = None,
    attempt: int = 0,
    record_calls: bool = False,
) -> Trace:
    """Call the model on a copy of ``batch``, record the call, and undo its side effects.

    Args:
        adapter: The model and the function that calls it.
        batch: The argument of ``adapter.call``.
        noise_config: The noise to enable.
        supply: The source of random numbers. If ``None``, each draw is replaced by its mean.
        attempt: The seed. Its parity also selects which layers LayerDrop skips.
        record_calls: Whether the graph includes the module calls, which makes the trace slower.

    Raises:
        MCDropoutError: If the model creates a tensor that cannot be traced, or returns a nested tensor.
    """
    model = adapter.model
    active_config = replace(noise_config, flags=noise_config.flags | adapter.train_mode)
    interceptor = Interceptor(adapter.names_by_id, active_config, HANDLERS, supply)
    interceptor.neutral_uniform = _NEUTRAL_UNIFORMS[attempt % 2]
    adapter.last_draws = interceptor.draws
    with adapter.enable_noise(noise_config, attempt, trial=True) as state, warnings.catch_warnings(action="ignore"):
        snapshots = state.take_snapshots()
        initial_host_state = _get_host_state(state)
        initial_tensors = find_held_tensors(adapter.modules)
        batch = clone_batch(batch)
        graph = TraceGraph(model)
        guard = WeightGuard([*model.named_parameters(), *state.uncopied_tensors])
        tracer = Tracer(graph, interceptor, guard, adapter.device, partial(_get_host_state, state))
        interceptor.observer = tracer
        recorded_modules = adapter.modules if record_calls else {}
        try:
            with guard.restore_on_exit(), wrap_forwards(recorded_modules, tracer.record_call), interceptor, tracer:
                output = adapter.call(batch)
        except RuntimeError as error:
            if "new Tensor subclass" not in str(error):
                raise
            raise MCDropoutError(
                "The model creates a tensor subclass that torch cannot construct during a trace. Create it before the "
                "forward call, as in `__init__`, or replace an attention bias by a boolean mask or `is_causal=True`. "
                f"Torch reports: {error}"
            ) from error
        finally:
            for draw in find_augmentation_draws(graph):
                draw.is_augmentation = True
        graph.outputs = [graph.get_node(tensor) for tensor in get_tensors(output)]
        guard.written |= state.find_written_tensors()
        is_stateful = bool(guard.written or noise_config.cleared) or any(each.has_changed() for each in snapshots)
        host_state = _get_host_state(state)
        if tracer.has_untraced_draws():
            host_state += b"extension"
        trace = Trace(
            output,
            interceptor.draws,
            graph,
            tracer,
            buffers=list(model.buffers()),
            is_stateful=is_stateful,
            host_state=host_state,
            uses_untraced_rng=host_state != initial_host_state,
            is_approximate=interceptor.is_approximate,
            stored_tensors=_find_stored_tensors(adapter.modules, initial_tensors) if is_stateful else {},
        )
    trim_heap(max(tracer.footprint.largest))
    if any(tensor.is_nested for tensor in get_tensors(output)):
        raise MCDropoutError("The prediction is a nested tensor. Return it padded, with `to_padded_tensor`.")
    return trace


def find_held_tensors(modules: Mapping[str, nn.Module]) -> dict[Attribute, list[Tensor]]:
    """Return the buffers of ``modules``, and the tensors in their attributes or in containers of those."""
    tensors = {}
    for name, module in modules.items():
        attributes = [item for item in vars(module).items() if item[0] not in BASE_ATTRIBUTES]
        for key, value in (*attributes, *get_buffers(module).items()):
            if type(value) is Tensor:
                tensors[name, key] = [value]
            elif isinstance(value, (dict, list, tuple)) and len(value) <= _MAX_CONTAINER_LENGTH:
                items = dict.values(value) if isinstance(value, dict) else value
                tensors[name, key] = [item for item in items if type(item) is Tensor]
    return {attribute: values for attribute, values in tensors.items() if values}


def _find_stored_tensors(
    modules: Mapping[str, nn.Module], initial_tensors: dict[Attribute, list[Tensor]]
) -> dict[Attribute, list[Tensor]]:
    return {
        attribute: tensors
        for attribute, tensors in find_held_tensors(modules).items()
        if list(map(id, tensors)) != list(map(id, initial_tensors.get(attribute, ())))
    }


def _get_host_state(state: ModuleState) -> bytes:
    generators = [each for each in state.generators if not isinstance(each, torch.Generator | random.SystemRandom)]
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False), generators))


def compute_distance(left: Tensor, right: Tensor) -> float:
    """Return the root mean square difference, or infinity if the shapes or the non-finite positions differ."""
    left, right = to_real_float(left), to_real_float(right)
    if left.shape != right.shape or not torch.equal(left.isfinite(), right.isfinite()):
        return float("inf")
    difference = left.clamp(-1e6, 1e6) - right.clamp(-1e6, 1e6)  # masked logits use huge values for minus infinity
    return float(difference.nan_to_num().square().mean().sqrt())


def get_rounding_tolerance(trace: Trace) -> float:
    """Return the largest ``compute_distance`` from ``trace.output`` that the rounding of other kernels explains."""
    output = to_real_float(trace.output)
    relative_tolerance = 2e-5 if output.is_cpu else 2e-3  # GPUs convolve with ten bits of mantissa
    if trace.tracer.half_precision:
        relative_tolerance = 3e-2
    magnitude = float(output.where(output.abs() < 1e3, 0).square().mean().sqrt())
    return relative_tolerance * (magnitude or float(output.nan_to_num(0, 0, 0).std()))


def to_real_float(tensor: Tensor) -> Tensor:
    """Return a plain float32 tensor. The two parts of a complex number go on a new last axis."""
    plain = tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)
    return (torch.view_as_real(plain.resolve_conj()) if plain.is_complex() else plain).float()
