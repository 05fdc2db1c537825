"""Decompose total uncertainty into its aleatoric and epistemic parts.

The ``*Moments`` classes take the passes in chunks, so that memory does not grow with their number.
"""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.functional.heads import CLASS_AXIS_THRESHOLD

_BALD_TOLERANCE = 1e-4  # an upper bound on float32's rounding error in the BALD of identical passes


class Decomposition(NamedTuple):
    """The scores of each prediction, as :func:`decompose` returns them. Entropies are in nats.

    Attributes:
        mean_probs: The mean probabilities over the passes.
        pred: Their argmax. The lowest class wins a tie.
        confidence: Their maximum.
        margin: ``confidence`` minus the second highest mean probability.
        predictive_entropy: The entropy of ``mean_probs``: total uncertainty.
        expected_entropy: The mean entropy of the passes: aleatoric uncertainty.
        bald: The difference of the two entropies: epistemic uncertainty.
        top_variance: The variance of the probability of ``pred`` over the passes.
        flip_rate: The fraction of the passes that disagree with the most frequent class.
    """

    mean_probs: Tensor
    pred: Tensor
    confidence: Tensor
    margin: Tensor
    predictive_entropy: Tensor
    expected_entropy: Tensor
    bald: Tensor
    top_variance: Tensor
    flip_rate: Tensor


def to_widest_float(values: Tensor) -> Tensor:
    """Cast ``values`` to the widest floating-point type that their device supports."""
    return values.float() if values.is_mps else values.double()


def safe_log(probs: Tensor) -> Tensor:
    """Return the logarithm of ``probs``, clamped so that it is finite at 0."""
    return probs.clamp_min(torch.finfo(probs.dtype).tiny).log_()


def entropy(probs: Tensor, dim: int = -1) -> Tensor:
    """Compute ``-sum(p log p)``, with ``0 log 0 = 0``.

    Args:
        probs: Probabilities, with the classes along ``dim``.
        dim: The class axis.

    Returns:
        The entropy in nats, shaped like ``probs`` without ``dim``.

    Example:
        >>> entropy(torch.tensor([[0.5, 0.5], [1.0, 0.0]]))
        tensor([0.6931, 0.0000])
    """
    return safe_log(probs).mul_(probs).sum(dim).abs_()


