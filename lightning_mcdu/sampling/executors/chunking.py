"""How many samples and passes go through the model in one call."""

from typing import NamedTuple

from lightning_mcdu.sampling.discovery.tracer import Footprint
from lightning_mcdu.sampling.executors.protocol import CallBudget, Executor
from lightning_mcdu.sampling.policy import DevicePolicy

_MIN_OPERATION_BYTES = 2**20  # an operation of this size amortises its launch
_BUFFERED_ELEMENT_BYTES = 32  # the work that an input element counts for while it is buffered for joining


class Workload(NamedTuple):
    """The size of one batch, relative to the traced trial call."""

    footprint: Footprint  # of the trial call
    scale: float  # the input elements of one sample, over those of the trial call
    batch_size: int
    is_separable: bool
    output_bytes: float  # of one sample in one pass


class ChunkSizes(NamedTuple):
    """How the passes of one batch are divided."""

    samples_per_call: int
    passes_per_call: int
    calls_per_block: int  # along the samples; the outputs of a block are scored together


def is_small_workload(
    footprint: Footprint, trial_element_count: int, element_count: int, num_passes: int, policy: DevicePolicy
) -> bool:
    """Return whether inputs of ``element_count`` elements should be joined with further batches."""
    prefix_work, suffix_work = footprint.total
    work = element_count * (_BUFFERED_ELEMENT_BYTES + (prefix_work + suffix_work * num_passes) / trial_element_count)
    return work < max(policy.min_work_bytes, 8 * footprint.weights)  # each call reads all weights


def choose_chunk_sizes(workload: Workload, executor: Executor, num_passes: int, policy: DevicePolicy) -> ChunkSizes:
    """Return sizes whose memory is bounded by ``policy``, whatever ``num_passes`` is."""
    footprint = workload.footprint
    prefix_bytes, suffix_bytes = (max(1.0, largest * workload.scale) for largest in footprint.largest)
    suffix_work = max(1, footprint.total[1])
    # However few rows a call has, it reads all weights and launches each operation, such as each step of an RNN.
    launch_bytes = _MIN_OPERATION_BYTES * footprint.largest[1] * footprint.count / suffix_work
    amortising_bytes = min(max(2 * footprint.weight, launch_bytes), policy.max_tensor_bytes)
    budget = CallBudget(
        prefix_bytes=prefix_bytes,
        suffix_bytes=suffix_bytes,
        prefix_work_ratio=footprint.total[0] / suffix_work,
        target_bytes=max(policy.target_tensor_bytes, amortising_bytes),
        max_bytes=policy.max_tensor_bytes,
        min_sample_count=1 if workload.is_separable else workload.batch_size,
        batch_size=workload.batch_size,
        num_passes=num_passes,
    )
    estimate = executor.estimate_call(budget)
    pass_count = max(1, min(int(estimate.pass_count), num_passes, executor.max_pass_count))
    sample_bytes = max(estimate.shared_bytes, estimate.bytes_per_pass * pass_count)
    sample_count = max(budget.min_sample_count, min(workload.batch_size, int(budget.target_bytes / sample_bytes)))
    output_bytes = max(1, workload.output_bytes * sample_count * num_passes)
    return ChunkSizes(sample_count, pass_count, max(1, int(policy.chunk_bytes / output_bytes)))
