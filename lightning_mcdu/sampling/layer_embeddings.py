"""Embeddings from up to three depths of a model, read from calls with dropout off that take place anyway."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_mcdu.batch_tree import get_tensors, select_rows
from lightning_mcdu.errors import MCDropoutError, describe_error
from lightning_mcdu.patching import wrap_forwards, wrap_method
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.internals import disable_function_modes, is_compiled
from lightning_mcdu.sampling.last_layer import (
    average_positions,
    find_layers,
    get_attention_mask,
    group_rows_by_sample,
    move_features_last,
)
from lightning_mcdu.sampling.sampler import Sampler

_TOLERANCE = 0.02  # of the largest value, between two embeddings of one sample; it allows for half precision
_log = logging.getLogger(__name__)

type LayerInputs = dict[str, list[Tensor]]  # by layer name, the input `[..., features]` of each call


class EmbeddedLayer(NamedTuple):
    """How the input of one layer becomes an embedding."""

    name: str
    row_order: str = "samples first"  # a key of the result of `group_rows_by_sample`
    pooling: str = "mean"  # over the positions; "masked mean" skips padding, and "first" takes only position 0

    def pool_inputs(self, layer_inputs: list[Tensor], batch: Any, size: int) -> Tensor:
        """Return float32 ``[size, features]``, the mean over the layer's calls on ``batch``."""
        pooled = []
        for features in layer_inputs:
            if features.ndim == 2 and features.shape[0] == size and self.pooling != "masked mean":  # one position
                pooled.append(features.float())
                continue
            rows = group_rows_by_sample(features, size).get(self.row_order if size > 1 else "samples first")
            if rows is None:
                raise MCDropoutError(f"The input of {self.name!r} has {list(features.shape)} for {size} samples.")
            mask = get_attention_mask(batch, rows) if self.pooling == "masked mean" else None
            if self.pooling == "masked mean" and mask is None:
                raise MCDropoutError(f"The batch has no `attention_mask` that fits the input of {self.name!r}.")
            pooled.append(average_positions(rows[:, :1] if self.pooling == "first" else rows, mask))
        if not pooled:
            raise MCDropoutError(f"The layer {self.name!r} was not called on a floating-point tensor.")
        return pooled[0] if len(pooled) == 1 else torch.stack(pooled).mean(0)


