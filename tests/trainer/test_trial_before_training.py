"""Without a sanity check, errors are raised on the first training batch, and no validation sample is read for it."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from tiny_runs import Classifier, SampleDataset, fit, make_callback, make_dataset, make_loader, make_mlp, make_trainer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from lightning_mcdu import MCDropoutError

ROWS = [(torch.arange(1, 3 + index % 4), index % 3) for index in range(12)]


def pad_rows(rows):
    tokens, labels = zip(*rows, strict=True)
    return pad_sequence(tokens, batch_first=True), torch.tensor(labels)


def test_no_validation_sample_is_read_before_the_first_validation():
    dataset = SampleDataset()
    early_loads = []
    recorder = LambdaCallback(on_train_batch_end=lambda *_: early_loads.extend(dataset.loads))
    callback = make_callback(pool=make_dataset())
    val = make_loader(dataset, collate_fn=lambda samples: default_collate(samples))
    fit(Classifier(), callback, recorder, val=val, num_sanity_val_steps=0)
    assert early_loads == []
    assert len(callback.results["val"]) == 21


def test_an_error_in_the_settings_is_raised_before_the_first_update():
    trainer = make_trainer(make_callback(class_names=["a"]), num_sanity_val_steps=0)
    with pytest.raises(MCDropoutError, match=r"set 'val'.*class_names"):
        trainer.fit(Classifier(), make_loader(), make_loader())
    assert trainer.global_step == 0


@pytest.mark.parametrize(
    "keywords", [{}, {"forward_fn": lambda model, batch: model(batch["x"])}, {"id_fn": lambda batch: batch["name"]}]
)
def test_training_batches_of_another_layout_raise_nothing(keywords):
    model = Classifier(step=lambda module, batch: cross_entropy(module(batch["x"] / 2), batch["y"]))
    rows = SampleDataset(shape=lambda x, y, index: {"x": x, "y": y, "name": str(index)})
    callback = make_callback(pool=rows, **keywords)
    fit(model, callback, val=make_loader(rows), num_sanity_val_steps=0)
    assert [len(result) for result in callback.results.values()] == [21, 21]


@pytest.mark.parametrize("source", ["argument", "hook"])
@pytest.mark.parametrize("interval", [1, 2])
def test_a_pool_gets_the_collate_fn_of_validation(source, interval):
    loader = make_loader(ROWS, 4, collate_fn=pad_rows)

    class WithHook(Classifier):
        def val_dataloader(self):
            return loader

    model = (WithHook if source == "hook" else Classifier)(nn.Sequential(nn.EmbeddingBag(9, 4), make_mlp()))
    callback = make_callback(pool=ROWS)
    val = () if source == "hook" else loader
    fit(model, callback, train=loader, val=val, max_epochs=2, num_sanity_val_steps=0, check_val_every_n_epoch=interval)
    torch.testing.assert_close(callback.results["pool"].bald, callback.results["val"].bald)


def test_the_trainer_is_in_the_training_stage_after_scoring_outside_a_loop():
    stages = []

    def record_stage(trainer, *_):
        stages.append(trainer.training)

    recorder = LambdaCallback(on_train_batch_end=record_stage, on_train_epoch_end=record_stage)
    callback = make_callback(pool=make_dataset())
    fit(Classifier(), callback, recorder, val=(), max_epochs=2)
    assert "pool" in callback.results
    assert set(stages) == {True}
