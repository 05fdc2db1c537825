"""BatchBALD (Kirsch, van Amersfoort and Gal, 2019): maximize the mutual information of labels and weights.

The batch grows greedily. Each *configuration*, a labelling of the picks so far, gives a posterior over the passes,
and a candidate's gain is its BALD under that posterior, averaged over the configurations.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_mcdu.active.collector import Collector
from lightning_mcdu.functional.decomposition import compute_bald, entropy

_MAX_STORED_VALUES = 2**23  # probabilities: 27,962 candidates at 30 passes and 10 classes, 32 MB in float32
_CHUNK_SIZE = 2**17  # values per chunk, so that a chunk fits in the CPU cache
_MIN_PROBABILITY = 1e-30  # so that logarithms are finite and no product is a slow denormal
_GAIN_TOLERANCE = 1e-12
_MIN_GAIN = 1e-9  # nats


class _Candidates(NamedTuple):
    sample_index: Tensor  # [samples]
    bald: Tensor  # -inf for a sample that must not be picked
    probs: Tensor  # [samples, passes, classes]


def _compute_capacity(rows: _Candidates) -> int:
    return max(1, _MAX_STORED_VALUES // rows.probs.shape[1:].numel())


def _keep_top_candidates(chunks: Sequence[_Candidates]) -> _Candidates:
    """Keep the rows with the highest BALD, ties by index. No shape depends on a value, which avoids a device sync."""
    rows = _Candidates(*map(torch.cat, zip(*chunks, strict=True)))
    index, order = rows.sample_index.sort(stable=True)
    scores = rows.bald[order].where(index.diff(prepend=index[:1] - 1) > 0, -torch.inf)  # duplicates sort last
    top = scores.argsort(descending=True, stable=True)[: _compute_capacity(rows)]
    return _Candidates(index[top], scores[top], rows.probs[order[top]])


class BatchBaldCollector(Collector):
    """Stores the passes of the samples with the highest BALD, which is an upper bound on their gain."""

    def __init__(self) -> None:
        self._chunks: list[_Candidates] = []
        self._sample_count = 0

    def add(self, index: Tensor, probs: Tensor | None, embeddings: Tensor | None = None) -> None:
        assert probs is not None
        by_sample = probs.detach().transpose(0, 1).clone(memory_format=torch.contiguous_format)
        scores = compute_bald(by_sample.transpose(0, 1)).nan_to_num(-torch.inf)
        rows = _Candidates(index.to(probs.device, torch.long, copy=True), scores, by_sample)
        self._chunks.append(rows)
        self._sample_count += len(index)
        if self._sample_count > 2 * _compute_capacity(rows):
            self._chunks = [_keep_top_candidates(self._chunks)]
            self._sample_count = _compute_capacity(rows)

    def renumber(self, function: Callable[[Tensor], Tensor]) -> None:
        self._chunks = [rows._replace(sample_index=function(rows.sample_index)) for rows in self._chunks]

    def finalize(self) -> BatchBaldCollector:
        """Discard all but the top candidates, and move those to the CPU."""
        if self._chunks:
            self._chunks = [_Candidates(*(part.cpu() for part in _keep_top_candidates(self._chunks)))]
        return self

    @staticmethod
    def merge(collectors: Sequence[BatchBaldCollector], allowed: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sorted indices in ``allowed``, and the passes, of the candidates that one rank would keep."""
        rows = _keep_top_candidates([chunk for collector in collectors for chunk in collector.finalize()._chunks])
        valid_rows = (rows.bald.isfinite() & torch.isin(rows.sample_index, allowed)).nonzero()[:, 0]
        valid_rows = valid_rows[rows.sample_index[valid_rows].argsort()]
        return rows.sample_index[valid_rows], rows.probs[valid_rows].transpose(0, 1)