@contextmanager
def capture_layer_inputs(modules: Mapping[str, nn.Module], names: Iterable[str]) -> Iterator[LayerInputs]:
    """Yield a dict that receives a copy of each input of the layers ``names``. Feature maps are averaged at once."""
    layer_inputs: LayerInputs = {name: [] for name in names}

    def capture_input(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        features = next(iter((*args, *kwargs.values())), None)
        if isinstance(features, Tensor) and not torch.compiler.is_dynamo_compiling():
            try:
                with _hide_from_function_modes():
                    layer_inputs[name].append(_copy_features(modules[name], features))
            except Exception as error:  # it must not end the user's step; `pool_inputs` reports the missing input
                _log.debug("Cannot copy the input of %r: %r", name, error)
        return forward(*args, **kwargs)

    with wrap_forwards({name: modules[name] for name in layer_inputs}, capture_input):
        yield layer_inputs


def _hide_from_function_modes() -> AbstractContextManager[object]:
    """Keep operations out of a recorded step, but not out of an export, which is traced through a function mode."""
    return nullcontext() if torch.compiler.is_exporting() else disable_function_modes()


def _copy_features(layer: nn.Module, features: Tensor) -> Tensor:
    if features.is_nested or features.layout != torch.strided or not features.is_floating_point():
        raise TypeError("expected a dense floating-point tensor")
    if not torch.compiler.is_exporting():  # which would lose track of the tensor
        features = features.as_subclass(Tensor)
    features = move_features_last(layer, features.detach())
    if features.ndim > 3:
        return features.mean(tuple(range(1, features.ndim - 1))).float()
    return features.clone()


def select_layers(sampler: Sampler, adapter: ModelAdapter, inputs: Any, size: int) -> tuple[EmbeddedLayer, ...]:
    """Return the last two layers with weights and the one at a third of the depth, in the order of their calls.

    A layer qualifies if swapping two samples swaps their embeddings. That excludes, for example, a layer that is
    applied to a graph's edges or to constants.

    Args:
        sampler: Runs the trials, and restores whatever the model overwrites in them.
        adapter: Its ``call`` returns the one output whose layers are considered.
        inputs: A batch.
        size: The number of samples in ``inputs``.

    Raises:
        MCDropoutError: If no layer qualifies.
    """
    names = _replace_fused_layers(adapter.modules, find_layers(adapter, inputs, size))
    if not names:
        raise MCDropoutError("The model has no layer with a weight matrix.")
    try:
        batches = [select_rows(inputs, size, rows) for rows in ([0, size - 1], [size - 1, 0])]
        trials = [(_capture_trial(sampler, names, batch), batch) for batch in batches]
    except Exception as error:
        _log.debug("The batch cannot be split, so only the last layer is embedded: %r", error)
        return (EmbeddedLayer(names[-1]),)
    verified = (_verify_layer(adapter.modules[name], name, name == names[-1], trials) for name in names)
    layers = [layer for layer in verified if layer]
    if not layers:
        raise MCDropoutError("No layer's input has the same number of rows for each sample.")
    last = len(layers) - 1
    return tuple(layers[depth] for depth in sorted({last // 3, max(last - 1, 0), last}))


def _replace_fused_layers(modules: Mapping[str, nn.Module], names: list[str]) -> list[str]:
    """Replace a layer that a fused kernel skips in the user's step by its block, to save a further call."""
    blocks = {
        layer: name
        for name, block in modules.items()
        if name and isinstance(block, nn.TransformerEncoderLayer) and block.self_attn.batch_first
        for layer in block.modules()
    }
    return list(dict.fromkeys(blocks.get(modules[name], name) for name in names))


def _capture_trial(sampler: Sampler, names: list[str], batch: Any) -> LayerInputs:
    with capture_layer_inputs(sampler.adapter.modules, names) as captured:
        output, *_ = sampler.run_trial_without_noise(batch, 2)
    if len(output) != 2:
        raise MCDropoutError(f"The prediction has {len(output)} rows for 2 samples.")
    return captured


def _verify_layer(
    module: nn.Module, name: str, is_last: bool, trials: list[tuple[LayerInputs, Any]]
) -> EmbeddedLayer | None:
    """Return how to embed a layer so that the two ``trials``, on swapped samples, agree best, if they agree."""
    first_inputs, first_batch = trials[0]
    if not first_inputs[name] or first_inputs[name][0].ndim < 2:
        return None
    errors = {}
    for row_order, rows in group_rows_by_sample(first_inputs[name][0], 2).items():
        # A mean over positions of unknown padding would depend on the other samples of the batch.
        pooling = "mean" if is_last or hasattr(module, "kernel_size") else "first"
        if get_attention_mask(first_batch, rows) is not None:
            pooling = "masked mean"
        layer = EmbeddedLayer(name, row_order, pooling)
        try:
            pooled = [layer.pool_inputs(captured[name], batch, 2) for captured, batch in trials]
            original, swapped = torch.stack(pooled).nan_to_num(0, 0, 0)
            error = float((original - swapped.flip(0)).abs().max())
        except (MCDropoutError, RuntimeError) as cause:
            _log.debug("%r cannot be embedded: %r", layer, cause)
            continue
        if error <= _TOLERANCE * float(original.abs().max()):
            errors[layer] = error
    return min(errors, key=errors.__getitem__, default=None)


class LayerEmbedder:
    """Embeds the batches of one dataset. It can serve successive evaluations, and it records faults without raising.

    Attributes:
        layers: Chosen by ``select_layers``, unless they were assigned before.
        error: The first fault of this evaluation, after which nothing is embedded.
    """

    def __init__(self) -> None:
        self.layers: tuple[EmbeddedLayer, ...] = ()
        self.error: str | None = None
        self._call_counts: dict[str, int] = {}  # of the layers, in the latest call of the adapter
        self._caller_modules: dict[str, nn.Module] = {}  # the layers, if the caller's own calls may be recorded

    @property
    def is_active(self) -> bool:
        """Whether embeddings can be computed."""
        return bool(self.layers) and not self.error

    @contextmanager
    def catch_faults(self) -> Iterator[None]:
        """Record an exception as ``error``."""
        try:
            yield
        except Exception as error:
            self.error = self.error or describe_error(error)

    def select_layers(self, sampler: Sampler, adapter: ModelAdapter, inputs: Any, size: int) -> None:
        """Choose ``layers`` by trials on a batch, if there are none yet. See the function ``select_layers``."""
        with self.catch_faults():
            self.layers = self.layers or select_layers(sampler, adapter, inputs, size)
            if missing := [layer.name for layer in self.layers if layer.name not in adapter.modules]:
                raise MCDropoutError(f"The model has no modules named {missing}.")
            # Recording a compiled model would recompile it, with possibly different outputs.
            recorded_layers = () if any(map(is_compiled, adapter.model.modules())) else self.layers
            self._caller_modules = {layer.name: adapter.modules[layer.name] for layer in recorded_layers}

    @contextmanager
    def record_calls(self, adapter: ModelAdapter, size: int) -> Iterator[dict[str, Tensor]]:
        """Yield a dict that, after the context, has the embeddings of the ``size`` samples that ``adapter`` got."""
        parts: list[dict[str, Tensor]] = []

        def record_call(call: Callable[[Any], Any], batch: Any) -> Any:
            with capture_layer_inputs(adapter.modules, (layer.name for layer in self.layers)) as captured:
                output = call(batch)
            self._call_counts = _count_calls(captured)
            with self.catch_faults(), _hide_from_function_modes():
                parts.append(self._pool_inputs(captured, batch, get_tensors(output)[0].shape[0]))
            return output

        embeddings: dict[str, Tensor] = {}
        with wrap_method(adapter, "call", record_call):
            yield embeddings
        with self.catch_faults():
            joined = {layer.name: torch.cat([part[layer.name] for part in parts]) for layer in self.layers}
            if (row_count := joined[self.layers[0].name].shape[0]) != size:
                raise MCDropoutError(f"The model's calls had {row_count} rows for {size} samples.")
            embeddings |= {} if self.error else joined

    def record_caller(self) -> AbstractContextManager[LayerInputs]:
        """Return a context that captures the layers' inputs in the caller's call of the model, for ``read_caller``."""
        return capture_layer_inputs(self._caller_modules, self._caller_modules)

    def read_caller(self, captured: LayerInputs, inputs: Any, size: int) -> dict[str, Tensor]:
        """Return the embeddings, or nothing if the caller did not use the layers as ``adapter.call(inputs)`` does."""
        if not captured or _count_calls(captured) != self._call_counts:
            return {}
        try:
            return self._pool_inputs(captured, inputs, size)
        except Exception as error:
            _log.debug("The caller's layer inputs do not fit the prediction: %r", error)
            return {}

    def _pool_inputs(self, captured: LayerInputs, batch: Any, size: int) -> dict[str, Tensor]:
        return {layer.name: layer.pool_inputs(captured[layer.name], batch, size) for layer in self.layers}


def _count_calls(captured: LayerInputs) -> dict[str, int]:
    return {name: len(layer_inputs) for name, layer_inputs in captured.items()}
