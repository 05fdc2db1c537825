"""Execution of one batch's passes, and their distribution to the consumers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from operator import itemgetter
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from lightning_mcdu.batch_tree import to_device
from lightning_mcdu.data.batches import FORWARD_FN_HINT, find_images
from lightning_mcdu.errors import MCDropoutError, describe_error
from lightning_mcdu.record import RunInfo
from lightning_mcdu.sampling.last_layer import add_dropout_before, find_layers, record_embeddings
from lightning_mcdu.sampling.layer_embeddings import LayerEmbedder
from lightning_mcdu.sampling.sampler import Sampler, SamplingOptions
from lightning_mcdu.scoring.consumers import BatchConsumer, Requirements, SampleBlock
from lightning_mcdu.scoring.indexing import MissingRowsError, SampleMetadata
from lightning_mcdu.scoring.joining import split_batch
from lightning_mcdu.scoring.prediction import OutputSpec, PreparedBatch, map_adapter_output


class PassRunner:
    """Runs the model for one dataset. Creating it runs the sampler's trials on ``first_batch``.

    Args:
        outputs: The outputs by name, primary first.
        added_dropout: The rate of ``add_dropout``.
        requirements: The union of the consumers' requirements.
        embedder: Computes ``SampleBlock.layer_embeddings``.

    Attributes:
        sampler: The sampler of the latest batch.
        outputs: The outputs, with their heads detected.
        seconds: The time spent so far.
        fallbacks: For each optional computation that failed, its name and the cause.
    """

    def __init__(
        self,
        first_batch: PreparedBatch,
        outputs: Mapping[str, OutputSpec],
        options: SamplingOptions,
        added_dropout: float | None,
        requirements: Requirements,
        embedder: LayerEmbedder | None = None,
    ) -> None:
        start = perf_counter()
        self.fallbacks: list[str] = []
        self._options = options
        self._added_dropout = added_dropout
        self._requirements = requirements
        last_layers = [self._find_last_layers(first_batch, name) for name in outputs if added_dropout]
        if not all(last_layers):
            raise MCDropoutError("`add_dropout` acts before the last layer with weights, and the model has none.")
        self._dropout_layers = {layer for layers in last_layers for layer in layers}
        self._embedding_layer = None
        if requirements.embeddings:
            self._embedding_layer = next(iter(self._find_last_layers(first_batch, next(iter(outputs)))), None)
        self.sampler = self._make_sampler(first_batch)
        self._embedder = embedder
        if embedder:
            primary_adapter = map_adapter_output(first_batch.adapter, itemgetter(next(iter(outputs))))
            embedder.select_layers(self.sampler, primary_adapter, first_batch.inputs, first_batch.size)
        self.outputs = {name: self._detect_head(name, spec) for name, spec in outputs.items()}
        self._tasks = {name: spec.task for name, spec in self.outputs.items()}
        self.seconds = perf_counter() - start

    def _find_last_layers(self, batch: PreparedBatch, output_name: str) -> list[str]:
        """Return the name of the last layer with weights on the path to one output, if there is one."""
        return find_layers(map_adapter_output(batch.adapter, itemgetter(output_name)), batch.inputs, batch.size)[-1:]

    def _make_sampler(self, batch: PreparedBatch) -> Sampler:
        with self._add_dropout(batch):
            return Sampler(batch.adapter, batch.inputs, batch.size, self._options, batch.prefix_cache)

    def _detect_head(self, name: str, spec: OutputSpec) -> OutputSpec:
        if not spec.needs_head_detection:
            return spec
        origin = self.sampler.get_output_origin((name,))
        head = spec.task.detect_head(origin, self.sampler.get_output_example((name,)))
        return replace(spec, task=replace(spec.task, head=head), needs_head_detection=False)

    def _add_dropout(self, batch: PreparedBatch) -> AbstractContextManager[object]:
        if not self._added_dropout:
            return nullcontext()
        with ExitStack() as stack:
            for layer in self._dropout_layers:
                stack.enter_context(add_dropout_before(batch.adapter.model, layer, self._added_dropout))
            return stack.pop_all()

    def _select_sampler(self, batch: PreparedBatch) -> Sampler:
        if self.sampler.adapter is not batch.adapter:
            self.sampler = self._make_sampler(batch)
        return self.sampler

    def describe(self, info: RunInfo) -> RunInfo:
        """Return ``info`` with the fields that describe the passes so far."""
        return self.sampler.describe(info)

    def embed_samples(self, batch: PreparedBatch) -> Tensor | None:
        """Return the embeddings ``[samples, features]`` of ``batch``, if there are any."""
        return self.predict_without_noise(batch)[1]

    def predict_without_noise(self, batch: PreparedBatch) -> tuple[PreparedBatch, Tensor | None]:
        """Return ``batch`` with its ``dropout_off``, and the embeddings ``[samples, features]`` if there are any."""
        sampler = self._select_sampler(batch)
        embeddings = None
        if self._embedding_layer is not None:
            try:
                with record_embeddings(batch.adapter, self._embedding_layer) as recorded:
                    dropout_off, prefix_cache = sampler.predict_without_noise(batch.inputs, batch.size)
                embeddings = torch.cat(recorded)
            except Exception as error:  # an error of the model itself is raised again below
                self._embedding_layer = None
                self.fallbacks.append(f"embeddings: {describe_error(error)}")
        if embeddings is None:
            dropout_off, prefix_cache = sampler.predict_without_noise(batch.inputs, batch.size)
        return replace(batch, dropout_off=dropout_off, prefix_cache=prefix_cache), embeddings

    def run_passes(
        self,
        batch: PreparedBatch,
        metadata: SampleMetadata,
        num_passes: int,
        consumers: Sequence[BatchConsumer],
        on_chunk: Callable[[], object],
    ) -> None:
        """Run ``num_passes`` passes of ``batch`` and feed ``consumers``. ``on_chunk`` is called for each chunk."""
        start = perf_counter()
        sampler = self._select_sampler(batch)
        _check_target_rows(batch.targets.values(), batch.size)
        # Without a cached prefix, one more call with dropout off adds little to the time of the passes.
        may_split = self._requirements.dropout_off and not batch.prefix_cache
        if may_split and len(parts := sampler.split_large_batch(batch.inputs, batch.size)) > 1:
            for part in split_batch(batch, metadata, parts):
                self.run_passes(*part, num_passes, consumers, on_chunk)
            return
        embeddings = None
        needs_call = self._embedding_layer is not None or (self._requirements.dropout_off and not batch.dropout_off)
        embedder = self._embedder
        if embedder and embedder.is_active and (needs_call or not batch.layer_embeddings):
            batch.dropout_off.clear()  # it is computed again, and may take most of the memory
            with embedder.record_calls(batch.adapter, batch.size) as layer_embeddings:
                batch, embeddings = self.predict_without_noise(batch)
            batch = replace(batch, layer_embeddings=layer_embeddings)
        elif needs_call:
            batch, embeddings = self.predict_without_noise(batch)
        dropout_off = batch.dropout_off if self._requirements.dropout_off else {}
        _check_output_rows(dropout_off.values(), batch.size, axis=0)
        fields = {
            "index": torch.from_numpy(metadata.index.copy()),
            "ids": metadata.ids,
            "previews": metadata.previews,
            "images": find_images(batch.inputs, batch.size),
            "targets": batch.targets,
            "padding_masks": batch.padding_masks,
            "dropout_off": dropout_off,
            "embeddings": embeddings,
            "layer_embeddings": batch.layer_embeddings,
        }
        selected = metadata.selected_rows
        with (
            self._add_dropout(batch),
            sampler.run_passes(batch.inputs, metadata.index, num_passes, batch.prefix_cache) as pass_blocks,
        ):
            for row_slice, chunks in pass_blocks:
                rows = row_slice if selected is None else torch.arange(batch.size)[row_slice][selected[row_slice]]
                if isinstance(rows, Tensor) and not len(rows):
                    continue
                block = SampleBlock(
                    self._tasks, **{name: _select_rows(values, rows) for name, values in fields.items()}
                )
                self._feed_block(block, chunks, row_slice, rows, consumers, on_chunk)
        self.seconds += perf_counter() - start

    def _feed_block(
        self,
        block: SampleBlock,
        chunks: Iterable[Mapping[str, Tensor]],
        row_slice: slice,
        rows: slice | Tensor,
        consumers: Sequence[BatchConsumer],
        on_chunk: Callable[[], object],
    ) -> None:
        """Stream the ``chunks`` of the batch's ``row_slice`` to ``consumers``, restricted to ``rows``."""
        stored_chunks = []
        for chunk in chunks:
            _check_output_rows(chunk.values(), row_slice.stop - row_slice.start, axis=1)
            if isinstance(rows, Tensor):
                offsets = rows - row_slice.start
                chunk = {name: passes[:, to_device(offsets, passes.device)] for name, passes in chunk.items()}
            if self._requirements.passes:
                stored_chunks.append({name: passes.clone() for name, passes in chunk.items()})
            on_chunk()
            for consumer in consumers:
                consumer.add_chunk(block, chunk)
            del chunk  # before the next one is computed
        if stored_chunks:
            passes = {name: torch.cat([chunk[name] for chunk in stored_chunks]) for name in self._tasks}
            block = replace(block, passes=passes)
        for consumer in consumers:
            consumer.update(block)


def _select_rows(values: Any, rows: slice | Tensor) -> Any:
    if isinstance(values, Mapping):
        return {name: tensor[rows] for name, tensor in values.items()}
    if isinstance(values, list) and isinstance(rows, Tensor):
        return [values[row] for row in rows.tolist()]
    return None if values is None else values[rows]


def _check_target_rows(targets: Iterable[Tensor], size: int) -> None:
    for target in targets:
        if target.shape[:1] != (size,):
            error_type = MissingRowsError if target.shape[:1] < (size,) else MCDropoutError
            raise error_type(
                f"The target is shaped {list(target.shape)} for {size} samples. Pass a `target_fn` that returns one "
                "row for each."
            )


def _check_output_rows(outputs: Iterable[Tensor], size: int, axis: int) -> None:
    for output in outputs:
        shape = output.shape[axis:]
        if shape[:1] != (size,):
            error_type = MissingRowsError if shape[:1] < (size,) else MCDropoutError
            raise error_type(
                f"The model returned {list(shape)} for {size} samples, but there must be one row for each, which rules "
                f"out a `collate_fn` that adds or drops some. {FORWARD_FN_HINT}, shaped [batch, ...]; for a prediction "
                "at each token or pixel, also name the `task`."
            )
