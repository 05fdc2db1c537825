"""Trace a model under the sampler's handlers, into a graph that takes the pass of each row as an input."""

import traceback
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode
lazy from torch.fx.experimental.symbolic_shapes import is_concrete_int

from lightning_mcdu.batch_tree import clone_batch, get_tensors, map_leaves
from lightning_mcdu.errors import MCDropoutError, describe_error
from lightning_mcdu.sampling.noise.handlers import HANDLERS
from lightning_mcdu.sampling.noise.interception import Interceptor
from lightning_mcdu.sampling.noise.masks import Masks, Slots, split_pass_groups
from lightning_mcdu.serving.arguments import Arguments, InputSpec
from lightning_mcdu.serving.internals import assume
from lightning_mcdu.serving.passes import SampledPasses, count_request_samples

_LIBRARY_DIRECTORIES = (Path(torch.__file__).parent, Path(__file__).parents[1])


class _BatchSizeWatcher(TorchFunctionMode):
    """Raises where the batch size becomes a constant. ``torch.export`` reports that only at the end, without a site."""

    def __init__(self, size: Any) -> None:
        super().__init__()
        self._size = size

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is Tensor.__len__ and not is_concrete_int(args[0].shape[0]):
            raise MCDropoutError("`len(tensor)` fixes the batch size. Use `tensor.shape[0]`.")
        if is_concrete_int(self._size):
            name = getattr(func, "__name__", func)
            raise MCDropoutError(f"`{name}`, or the Python code just before it, fixes the batch size.")
        return result


class _TracedCalls(nn.Module):
    """One call of the model with dropout off, and one for each group of passes."""

    def __init__(self, sampled: SampledPasses, example: Arguments, spec: InputSpec) -> None:
        super().__init__()
        self.model = sampled.adapter.model
        self._sampled = sampled
        self._example = example
        self._spec = spec

    @override
    def forward(self, tensors: list[Tensor], positions: list[Tensor]) -> tuple[Tensor, ...]:
        """Return ``dropout_off``, ``features`` and each group's output. ``positions`` has the pass of each row."""
        sampled = self._sampled
        adapter = sampled.adapter
        plan = sampled.sampler.plan
        noise_config = plan.findings.noise_config
        batched = [tensor for tensor, is_batched in zip(tensors, self._spec.has_batch_axis, strict=True) if is_batched]
        size = batched[0].shape[0]
        for tensor in (*batched, *positions):
            assume(tensor.shape[0] == size)

        def make_arguments() -> Arguments:
            """The model may overwrite its inputs, so each call gets copies."""
            copies = (tensor.clone() for tensor in tensors)
            arguments: Arguments = map_leaves(
                self._example, lambda _, leaf: next(copies) if isinstance(leaf, Tensor) else leaf
            )
            return arguments

        interceptor = Interceptor(adapter.names_by_id, noise_config.disable_noise(), HANDLERS, None)
        with sampled.record_embeddings(size) as embeddings, _BatchSizeWatcher(size), interceptor:
            dropout_off = adapter.call(make_arguments())
        outputs = [dropout_off, sampled.compute_features(embeddings, dropout_off)]
        with ExitStack() as stack:
            adapter.apply_noise_config(noise_config, stack)
            for group, position in zip(split_pass_groups(sampled.settings.num_passes), positions, strict=True):
                slots = Slots(np.zeros(1, np.uint64), group, position)  # all samples share the key 0
                slots.size = size
                masks = Masks(sampled.settings.seed, plan.layouts)
                with _BatchSizeWatcher(size), Interceptor(adapter.names_by_id, noise_config, HANDLERS, (masks, slots)):
                    outputs.append(adapter.call(make_arguments()))
        return tuple(outputs)


def trace_passes(sampled: SampledPasses, example: Arguments, spec: InputSpec) -> ExportedProgram:
    """Return ``_TracedCalls`` as a graph without side effects, for any batch size. ``example`` needs two samples."""
    adapter = sampled.adapter
    size = count_request_samples(example)
    tensors = get_tensors(clone_batch(example))
    groups = split_pass_groups(sampled.settings.num_passes)
    positions = [torch.zeros(size, dtype=torch.long, device=adapter.device) for _ in groups]
    batch_axis = {0: Dim.DYNAMIC}
    dynamic_shapes = (
        [batch_axis if has_batch_axis else None for has_batch_axis in spec.has_batch_axis],
        [batch_axis for _ in groups],
    )
    noise_config = sampled.sampler.plan.findings.noise_config.disable_noise()
    with (
        sampled.add_dropout(),
        adapter.enable_noise(noise_config, sampled.settings.seed),
        warnings.catch_warnings(action="ignore"),  # the sampler's trials have already shown the model's own
    ):
        calls = _TracedCalls(sampled, example, spec)
        program = torch.export.export(calls, (tensors, positions), dynamic_shapes=dynamic_shapes, strict=False)
    functional_program: ExportedProgram = program.run_decompositions({})
    return functional_program


def describe_trace_error(error: Exception, model: nn.Module) -> str:
    """Return the innermost module and the line of the model's own code at which ``error`` was raised, and its cause."""
    names = {id(module): name for name, module in model.named_modules()}
    module_name = ""
    location = ""
    for frame, line_number in traceback.walk_tb(error.__traceback__):
        module_name = names.get(id(frame.f_locals.get("self")), module_name)
        path = Path(frame.f_code.co_filename)
        if not any(map(path.is_relative_to, _LIBRARY_DIRECTORIES)) and id(frame.f_locals.get("self")) in names:
            location = f" ({path}, line {line_number})"
    site = f"the module {module_name!r}" if module_name else "the model's `forward`"
    return f"{site}{location} cannot be traced: {describe_error(error)}"
