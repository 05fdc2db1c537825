"""The calls of modules and metrics, each of which is one node of a step's graph."""

import copy
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_mcdu.batch_tree import get_tensors
from lightning_mcdu.patching import wrap_method
from lightning_mcdu.trainer.step.attributes import CallAttributes, Key

ATTRIBUTE_INPUTS = "<attributes>"  # the keyword of a `ModuleCall` for tensors that the module gets as attributes

type Tap = tuple[nn.Module, int]  # a submodule, and the number of its call within the outer call


@dataclass(unsafe_hash=True)
class ModuleCall:
    """Calls a module, and returns ``{None: output}`` with the output of each of ``taps`` under its position."""

    module: nn.Module
    skips_hooks: bool  # the step called `forward` itself
    taps: list[Tap] = field(default_factory=list, compare=False)  # inner outputs that the step reads from a store
    weights: dict[Tensor, Tensor] = field(default_factory=dict, compare=False)  # that the step had swapped in
    attributes: CallAttributes | None = field(default=None, compare=False)
    input_keys: tuple[Key, ...] = field(default=(), compare=False)  # the attributes that get `ATTRIBUTE_INPUTS`
    heads: dict[Any, nn.Module] = field(default_factory=dict, compare=False)  # the submodule that made each output
    reads_state: bool = field(default=False, compare=False)  # its node's last input is of the call that left the state
    is_decoding: bool = field(default=False, compare=False)  # later calls get its cache, and are not recorded
    has_drawn: bool = field(default=False, compare=False)  # the recorded call used random numbers

    @cached_property
    def has_parameters(self) -> bool:
        """Whether the module or one of its submodules has a parameter."""
        return next(self.module.parameters(), None) is not None

    @property
    def sets_attributes(self) -> bool:
        """Whether it holds values of attributes that other calls see otherwise. That may show only later."""
        return bool(self.attributes and self.attributes.get_values().keys() - self.input_keys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[int | None, Any]:
        forward = self.module.forward if self.skips_hooks else self.module
        inputs = dict(zip(self.input_keys, kwargs.pop(ATTRIBUTE_INPUTS, ()), strict=True))
        if not (self.taps or self.weights or inputs or self.sets_attributes):
            return {None: forward(*args, **kwargs)}
        results: dict[int | None, Any] = {}
        call_counts: Counter[nn.Module] = Counter()

        def capture(module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            output = method(*args, **kwargs)
            if (tap := (module, call_counts[module])) in self.taps:
                results[self.taps.index(tap)] = output
            call_counts[module] += 1
            return output

        with ExitStack() as stack:
            for module in {module for module, _ in self.taps}:
                stack.enter_context(wrap_method(module, "forward", partial(capture, module)))
            if self.attributes:
                stack.enter_context(self.attributes.apply(inputs))
            for weight, data in self.weights.items():
                stack.callback(setattr, weight, "data", weight.data)
                weight.data = data
            results[None] = forward(*args, **kwargs)
        return results


@dataclass(frozen=True, eq=False)
class MetricCall:
    """Computes what a torchmetrics metric gives for one batch alone. The user's metric is not updated."""

    metric: Metric

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensor:
        stored_batches = [state for state in self.metric.metric_state.values() if isinstance(state, list)]
        metric = copy.deepcopy(self.metric, {id(state): [] for state in stored_batches})
        metric.reset()
        metric.to(get_tensors((args, kwargs))[0].device)
        # The methods of the instance disable gradients and wait for other ranks.
        type(metric).update(metric, *args, **kwargs)
        return torch.stack([each.float().sum() for each in get_tensors(type(metric).compute(metric))]).sum()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MetricCall) and other.metric is self.metric  # a metric's `==` builds another metric

    def __hash__(self) -> int:
        return id(self.metric)
