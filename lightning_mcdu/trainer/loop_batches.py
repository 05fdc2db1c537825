"""The division of a rank's samples into those that the Trainer's loop brings and those that must be loaded."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from lightning_mcdu.data.order import OrderRecorder
from lightning_mcdu.data.sharding import Shards
from lightning_mcdu.data.sources import Source
from lightning_mcdu.data.views import Positions
from lightning_mcdu.rng import compute_hash
from lightning_mcdu.scoring.evaluator import select_rank_share
from lightning_mcdu.trainer import internals
from lightning_mcdu.trainer.context import EvaluationContext


class LoopBatches:
    """Tracks which of a loop's batches are scored.

    Args:
        expected: The positions of the batches to score, by batch index.
        pending: The samples that the loop will not bring.
        recorder: Gives the true positions, if the dataloader's order is not known in advance.
        stream_limit: For a stream, the number of batches to score.

    Attributes:
        batch_idx: The index of the loop's current batch.
    """

    def __init__(
        self,
        source: Source,
        expected: Mapping[int, Positions] | None = None,
        pending: Source | None = None,
        recorder: OrderRecorder | None = None,
        stream_limit: float = 0,
    ) -> None:
        self.batch_idx = 0
        self._source = source
        self._expected = dict(expected or {})
        self._pending = pending
        self._recorder = recorder
        self._stream_limit = stream_limit

    @property
    def is_scored(self) -> bool:
        """Whether the current batch is to be scored."""
        return self.batch_idx in self._expected or self.batch_idx < self._stream_limit

    @property
    def expects_batches(self) -> bool:
        """Whether further batches are expected. Never for a stream, whose last batch is unknown."""
        return bool(self._expected)

    @property
    def has_pending(self) -> bool:
        """Whether samples remain to be loaded."""
        return self._pending is not None and self._pending.num_batches != 0

    def take_positions(self) -> tuple[Positions | None, int | None]:
        """Return the current batch's positions if it is scored, and its size if that is known."""
        positions = self._expected.pop(self.batch_idx, None)
        if positions is not None:
            positions = self._recorder.get_positions(self.batch_idx) if self._recorder else positions
            return positions, len(positions)
        batches = self._source.batches or []
        is_size_known = self._source.batch_size != 1 and self.batch_idx < len(batches)
        return None, len(batches[self.batch_idx]) if is_size_known else None

    def advance(self) -> None:
        """Move on to the loop's next batch."""
        self.batch_idx += 1

    def end_loop(self) -> None:
        """Make the expected batches that never came pending."""
        missed = list(self._expected.values())
        self._expected = {}
        if missed and self._recorder:  # their samples are unknown, and the metric counts a repeated sample once
            self._pending = self._source
        elif missed:
            self.add_pending(missed)

    def add_pending(self, batches: list[Positions]) -> None:
        """Note that these batches must be loaded."""
        pending_batches = self._pending.batches if self._pending else None
        self._pending = replace(self._source, batches=[*(pending_batches or ()), *batches])

    def take_pending(self) -> Source:
        """Return the samples to load, which are then no longer pending."""
        pending, self._pending = self._pending, None
        return pending or replace(self._source, batches=[])


def plan_loop_batches(
    context: EvaluationContext, shards: Shards, loader: Any, visible_batch_count: float, cleanup: ExitStack
) -> LoopBatches:
    """Choose this rank's samples of ``loader``, whose first ``visible_batch_count`` batches the batch hooks will see.

    ``cleanup`` removes what is installed on ``loader``.
    """
    source = shards.source
    settings = context.settings
    if visible_batch_count and source.batches is None:
        return LoopBatches(source, stream_limit=visible_batch_count)
    holder_count = context.ranks.size if shards.private else 1
    is_complete = not settings.max_samples or settings.max_samples > (len(shards.members) - 1) * holder_count
    if visible_batch_count and is_complete:
        batches = dict(enumerate(source.batches or ()))
        if source.is_predictable:
            share = shards.select_rank_subset(None, compute_hash(settings.seed), merge=False)
            remaining = {batch.tobytes(): batch for batch in share.batches or ()}
            expected = {
                batch_idx: remaining.pop(batch.tobytes())
                for batch_idx, batch in batches.items()
                if batch.tobytes() in remaining
            }
            return LoopBatches(source, expected, replace(share, batches=list(remaining.values())))
        if recorder := _start_order_recorder(context, loader, cleanup):
            return LoopBatches(source, batches, recorder=recorder)
    return LoopBatches(source, pending=select_rank_share(shards, context.ranks, settings.max_samples, settings.seed))


def _start_order_recorder(context: EvaluationContext, loader: Any, cleanup: ExitStack) -> OrderRecorder | None:
    """Record the order of a shuffled ``loader``. Several ranks must know theirs in advance, to score a sample once."""
    recorder = OrderRecorder.attach(loader) if context.ranks.size == 1 and context.role != "predict" else None
    if recorder is None:
        return None
    cleanup.callback(recorder.remove)
    return recorder if recorder.can_record_loop(internals.has_prefetched(context.trainer)) else None
