"""The last layer with weights: finding it, recording its input as an embedding, and adding dropout before it."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mcdu.batch_tree import count_samples, get_tensors, select_rows
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.patching import wrap_method
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.discovery.graph import Node, TraceGraph, find_ancestors
from lightning_mcdu.sampling.discovery.tracing import trace_call
from lightning_mcdu.sampling.noise.added import add_input_dropout
from lightning_mcdu.sampling.noise.interception import NoiseConfig, get_named_modules
from lightning_mcdu.sampling.torchscript import is_scripted

_NON_LAYER_TYPES = (nn.LayerNorm, nn.RMSNorm, nn.utils.parametrize.ParametrizationList)
_TRIAL_SAMPLE_COUNTS = (1, 2)  # one sample always fits in memory, but `squeeze()` may fail on it
_log = logging.getLogger(__name__)


def find_last_layer(adapter: ModelAdapter, inputs: Any, size: int) -> str | None:
    """Return the name of the last module with a weight matrix or kernel that the prediction depends on, if any.

    If the head is a function, such as a cosine with prototypes, this is the last such module before it.

    Args:
        adapter: The model.
        inputs: A batch.
        size: The number of samples in ``inputs``.
    """
    return next(reversed(find_layers(adapter, inputs, size)), None)


def find_layers(adapter: ModelAdapter, inputs: Any, size: int) -> list[str]:
    """Like ``find_last_layer``, but return all such modules, in the order of their last calls."""
    for sample_count in _TRIAL_SAMPLE_COUNTS:
        try:
            return _trace_layers(adapter, select_rows(inputs, size, range(min(size, sample_count))))
        except Exception as error:  # the batch cannot be split, or the model's own error is raised again below
            _log.debug("The model failed on %d samples: %r", sample_count, error)
    return _trace_layers(adapter, inputs)


def find_head_layers(adapter: ModelAdapter, inputs: Any) -> list[str]:
    """Return the modules with a weight matrix or kernel whose outputs reach no other such module, in call order.

    These are a detector's prediction heads. They are found also if the output for ``inputs`` is empty.
    """
    graph = trace_call(adapter, inputs, NoiseConfig(), record_calls=True).graph
    layer_names = {node: name for node, name in _find_layer_outputs(adapter, graph).items() if node.size}
    # An empty tensor has no storage by which to trace it, but the selection that made it empty has inputs.
    used_nodes = find_ancestors([*graph.outputs, *(node for node in graph.nodes if node.has_dynamic_shape)])
    used_heads = _find_final_nodes(used_nodes.intersection(layer_names))
    later_nodes: set[Node] = set()  # such as those of a head for masks, which takes the detections
    for node in graph.nodes:
        if any(source in used_heads or source in later_nodes for source in node.inputs):
            later_nodes.add(node)
    heads = used_heads | _find_final_nodes(layer_names.keys() - later_nodes)
    return list(dict.fromkeys(name for node, name in layer_names.items() if node in heads))


def _find_final_nodes(nodes: set[Node]) -> set[Node]:
    """Return those of ``nodes`` that no other one depends on."""
    return nodes - find_ancestors(source for node in nodes for source in node.inputs)


def _trace_layers(adapter: ModelAdapter, inputs: Any) -> list[str]:
    graph = trace_call(adapter, inputs, NoiseConfig(), record_calls=True).graph
    layer_names = _find_layer_outputs(adapter, graph)
    used_outputs = find_ancestors(graph.outputs).intersection(layer_names)
    last_first = [layer_names[node] for node in sorted(used_outputs, key=lambda node: -node.index)]
    return list(dict.fromkeys(last_first))[::-1]


def _find_layer_outputs(adapter: ModelAdapter, graph: TraceGraph) -> dict[Node, str]:
    """Return the name of each module with a weight matrix or kernel, by the nodes of its outputs."""
    layer_names: dict[Node, str] = {}
    for call in sorted(graph.calls, key=lambda call: call.end):
        module = adapter.modules[call.name]
        if call.features is None or not _has_matrix(module):
            continue
        # A module that contains other layers is a head only if it is given features, not the model's inputs.
        contains_layers = any(map(_has_matrix, list(module.modules())[1:]))
        if not contains_layers or not find_ancestors([call.features]).isdisjoint(layer_names):
            layer_names |= dict.fromkeys(call.outputs.values(), call.name)
    return layer_names


def _has_matrix(module: nn.Module) -> bool:
    if is_scripted(module) or isinstance(module, _NON_LAYER_TYPES):
        return False
    weights = list(module.parameters(recurse=False))
    if nn.utils.parametrize.is_parametrized(module):
        weights += module.get_submodule("parametrizations").parameters()
    # A scale of shape [1, C, 1, 1] is not a matrix, but the weight [1, C] of a single output is.
    return any(weight.ndim == 2 or (weight.ndim > 2 and _is_kernel(module, weight)) for weight in weights)


def _is_kernel(module: nn.Module, weight: Tensor) -> bool:
    return hasattr(module, "kernel_size") or min(weight.shape[:2]) > 1


def add_dropout_before(model: nn.Module, name: str, rate: float) -> AbstractContextManager[None]:
    """Return a context in which the passes, and no other calls, have dropout before the layer ``name``."""
    return add_input_dropout(get_named_modules(model)[name], rate)


@contextmanager
def record_embeddings(adapter: ModelAdapter, name: str) -> Iterator[list[Tensor]]:
    """Yield a list to which each ``adapter.call`` appends the input of the layer ``name``.

    Each embedding is float32 ``[samples, features]``: the mean over the views of a sample, and over the positions of a
    feature map or sequence that no ``attention_mask`` hides.

    Raises:
        MCDropoutError: If the rows of the layer's input cannot be assigned to the samples.
    """
    recorder = _EmbeddingRecorder(adapter.modules[name], name)
    with wrap_method(adapter, "call", recorder.record_call):
        yield recorder.embeddings


class _EmbeddingRecorder:
    def __init__(self, layer: nn.Module, name: str) -> None:
        self.embeddings: list[Tensor] = []
        self._layer = layer
        self._name = name
        self._row_order: str | None = None  # a key of the result of `group_rows_by_sample`

    def record_call(self, call: Callable[[Any], Any], batch: Any) -> Any:
        """Return ``call(batch)``, and append the embeddings of the samples."""
        output, layer_inputs = self._capture_layer_inputs(call, batch)
        size = 1 if count_samples(batch) == 1 else len(get_tensors(output)[0])
        pooled = []
        for features in layer_inputs:
            is_unambiguous = size == 1 or (len(features) == size and size not in features.shape[1:-1][:1])
            row_order = "samples first" if is_unambiguous else self._find_row_order(call, batch, size)
            rows = group_rows_by_sample(features, size).get(row_order)
            if rows is None:
                raise self._create_error()
            pooled.append(average_positions(rows, get_attention_mask(batch, rows)))
        self.embeddings.append(torch.stack(pooled).mean(0).as_subclass(Tensor))
        return output

    def _capture_layer_inputs(self, call: Callable[[Any], Any], batch: Any) -> tuple[Any, list[Tensor]]:
        """Return ``call(batch)``, and the input of each call of the layer with the features on the last axis."""
        layer_inputs: list[Tensor] = []

        def capture_input(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            features = args[0] if args else next(iter(kwargs.values()))
            layer_inputs.append(features.detach())
            return output

        with wrap_method(self._layer, "forward", capture_input):
            output = call(batch)
        if not layer_inputs:
            raise self._create_error()
        return output, [move_features_last(self._layer, features) for features in layer_inputs]

    def _find_row_order(self, call: Callable[[Any], Any], batch: Any, size: int) -> str:
        """Return the order under which two copies of one sample have equal rows. It is computed only once."""
        if self._row_order is None:
            try:
                _, (features, *_) = self._capture_layer_inputs(call, select_rows(batch, size, [0, 0]))
            except Exception as error:
                raise self._create_error() from error
            groupings = group_rows_by_sample(features, 2)
            differences = {order: float((rows[0] - rows[1]).abs().max()) for order, rows in groupings.items()}
            if not differences or min(differences.values()) > 0.02 * float(features.abs().max()):
                raise self._create_error()
            self._row_order = min(differences, key=differences.__getitem__)
        return self._row_order

    def _create_error(self) -> MCDropoutError:
        return MCDropoutError(
            f"Cannot compute embeddings: the input of the last layer, {self._name!r}, does not have the same number of "
            "rows for each sample. Choose an `acquisition` that needs no embeddings, such as 'bald'."
        )


def move_features_last(layer: nn.Module, features: Tensor) -> Tensor:
    """Return a view of the input of ``layer`` as ``[..., features]``."""
    return features.movedim(-1 - len(getattr(layer, "kernel_size", ())), -1)


def get_attention_mask(batch: Any, rows: Tensor) -> Tensor | None:
    """Return the batch's ``attention_mask``, if it fits ``rows`` ``[samples, positions, features]``."""
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    return mask if isinstance(mask, Tensor) and mask.shape == rows.shape[:2] else None


def average_positions(rows: Tensor, mask: Tensor | None) -> Tensor:
    """Return the float32 mean of ``[samples, positions, features]`` over the positions where ``mask`` is not 0."""
    if mask is None:
        return rows.mean(1, dtype=torch.float32)
    is_visible = (mask != 0)[..., None]
    return rows.where(is_visible, 0).sum(1, dtype=torch.float32) / is_visible.sum(1).clamp(min=1)


def group_rows_by_sample(features: Tensor, size: int) -> dict[str, Tensor]:
    """Reshape ``[..., features]`` to ``[size, positions, features]``, for each order that the rows can be in."""
    width = features.shape[-1]
    row_count = features.shape[0]  # `len` would fix the batch size in a trace
    groupings = {}
    if features.ndim == 1 or row_count % size == 0:
        groupings["samples first"] = features.reshape(size, -1, width)
    if features.ndim > 1 and row_count % size == 0 and row_count > size:
        groupings["views first"] = features.unflatten(0, (-1, size)).transpose(0, 1).reshape(size, -1, width)
    if features.ndim > 2 and features.shape[1] == size:
        groupings["time first"] = features.transpose(0, 1).reshape(size, -1, width)
    return groupings
