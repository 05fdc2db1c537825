"""The passes of a request through the sampler. This is the reference for the traced graph, and its fallback."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_mcdu import rng
from lightning_mcdu.batch_tree import count_samples
from lightning_mcdu.data.batches import call_module
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.functional.distances import project_embeddings
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.discovery.tracing import compute_distance
from lightning_mcdu.sampling.last_layer import add_dropout_before, find_last_layer
from lightning_mcdu.sampling.layer_embeddings import LayerEmbedder
from lightning_mcdu.sampling.planning import Plan
from lightning_mcdu.sampling.sampler import Sampler, SamplingOptions
from lightning_mcdu.scoring.settings import Settings
from lightning_mcdu.serving.arguments import Arguments
from lightning_mcdu.serving.reading import OutputKey, check_output_shape, read_served_output

_EXACT_TOLERANCE = 1e-3  # relative to the root mean square
_REDUCED_PRECISION_TOLERANCE = 3e-2


class Passes(NamedTuple):
    """What the model computes for some samples. Outputs are as ``Task.extract_prediction`` returns them."""

    outputs: Tensor  # [samples, passes, ...]
    dropout_off: Tensor  # [samples, ...]
    features: Tensor  # [samples, layers, width] from `project_embeddings`; `layers` is 0 for a model without any

    @classmethod
    def concatenate(cls, parts: list[Passes]) -> Passes:
        """Join consecutive batches."""
        return cls(*map(torch.cat, zip(*parts, strict=True)))


def count_request_samples(arguments: Arguments) -> int:
    """Return the batch size of ``arguments``, or raise ``MCDropoutError`` if they hold no sample."""
    if not (size := count_samples(arguments)):
        raise MCDropoutError(f"The arguments must hold a tensor of at least one sample; got {arguments!r:.80}.")
    return size


def are_close(model: nn.Module, actual: Tensor, expected: Tensor, is_same_device: bool = True) -> bool:
    """Return whether two results of ``model`` differ by no more than the rounding of other kernels explains."""
    is_exact = is_same_device and actual.is_cpu and all(weight.element_size() >= 4 for weight in model.parameters())
    tolerance = _EXACT_TOLERANCE if is_exact else _REDUCED_PRECISION_TOLERANCE
    finite = expected.float().nan_to_num(0, 0, 0)
    magnitude = compute_distance(finite, torch.zeros_like(finite))
    return actual.numel() == expected.numel() == 0 or compute_distance(actual, expected) <= tolerance * magnitude


def _check_noise(plan: Plan) -> None:
    """Raise ``MCDropoutError`` with the sites whose noise would make an answer depend on the batch or on chance."""
    if not plan.is_stochastic or plan.layouts:
        return
    sites = dict.fromkeys(f"{site.kind} in {site.module!r}" for site in plan.native_sites or plan.supplied_sites)
    cause = "the noise has no clear sample axis, or the samples of a batch affect each other"
    if plan.native_sites:
        cause = "the numbers are drawn in Python, NumPy, TorchScript or a kernel that takes no mask"
    raise MCDropoutError(
        f"Cannot serve or export the model with fixed masks for {', '.join(sites)}: {cause}. Pass `layers` to enable "
        "only other stochastic layers."
    )


class SampledPasses:
    """Runs any request with shared masks. Calls from several threads wait for each other.

    Args:
        model: The model. Its state is restored after each call.
        example: A few samples, for the sampler's trials.
        settings: The user's keywords.
        frozen: The modules that were in eval mode in training, or ``None`` if that is unknown.
        output_key: The entry of the model's output to serve.

    Attributes:
        head: What the model's output holds, as given in ``settings`` or as detected.

    Raises:
        MCDropoutError: If the model's output cannot be served, or its noise cannot be fixed by masks.
    """

    def __init__(
        self, model: nn.Module, example: Arguments, settings: Settings, frozen: list[str] | None, output_key: OutputKey
    ) -> None:
        task = settings.default_task
        size = count_request_samples(example)
        self.settings = settings

        def predict(arguments: Arguments) -> Tensor:
            return read_served_output(call_module(model, arguments), output_key, task)

        self.adapter = ModelAdapter(model, predict, ("serving", task.name, output_key), is_volatile=True)
        self._dropout_layer = find_last_layer(self.adapter, example, size) if settings.add_dropout else None
        if settings.add_dropout and self._dropout_layer is None:
            raise MCDropoutError("`add_dropout` acts before the last layer with weights, and the model has none.")
        options = SamplingOptions(settings.seed, settings.layer_patterns, frozen, "shared")
        with self.add_dropout():
            _check_noise(Sampler(self.adapter, example, size, replace(options, masks="per_sample")).plan)
            self.sampler = Sampler(self.adapter, example, size, options)
        check_output_shape(self.sampler.get_output_example(), task)
        detected_head = task.detect_head(self.sampler.get_output_origin(), self.sampler.get_output_example())
        self.head = settings.head or detected_head
        self.embedder = LayerEmbedder()
        self.embedder.select_layers(self.sampler, self.adapter, example, size)
        if self.embedder.error:
            warnings.warn(f"The predictor has no `novelty`. {self.embedder.error}", stacklevel=4)

    def add_dropout(self) -> AbstractContextManager[object]:
        """Return the context in which the model has the dropout of ``add_dropout``."""
        if self._dropout_layer is None or not self.settings.add_dropout:
            return nullcontext()
        return add_dropout_before(self.adapter.model, self._dropout_layer, self.settings.add_dropout)

    def record_embeddings(self, size: int) -> AbstractContextManager[dict[str, Tensor]]:
        """Return a context whose dict has, on exit, the embeddings of ``size`` samples by layer."""
        if not self.embedder.layers:
            return nullcontext({})
        self.embedder.error = None
        return self.embedder.record_calls(self.adapter, size)

    def compute_features(self, embeddings: dict[str, Tensor], dropout_off: Tensor) -> Tensor:
        """Return ``Passes.features``, given the result of ``record_embeddings``."""
        if not self.embedder.layers:
            return dropout_off.new_zeros(dropout_off.shape[0], 0, 0)
        if self.embedder.error:
            raise MCDropoutError(f"Cannot compute the embeddings for `novelty`: {self.embedder.error}")
        return project_embeddings(list(embeddings.values()))

    def run(self, arguments: Arguments) -> Passes:
        """Return the passes of a request."""
        size = count_request_samples(arguments)
        index = np.arange(size)
        with rng.LOCK:
            with self.record_embeddings(size) as embeddings:
                dropout_off, prefix_cache = self.sampler.predict_without_noise(arguments, size)
            features = self.compute_features(embeddings, dropout_off)
            with (
                self.add_dropout(),
                self.sampler.run_passes(arguments, index, self.settings.num_passes, prefix_cache) as blocks,
            ):
                outputs = [torch.cat(list(chunks)).transpose(0, 1) for _, chunks in blocks]
        return Passes(torch.cat(outputs), dropout_off, features)
