"""The acquisition rules. A new one is a function of the per-sample columns and an entry in ``_RULES``."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from lightning_mcdu.active.batch_bald import BatchBaldCollector, select_batch
from lightning_mcdu.active.collector import Collector
from lightning_mcdu.active.coverage import CoverageCollector, select_by_coverage
from lightning_mcdu.active.epig import EpigCollector
from lightning_mcdu.errors import MCDropoutError, check_choice
from lightning_mcdu.functional.decomposition import safe_log
from lightning_mcdu.functional.ranking import find_top_rows
from lightning_mcdu.record import get_epistemic_key
from lightning_mcdu.result import UncertaintyResult
from lightning_mcdu.rng import hash_counters
from lightning_mcdu.tasks.base import Task

Acquisition = str | Callable[[UncertaintyResult], Tensor]
Columns = Mapping[str, Tensor]

_MARGIN_POWER = 4
_LABEL_COLUMNS = ("target", "target_prob", "error")


@dataclass(frozen=True, eq=False)
class Round:
    """One round of acquisition, which seeds the random rules.

    Args:
        seed: The user's seed.
        step: The Trainer's global step.
        members: The pool's sorted indices; empty for a stream. They distinguish rounds that have the same ``step``.
    """

    seed: int
    step: int
    members: Tensor

    @cached_property
    def key(self) -> int:
        """A non-negative 63-bit hash of ``seed``, ``step`` and ``members``."""
        digest = hashlib.blake2b(f"{self.seed},{self.step},".encode(), digest_size=8)
        digest.update(self.members.cpu().numpy().astype("<i8").tobytes())
        return int.from_bytes(digest.digest(), "little") >> 1

    def sample_uniform(self, index: Tensor) -> Tensor:
        """Return a float64 in (0, 1) for each sample, on the CPU, determined by ``key`` and its ``index``."""
        bits = hash_counters(index.cpu().numpy().astype(np.uint64), self.key)
        return torch.from_numpy(((bits >> np.uint64(12)) + 0.5) / 2.0**52)

    def sample_gumbel(self, index: Tensor) -> Tensor:
        """Return Gumbel noise. The top K of ``log(w) + noise`` are K weighted draws without replacement."""
        return -(-self.sample_uniform(index).log()).log()


@dataclass(frozen=True)
class Needs:
    """The inputs that scoring must supply for a rule."""

    columns: tuple[str, ...] = ()  # besides `index` and the epistemic score; a task must have all of them
    disagreement: bool = False  # the rule requires stochastic layers
    passes: bool = False  # its collector takes each pass's probabilities
    shared_masks: bool = False  # each pass must be one sub-network for all samples
    embeddings: bool = False  # its collector takes the embeddings of the pool and of the labelled samples
    validation: bool = False  # its collector is constructed from the probabilities of validation inputs


@dataclass(frozen=True)
class Rule:
    """An acquisition rule. It has either ``score`` or ``select``.

    Args:
        name: The value of ``acquisition``.
        needs: The inputs that scoring must supply.
        score: Maps the per-sample columns and the round to a priority for each sample.
        select: Maps the result, the pick count, the round and the ranks' collectors to rows of the result.
        adaptive: Whether a few passes suffice to exclude samples from the picks.
        without_dropout: For a default rule, its substitute if the model has no stochastic layer.

    Example:
        >>> rule = Rule("lowest_index", score=lambda columns, round: -columns["index"].double())
        >>> rule.compute_priority({"index": torch.tensor([4, 2])}, Round(0, 0, torch.tensor([2, 4]))).tolist()
        [-4.0, -2.0]
    """

    name: str
    needs: Needs = Needs()
    score: Callable[[Columns, Round], Tensor] | None = None
    select: Callable[[UncertaintyResult, int, Round, Sequence[Any]], Tensor] | None = None
    adaptive: bool = False
    without_dropout: Rule | None = None

    def adapt_to_model(self, stochastic: bool) -> Rule:
        """Return the rule that makes the picks for a model that is ``stochastic`` or not."""
        return self if stochastic else self.without_dropout or self

    def compute_priority(self, columns: Columns, round: Round) -> Tensor:
        """Return a float64 priority for each row of ``columns``, on the CPU. It is independent of the other rows."""
        assert self.score
        return self.score(columns, round)

    def create_collector(self, validation_probs: Tensor | None) -> Collector | None:
        """Create the collector for one rank.

        Args:
            validation_probs: ``[passes, samples, classes]``, if ``needs.validation``.

        Returns:
            The collector, or ``None`` if the rule needs none.

        Raises:
            MCDropoutError: If the rule needs validation inputs and there are none.
        """
        if self.needs.validation:
            if validation_probs is None or validation_probs.shape[1] == 0:
                raise MCDropoutError(f"acquisition={self.name!r} needs validation inputs; got none.")
            return EpigCollector(validation_probs)
        if self.needs.passes:
            return BatchBaldCollector()
        return CoverageCollector() if self.needs.embeddings else None

    def pick(self, result: UncertaintyResult, count: int, round: Round, collectors: Sequence[Collector]) -> Tensor:
        """Select the samples to label.

        Args:
            result: The pool's scores.
            count: The maximum number of picks.
            round: The seed of a random rule.
            collectors: The collector of each rank, if the rule has one.

        Returns:
            The ``index`` of the picks, in descending priority.

        Raises:
            MCDropoutError: If a user's function reads labels, or returns NaN or a wrong shape.
            TypeError: If it returns neither a tensor nor an array.
        """
        if count == 0 or len(result) == 0 or (self.needs.disagreement and not result.stochastic):
            return torch.zeros(0, dtype=torch.long)
        rule = self.adapt_to_model(result.stochastic)
        if rule.select:
            return result.index[rule.select(result, count, round, collectors)]
        return result.index[find_top_rows(rule.compute_priority(result.columns, round), count)]


def _get_column(columns: Columns, name: str) -> Tensor:
    return columns[name].cpu().double()


def _score_bald(columns: Columns, round: Round) -> Tensor:
    return _get_column(columns, get_epistemic_key(columns))


def _score_power_bald(columns: Columns, round: Round) -> Tensor:
    return safe_log(_score_bald(columns, round)) + round.sample_gumbel(columns["index"])


def _score_margin_bald(columns: Columns, round: Round) -> Tensor:
    return _score_power_bald(columns, round) + _MARGIN_POWER * safe_log(1 - _get_column(columns, "margin"))


def _score_entropy(columns: Columns, round: Round) -> Tensor:
    return _get_column(columns, "predictive_entropy")


def _score_total_entropy(columns: Columns, round: Round) -> Tensor:
    # Images without boxes tie at 0, and ties by index would favour the start of the dataset.
    return _get_column(columns, "total_entropy") + 1e-9 * round.sample_uniform(columns["index"])


def _score_margin(columns: Columns, round: Round) -> Tensor:
    return -_get_column(columns, "margin")


def _score_variation_ratio(columns: Columns, round: Round) -> Tensor:
    # A fraction of the passes has few distinct values. Ties by index would favour the first class of a sorted dataset.
    return _get_column(columns, "flip_rate") + 1e-9 * round.sample_uniform(columns["index"])


def _score_random(columns: Columns, round: Round) -> Tensor:
    return round.sample_uniform(columns["index"])


def _select_coverage(
    result: UncertaintyResult, count: int, round: Round, collectors: Sequence[CoverageCollector]
) -> Tensor:
    gumbel = round.sample_gumbel(result.index)
    is_regression = "epistemic_variance" in result.columns
    return select_by_coverage(collectors, result.index, _compute_uncertainty(result), gumbel, count, is_regression)


def _compute_uncertainty(result: UncertaintyResult) -> Tensor:
    """Return the value in [0, 1] of covering each sample."""
    columns = result.columns
    if "margin" not in columns:
        scores = result.epistemic.cpu().double() if result.stochastic else torch.ones(len(result), dtype=torch.float64)
        return scores / (float(scores.max()) or 1.0)
    uncertainty = (1 - _get_column(columns, "margin")).clamp(0, 1)
    if "token_count" not in columns:
        return uncertainty
    total = uncertainty * columns["token_count"]  # one pick labels all tokens of a sequence
    return (total / (float(total.max()) or 1.0)).square()


def _select_batch_bald(
    result: UncertaintyResult, count: int, round: Round, collectors: Sequence[BatchBaldCollector]
) -> Tensor:
    index, probs = BatchBaldCollector.merge(collectors, result.index)
    selected_rows = result.rows(index[select_batch(probs, count, round.key)])
    # Picks beyond the number of candidates follow by BALD.
    priority = _score_bald(result.columns, round)
    top_priorities = priority.max() + torch.arange(len(selected_rows), 0, -1)
    return find_top_rows(priority.index_put((selected_rows,), top_priorities), count)


def _select_epig(result: UncertaintyResult, count: int, round: Round, collectors: Sequence[EpigCollector]) -> Tensor:
    scores = EpigCollector.merge(collectors, result.index)
    return find_top_rows(scores, min(count, int(scores.isfinite().sum())))


class _PoolResult(UncertaintyResult):
    """The argument of a user's rule. Reading a label column raises an error."""

    @property
    @override
    def target(self) -> Tensor:
        return self.__getattr__("target")

    @override
    def __getattr__(self, name: str) -> Tensor:
        if name in _LABEL_COLUMNS and name not in self.columns:
            raise MCDropoutError(
                f"The `acquisition` function read `result.{name}`, but a pool's labels are never read. Use the "
                "predictions alone; or, to rank labelled samples, score them without `acquisition` and sort the result."
            )
        return super().__getattr__(name)


