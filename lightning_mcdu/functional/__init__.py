"""The pure tensor functions that the metric is built on."""

from lightning_mcdu.functional.decomposition import Decomposition, decompose, decompose_variance, entropy
from lightning_mcdu.functional.heads import to_probabilities

__all__ = ["Decomposition", "decompose", "decompose_variance", "entropy", "to_probabilities"]
