"""The executor for stochastic depth, which draws one number for each sample and block, and mostly keeps the block.

The model is called on the plain batch. At the input of each block that draws, rows are copied so that there is one for
each distinct history of masks. Before the first draw of any other kind, they are copied to one for each pass.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, override

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_mcdu.batch_tree import map_leaves, to_device
from lightning_mcdu.patching import wrap_forwards
from lightning_mcdu.sampling.discovery.graph import ModuleCall
from lightning_mcdu.sampling.executors.protocol import CallBudget, CallEstimate, Executor, ModelProfile, PassRequest
from lightning_mcdu.sampling.noise.masks import SiteKey, Slots
from lightning_mcdu.sampling.noise.thresholds import MaskThreshold
from lightning_mcdu.sampling.outputs import Leaves
from lightning_mcdu.sampling.prefix_cache import CallKey

_MAX_BLOCK_LEVELS = 2  # how many of the modules that enclose a draw are tried as its block


class RowDraw(NamedTuple):
    """A draw whose mask is shaped ``[samples, 1, ...]``."""

    key: SiteKey
    threshold: MaskThreshold
    ndim: int


@dataclass(frozen=True)
class BranchingExecutor(Executor):
    """Runs a pass only from the block where its masks first differ from those of the sample's other passes."""

    name = "branching"
    copies_rows = True
    shares_prefix = True

    blocks: Mapping[CallKey, tuple[RowDraw, ...]]  # in call order
    last_shared_call: CallKey | None  # its output is copied for each pass; None if no other draws follow
    first_block_start: int
    memory_ratio: float  # the largest tensor of a call, over that with all passes stacked

    @classmethod
    @override
    def propose(cls, profile: ModelProfile) -> Iterator[Executor]:
        calls = profile.calls
        row_draws = _find_leading_row_draws(profile)

        def get_call_key(call: ModuleCall) -> CallKey:
            return call.name, sum(other.name == call.name and other.start < call.start for other in calls)

        for level in range(_MAX_BLOCK_LEVELS):
            blocks = _find_blocks(profile, len(row_draws), level)
            if not blocks:
                return
            draws = {get_call_key(block): tuple(row_draws[block.draws_before : block.draws_after]) for block in blocks}
            draw_count = blocks[-1].draws_after
            latest_call = max((call for call in calls if call.draws_after == draw_count), key=lambda call: call.end)
            last_calls = dict.fromkeys((latest_call, blocks[-1])) if draw_count < len(profile.draws) else [None]
            for last_call in last_calls:
                memory_ratio = _estimate_memory_ratio(calls, blocks, row_draws, last_call)
                yield cls(draws, get_call_key(last_call) if last_call else None, blocks[0].start, memory_ratio)

    @override
    def run(self, request: PassRequest) -> Leaves:
        call = _BranchedCall(self, request)
        names = {call_key[0] for call_key in (*self.blocks, self.last_shared_call) if call_key}
        wrappers = wrap_forwards({name: request.runner.adapter.modules[name] for name in names}, call.branch_forward)
        return [call.gather_passes(leaf) for leaf in request.call_model(call.interceptor, context=wrappers)]

    @override
    def estimate_call(self, budget: CallBudget) -> CallEstimate:
        """Take up to the memory of a plain call on the batch, since more passes in a call share more rows."""
        row_bytes = max(budget.prefix_bytes, budget.suffix_bytes)
        bytes_per_pass = row_bytes * min(1.0, self.memory_ratio + 1 / budget.num_passes)
        max_bytes = max(budget.max_bytes, row_bytes * budget.batch_size)
        return CallEstimate(max_bytes / bytes_per_pass, row_bytes, bytes_per_pass)

    @override
    def get_prefix_end(self) -> float:
        return self.first_block_start

    @override
    def get_precomputed_sites(self) -> Collection[SiteKey]:
        return {draw.key for draws in self.blocks.values() for draw in draws}


def _find_leading_row_draws(profile: ModelProfile) -> list[RowDraw]:
    """Return the draws up to the first one that is not a mask with one value for each sample."""
    row_draws = []
    for draw in profile.draws:
        layout = profile.layouts.get(draw.key)
        if not (layout and layout.axis == 0 and math.prod(draw.shape[1:]) == 1 and draw.threshold):
            break
        row_draws.append(RowDraw(draw.key, draw.threshold, len(draw.shape)))
    return row_draws


def _find_blocks(profile: ModelProfile, max_draw_count: int, level: int) -> list[ModuleCall]:
    """Return consecutive calls of composite modules, ``level`` above the innermost, that contain the first draws."""
    modules = profile.adapter.modules
    composites = [call for call in profile.calls if next(modules[call.name].children(), None) is not None]
    blocks: list[ModuleCall] = []
    draw_count = 0
    while draw_count < max_draw_count:
        enclosing = [call for call in reversed(composites) if call.draws_before <= draw_count < call.draws_after]
        if len(enclosing) <= level or enclosing[level].draws_after > max_draw_count:
            break
        blocks = [*(block for block in blocks if block.end < enclosing[level].start), enclosing[level]]
        draw_count = blocks[-1].draws_after
    return blocks


