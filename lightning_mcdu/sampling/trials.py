"""The verification of executors: two passes over a few samples, compared with the outputs of the loop."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from lightning_mcdu.batch_tree import select_rows
from lightning_mcdu.errors import describe_error
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.discovery.tracing import Trace, compute_distance, get_rounding_tolerance
from lightning_mcdu.sampling.executors.protocol import ModelProfile
from lightning_mcdu.sampling.executors.registry import REFERENCE_PATH, ExecutionPath
from lightning_mcdu.sampling.executors.runner import Batch, Runner
from lightning_mcdu.sampling.heap import trim_heap
from lightning_mcdu.sampling.limits import TrialOutOfMemory
from lightning_mcdu.sampling.noise.interception import Draw, NoiseConfig
from lightning_mcdu.sampling.noise.masks import MaskLayout, Masks, SiteKey, Slots
from lightning_mcdu.sampling.trial_batch import TRIAL_PASSES, TrialBatch, matches_trace

MISMATCH_REASON = "it gave other numbers than the plain loop in a trial"
_PASS_GROUP = range(8)


class Trial:
    """Runs the loop on ``trial_batch`` when it is constructed, and infers the sample axis of each mask."""

    def __init__(self, trial_batch: TrialBatch, noise_config: NoiseConfig) -> None:
        self.trial_batch = trial_batch
        self.adapter = trial_batch.adapter
        self.batch = Batch(trial_batch.inputs, np.arange(trial_batch.size, dtype=np.uint64))
        self.noise_config = noise_config
        self.train_trace = trace = self.trace_pass(self.adapter, self.batch, record_calls=True)
        written = trace.tracer.guard.written | trial_batch.eval_trace.tracer.guard.written
        self.noise_config = replace(noise_config, written=frozenset(written))
        self.is_stateful = trial_batch.eval_trace.is_stateful or trace.is_stateful
        self.uses_native_rng = trace.uses_untraced_rng or not all(draw.supplied for draw in trace.draws)

        self.layouts: dict[SiteKey, MaskLayout] = {}  # empty unless every mask follows its sample
        self._noise_scales_with_batch = False
        # Without the first sample and in reverse order, samples get other row indices and other neighbours.
        subset_rows = list(range(trial_batch.size - 1, 0, -1))
        if trial_batch.is_separable:
            subset = Batch(select_rows(trial_batch.inputs, trial_batch.size, subset_rows), self.batch.keys[subset_rows])
            self._infer_layouts(subset)
        self._run_reference()
        if self.layouts and not self.outputs_match(self.run(REFERENCE_PATH, subset), self._expected[:, subset_rows]):
            self.layouts = {}
            self._run_reference()
        is_separable = bool(trial_batch.is_separable)
        self.profile = ModelProfile(self.adapter, trace.graph.calls, trace.draws, self.layouts, is_separable)

    def get_rejection_reason(self, path: ExecutionPath) -> str | None:
        """Verify ``path``. Return ``None`` if it reproduces the loop's outputs, and otherwise the reason."""
        if not self._expected.isfinite().any():
            return "the outputs of the trial were not finite"
        # Noise that does not follow its sample changes with the shape and the layout of the batch. If each row still
        # gets noise of its own, copying rows is valid, and only the outputs without noise can be compared.
        copies_rows = path.executor.copies_rows
        is_comparable = bool(self.layouts) if copies_rows else not self.uses_native_rng
        if not (is_comparable or (copies_rows and self._noise_scales_with_batch)):
            return "the model draws random numbers that cannot be assigned to samples and passes"
        try:
            outputs = self.run(path, self.batch)
            if is_comparable:
                is_correct = self.outputs_match(outputs, self._expected)
            else:
                eval_output = self.run(path, self.batch, with_noise=False)[-1]
                eval_trace = self.trial_batch.eval_trace
                is_correct = outputs.shape == self._expected.shape and matches_trace(eval_output, eval_trace)
        except TrialOutOfMemory as failure:
            failure.size = failure.size._replace(pass_count=len(TRIAL_PASSES))
            raise
        except Exception as error:  # vmap rejects many models, such as those that branch on a pass's values
            return describe_error(error)
        return None if is_correct else MISMATCH_REASON

    def outputs_match(self, outputs: Tensor, expected: Tensor) -> bool:
        """Compare with a tolerance for rounding that is well below ``spread``, so that identical passes never match."""
        tolerance = get_rounding_tolerance(self.trial_batch.eval_trace)
        if self.spread:
            tolerance = min(tolerance + 1e-4 * self.spread, 0.3 * self.spread)
        return compute_distance(outputs, expected) <= tolerance

    def make_runner(self, noise_config: NoiseConfig) -> Runner:
        """Return a runner whose output is one leaf: the reduced output of the trial batch."""
        examples = list(self.trial_batch.output_spec.examples.values())
        ndim = examples[0].ndim if len(examples) == 1 else self.trial_batch.eval_trace.output.ndim
        return Runner(self.adapter, noise_config, Masks(0, self.layouts), self.is_stateful, {(): ndim}, is_trial=True)

    def run(self, path: ExecutionPath, batch: Batch, first_row: int = 0, with_noise: bool = True) -> Tensor:
        """Return the reduced outputs ``[passes, samples, ...]`` of ``batch``, from ``first_row`` on."""
        noise_config = self.noise_config if with_noise else self.noise_config.disable_noise()
        rows = range(first_row, len(batch.keys))
        with self.adapter.enable_noise(noise_config, 0):
            (outputs,) = path.run(self.make_runner(noise_config), batch, rows, _PASS_GROUP, TRIAL_PASSES)
        trim_heap(max(self.train_trace.tracer.footprint.largest))
        return outputs

    def trace_pass(self, adapter: ModelAdapter, batch: Batch, position: int = 0, record_calls: bool = False) -> Trace:
        """Trace the pass at ``position`` over ``batch``."""
        slots = Slots(self.batch.keys[: len(batch.keys)], _PASS_GROUP, position)
        return adapter.trace(batch.inputs, self.noise_config, (Masks(0, {}), slots), position, record_calls)

    def _run_reference(self) -> None:
        self._expected = self.run(REFERENCE_PATH, self.batch)
        self.spread = compute_distance(self._expected[0], self._expected[1])

    def _infer_layouts(self, subset: Batch) -> None:
        """Compare the shape of each draw with its shape for ``subset``, which has one sample less."""
        # A scalar draw may decide whether a layer runs, so other passes may reach other sites.
        has_scalar_draw = any(not draw.shape for draw in self.train_trace.draws)
        layouts = {}
        self._noise_scales_with_batch = not self.train_trace.uses_untraced_rng
        for position in _PASS_GROUP if has_scalar_draw else [0]:
            trace = self.trace_pass(self.adapter, self.batch, position) if position else self.train_trace
            subset_shapes = {draw.key: draw.shape for draw in self.trace_pass(self.adapter, subset, position).draws}
            for draw in trace.draws:
                layouts[draw.key] = self._infer_layout(draw, subset_shapes.get(draw.key))
                subset_element_count = math.prod(subset_shapes.get(draw.key, draw.shape))
                self._noise_scales_with_batch &= math.prod(draw.shape) > subset_element_count
        if not self.uses_native_rng and all(layout.axis != "unknown" for layout in layouts.values()):
            self.layouts = layouts

    def _infer_layout(self, draw: Draw, subset_shape: tuple[int, ...] | None) -> MaskLayout:
        shape = draw.shape
        size = self.trial_batch.size
        if subset_shape is None or len(subset_shape) != len(shape) or not draw.ordered:
            return MaskLayout("unknown")
        changed_axes = [axis for axis in range(len(shape)) if shape[axis] != subset_shape[axis]]
        if not changed_axes:
            return MaskLayout("none")
        axis = changed_axes[0]
        if len(changed_axes) > 1 or shape[axis] * (size - 1) != subset_shape[axis] * size:
            return MaskLayout("unknown")
        channel_counts = self.trial_batch.eval_trace.tracer.channels
        is_feature_map = len(shape) == 4 and shape[1] in channel_counts and "attention" not in draw.site.kind
        return MaskLayout(axis, 1 if is_feature_map else -1)