class _Configurations(NamedTuple):
    weight: Tensor  # [configurations]
    posterior: Tensor  # [configurations, passes]
    is_exact: bool

    def extend(self, probs: Tensor, max_count: int, generator: torch.Generator) -> _Configurations:
        """Condition on one more pick with ``probs`` ``[classes, passes]``. Subsample to ``max_count``."""
        weight = self.weight[:, None] * (self.posterior @ probs.T)
        is_exact = self.is_exact and weight.numel() <= max_count
        if weight.numel() <= max_count:
            selected = torch.arange(weight.numel())
            weight = weight.flatten()
        else:
            # A posterior's entropy bounds every gain under it, so few draws go to posteriors on a single pass.
            proposal = (weight * (entropy(self.posterior)[:, None] + _MIN_PROBABILITY)).flatten()
            proposal /= proposal.sum()
            quantiles = (torch.arange(max_count) + torch.rand(1, generator=generator, dtype=proposal.dtype)) / max_count
            selected, draw_counts = torch.searchsorted(proposal.cumsum(0)[:-1], quantiles).unique(return_counts=True)
            weight = weight.flatten()[selected] * draw_counts / (max_count * proposal[selected])
        posterior = self.posterior[selected // len(probs)] * probs[selected % len(probs)]
        return _Configurations(
            weight, (posterior / posterior.sum(1, keepdim=True)).clamp_min_(_MIN_PROBABILITY), is_exact
        )

    def update_gains(self, gains: Tensor, probs: Tensor, entropies: Tensor) -> None:
        """Recompute in place the ``gains`` that may be the maximum. A gain of ``-inf`` marks a picked sample.

        ``gains``: ``[samples]``; ``probs``: ``[samples, classes, passes]``; ``entropies``: ``[samples, passes]``.
        A gain never grows with the batch, so its last value bounds it: exactly while the configurations are
        exact, and within their sampling error after that.
        """
        order = gains.argsort(descending=True, stable=True)[: int(gains.isfinite().sum())]
        marginal = self.weight @ self.posterior
        max_gain = -torch.inf
        for rows in order.split(max(1, _CHUNK_SIZE // (probs.shape[1] * max(self.posterior.shape)))):
            if float(gains[rows[0]]) < max_gain - _GAIN_TOLERANCE:
                break
            predicted = probs[rows] @ self.posterior.T  # [rows, classes, configurations]
            new_gains = -(predicted.log().mul_(predicted) @ self.weight).sum(1) - entropies[rows] @ marginal
            gains[rows] = new_gains
            max_gain = max(max_gain, float(new_gains.max()))


def select_batch(probs: Tensor, count: int, seed: int, configurations: int = 1024) -> Tensor:
    """Select samples greedily by BatchBALD.

    Pick ``n + 1`` is exact while ``classes ** n <= configurations``. Later picks use sampled configurations.

    Args:
        probs: Probabilities, ``[passes, samples, classes]``.
        count: The maximum number of picks.
        seed: For sampling the configurations.
        configurations: The maximum number of configurations.

    Returns:
        The positions of the picks, in the order of selection.

    Example:
        >>> heads = torch.tensor([[0.0, 0.0, 0.1], [0.0, 0.0, 0.9], [1.0, 1.0, 0.1], [1.0, 1.0, 0.9]])
        >>> select_batch(torch.stack([heads, 1 - heads], -1), 2, seed=0)  # sample 1 duplicates sample 0
        tensor([0, 2])
    """
    probs = probs.cpu().permute(1, 2, 0).contiguous().double().clamp_min(_MIN_PROBABILITY)
    probs /= probs.sum(1, keepdim=True)
    sample_count, _, pass_count = probs.shape
    entropies = entropy(probs, 1)
    initial_gains = compute_bald(probs.permute(2, 0, 1))
    generator = torch.Generator().manual_seed(seed)
    prior = _Configurations(probs.new_ones(1), probs.new_full((1, pass_count), 1 / pass_count), is_exact=True)
    state = prior
    gains = initial_gains.clone()
    picks: list[int] = []
    while len(picks) < min(count, sample_count):
        state.update_gains(gains, probs, entropies)
        if not state.is_exact and gains.max() < _MIN_GAIN:
            # The information is at most log(passes) nats. Beyond it rounding errors would decide, so restart.
            state = prior
            gains = initial_gains.where(gains.isfinite(), -torch.inf)
        picks.append(int(gains.argmax()))
        gains[picks[-1]] = -torch.inf
        state = state.extend(probs[picks[-1]], configurations, generator)
    return torch.tensor(picks, dtype=torch.long)