def _estimate_memory_ratio(
    calls: list[ModuleCall], blocks: list[ModuleCall], draws: list[RowDraw], last_call: ModuleCall | None
) -> float:
    def estimate_branched_fraction(call: ModuleCall) -> float:
        """Bound the expected fraction of passes that have a row of their own when ``call`` returns."""
        if last_call and call.end >= last_call.end:
            return 1.0
        draw_count = max((block.draws_after for block in blocks if block.start < call.end), default=0)
        return 1 - math.prod(max(draw.threshold.number, 1 - draw.threshold.number) for draw in draws[:draw_count])

    max_output_bytes = max(call.output_bytes for call in calls)
    return max(call.output_bytes * estimate_branched_fraction(call) for call in calls) / max(1, max_output_bytes)


class _BranchedCall:
    """The state of one call of the model. Each array has an entry for each pair of a sample and a pass."""

    def __init__(self, executor: BranchingExecutor, request: PassRequest) -> None:
        self.interceptor = request.make_interceptor(Slots(request.keys, request.group, request.positions.start))
        self._executor = executor
        self._request = request
        self._shape = len(request.rows), len(request.positions)
        self._samples = np.arange(len(request.rows)).repeat(len(request.positions))
        self._keys = request.keys[self._samples]
        self._positions = np.tile(request.positions, len(request.rows))
        self._rows: NDArray[np.int64] = self._samples  # in the batch that the model currently sees
        self._slots = Slots(self._keys, request.group, torch.from_numpy(self._positions))
        self._call_counts: Counter[str] = Counter()
        self._expected_draws: list[tuple[SiteKey, MaskThreshold | None]] = []
        self._has_row_per_pass = False

    def branch_forward(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call ``forward``, copying the rows of a block's inputs, or of the last shared call's output."""
        call_key = name, self._call_counts[name]
        self._call_counts[name] += 1
        if call_key in self._executor.blocks and not self._has_row_per_pass:
            self._check_draws()
            args, kwargs = self._copy_rows((args, kwargs), self._compute_histories(call_key))
        output = forward(*args, **kwargs)
        if call_key == self._executor.last_shared_call:
            self._check_draws()
            output = self._copy_rows(output, np.arange(len(self._rows)))
            self._has_row_per_pass = True
        return output

    def gather_passes(self, leaf: Tensor) -> Tensor:
        """Rearrange an output ``[rows, ...]`` as ``[passes, samples, ...]``."""
        if len(leaf) != self._rows.max() + 1:
            raise RuntimeError(f"The output has {len(leaf)} rows for {self._rows.max() + 1} branches.")
        if self._has_row_per_pass:
            return torch.unflatten(leaf, 0, self._shape).transpose(0, 1)
        self._check_draws()
        return leaf[to_device(torch.from_numpy(self._rows.reshape(self._shape).T.copy()), leaf.device)]

    def _check_draws(self) -> None:
        if [(draw.key, draw.threshold) for draw in self.interceptor.draws] != self._expected_draws:
            raise RuntimeError("The model's random draws differ from those in the trials.")

    def _compute_histories(self, call_key: CallKey) -> NDArray[np.int64]:
        """Return ids that are equal for the passes of a sample whose masks match up to the end of this block."""
        histories = self._rows
        blocks = self._executor.blocks
        cpu_tensor = torch.empty(0, device="cpu")
        for draw in blocks[call_key]:
            shape = len(histories), *[1] * (draw.ndim - 1)
            uniform = self._request.runner.masks.draw(draw.key, 0, self._slots, shape, cpu_tensor, None)
            mask = draw.threshold.apply(uniform).numpy().ravel()
            histories = np.unique(2 * histories + mask, return_inverse=True)[1]
            self._expected_draws.append((draw.key, draw.threshold))
        if self._request.runner.is_trial:  # few masks drop a block, so force a branch at the first, middle and last
            forced_blocks = np.linspace(len(blocks) - 1, 0, self._shape[0]).round()[self._samples]
            histories = 2 * histories + (forced_blocks == list(blocks).index(call_key)) * (self._positions % 2)
        return histories

    def _copy_rows(self, values: Any, histories: NDArray[np.int64]) -> Any:
        """Return ``values`` with one row for each distinct history, and assign the masks to those rows."""
        row_count = int(self._rows.max()) + 1
        _, first_pairs, new_rows = np.unique(histories, return_index=True, return_inverse=True)
        source_rows = self._rows[first_pairs]
        self._rows = new_rows
        if np.array_equal(source_rows, np.arange(row_count)):
            return values
        slots = Slots(self._keys[first_pairs], self._request.group, torch.from_numpy(self._positions[first_pairs]))
        self.interceptor.supply = self._request.runner.masks, slots

        def copy_leaf(_: object, leaf: Any) -> Any:
            has_rows = isinstance(leaf, Tensor) and leaf.shape[:1] == (row_count,)
            return leaf[to_device(torch.from_numpy(source_rows), leaf.device)] if has_rows else leaf

        return map_leaves(values, copy_leaf)
