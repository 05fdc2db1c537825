"""The callback's own calls of a step change nothing that the step's code refers to."""

import csv
import random
import sys
from types import ModuleType

import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics
from tiny_runs import Classifier, call_seeded, make_callback, make_dataset, make_loader, make_mlp, make_trainer
from torch.nn import functional as F

from lightning_mcdu import MCDropoutError

X, Y = make_dataset().tensors
GENERATOR = HELPER_GENERATOR = STEP_COUNT = HISTORY = METRIC = AVERAGE = FILE = None
config = ModuleType("config")


class Data(L.LightningDataModule):
    train_dataloader = val_dataloader = staticmethod(make_loader)

    def setup(self, stage):
        self.generator = np.random.RandomState(0)

    def draw_noise(self):
        return self.generator.rand()


class Rows(L.Callback):
    def __init__(self):
        self.rows = []


class Helper:
    call_count = 0

    def __call__(self):
        Helper.call_count += 1
        return HELPER_GENERATOR.random() + 1 / Helper.call_count


class Stateful(Classifier):
    """Both steps are run again: validation has no loss, and reads the size of its batch."""

    def use_state(self):
        return 0

    def read_state(self):
        return ()

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0] + self.use_state()), batch[1])

    def validation_step(self, batch):
        self.use_state()
        self.last_batch = self(batch[0].view(len(batch[0]), -1)), batch[1]


class Generators(Stateful):
    helper = Helper()

    def use_state(self):
        return GENERATOR.random() + self.helper() + self.trainer.datamodule.draw_noise()


class Globals(Stateful):
    def use_state(self):
        global STEP_COUNT
        STEP_COUNT += 1
        config.step_count += 1
        HISTORY[STEP_COUNT].append(1)
        METRIC.update(1.0)
        AVERAGE.update_parameters(self.net)
        print(STEP_COUNT, file=FILE)
        return 1 / STEP_COUNT + 1 / config.step_count

    def read_state(self):
        return HISTORY, METRIC.compute(), AVERAGE.state_dict(), FILE.tell()


class Closures(Stateful):
    def setup(self, stage):
        count, generator = 0, torch.Generator().manual_seed(0)

        def use_state():
            nonlocal count
            count += 1
            return 1 / count + torch.rand((), generator=generator)

        self.use_state = use_state


class Environment(Stateful):
    def setup(self, stage):
        self.trainer.call_count = 0
        self.counts, self.table = np.zeros(100_000), dict.fromkeys(range(5000), 0)

    def use_state(self):
        self.trainer.call_count += 1
        self.trainer.callbacks[0].rows.append(1)
        self.counts[0] += 1
        self.table[0] += 1
        return 0

    def read_state(self):
        return self.trainer.call_count, self.trainer.callbacks[0].rows, self.counts[0], self.table[0]


class LargeArrays(Stateful):
    def setup(self, stage):
        self.row_count, self.offsets = 0, np.ones(2_000_000)
        self.stores = {"rows": np.zeros((1000, 2000)), "counts": np.zeros(2_000_000)}

    def use_state(self):
        self.stores["rows"][self.row_count + 5][:2] = 1
        self.stores["rows"][0] += 1
        np.add.at(self.stores["counts"], [3], 1)
        offsets = self.offsets[[0, 1]]
        offsets[0] = 0
        offsets *= 2
        return float(offsets.sum() - 2) * torch.arange(4)

    def on_train_batch_end(self, *_):
        self.row_count += 1

    def read_state(self):
        return self.stores


class CsvWriters(Stateful):
    def setup(self, stage):
        self.writers = {"plain": csv.writer(FILE), "named": csv.DictWriter(FILE, ["name"])}

    def use_state(self):
        self.writers["plain"].writerow([1])
        self.writers["named"].writerow({"name": 1})
        return 0

    def read_state(self):
        return FILE.tell()


class OwnScheduler(Stateful):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
        return optimizer

    def training_step(self, batch):
        self.scheduler.step()
        return super().training_step(batch)


class FrozenLayer(Stateful):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.net[0].requires_grad_(batch_idx == 1)
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()
        self.net[0].requires_grad_(True)

    def read_state(self):
        return [weight.requires_grad for weight in self.parameters()]


class UnlabelledBatches(Stateful):
    def setup(self, stage):
        self.iterator = (batch for _ in range(9) for batch in make_loader())

    def read_unlabelled(self):
        inputs, _ = next(self.iterator)
        return inputs

    def training_step(self, batch):
        return self(self.read_unlabelled()).softmax(1).var() + super().training_step(batch)


class UnlabelledInputs(UnlabelledBatches):
    def setup(self, stage):
        self.iterator = iter(X.split(3))

    def read_unlabelled(self):
        return next(self.iterator)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize(
    "module_class",
    [
        Generators,
        Globals,
        Closures,
        Environment,
        LargeArrays,
        CsvWriters,
        FrozenLayer,
        OwnScheduler,
        UnlabelledBatches,
        UnlabelledInputs,
    ],
)
def test_the_run_equals_one_without_the_callback(module_class, monkeypatch, tmp_path):
    def fit_module(*callbacks):
        with (tmp_path / "steps.txt").open("w") as file:
            variables = {
                "GENERATOR": np.random.default_rng(0),
                "HELPER_GENERATOR": random.Random(0),
                "STEP_COUNT": 0,
                "HISTORY": [[] for _ in range(32)],
                "METRIC": torchmetrics.SumMetric(),
                "AVERAGE": torch.optim.swa_utils.AveragedModel(make_mlp()),
                "FILE": file,
            }
            for name, value in variables.items():
                monkeypatch.setattr(sys.modules[__name__], name, value)
            Helper.call_count = config.step_count = 0
            module = module_class()
            call_seeded(lambda: make_trainer(Rows(), *callbacks, max_epochs=2).fit(module, datamodule=Data()))
            return module, (module.state_dict(), module.read_state())

    _, expected_state = fit_module()
    module, state = fit_module(callback := make_callback(pool=X))
    torch.testing.assert_close(state, expected_state, rtol=0, atol=0)
    expected_nll = F.cross_entropy(module.eval()(X), Y).item()
    assert callback.results["val"].summary["dropout_off_nll"] == pytest.approx(expected_nll, rel=1e-5)
    assert len(callback.results["pool"]) == 21


def test_an_iterator_of_other_items_is_named_in_the_refusal():
    class TwoViews(UnlabelledBatches):
        def setup(self, stage):
            self.iterator = iter([{"weak": X}] * 9)

        def read_unlabelled(self):
            return next(self.iterator)["weak"]

    with pytest.raises(MCDropoutError, match=r"in place of its iterators' items \(TypeError"):
        make_trainer(make_callback()).fit(module := TwoViews(), datamodule=Data())
    assert len(list(module.iterator)) == 9
