"""The context of one evaluation in a Trainer, and the isolation of each dataset's faults."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from lightning_mcdu.data.sharding import Ranks
from lightning_mcdu.errors import MCDropoutError, describe_error
from lightning_mcdu.record import RunInfo
from lightning_mcdu.sampling.layer_embeddings import LayerEmbedder
from lightning_mcdu.scoring.reference_holder import ReferenceHolder
from lightning_mcdu.scoring.settings import Settings
from lightning_mcdu.trainer.batch_hooks import BatchHooks
from lightning_mcdu.trainer.mode_flags import ModeFlags
from lightning_mcdu.trainer.namespaces import Trainer
from lightning_mcdu.trainer.publishing import Publisher


@dataclass(frozen=True)
class EvaluationContext:
    """The stage, settings and shared state of one evaluation.

    Attributes:
        role: The role of the Trainer's dataloaders: "val", "test" or "predict".
        info: The ``epoch`` and ``step`` of the weights, and the fields that identify the ``fit``.
        previous_info: The ``info`` of the latest validation or test, from which ``predict`` takes the task.
        reference_holder: Has the reference for ``novelty`` and ``error_prob``.
        embedders: The embedder of each dataset, by name, for all evaluations in this call of the Trainer.
        in_loop: Whether the Trainer is about to iterate the dataloaders and call the batch hooks.
        is_trial: Whether only one batch of each dataset is scored, to raise errors early.
        is_strict: Whether a fault raises. Otherwise its dataset is skipped.
    """

    trainer: Trainer
    publisher: Publisher
    ranks: Ranks
    settings: Settings
    mode_flags: ModeFlags
    batch_hooks: BatchHooks
    role: str
    info: RunInfo
    previous_info: RunInfo | None
    reference_holder: ReferenceHolder
    embedders: defaultdict[str, LayerEmbedder]
    in_loop: bool
    is_trial: bool
    is_strict: bool


class FaultGuard:
    """Isolates the faults of the dataset ``name``.

    Args:
        is_optional: Whether the dataset is skipped even if strict when it cannot be scored, since others may be.

    Attributes:
        error: The first reason why the dataset is skipped, or ``None``.
        refusal: The error that was not raised because of ``is_optional``.
    """

    def __init__(self, name: str, is_strict: bool, is_optional: bool = False) -> None:
        self.name = name
        self.error: str | None = None
        self.refusal: MCDropoutError | None = None
        self._is_strict = is_strict
        self._is_optional = is_optional

    @contextmanager
    def catch(self) -> Iterator[None]:
        """Record an exception as ``error`` or, if strict, raise it with the dataset's name."""
        try:
            yield
        except Exception as error:
            if not self._is_strict:
                self.skip(describe_error(error))
                return
            reason = describe_error(error)
            if isinstance(error, MCDropoutError) or type(error) in (ValueError, TypeError, IndexError, RuntimeError):
                error.args = (f"In the set {self.name!r}: {error}",)
            if not (self._is_optional and isinstance(error, MCDropoutError)):
                raise
            self.refusal = self.refusal or error
            self.skip(reason)

    def skip(self, reason: str) -> None:
        """Mark the dataset as skipped."""
        self.error = self.error or reason


def raise_if_all_refused(guards: Sequence[FaultGuard]) -> None:
    """Raise the first ``refusal``, unless one of the datasets can be scored."""
    refusals = [guard.refusal for guard in guards if guard.refusal]
    if refusals and len(refusals) == len(guards):
        raise refusals[0]


def synchronize_guards(guards: Sequence[FaultGuard], ranks: Ranks) -> None:
    """Skip on all ranks each dataset that failed on any. All ranks must call this."""
    for errors in ranks.gather([guard.error for guard in guards]):
        for guard, error in zip(guards, errors, strict=True):
            if error:
                guard.skip(error)
