"""Caching the prefix of a model: the outputs of the module calls that return before the first random draw.

They are recorded in a call with dropout off, such as the Trainer's validation step. The passes skip those module calls
and use the recorded outputs. An output that only other skipped calls read is not cached: a placeholder replaces it.
Placeholders also replace inputs that only skipped calls read, which saves a copy of the batch for each call.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lightning_mcdu.batch_tree import KeyPath, get_tensors, map_leaves, walk_tree
from lightning_mcdu.patching import wrap_forwards
from lightning_mcdu.sampling.discovery.graph import (
    BATCH_NODE,
    MODULE_OUTPUT,
    ModuleCall,
    Node,
    TraceGraph,
    find_ancestors,
)
from lightning_mcdu.sampling.discovery.tracer import Footprint
from lightning_mcdu.sampling.discovery.tracing import TraceTarget, compute_distance
from lightning_mcdu.sampling.internals import disable_function_modes, is_jit_tracing
from lightning_mcdu.sampling.placeholders import PlaceholderScope
from lightning_mcdu.sampling.source_code import has_custom_train_mode

# The outputs `[samples, ...]` by module, call index and path. An output that is not cached is `[samples, 0, ...]`.
PrefixActivationCache = dict[str, Tensor]
CallKey = tuple[str, int]  # the name of a module, and the index of the call among that module's calls


@dataclass(frozen=True)
class PrefixPlan:
    """The module calls that form the prefix."""

    structures: Mapping[CallKey, Any]  # the output of each skipped call, on the meta device
    call_counts: Mapping[str, int]  # the expected number of calls of each module; 0 for one that would draw
    outputs: Mapping[str, Tensor]  # the tensors of `structures`, by their keys in the cache
    live_keys: frozenset[str]  # the keys of the outputs that are cached
    aliased_keys: frozenset[str]  # those, and the keys of earlier outputs that share a storage with them
    reads_inputs: bool  # whether anything but the skipped calls reads the values of the batch
    tolerance: float = 0.0  # the relative distance that is allowed between two recordings of one sample
    footprint: Footprint = field(default_factory=Footprint)  # of a call that skips the prefix

    @property
    def nbytes(self) -> int:
        """The size of the cached outputs for the trial batch."""
        return sum(self.outputs[key].nbytes for key in self.live_keys)

    def get_variants(self) -> list[PrefixPlan]:
        """Return this plan, then plans that cache more outputs, in case the graph does not show a read.

        The graph attributes a read of a shared storage to the latest output in it, and misses reads by extensions.
        """
        key_sets = dict.fromkeys((self.live_keys, self.aliased_keys, frozenset(self.outputs)))
        variants = [replace(self, live_keys=keys, reads_inputs=True) for keys in key_sets]
        return variants if self.reads_inputs else [self, *variants]

    def are_caches_close(self, left: PrefixActivationCache, right: PrefixActivationCache) -> bool:
        """Return whether two recordings of the same samples are equal up to rounding."""
        return left.keys() == right.keys() and all(
            compute_distance(left[key], right[key]) <= self.tolerance * compute_distance(left[key], 0 * left[key])
            for key in self.live_keys
        )

    def is_complete(self, cache: PrefixActivationCache | None, size: int) -> bool:
        """Return whether ``cache`` has all outputs for a batch of ``size`` samples."""
        if not cache or cache.keys() != self.outputs.keys():
            return False
        return all(
            len(value) == size and value.ndim == self.outputs[key].ndim + (key not in self.live_keys)
            for key, value in cache.items()
        )


def find_prefix(
    adapter: TraceTarget, graph: TraceGraph, size: int, flags: frozenset[str], end: float
) -> PrefixPlan | None:
    """Select the outermost module calls that return before the first draw.

    Args:
        adapter: The model.
        graph: The graph of a pass, with its module calls.
        size: The number of samples in that pass.
        flags: The modules that were in train mode.
        end: The tick of ``ModuleCall.end`` before which the prefix must end.

    Returns:
        The plan, or ``None`` if no call of a module with parameters can be skipped.
    """
    # A module that drew nothing in the trial may draw for other samples. Torch's own layers have no such branch.
    for call in graph.calls:
        if call.name in flags and not call.draws_after and has_custom_train_mode(adapter.modules[call.name]):
            end = min(end, call.start)

    skipped_calls: dict[CallKey, ModuleCall] = {}
    call_counts: Counter[str] = Counter()
    last_skipped_tick = 0
    for call in graph.calls:
        if call.start < last_skipped_tick:
            continue
        if call.end < end and _has_row_per_sample(call, size):
            skipped_calls[call.name, call_counts[call.name]] = call
            last_skipped_tick = call.end
        call_counts[call.name] += 1
    if all(next(adapter.modules[name].parameters(), None) is None for name, _ in skipped_calls):
        return None

    outputs: dict[str, Tensor] = {}
    nodes: dict[str, Node] = {}
    for call_key, call in skipped_calls.items():
        outputs |= _flatten_output(call_key, call.structure)
        nodes |= {_format_key(call_key, path): node for path, node in call.outputs.items()}
    live_nodes = _find_live_nodes(graph, list(skipped_calls.values()))
    live_keys = frozenset(
        key for key, node in nodes.items() if node in live_nodes or not outputs[key].is_floating_point()
    )
    aliased_nodes = find_ancestors(live_nodes, lambda node: node.name == MODULE_OUTPUT)
    counted_modules = flags - {call.name for call in graph.calls} | {name for name, _ in skipped_calls}
    return PrefixPlan(
        structures={call_key: call.structure for call_key, call in skipped_calls.items()},
        call_counts={name: call_counts[name] for name in counted_modules},
        outputs=outputs,
        live_keys=live_keys,
        aliased_keys=live_keys.union(key for key, node in nodes.items() if node in aliased_nodes),
        reads_inputs=BATCH_NODE in aliased_nodes,
    )


def _has_row_per_sample(call: ModuleCall, size: int) -> bool:
    return call.structure is not None and all(leaf.shape[:1] == (size,) for leaf in get_tensors(call.structure))


def _find_live_nodes(graph: TraceGraph, skipped_calls: list[ModuleCall]) -> set[Node]:
    """Return the nodes that the model's output, or an operation that no placeholder supports, depends on."""
    skipped_nodes = {graph.nodes[index] for call in skipped_calls for index in call.nodes}
    prefix_end = skipped_calls[-1].nodes.stop
    readers = [
        node
        for node in graph.get_operations()
        if node not in skipped_nodes and (node.index >= prefix_end or node.is_in_place or not node.is_floating)
    ]
    return find_ancestors([*graph.outputs, *readers], lambda node: node not in skipped_nodes)


