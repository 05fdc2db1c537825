"""How much longer a validation takes with the callback: ``python -m benchmarks.overhead [filter]``.

Each figure is the mean over the scored validations of a ``fit`` after the first, with TensorBoard and the export.
Scored and plain validations alternate, since load and the allocator differ too much between two runs.
"""

import copy
import logging
import sys
import tempfile
import warnings
from statistics import mean

import lightning as L
import timm
import torch
import torchvision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.models import STOCHASTIC_DEPTH, make_mlp, make_resnet
from benchmarks.timing import DEVICE, measure_best_times, print_table, read_clock
from lightning_mcdu import MCDropoutUncertaintyCallback, estimate_uncertainty, sample_passes

PASSES = 30


class Module(L.LightningModule):
    """A module whose training step is cheap, and slightly changes the last parameter."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return list(self.parameters())[-1].square().sum()

    def validation_step(self, batch):
        self.log("loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(list(self.parameters())[-1:], 1e-3)


class ValidationTimer(L.Callback):
    def __init__(self):
        self.times = []

    def on_validation_start(self, *_):
        self.start = read_clock()

    def on_train_epoch_end(self, *_):
        self.times.append(read_clock() - self.start)


def time_validation(model, inputs, batch_size, epochs, shuffle=False, **options):
    """Return the seconds of a validation that is not scored, and the seconds that the callback adds."""
    with torch.no_grad():
        labels = torch.cat([model(x.to(DEVICE)).argmax(1) for x in inputs.split(batch_size)]).to(inputs.device)
    loader = DataLoader(TensorDataset(inputs, labels), batch_size, shuffle)
    timer, callback = ValidationTimer(), MCDropoutUncertaintyCallback(every_n_epochs=2)
    with tempfile.TemporaryDirectory() as directory:
        quiet_options = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
        run_options = {"limit_train_batches": 1, "num_sanity_val_steps": 0, "default_root_dir": directory}
        device = {"accelerator": DEVICE, "devices": 1}
        trainer = L.Trainer(
            max_epochs=2 * epochs, callbacks=[timer, callback], **device, **quiet_options, **run_options, **options
        )
        trainer.fit(Module(copy.deepcopy(model).train()), loader, loader)
    assert len(callback.results["val"]) == len(inputs)
    plain, scored = mean(timer.times[2::2]), mean(timer.times[3::2])
    return plain, scored - plain


class FrozenEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 4).requires_grad_(False), make_mlp(256, 64, 10)

    def forward(self, x):
        return self.head(self.encoder(x).mean(1))


# The model, a sample's shape, the samples and the batch size, whether the loader shuffles, and the epochs.
VALIDATIONS = {
    "ResNet-18": (lambda: make_resnet("resnet18"), (3, 96, 96), 256, 32, False, 6),
    "ResNet-18, shuffled": (lambda: make_resnet("resnet18"), (3, 96, 96), 256, 32, True, 6),
    "RegNetY-400MF": (
        lambda: timm.create_model("regnety_004", num_classes=10, drop_rate=0.2),
        (3, 96, 96),
        512,
        32,
        False,
        6,
    ),
    "MobileNetV3-small": (
        lambda: torchvision.models.mobilenet_v3_small(num_classes=10),
        (3, 128, 128),
        512,
        32,
        False,
        6,
    ),
    "Frozen transformer encoder": (FrozenEncoder, (64, 256), 256, 32, False, 6),
    "MLP 2-64-3": (lambda: make_mlp(2, 64, 3), (2,), 300, 100, False, 60),
}


def measure_validation(name):
    build, shape, count, batch_size, shuffle, epochs = VALIDATIONS[name]
    plain, added = time_validation(build().eval().to(DEVICE), torch.randn(count, *shape), batch_size, epochs, shuffle)
    return name, f"{count} / {batch_size}", f"{plain * 1e3:,.0f}", f"{added * 1e3:,.1f}", f"{added / plain:.2f}"


def measure_stochastic_depth(case):
    model, inputs = case.build().eval().to(DEVICE), case.make_inputs()
    looped, batches = copy.deepcopy(model).train(), [x.to(DEVICE) for x in inputs.split(case.batch_size)]
    for module in looped.modules():
        module.training &= not hasattr(module, "running_mean")
    jobs = {
        "loop": torch.no_grad()(lambda: [looped(x) for x in batches for _ in range(PASSES // 5)]),
        "estimate": lambda: estimate_uncertainty(model, inputs, batch_size=case.batch_size, progress=False),
        "sample": lambda: [sample_passes(model, x) for x in batches],
    }
    times = measure_best_times(jobs, 2)
    loop, added = 5 * times["loop"], time_validation(model, inputs, case.batch_size, 6)[1]
    ratios = (loop / own_seconds for own_seconds in (times["estimate"], times["sample"], added))
    return case.name, f"{case.count} / {case.batch_size}", f"{loop * 1e3:,.0f}", *(f"{ratio:.2f}" for ratio in ratios)


def main(name_filter=""):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    headings = ["Model", "Samples / batch", "A validation, ms", "The callback adds, ms", "In validations"]
    print_table(headings, (measure_validation(name) for name in VALIDATIONS if name_filter in name))
    headings = ["Model", "Samples / batch", "Loop, ms", "`estimate_uncertainty`", "`sample_passes`", "Callback"]
    print_table(headings, (measure_stochastic_depth(case) for case in STOCHASTIC_DEPTH if name_filter in case.name))


if __name__ == "__main__":
    main(*sys.argv[1:])
