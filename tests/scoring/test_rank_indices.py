"""A rank other than 0 gives its own dataset's samples provisional indices, which the rules' collectors must convert."""

from dataclasses import replace

import torch
from torch import nn

from lightning_mcdu.data.sharding import Ranks, Shards
from lightning_mcdu.scoring.pool import PoolEvaluator
from lightning_mcdu.scoring.settings import Settings
from lightning_mcdu.scoring.standalone import open_dataset


def pick_on_rank(rank):
    """Return the picks from a pool that only ``rank`` has. The model has no masks, which depend on the index."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
    pool = torch.randn(60, 6)
    prediction_fn, config = open_dataset(model, pool, Settings(num_passes=2, acquisition="coverage"), "pool", False)
    shards = Shards.from_source(config.shards.source, private=True)
    evaluator = PoolEvaluator(prediction_fn, replace(config, shards=shards, ranks=Ranks(rank, size=1)))
    evaluator.evaluate()
    evaluator.finish()
    return evaluator.compute().picks.tolist()


def test_the_picks_do_not_depend_on_the_rank_that_scored_the_pool():
    expected = pick_on_rank(0)
    assert len(expected) == 10
    assert pick_on_rank(1) == expected