def compute_mutual_information(mean_probs: Tensor, expected_entropy: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return the entropy of ``mean_probs``, and BALD clamped to between 0 and that entropy."""
    total = entropy(mean_probs, dim)
    return total, (total - expected_entropy).clamp_min(0).minimum(total)


def compute_bald(probs: Tensor) -> Tensor:
    """Return ``H[mean_t p_t] - mean_t H[p_t]``, shaped ``[...]``, for probabilities ``[passes, ..., classes]``.

    >>> compute_bald(torch.tensor([[1.0, 0.0], [0.0, 1.0]]))
    tensor(0.6931)
    """
    return compute_mutual_information(probs.mean(0), entropy(probs).mean(0), -1)[1]


def _find_first_nonzero(mask: Tensor, dim: int) -> Tensor:
    """Return the index of the first 1 along the negative axis ``dim``. Faster than ``argmax``; overwrites ``mask``."""
    size = mask.shape[dim]
    negated = torch.arange(1 - size, 1, dtype=mask.dtype, device=mask.device)
    return mask.mul_(negated.view(-1, *[1] * (-1 - dim))).amin(dim, keepdim=True).long().add_(size - 1)


def _compute_argmax(probs: Tensor, dim: int, scratch: Tensor) -> Tensor:
    """Return ``argmax`` with ``keepdim``. The lowest class wins a tie."""
    if not probs.is_cpu:
        return probs.argmax(dim, keepdim=True)
    if dim == -1:  # NumPy's kernel is vectorised, and torch's is not
        return torch.from_numpy(probs.numpy().argmax(-1)[..., None])
    return _find_first_nonzero(torch.eq(probs, probs.amax(dim, keepdim=True), out=scratch), dim)


def _add_votes(votes: Tensor | None, probs: Tensor, dim: int, scratch: Tensor) -> Tensor:
    """Add the number of passes that each class wins to ``votes``, which is shaped like one pass."""
    if probs.is_cpu and probs.shape[dim] < CLASS_AXIS_THRESHOLD:  # ties are rare, and cheap to detect on the CPU
        win_counts = torch.eq(probs, probs.amax(dim, keepdim=True), out=scratch).sum(0)
        if win_counts.sum(dim).numpy().max() <= probs.shape[0]:
            return win_counts if votes is None else votes.add_(win_counts.to(votes.dtype))
    winners = _compute_argmax(probs, dim, scratch).transpose(0, dim)[0]  # the passes move to the class axis
    votes = torch.zeros_like(probs[0]) if votes is None else votes
    return votes.scatter_add_(dim, winners, torch.ones_like(winners, dtype=votes.dtype))


class RunningMoments:
    """The mean and variance over passes, by Welford's method. Equal passes have a variance of exactly 0."""

    mean: Tensor  # of the passes before the latest chunk; initially the first pass

    def __init__(self) -> None:
        self.count = 0
        self.squared_sum: Tensor | None = None  # those passes' summed squared deviations from `mean`
        self.deviations: Tensor | None = None  # the latest chunk minus `mean`

    def allocate(self, template: Tensor) -> None:
        """Preallocate the sums, for passes shaped like ``template``."""
        self.mean = torch.empty_like(template)
        self.squared_sum = torch.zeros_like(template)

    def add(self, values: Tensor, scratch: Tensor, divisor: Tensor | None = None) -> None:
        """Add ``values / divisor``, ``[passes, ...]``. ``scratch`` is shaped like ``values``, and is retained."""
        self.compact()
        if not self.count:
            first = values[0].clone() if divisor is None else values[0] / divisor[0]
            self.mean = first if self.squared_sum is None else self.mean.copy_(first)
        self.count += values.shape[0]
        if divisor is None:
            self.deviations = torch.sub(values, self.mean, out=scratch)
        else:
            self.deviations = torch.addcdiv(-self.mean, values, divisor, out=scratch)

    def compact(self) -> None:
        """Fold the latest chunk into the sums. Deferring this avoids squaring all classes when one is needed."""
        if self.deviations is None:
            return
        shift = self.deviations.sum(0)
        squared_sum = self.deviations.mul_(self.deviations).sum(0).addcmul_(shift, shift, value=-1 / self.count)
        self.squared_sum = squared_sum if self.squared_sum is None else self.squared_sum.add_(squared_sum)
        self.mean.add_(shift, alpha=1 / self.count)
        self.deviations = None


class ProbabilityMoments:
    """Running sums of probabilities over passes. After ``compact``, they use the memory of about three passes.

    Args:
        dim: The class axis, as a negative number.
    """

    def __init__(self, dim: int) -> None:
        self._dim = dim
        self._moments = RunningMoments()
        self._negative_entropy: Tensor | None = None  # summed over passes
        self._votes: Tensor | None = None  # the passes that each class wins

    def allocate(self, template: Tensor) -> None:
        """Preallocate the sums in their smallest types, for passes shaped like ``template``."""
        self._moments.allocate(template)
        self._negative_entropy = to_widest_float(torch.zeros_like(template.select(self._dim, 0)))
        self._votes = torch.zeros_like(template, dtype=torch.uint8)

    def add(self, weights: Tensor, log_weights: Tensor | None = None) -> Tensor:
        """Add unnormalised probabilities. Normalising them here takes fewer operations than beforehand.

        Args:
            weights: ``[passes, ...]``.
            log_weights: Their logarithms, if available. They are overwritten.

        Returns:
            The sums of ``weights`` over the classes, for validation; 0 where a weight is negative.
        """
        limits = torch.finfo(weights.dtype)
        total = weights.sum(self._dim)
        scratch = (weights + limits.tiny).log_() if log_weights is None else log_weights.clamp_min_(limits.min)
        summed = scratch.mul_(weights).sum(self._dim)  # NaN for a negative weight
        negative_entropy = to_widest_float((summed / total).sub_(total.log())).sum(0)
        previous = self._negative_entropy
        self._negative_entropy = negative_entropy if previous is None else previous.add_(negative_entropy)
        if self._votes is not None and self._votes.dtype == torch.uint8 and self._moments.count + len(weights) > 255:
            self._votes = self._votes.int()
        self._votes = _add_votes(self._votes, weights, self._dim, scratch)
        self._moments.add(weights, scratch, total.unsqueeze(self._dim))
        return total if log_weights is not None else total * (summed == summed)

    def compact(self) -> None:
        """Free the latest chunk."""
        self._moments.compact()

    def finish(self) -> Decomposition:
        """Return the scores, without the pass and class axes. ``mean_probs`` keeps the class axis."""
        moments = self._moments
        dim = self._dim
        count = moments.count
        assert self._negative_entropy is not None
        assert self._votes is not None
        shift = None if moments.deviations is None else moments.deviations.sum(0)
        mean = (
            to_widest_float(moments.mean)
            if shift is None
            else to_widest_float(moments.mean).add(shift, alpha=1 / count)
        )
        # Dividing by the measured mass removes float32's normalisation error from both entropies.
        mass = mean.sum(dim)
        mean = mean / mass.unsqueeze(dim)
        expected = mass.log().addcdiv_(self._negative_entropy, mass, value=-1 / count)
        total, epistemic = compute_mutual_information(mean, expected, dim)

        # Equal sums can round differently, so means within a few roundings of the top one are tied with it.
        top = mean.amax(dim, keepdim=True)
        scratch = torch.empty_like(mean)
        pred = _find_first_nonzero(
            torch.ge(mean, top * (1 - 4 * torch.finfo(moments.mean.dtype).eps), out=scratch), dim
        )
        runner_up = scratch.copy_(mean).scatter_(dim, pred, 0).amax(dim)

        variance, spread = self._compute_top_variance(pred, shift)
        epistemic.masked_fill_((spread == 0) & (epistemic < _BALD_TOLERANCE), 0)
        flip_rate = (count - to_widest_float(self._votes.amax(dim))).div_(count)
        pred, top = pred.squeeze(dim), top.squeeze(dim)
        return Decomposition(mean, pred, top, top - runner_up, total, total - epistemic, epistemic, variance, flip_rate)

    def _compute_top_variance(self, pred: Tensor, shift: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the variance of the probability of ``pred``, and a spread that is 0 only for identical passes."""
        moments = self._moments
        dim = self._dim
        squared_sums, spreads = [], []
        if moments.squared_sum is not None:
            squared_sums.append(moments.squared_sum.gather(dim, pred))
            spreads.append(moments.squared_sum.amax(dim))
        if moments.deviations is not None and shift is not None:
            deviations = moments.deviations.gather(dim, pred.expand(len(moments.deviations), *pred.shape))
            summed = deviations.sum(0)
            squared_sums.append(deviations.mul_(deviations).sum(0).addcmul_(summed, summed, value=-1 / moments.count))
            spreads.append(shift.abs_().amax(dim))
        variance = to_widest_float(reduce(torch.add, squared_sums)).squeeze(dim).clamp_min(0).div_(moments.count)
        return variance, reduce(torch.add, spreads, variance)


class GaussianMoments:
    """Running sums of predicted means and optional variances over passes."""

    def __init__(self) -> None:
        self._moments = RunningMoments()
        self._variances: Tensor | None = None  # summed over passes

    def allocate(self, template: Tensor, with_variances: bool) -> None:
        """Preallocate the sums, for passes shaped like ``template``."""
        template = to_widest_float(template)
        self._moments.allocate(template)
        self._variances = torch.zeros_like(template) if with_variances else None

    def add(self, means: Tensor, variances: Tensor | None) -> None:
        """Add ``means`` and ``variances``, each ``[passes, ...]``."""
        means = to_widest_float(means)
        self._moments.add(means, torch.empty_like(means))
        self._moments.compact()
        if variances is not None:
            summed = to_widest_float(variances).sum(0)
            self._variances = summed if self._variances is None else self._variances.add_(summed)

    def finish(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean, the aleatoric variance and the epistemic variance."""
        moments = self._moments
        assert moments.squared_sum is not None
        aleatoric = torch.zeros_like(moments.mean) if self._variances is None else self._variances / moments.count
        return moments.mean, aleatoric, (moments.squared_sum / moments.count).clamp_min_(0)


def decompose(probs: Tensor) -> Decomposition:
    """Score the passes of a classifier: ``BALD = H[mean_t p_t] - mean_t H[p_t]``.

    Args:
        probs: Probabilities ``[passes, ..., classes]``.

    Returns:
        The scores, each shaped ``[...]``, and ``mean_probs``, shaped ``[..., classes]``. They have no gradient.

    Raises:
        MCDropoutError: If ``probs`` is empty, or has fewer than two axes or two classes.

    Example:
        >>> scores = decompose(torch.tensor([[1.0, 0.0], [0.0, 1.0]]))
        >>> round(float(scores.predictive_entropy), 4), round(float(scores.bald), 4)
        (0.6931, 0.6931)
    """
    if probs.ndim < 2 or probs.shape[-1] < 2 or probs.numel() == 0:
        raise MCDropoutError(
            f"`probs` must be shaped [passes, ..., classes], with two classes or more; got {list(probs.shape)}. "
            "`to_probabilities` gives a binary head its second class."
        )
    moments = ProbabilityMoments(-1)
    moments.add(probs.detach().to(torch.promote_types(probs.dtype, torch.float32)))
    return moments.finish()


def decompose_variance(means: Tensor, variances: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Score the passes of a regression model, by the law of total variance.

    Args:
        means: The predicted means, ``[passes, ...]``.
        variances: The predicted variances, ``[passes, ...]``, if the model has any.

    Returns:
        The mean, the aleatoric variance (0 without ``variances``) and the epistemic variance, each shaped ``[...]``.

    Example:
        >>> [float(part) for part in decompose_variance(torch.tensor([1.0, 3.0]), torch.tensor([0.5, 1.5]))]
        [2.0, 1.0, 1.0]
    """
    moments = GaussianMoments()
    moments.add(means.detach(), None if variances is None else variances.detach())
    return moments.finish()
