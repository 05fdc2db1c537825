"""What a recorder must know of a model, collected once for many batches."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_mcdu.sampling.internals import get_forward_hooks
from lightning_mcdu.trainer.step import internals
from lightning_mcdu.trainer.step.attributes import AttributeTracker
from lightning_mcdu.trainer.step.conditional_dropout import DropoutCalls

_MAX_ITEM_COUNT = 100  # of a plain container, that are searched for metrics


@dataclass
class ModelParts:
    """The metrics, tensors and compiled modules of ``model``, and the modules that a recorder looks into."""

    model: nn.Module
    device: torch.device
    metrics: list[Metric]
    tensor_ids: set[int]  # of the buffers and the tensors in attributes
    compiled: list[nn.Module]
    has_hooks: bool
    expanded: set[nn.Module] = field(default_factory=set)  # modules with parameters whose operations are recorded
    stateful: set[nn.Module] = field(default_factory=set)  # see `AttributeTracker`
    dropout_calls: DropoutCalls = field(default_factory=dict)  # that a recorder inserts
    reads_own_files: bool = False  # a dry run has failed because its writes were discarded
    attributes: AttributeTracker | None = None  # of the Trainer's own calls, from the first that is recorded

    @classmethod
    def collect(
        cls,
        model: nn.Module,
        device: torch.device,
        expanded: set[nn.Module],
        stateful: set[nn.Module],
        dropout_calls: DropoutCalls,
    ) -> ModelParts:
        """Find the parts of ``model``, also the metrics that it keeps in plain lists and dicts."""
        containers = [value for value in vars(model).values() if type(value) in (list, tuple, dict)]
        items = [
            item
            for each in containers
            for item in list(each.values() if type(each) is dict else each)[:_MAX_ITEM_COUNT]
        ]
        roots = [model, *(item for item in items if isinstance(item, Metric | MetricCollection))]
        modules = list({id(module): module for root in roots for module in root.modules()}.values())
        attributes = [value for value in vars(model).values() if isinstance(value, Tensor)]
        metrics = [module for module in modules if isinstance(module, Metric)]
        compiled = [module for module in modules if internals.is_compiled(module)]
        tensor_ids = set(map(id, (*model.buffers(), *attributes)))
        has_hooks = any(map(get_forward_hooks, modules))
        return cls(model, device, metrics, tensor_ids, compiled, has_hooks, expanded, stateful, dropout_calls)
