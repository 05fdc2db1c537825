"""A stream's ``index`` is the position among all of its samples, also after samples that were left out."""

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_mcdu import MCDropoutUncertaintyCallback

pytestmark = pytest.mark.usefixtures("use_temporary_directory")

INPUTS = torch.randn(14, 4, generator=torch.Generator().manual_seed(0))


class NumberedStream(IterableDataset):
    def __init__(self, unreadable=()):
        self.unreadable = unreadable

    def read_sample(self, position):
        if position in self.unreadable:
            raise OSError(f"sample {position} is truncated")
        return INPUTS[position], position

    def __iter__(self):
        return map(self.read_sample, range(len(INPUTS)))


class StreamOfBatches(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.4), nn.Linear(16, 3))

    def validation_step(self, batch):
        self.log("loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1] % 3))


def score_pool(stream, **settings):
    callback = MCDropoutUncertaintyCallback(4, pool=stream, batch_size=3, id_fn=lambda batch: batch[1], **settings)
    trainer = L.Trainer(callbacks=[callback], accelerator="cpu", logger=False, enable_progress_bar=False)
    trainer.validate(Classifier(), DataLoader(NumberedStream(), 7), verbose=False)
    return callback.results["pool"]


@pytest.mark.parametrize("unreadable", [(0,), (4,), (2, 3, 4, 5, 6, 12)])
def test_unreadable_samples_keep_their_positions(unreadable):
    complete = score_pool(NumberedStream(), acquisition="bald", num_picks=len(INPUTS))
    with pytest.warns(UserWarning, match="unreadable samples"):
        result = score_pool(NumberedStream(unreadable), acquisition="bald", num_picks=5)
    readable = [position for position in range(len(INPUTS)) if position not in unreadable]
    assert result.index.tolist() == result.id.tolist() == readable
    assert result.info.unreadable == unreadable
    assert result.picks.tolist() == [index for index in complete.picks.tolist() if index in readable][:5]
    torch.testing.assert_close(result.bald, complete.bald[readable])


def test_max_samples_counts_readable_samples():
    with pytest.warns(UserWarning, match="unreadable samples"):
        result = score_pool(NumberedStream((1, 4)), max_samples=5)
    assert result.index.tolist() == result.id.tolist() == [0, 2, 3, 5, 6]
    assert sorted(result.picks.tolist()) == [0, 2, 3, 5, 6]


def test_a_batch_with_missing_rows_keeps_its_positions():
    def predict(model, batch):
        logits = model.net(batch[0])
        return logits[:-1] if batch[1].tolist() == [6, 7, 8] else logits

    # The last field differs in shape, so that the batches are not joined.
    batches = [(INPUTS[rows], rows, torch.zeros(len(rows), int(rows[0]))) for rows in torch.arange(14).split(3)]
    with pytest.warns(UserWarning, match="was left out"):
        result = score_pool(DataLoader(StreamOfBatches(batches), None), forward_fn=predict)
    assert result.index.tolist() == result.id.tolist() == [*range(6), *range(9, 14)]