def _select_with_function(
    function: Callable[..., object], name: str, result: UncertaintyResult, count: int, *_: Any
) -> Tensor:
    output = function(_PoolResult(**vars(result)))
    expected = f"`acquisition` must return one priority for each sample, shaped [{len(result)}]"
    if not isinstance(output, Tensor | np.ndarray):
        raise TypeError(f"{expected}; {name} returned a {type(output).__name__}.")
    priority = torch.as_tensor(output).detach().cpu().double()
    if priority.shape != (len(result),):
        raise MCDropoutError(f"{expected}; {name} returned {list(priority.shape)}.")
    if priority.isnan().any():
        raise MCDropoutError(f"{expected}; {name} returned NaN for {int(priority.isnan().sum())} of them.")
    return find_top_rows(priority, count)


_DISAGREEMENT = Needs(disagreement=True)
_JOINT = Needs(("bald", "pred"), disagreement=True, passes=True, shared_masks=True)
_RULES = {
    rule.name: rule
    for rule in (
        Rule("coverage", Needs(embeddings=True), select=_select_coverage),
        Rule("bald", _DISAGREEMENT, adaptive=True, score=_score_bald),
        Rule("power_bald", _DISAGREEMENT, adaptive=True, score=_score_power_bald),
        Rule("margin_bald", Needs(("margin",), disagreement=True), adaptive=True, score=_score_margin_bald),
        Rule("batch_bald", _JOINT, select=_select_batch_bald),
        Rule("epig", replace(_JOINT, validation=True), select=_select_epig),
        Rule("entropy", Needs(("predictive_entropy",)), score=_score_entropy),
        Rule("total_entropy", Needs(("total_entropy",)), adaptive=True, score=_score_total_entropy),
        Rule("margin", Needs(("margin",)), score=_score_margin),
        Rule("variation_ratio", Needs(("flip_rate",), disagreement=True), score=_score_variation_ratio),
        Rule("random", score=_score_random),
    )
}


