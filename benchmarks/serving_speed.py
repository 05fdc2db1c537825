"""The time of a request to MCDropoutPredictor, beside a loop, stacked passes, MAPIE and TorchCP.

    python -m benchmarks.serving_speed mlp|resnet|transformer|peers [--compile]

The loop and the stacked passes use torch's own dropout and compute only BALD. The predictor is calibrated, and computes
all of its outputs. With --compile, Inductor compiles the predictor, the stacked passes and the model of the loop.
"""

import argparse
from functools import partial

import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.timing import DEVICE, compute_bald, measure_best_times, print_table
from lightning_mcdu import MCDropoutPredictor

PASS_COUNT = 30
CALIBRATION_SIZE = 150


def make_mlp():
    layers = [nn.Linear(784, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 256), nn.ReLU(), nn.Dropout(0.2)]
    return nn.Sequential(*layers, nn.Linear(256, 10)), lambda size: torch.randn(size, 784)


def make_resnet():
    import timm

    sizes = {"channels": (16, 32, 64, 128), "num_classes": 10, "drop_rate": 0.2}
    return timm.models.ResNet(timm.models.resnet.BasicBlock, (2, 2, 2, 2), **sizes), lambda size: torch.randn(
        size, 3, 32, 32
    )


def make_transformer():
    layer = nn.TransformerEncoderLayer(64, 4, 128, 0.1, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(1000, 64), encoder, nn.Flatten(), nn.Linear(16 * 64, 10))
    return model, lambda size: torch.randint(1000, (size, 16))


MODELS = {"mlp": make_mlp, "resnet": make_resnet, "transformer": make_transformer}


def enable_dropout(model):
    for module in model.train().modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval()


def draw_labelled(model, draw_inputs, size):
    """Return inputs, and labels that agree with the model for about two thirds of them."""
    inputs = draw_inputs(size).to(DEVICE)
    labels = model.eval()(inputs).argmax(1)
    return inputs, labels.where(torch.rand_like(labels, dtype=torch.float32) > 0.3, torch.randint_like(labels, 10))


def run_loop(model, inputs):
    return compute_bald(torch.stack([model(inputs) for _ in range(PASS_COUNT)]))


def run_stacked(model, inputs):
    return compute_bald(model(inputs.repeat(PASS_COUNT, *[1] * (inputs.ndim - 1))).unflatten(0, (PASS_COUNT, -1)))


def compare_passes(name, should_compile):
    model, draw_inputs = MODELS[name]()
    data = TensorDataset(*draw_labelled(model.to(DEVICE), draw_inputs, CALIBRATION_SIZE))
    predictor = MCDropoutPredictor(model, PASS_COUNT).calibrate(data)
    enable_dropout(model)
    transform = partial(torch.compile, fullgraph=True, dynamic=False) if should_compile else lambda function: function
    methods = {
        "predictor": transform(predictor),
        "loop": partial(run_loop, transform(model)),
        "stacked": partial(transform(run_stacked), model),
    }
    rows = []
    for size in (1, 256):
        inputs = draw_inputs(size).to(DEVICE)
        jobs = {method: partial(function, inputs) for method, function in methods.items()}
        times = measure_best_times(jobs)  # the first of its rounds includes any compilation
        speedup = min(times["loop"], times["stacked"]) / times["predictor"]
        rows.append([name, size, *(f"{1000 * seconds:.3f}" for seconds in times.values()), f"{speedup:.2f}"])
    print_table(["Model", "Batch", *(f"{method}, ms" for method in methods), "Speed-up"], rows)


def compare_peers():
    from benchmarks.conformal import fit_mapie_sets, fit_torchcp_sets

    model, draw_inputs = make_mlp()
    inputs, labels = (tensor.cpu() for tensor in draw_labelled(model.to(DEVICE), draw_inputs, 3000))
    predictor = MCDropoutPredictor(model.cpu(), PASS_COUNT)
    calibrations = {
        "predictor": partial(predictor.calibrate, TensorDataset(inputs, labels)),
        "MAPIE": partial(fit_mapie_sets, model, inputs, labels, 0.9),
        "TorchCP": partial(fit_torchcp_sets, model, inputs, labels, 0.9),
    }
    methods = {name: calibrate() for name, calibrate in calibrations.items()}
    times = {"Calibrate on 3,000": measure_best_times(calibrations)}
    for size in (1, 256):
        jobs = {name: partial(predict, inputs[:size]) for name, predict in methods.items()}
        times[f"Batch of {size}"] = measure_best_times(jobs)
    rows = [[job, *(f"{1000 * seconds:.3f}" for seconds in row.values())] for job, row in times.items()]
    print_table(["Milliseconds", *methods], rows)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("case", choices=[*MODELS, "peers"])
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if arguments.case == "peers":
        compare_peers()
    else:
        compare_passes(arguments.case, arguments.compile)


if __name__ == "__main__":
    main()
