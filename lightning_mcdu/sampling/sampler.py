"""Stochastic passes of one model over batches."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import batched
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lightning_mcdu.batch_tree import KeyPath, count_elements, get_join_key, join_batches, select_rows
from lightning_mcdu.errors import MCDropoutError, describe_error
from lightning_mcdu.record import RunInfo
from lightning_mcdu.rng import compute_hash
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.discovery.graph import Origin
from lightning_mcdu.sampling.discovery.selection import Patterns
from lightning_mcdu.sampling.discovery.tracer import Footprint
from lightning_mcdu.sampling.executors.chunking import Workload, choose_chunk_sizes, is_small_workload
from lightning_mcdu.sampling.executors.registry import REFERENCE_PATH
from lightning_mcdu.sampling.executors.runner import Batch, Runner
from lightning_mcdu.sampling.heap import set_trim_threshold, trim_heap
from lightning_mcdu.sampling.internals import is_compiled
from lightning_mcdu.sampling.noise.masks import Masks, split_evenly, split_pass_groups
from lightning_mcdu.sampling.noise.native import NativeMasks
from lightning_mcdu.sampling.outputs import Leaves, OutputTree, concatenate_leaves
from lightning_mcdu.sampling.plan_cache import get_or_make_plan
from lightning_mcdu.sampling.planning import PREFIX_REUSE, PlanRequest
from lightning_mcdu.sampling.policy import fit_device_policy
from lightning_mcdu.sampling.prefix_cache import PrefixActivationCache, record_prefix
from lightning_mcdu.sampling.recovery import CallRecovery, ModelCall

MaskKind = Literal["shared", "per_sample", "native"]


@dataclass(frozen=True)
class SamplingOptions:
    """The noise of the passes."""

    seed: int
    layers: Patterns | None = None
    frozen: Collection[str] | None = None  # the modules that were in eval mode during training; None if unknown
    masks: MaskKind | None = None


class PassBlock(NamedTuple):
    """The passes of some consecutive samples of a batch."""

    rows: slice
    chunks: Iterator[OutputTree]  # with leaves `[passes, rows, ...]`; exhaust it before requesting the next block


class Sampler:
    """Runs passes for one state of the weights and one kind of batch. Constructing it runs or checks the trials.

    Args:
        adapter: The model, and the way to call it.
        batch: The model's inputs for the trials.
        size: The number of samples in ``batch``.
        options: The noise of the passes.
        prefix_cache: The prefix activations of ``batch``, which make checking a cached plan cheaper.

    Raises:
        MCDropoutError: If ``options`` asks for shared masks, and the model's noise does not allow them.

    Example:
        >>> import torch
        >>> model = torch.nn.Dropout()
        >>> adapter = ModelAdapter(model, lambda x: {"noisy": model(x)}, "example", is_volatile=False)
        >>> batch = torch.ones(4, 3)
        >>> with Sampler(adapter, batch, 4, SamplingOptions(seed=0)).run_passes(batch, np.arange(4), 5) as blocks:
        ...     [chunk["noisy"].shape for block in blocks for chunk in block.chunks]
        [torch.Size([5, 4, 3])]
    """

    def __init__(
        self,
        adapter: ModelAdapter,
        batch: Any,
        size: int,
        options: SamplingOptions,
        prefix_cache: PrefixActivationCache | None = None,
    ) -> None:
        self.adapter = adapter
        self.options = options
        request = PlanRequest(adapter, batch, size, options.layers, options.frozen, prefix_cache)
        self._cached_plan = get_or_make_plan(request)
        self.plan = plan = self._cached_plan.plan
        self._policy = fit_device_policy(adapter.device)
        self._masks = self._choose_masks()
        self._check_shared_masks()
        output_ndims = {path: example.ndim for path, example in plan.output_spec.examples.items()}
        self._runner = Runner(adapter, plan.findings.noise_config, self._masks, plan.is_stateful, output_ndims)
        self._recovery = CallRecovery(self._cached_plan, size)
        self._first_workload = self._measure_workload(batch, size)
        self._own_cache: PrefixActivationCache | None = None  # the latest that `predict_without_noise` returned
        self._cache_rejections: dict[str, None] = {}  # why a caller's prefix cache was not used
        self._invalid_flags: set[str] = set()  # the modules that stayed in eval mode for some batch

    def get_output_origin(self, path: KeyPath = ()) -> Origin:
        """Return the kind of operation that produced the leaf at ``path``, from which its head is detected."""
        return self.plan.output_spec.origins[path]

    def get_output_example(self, path: KeyPath = ()) -> Tensor:
        """Return the leaf at ``path`` for a few samples: on the meta device, unless its origin is "derived"."""
        return self.plan.output_spec.examples[path]

    def should_join_batches(self, element_count: int, num_passes: int, has_prefix: bool = False) -> bool:
        """Return whether joining ``element_count`` input elements with more saves time and preserves the masks."""
        if not (self.plan.layouts and self._masks.per_sample):
            return False
        footprint = self._get_footprint(has_prefix)
        return is_small_workload(footprint, self.plan.trial_element_count, element_count, num_passes, self._policy)

    def split_large_batch(self, batch: Any, size: int) -> list[range]:
        """Return the parts of a batch whose outputs are small enough to be held during their passes."""
        workload = self._measure_workload(batch, size)
        max_count = int(self._policy.target_tensor_bytes / max(1, workload.output_bytes))
        return split_evenly(range(size), max(1, max_count) if workload.is_separable else size)

    def describe(self, info: RunInfo) -> RunInfo:
        """Return ``info`` with the fields that describe the passes so far."""
        plan = self.plan
        strategy = self._recovery.strategy
        cache_fallbacks = [f"{PREFIX_REUSE}: {reason}" for reason in self._cache_rejections]
        flag_fallbacks = [
            f"train mode of {name!r}: it changes more than the noise for some batches"
            for name in sorted(self._invalid_flags)
        ]
        return replace(
            info,
            sites=(*self._runner.fired_sites.values(), *plan.native_sites),
            blocked=plan.findings.blocked,
            augmentation=plan.findings.augmentation,
            layers=plan.findings.scope,
            path=strategy.path.executor.name,
            masks=self._describe_masks(),
            fallbacks=(
                *plan.fallbacks,
                *self._cached_plan.limit.reasons,
                *strategy.fallbacks,
                *cache_fallbacks,
                *flag_fallbacks,
            ),
        )

    @contextmanager
    def record_prefix(self) -> Iterator[PrefixActivationCache]:
        """Record the prefix activations of the caller's own call of the model with dropout off.

        Yields:
            A cache for ``run_passes``. After the context it is either complete or empty.
        """
        with self._record_prefix_if(self._can_record_caller) as cache:
            yield cache
        if self._can_record_caller and not cache:
            self._cache_rejections["the step does not call the modules as the passes do"] = None

    def predict_without_noise(self, batch: Any, size: int) -> tuple[OutputTree, PrefixActivationCache]:
        """Return the output for ``size`` samples with dropout off, and the prefix cache for ``run_passes``."""
        workload = self._measure_workload(batch, size)
        with self._disable_noise():
            leaves, self._own_cache = self._run_without_noise(batch, workload, self._prefix_fits(workload))
        return self.plan.output_spec.build_tree(leaves), self._own_cache

    def run_trial_without_noise(self, batch: Any, size: int) -> Leaves:
        """Call the model exactly once on ``size`` samples with dropout off. A failure does not change the plan."""
        with self._disable_noise():
            return self._runner.run_without_noise(Batch(batch, np.zeros(size, np.uint64)), range(size))

    @contextmanager
    def run_passes(
        self, batch: Any, index: NDArray[np.int64], num_passes: int, prefix_cache: PrefixActivationCache | None = None
    ) -> Iterator[Iterator[PassBlock]]:
        """Run the passes of a batch lazily. The model's noise is enabled until the context ends.

        Args:
            batch: The model's inputs.
            index: ``[samples]``. Samples with the same index get the same masks, unless those are native.
            num_passes: The number of passes for each sample.
            prefix_cache: From ``record_prefix`` or ``predict_without_noise`` for this batch.

        Yields:
            The blocks, in the order of their rows.
        """
        size = len(index)
        keys = np.zeros(size, np.uint64) if self.options.masks == "shared" else index.astype(np.uint64)
        keyed_batch = Batch(batch, keys)
        if self.plan.prefix and prefix_cache and self._verify_cache(batch, size, prefix_cache):
            keyed_batch = Batch(batch, keys, (self.plan.prefix, prefix_cache))
        workload = self._measure_workload(batch, size, keyed_batch.prefix is not None)
        sizes = choose_chunk_sizes(workload, self._recovery.strategy.path.executor, num_passes, self._policy)

        def make_block(parts: tuple[range, ...]) -> PassBlock:
            outputs = self._run_block(keyed_batch, workload, parts, sizes.passes_per_call, num_passes)
            return PassBlock(slice(parts[0].start, parts[-1].stop), self._rechunk(outputs))

        row_parts = split_evenly(range(size), sizes.samples_per_call)
        self._cached_plan.scored_count += size
        seed = compute_hash(self.options.seed, size, int(index.sum()))
        self._check_mode_flags(keyed_batch, row_parts)
        if self.adapter.device.type == "cpu":
            set_trim_threshold(workload.output_bytes * size)
        with self.adapter.enable_noise(self._runner.noise_config, seed):
            yield map(make_block, batched(row_parts, sizes.calls_per_block, strict=False))
        trim_heap(workload.output_bytes * size)

    def _check_mode_flags(self, batch: Batch, row_parts: list[range]) -> None:
        """Give the runner the plan's flags, except those that change more than the noise for ``batch``."""
        guard = self.plan.findings.flag_guard
        noise_config = self.plan.findings.noise_config
        invalid_flags: set[str] = set()

        def check_rows(rows: range, _: range) -> Leaves:
            size = len(batch.keys)
            inputs = batch.inputs if len(rows) == size else select_rows(batch.inputs, size, rows)
            result = guard.check(self.adapter, inputs, noise_config)
            invalid_flags.update(result.invalid_flags)
            self._runner.reached_site |= result.may_add_noise
            return []

        for rows in row_parts:
            if guard.needs_check(batch.inputs):
                self._run(check_rows, rows, range(1))
        self._invalid_flags |= invalid_flags
        if self._runner.noise_config.flags != (flags := noise_config.flags - invalid_flags):
            self._runner = replace(self._runner, noise_config=replace(noise_config, flags=flags))

    def _choose_masks(self) -> Masks:
        plan = self.plan
        has_attention = any("attention" in site.kind for site in plan.supplied_sites)
        is_native_default = has_attention and self._policy.native_attention
        if self.options.masks == "native" or (self.options.masks is None and is_native_default):
            return NativeMasks(
                self.options.seed, plan.layouts, precomputed_sites=plan.path.executor.get_precomputed_sites()
            )
        return Masks(self.options.seed, plan.layouts)

    def _describe_masks(self) -> str:
        if isinstance(self._masks, NativeMasks):
            return "native"
        if not (self.plan.layouts and self._masks.per_sample):
            return "per batch"
        return "shared" if self.options.masks == "shared" else "per sample"

    def _check_shared_masks(self) -> None:
        if self.options.masks == "shared" and self.plan.is_stochastic and self._describe_masks() != "shared":
            raise MCDropoutError(
                "Shared masks make each pass one sub-network for all samples. That cannot be ensured for this model: "
                "its samples affect each other, or it draws numbers in a scripted or exported graph, in Python, on "
                "packed sequences or with no clear sample axis. Use neither masks='shared' nor a rule that needs "
                "them, such as 'batch_bald' or 'epig'; 'margin_bald' and 'power_bald' do not."
            )

    def _get_footprint(self, has_prefix: bool) -> Footprint:
        return self.plan.prefix.footprint if has_prefix and self.plan.prefix else self.plan.footprint

    def _measure_workload(self, batch: Any, size: int, has_prefix: bool = False) -> Workload:
        scale = count_elements(batch) / self.plan.trial_element_count / size
        output_bytes = 4 * sum(example.numel() for example in self.plan.output_spec.examples.values()) * scale
        return Workload(self._get_footprint(has_prefix), scale, size, bool(self.plan.is_separable), output_bytes)

    def _disable_noise(self) -> AbstractContextManager[object]:
        return self.adapter.enable_noise(self.plan.findings.noise_config.disable_noise(), self.options.seed)

    @cached_property
    def _can_record_caller(self) -> bool:
        """False for a compiled model, which recording would recompile with possibly different outputs."""
        return self._prefix_fits(self._first_workload) and not any(map(is_compiled, self.adapter.model.modules()))

    def _record_prefix_if(self, is_enabled: bool) -> AbstractContextManager[PrefixActivationCache]:
        return record_prefix(self.adapter, self.plan.prefix) if is_enabled and self.plan.prefix else nullcontext({})

    def _prefix_fits(self, workload: Workload, sample_count: int | None = None) -> bool:
        """Return whether the cache of ``sample_count`` samples, or of all, is small beside a call on the batch."""
        if self.plan.prefix is None:
            return False
        call_bytes = workload.footprint.largest[0] * workload.scale * workload.batch_size
        cache_bytes = self.plan.prefix.nbytes * workload.scale * (sample_count or workload.batch_size)
        return cache_bytes <= max(2 * self._policy.chunk_bytes, call_bytes / 2)

    def _verify_cache(self, batch: Any, size: int, cache: PrefixActivationCache) -> bool:
        """Return whether ``cache`` is usable. A caller's is compared on one sample after each full plan check."""
        prefix = self.plan.prefix
        if not (prefix and prefix.is_complete(cache, size) and self._recovery.strategy.reuses_prefix):
            return False
        if cache is self._own_cache:
            return True
        if self._cached_plan.prefix_matches is None:
            last_sample = select_rows(batch, size, [size - 1])
            try:
                with self._disable_noise():
                    _, expected = self._run_without_noise(last_sample, self._measure_workload(last_sample, 1), True)
            except Exception as error:
                self._cache_rejections[describe_error(error)] = None
                return False
            self._cached_plan.prefix_matches = prefix.are_caches_close(expected, select_rows(cache, size, [size - 1]))
        if not self._cached_plan.prefix_matches:
            self._cache_rejections["the step computes other values than the passes do"] = None
        return self._cached_plan.prefix_matches

    def _should_cache_prefix(self, workload: Workload, sample_count: int, pass_count: int, num_passes: int) -> bool:
        """Return whether calls of ``pass_count`` passes repeat the prefix enough to justify a call that records it."""
        plan = self.plan
        strategy = self._recovery.strategy
        if not (plan.prefix and strategy.reuses_prefix and self._prefix_fits(workload, sample_count)):
            return False
        run_count = num_passes / pass_count if strategy.path.executor.shares_prefix else num_passes
        return run_count * (plan.footprint.total[0] - plan.prefix.footprint.total[0]) > 2 * sum(plan.footprint.total)

    def _run_without_noise(
        self, inputs: Any, workload: Workload, records_prefix: bool
    ) -> tuple[Leaves, PrefixActivationCache]:
        """Return the leaves ``[samples, ...]``, and the prefix cache, which is empty unless ``records_prefix``."""
        size = workload.batch_size
        batch = Batch(inputs, np.zeros(size, np.uint64))
        caches = []
        join_keys = []

        def call(rows: range, _: range) -> Leaves:
            with self._record_prefix_if(records_prefix) as cache:
                leaves = self._runner.run_without_noise(batch, rows, self._recovery.strategy.path.channels_last)
            caches.append(cache)
            join_keys.append(get_join_key(cache, len(rows)))
            return [leaf[None] for leaf in leaves]

        sizes = choose_chunk_sizes(workload, REFERENCE_PATH.executor, 1, self._policy)
        first_rows, *other_parts = split_evenly(range(size), sizes.samples_per_call)
        outputs = [leaf[0] for leaf in self._run(call, first_rows, range(1))]
        if other_parts:  # filled in place, since the outputs may take most of the memory
            outputs = [_pad_rows(leaf, size) for leaf in outputs]
        for rows in other_parts:
            for output, leaf in zip(outputs, self._run(call, rows, range(1)), strict=True):
                output[rows.start : rows.stop] = leaf[0]
        if not join_keys[0] or any(key != join_keys[0] for key in join_keys):
            return outputs, {}
        return outputs, caches[0] if len(caches) == 1 else join_batches(caches)

    def _run_block(
        self, batch: Batch, workload: Workload, parts: tuple[range, ...], pass_count: int, num_passes: int
    ) -> Iterator[Leaves]:
        """Yield the leaves of up to ``pass_count`` passes at a time, from one call for each of the row ``parts``."""
        plan = self.plan
        rows = range(parts[0].start, parts[-1].stop)
        caches_prefix = not batch.prefix and self._should_cache_prefix(workload, len(rows), pass_count, num_passes)
        if caches_prefix or not plan.is_stochastic:
            is_whole_batch = len(rows) == workload.batch_size
            inputs = batch.inputs if is_whole_batch else select_rows(batch.inputs, workload.batch_size, rows)
            leaves, cache = self._run_without_noise(inputs, workload._replace(batch_size=len(rows)), caches_prefix)
            if not (plan.is_stochastic or self._runner.reached_site):
                yield [leaf.expand(num_passes, *leaf.shape) for leaf in leaves]
                return
            del leaves
            if plan.prefix and cache:
                batch = Batch(inputs, batch.keys[rows.start : rows.stop], (plan.prefix, cache))
                parts = tuple(range(part.start - rows.start, part.stop - rows.start) for part in parts)
        for group in split_pass_groups(num_passes):
            call = partial(self._run_passes, batch, group)
            for passes in split_evenly(group, pass_count):
                yield concatenate_leaves([self._run(call, part, passes, bool(batch.prefix)) for part in parts], 1)

    def _rechunk(self, outputs: Iterator[Leaves]) -> Iterator[OutputTree]:
        """Regroup the passes into chunks of about ``chunk_bytes``, or of one pass where that is larger."""
        chunk_bytes = self._policy.chunk_bytes
        buffered = []
        for leaves in outputs:
            buffered.append(leaves)
            if sum(leaf.nbytes for part in buffered for leaf in part) >= chunk_bytes:
                leaves = concatenate_leaves(buffered, 0)
                buffered = []
                pass_count = max(1, 2 * chunk_bytes // sum(leaf[0].nbytes for leaf in leaves))
                for start in range(0, len(leaves[0]), pass_count):
                    yield self.plan.output_spec.build_tree([leaf[start : start + pass_count] for leaf in leaves])
            del leaves  # before the next call of the model allocates
        if buffered:
            yield self.plan.output_spec.build_tree(concatenate_leaves(buffered, 0))

    def _run_passes(self, batch: Batch, group: range, rows: range, passes: range) -> Leaves:
        strategy = self._recovery.strategy
        batch = batch if strategy.reuses_prefix else batch._replace(prefix=None)
        return strategy.path.run(self._runner, batch, rows, group, passes)

    def _run(self, call: ModelCall, rows: range, passes: range, has_prefix: bool = False) -> Leaves:
        leaves = self._recovery.run(call, rows, passes, has_prefix)
        self._check_shared_masks()
        return leaves


def _pad_rows(leaf: Tensor, size: int) -> Tensor:
    """Return ``leaf`` followed by uninitialised rows, ``size`` in total."""
    padded = leaf.new_empty(size, *leaf.shape[1:])
    padded[: len(leaf)] = leaf
    return padded