def check_acquisition(acquisition: object) -> None:
    """Raise ``MCDropoutError`` unless ``acquisition`` is ``None``, a callable or the name of a rule."""
    if acquisition is not None and not callable(acquisition):
        check_choice("acquisition", acquisition, _RULES)


def find_rule(acquisition: Acquisition | None, task: Task, adaptive: bool = False, embeddings: bool = True) -> Rule:
    """Resolve ``acquisition`` to a rule.

    Args:
        acquisition: The name of a rule, a user's function, or ``None`` for the task's default.
        task: The task that is scored.
        adaptive: Whether the rule must support adaptive passes.
        embeddings: Whether the model has a layer that provides embeddings.

    Returns:
        The rule.

    Raises:
        MCDropoutError: If the name is unknown, or the rule is incompatible with one of the other arguments.

    Example:
        >>> from lightning_mcdu.tasks.classification import Multiclass
        >>> find_rule(None, Multiclass()).name, find_rule(None, Multiclass(), embeddings=False).name
        ('coverage', 'margin_bald')
    """
    check_acquisition(acquisition)
    if acquisition is None:
        return _get_default_rule(task, embeddings and not adaptive)
    if callable(acquisition):
        name = getattr(acquisition, "__name__", type(acquisition).__name__)
        rule = Rule(name, select=partial(_select_with_function, acquisition, name))
    else:
        rule = _RULES[acquisition]
    if not _supports_task(rule, task):
        supported_names = ", ".join(repr(name) for name, other in _RULES.items() if _supports_task(other, task))
        raise MCDropoutError(f"acquisition={rule.name!r} does not fit task={task.name!r}. These do: {supported_names}.")
    if adaptive and not rule.adaptive:
        adaptive_names = ", ".join(
            repr(name) for name, other in _RULES.items() if other.adaptive and _supports_task(other, task)
        )
        raise MCDropoutError(f"adaptive=True does not support acquisition={rule.name!r}; use one of {adaptive_names}.")
    if rule.needs.embeddings and not embeddings:
        raise MCDropoutError(
            f"acquisition={rule.name!r} takes embeddings from the input of the model's last layer with weights, and "
            f"found none with a row for each sample. Use {_get_default_rule(task, False).name!r}."
        )
    return rule


def _supports_task(rule: Rule, task: Task) -> bool:
    return set(rule.needs.columns) <= {*task.float_columns, *task.int_columns}


def _get_default_rule(task: Task, embeddings: bool) -> Rule:
    if _supports_task(_RULES["total_entropy"], task):
        return _RULES["total_entropy"]
    if embeddings:
        return _RULES["coverage"]
    if {"margin", "pred"} <= {*task.float_columns, *task.int_columns}:
        rule = _RULES["margin_bald"]
        without_dropout = _RULES["margin"]
    else:
        # A margin averaged over pixels, tokens or labels does not measure the distance to a decision boundary.
        rule = _RULES["power_bald"]
        without_dropout = _RULES["entropy" if _supports_task(_RULES["entropy"], task) else "random"]
    return replace(rule, needs=replace(rule.needs, disagreement=False), without_dropout=without_dropout)