def _format_key(call_key: CallKey, path: KeyPath) -> str:
    name, call_index = call_key
    return f"{name} {call_index} {path}"


def _flatten_output(call_key: CallKey, output: Any) -> dict[str, Tensor]:
    return {_format_key(call_key, path): leaf for path, leaf, _ in walk_tree(output) if isinstance(leaf, Tensor)}


@contextmanager
def record_prefix(adapter: TraceTarget, plan: PrefixPlan) -> Iterator[PrefixActivationCache]:
    """Yield a cache that one call of the model fills. It is emptied if the module calls do not match ``plan``."""
    cache: PrefixActivationCache = {}
    call_counts: Counter[str] = Counter()
    is_inside_prefix_call = False

    def record_call(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_inside_prefix_call
        is_traced = torch.compiler.is_compiling() or is_jit_tracing()
        if is_traced or (is_inside_prefix_call and plan.call_counts[name]):
            return forward(*args, **kwargs)
        call_key = name, call_counts[name]
        call_counts[name] += 1
        if call_key not in plan.structures:
            return forward(*args, **kwargs)
        is_inside_prefix_call = True
        try:
            output = forward(*args, **kwargs)
        finally:
            is_inside_prefix_call = False
        with disable_function_modes():
            for key, leaf in _flatten_output(call_key, output).items():
                if not leaf.ndim or leaf.is_nested:
                    continue
                if key in plan.live_keys:
                    cache[key] = leaf.detach().clone()  # later layers may work in place
                else:
                    cache[key] = leaf.new_empty(len(leaf), 0, *leaf.shape[1:])
        return output

    with wrap_forwards({name: adapter.modules[name] for name in plan.call_counts}, record_call):
        yield cache
    if call_counts != Counter(plan.call_counts) or cache.keys() != plan.outputs.keys():
        cache.clear()


@contextmanager
def replay_prefix(
    adapter: TraceTarget,
    plan: PrefixPlan,
    cache: PrefixActivationCache,
    rows: range,
    copies: int,
    has_drawn: Callable[[], bool],
) -> Iterator[PlaceholderScope]:
    """Make one call of the model skip the prefix. Pass its output to ``reject_placeholders``.

    Args:
        adapter: The model.
        plan: The module calls to skip.
        cache: Their outputs for a whole batch.
        rows: The samples of that batch that the model is called on.
        copies: The number of consecutive copies of each sample in the call.
        has_drawn: Returns whether the call has drawn random numbers, after which the cache is invalid.
    """
    call_counts: Counter[str] = Counter()
    scope = PlaceholderScope(len(plan.structures))

    def load_output(key: str) -> Tensor:
        value = cache[key]
        if key not in plan.live_keys:
            nan = value.mean()  # unlike a constant, it depends on the batch in a trace
            return scope.create_placeholder(nan.expand(len(rows) * copies, *value.shape[2:]))
        value = value[rows.start : rows.stop]
        return value.clone() if copies == 1 else value.repeat_interleave(copies, 0)

    def replay_call(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call_key = name, call_counts[name]
        call_counts[name] += 1
        if call_key not in plan.structures:
            return forward(*args, **kwargs)
        if has_drawn():
            raise RuntimeError(f"The model drew random numbers before {name!r}, whose output was cached without them.")
        scope.pending_call_count -= 1
        with disable_function_modes():
            return map_leaves(
                plan.structures[call_key],
                lambda path, leaf: None if leaf is None else load_output(_format_key(call_key, path)),
            )

    with wrap_forwards({name: adapter.modules[name] for name, _ in plan.structures}, replay_call):
        yield scope
