"""The work in thirty passes of one batch, counted on the CPU: ``python -m benchmarks.operation_counts [filter]``.

Each device's policy is forced in turn, and compared with a plain loop in train mode. The plan is known. Attention with
dropout counts as one operation that writes only its output, as the fused kernels of CUDA do. No time is measured.
"""

import copy
import sys
import warnings
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from benchmarks.models import HELD_OUT, STOCHASTIC_DEPTH, TUNED
from benchmarks.timing import print_table
from lightning_mcdu.batch_tree import get_tensors
from lightning_mcdu.record import RunInfo
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.policy import POLICIES
from lightning_mcdu.sampling.sampler import Sampler, SamplingOptions

PASSES = 30
SYNC_OPERATIONS = ("_local_scalar_dense", "is_nonzero", "nonzero", "equal")
KERNEL_FREE_OPERATIONS = ("empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view")
FORCED_POLICIES = {"cpu": POLICIES["cpu"], "cuda": replace(POLICIES["cuda"], spare_memory=lambda _: 0)}


class OperationCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.total, self.fused = Counter(), False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if formula := flop_registry.get(func.overloadpacket):
            self.total["flops"] += formula(*args, **(kwargs or {}), out_val=result)
        self.total["waits"] += name in SYNC_OPERATIONS
        if not (func.is_view or name in KERNEL_FREE_OPERATIONS or self.fused):
            self.add(result)
        return result

    def add(self, result):
        self.total.update(
            operations=1, bytes=sum(tensor.numel() * tensor.element_size() for tensor in get_tensors(result))
        )


class DeviceOperationCounter(TorchFunctionMode):
    """Counts what the dispatcher does not show on the CPU: fused kernels, and copies to the device."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        counts, kwargs = self.counts, kwargs or {}
        counts.total["waits"] += func is torch.Tensor.tolist
        if func not in (functional.scaled_dot_product_attention, functional.dropout):
            return func(*args, **kwargs)
        counts.fused = True
        result = func(*args, **kwargs)
        counts.fused = False
        if result is not args[0] or (kwargs.get("inplace") and kwargs.get("training")):
            counts.add(result)
        return result


def count_operations(job):
    counts = OperationCounter()

    def count_copy(array, from_numpy=torch.from_numpy):
        counts.total["copies"] += 1
        return from_numpy(array)

    with ExitStack() as stack:
        for context in (
            torch.no_grad(),
            mock.patch("torch.from_numpy", count_copy),
            counts,
            DeviceOperationCounter(counts),
        ):
            stack.enter_context(context)
        job()
    return counts.total


def measure_case(case):
    torch.manual_seed(0)
    model, batch = case.build().eval(), case.make_inputs()[: min(case.batch_size, case.count // 4)]
    looped = copy.deepcopy(model)
    for module in looped.modules():
        module.training = not hasattr(module, "running_mean")
    one_pass = count_operations(lambda: looped(batch))
    for device, policy in FORCED_POLICIES.items():
        with mock.patch.dict(POLICIES, cpu=policy):
            sampler = Sampler(ModelAdapter(model, model, "counts", False), batch, len(batch), SamplingOptions(0))

            def run_passes(sampler=sampler):
                with sampler.run_passes(batch, np.arange(len(batch)), PASSES) as blocks:
                    return [len(chunk) for block in blocks for chunk in block.chunks]

            run_passes()  # the first batch makes the tables of masks
            sampler_counts, info = count_operations(run_passes), sampler.describe(RunInfo())
        ratios = (
            f"{sampler_counts[key] / one_pass[key]:.1f}" if one_pass[key] else ""
            for key in ("flops", "operations", "bytes")
        )
        waits = f"{sampler_counts['waits']} / {PASSES * one_pass['waits']}"
        yield case.name, device, info.path, info.masks, *ratios, waits, sampler_counts["copies"]


def main(*name_filters):
    warnings.simplefilter("ignore")
    print(f"FLOPs, operations and bytes written are in plain passes: the loop has {PASSES} of each.")
    headings = ["Model", "Policy", "Path", "Masks", "FLOPs", "Operations", "Bytes", "Waits / loop's", "Host copies"]
    cases = [
        case
        for case in (*TUNED, *HELD_OUT, *STOCHASTIC_DEPTH)
        if any(part in case.name for part in name_filters or [""])
    ]
    print_table(headings, (row for case in cases for row in measure_case(case)))


if __name__ == "__main__":
    main(*sys.argv[1:])
