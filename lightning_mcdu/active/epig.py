"""EPIG (Bickford Smith et al., 2023): the information of a sample's label about predictions on validation inputs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_mcdu.active.collector import Collector, find_first_rows
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.functional.decomposition import entropy, to_widest_float

_MAX_CLASSES = 32  # the cost is quadratic in the number of classes
_CPU_CHUNK_SIZE = 2**17  # joint probabilities per chunk
_DEVICE_CHUNK_SIZE = 2**24


def compute_epig(probs: Tensor, validation_probs: Tensor) -> Tensor:
    """Compute the mean over validation inputs of ``H[y] + H[y*] - H[y, y*]``.

    The joint distribution is ``p(y, y*) = mean_t p_t(y) p_t(y*)``, over the passes ``t``.

    Args:
        probs: The pool's probabilities, ``[passes, samples, classes]``.
        validation_probs: The same for validation inputs, from the same sub-networks.

    Returns:
        The EPIG of each sample in nats, ``[samples]``.

    Example:
        >>> passes = torch.tensor([[[1.0, 0.0], [0.5, 0.5]], [[0.0, 1.0], [0.5, 0.5]]])
        >>> compute_epig(passes, passes[:, :1]).float()
        tensor([0.6931, 0.0000])
    """
    # The result is a small difference of entropies, and float32 products may run in lower precision.
    probs = to_widest_float(probs)
    targets = to_widest_float(validation_probs)
    pass_count, _, class_count = probs.shape
    pairs_per_chunk = max(1, (_CPU_CHUNK_SIZE if probs.is_cpu else _DEVICE_CHUNK_SIZE) // class_count**2)
    block_size = min(targets.shape[1], max(1, int(pairs_per_chunk**0.5)))
    blocks = [block.flatten(1) / pass_count for block in targets.split(block_size, 1)]
    joint = []
    with torch.autocast(probs.device.type, enabled=False):
        for rows in probs.permute(1, 2, 0).contiguous().split(pairs_per_chunk // block_size):
            joint.append(torch.stack([entropy((rows @ block).flatten(1)) for block in blocks]).sum(0))
    marginal = entropy(probs.mean(0)) + entropy(targets.mean(0)).mean()
    return (marginal - torch.cat(joint) / targets.shape[1]).clamp_min_(0)


def _merge_unlikely_classes(probs: Tensor) -> Tensor:
    """Merge all but each sample's most probable classes into one. The EPIG of the result is a lower bound."""
    if probs.shape[2] <= _MAX_CLASSES:
        return probs
    top_classes = probs.mean(0).topk(_MAX_CLASSES - 1).indices.expand(len(probs), -1, -1)
    return torch.cat([probs.gather(2, top_classes), probs.scatter(2, top_classes, 0).sum(2, keepdim=True)], 2)


class EpigCollector(Collector):
    """Stores the EPIG of each sample of a pool. It stores nothing if no validation sample is finite."""

    def __init__(self, validation_probs: Tensor) -> None:
        self._shape = validation_probs.shape
        finite = validation_probs.detach()[:, validation_probs.isfinite().all(2).all(0)]
        self._targets = to_widest_float(_merge_unlikely_classes(finite))
        self._index: list[Tensor] = []
        self._scores: list[Tensor] = []

    def add(self, index: Tensor, probs: Tensor | None, embeddings: Tensor | None = None) -> None:
        assert probs is not None
        if probs.shape[::2] != self._shape[::2]:
            raise MCDropoutError(
                "EPIG needs the same passes and classes for the pool and the validation data; got "
                f"{list(probs.shape)} and {list(self._shape)}, as [passes, samples, classes]."
            )
        if self._targets.shape[1]:
            self._index.append(index.to(torch.long, copy=True))
            self._scores.append(compute_epig(_merge_unlikely_classes(probs.detach()), self._targets))

    def renumber(self, function: Callable[[Tensor], Tensor]) -> None:
        self._index = [function(index) for index in self._index]

    def finalize(self) -> EpigCollector:
        """Discard the validation probabilities, and move the scores to the CPU."""
        self._targets = torch.zeros(0)
        for chunks in (self._index, self._scores):
            chunks[:] = [torch.cat(chunks).cpu()] if chunks else []
        return self

    @staticmethod
    def merge(collectors: Sequence[EpigCollector], queried: Tensor) -> Tensor:
        """Return the first score of each index in ``queried``, or ``-inf`` if it has none."""
        chunks = [chunk for collector in collectors for chunk in collector.finalize()._index]
        if not chunks:
            return torch.full(queried.shape, -torch.inf)
        index = torch.cat(chunks)
        scores = torch.cat([chunk for collector in collectors for chunk in collector._scores])
        rows, is_stored = find_first_rows(index, queried)
        return scores[rows].nan_to_num(-torch.inf).where(is_stored, -torch.inf)
