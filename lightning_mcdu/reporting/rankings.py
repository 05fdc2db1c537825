"""The rankings of samples other than the queue: the likeliest errors, and the most novel samples."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_mcdu.functional.ranking import find_top_rows
from lightning_mcdu.record import Record

_DEFAULT_LENGTH = 10  # for a model without stochastic layers, which has no queue to take the length from


class Ranking(NamedTuple):
    """The samples with the highest values of one column."""

    key: str  # in a logger
    title: str
    column: str
    samples: Tensor  # their `index`, highest value first


_DEFINITIONS = (("likeliest_errors", "Likeliest errors", "error_prob"), ("most_novel", "Most novel", "novelty"))


def find_rankings(record: Record) -> list[Ranking]:
    """Return the rankings whose column ``record`` has. Each is as long as the queue, and none is empty."""
    length = len(record.queue) if record.stochastic else _DEFAULT_LENGTH
    rankings = []
    for key, title, column in _DEFINITIONS:
        if (scores := record.columns.get(column)) is not None:
            rows = find_top_rows(scores.nan_to_num(-torch.inf), length)
            rankings.append(Ranking(key, title, column, record.index[rows[~scores[rows].isnan()]]))
    return [ranking for ranking in rankings if len(ranking.samples)]
