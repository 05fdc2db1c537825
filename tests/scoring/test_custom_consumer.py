"""A new ``BatchConsumer``, written from its documented interface alone."""

from dataclasses import replace

import pytest
import torch
from tiny_runs import PASS_COUNT, Stream, make_dataset, make_loader, make_mlp

from lightning_mcdu import estimate_uncertainty, sample_passes
from lightning_mcdu.scoring.consumers import BatchConsumer, Requirements
from lightning_mcdu.scoring.evaluator import Evaluator
from lightning_mcdu.scoring.settings import Settings
from lightning_mcdu.scoring.standalone import open_dataset

X, Y = make_dataset().tensors


class EmbeddingNorm(BatchConsumer):
    """Adds the column ``embedding_norm``."""

    requirements = Requirements(embeddings=True)

    def __init__(self):
        self.parts = []

    def update(self, block):
        self.parts.append((block.index, block.embeddings.norm(dim=1).cpu()))

    def compute(self, result, context):
        norms = torch.zeros(len(result))
        for parts in context.ranks.gather([] if context.is_duplicate else self.parts):
            for index, values in parts:
                norms[result.rows(context.renumber(index))] = values
        return replace(result, columns={**result.columns, "embedding_norm": norms})


class MaxShift(BatchConsumer):
    """Streams the passes, and adds their largest deviation from the prediction without noise to the summary."""

    requirements = Requirements(dropout_off=True)
    max_shift = 0.0

    def add_chunk(self, block, chunk):
        self.max_shift = max(self.max_shift, float((chunk["output"] - block.dropout_off["output"]).abs().max()))

    def compute(self, result, context):
        return replace(result, summary={**result.summary, "max_shift": max(context.ranks.gather(self.max_shift))})


@pytest.mark.parametrize("data", [X, make_loader(Stream(X))], ids=["tensor", "stream"])
def test_consumers_get_what_they_require_from_the_same_passes(data):
    model = make_mlp()
    prediction_fn, config = open_dataset(model, data, Settings(num_passes=PASS_COUNT), None, False)
    evaluator = Evaluator(prediction_fn, config, [EmbeddingNorm(), MaxShift()])
    evaluator.evaluate()
    evaluator.finish()
    result = evaluator.compute()

    torch.testing.assert_close(result.bald, estimate_uncertainty(model, X, PASS_COUNT).bald)
    torch.testing.assert_close(result.embedding_norm, model[0](X).norm(dim=1))
    shifts = sample_passes(model, X, PASS_COUNT) - model[2](model[0](X)).detach()
    assert result.summary["max_shift"] == pytest.approx(float(shifts.abs().max()), rel=1e-5)
