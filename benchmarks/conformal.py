"""The predictor's sets, intervals and abstention beside MAPIE, TorchCP and `result.threshold`, over random splits.

    python -m benchmarks.conformal [sets] [abstention] [intervals]

All methods get the same network and the same labelled samples. The peers use its output with dropout off, and their
default scores: one minus the label's probability, and the absolute residual. The predictor's passes are computed once.
It needs Debian's dataset-fashion-mnist, and `pip install --no-deps mapie torchcp`.
"""

import sys
import warnings
from collections import defaultdict
from unittest import mock

import numpy as np
import torch
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.image_sets import load_fashion_mnist
from benchmarks.timing import print_table
from lightning_mcdu import MCDropoutError, MCDropoutPredictor
from lightning_mcdu.functional.abstention import select_threshold
from lightning_mcdu.serving.calibration import Guarantees, fit_calibration
from lightning_mcdu.serving.outputs import compute_class_outputs, compute_outputs
from lightning_mcdu.serving.passes import Passes

# TorchCP imports these for its training losses, graphs and language models, none of which runs here.
sys.modules.update({name: mock.Mock() for name in ("torchsort", "torchcp.graph", "torchcp.llm")})
from torchcp import classification, regression  # noqa: E402

TRAIN_SIZE = 10_000
HELD_OUT_SIZE = 8000
TEST_SIZE = 2000
SPLIT_COUNT = 20
CASES = [(3000, 0.9), (3000, 0.95), (1000, 0.95)]  # labelled samples, and coverage
MAX_ERROR = 0.05


class SklearnClassifier(ClassifierMixin, BaseEstimator):
    def __init__(self, model):
        self.model = model
        self.classes_ = np.arange(10)

    def fit(self, inputs, labels):
        return self

    def predict_proba(self, inputs):
        return self.model(torch.as_tensor(inputs)).softmax(1).numpy()

    def predict(self, inputs):
        return self.predict_proba(inputs).argmax(1)


class SklearnRegressor(RegressorMixin, BaseEstimator):
    def __init__(self, model):
        self.model = model
        self.is_fitted_ = True

    def fit(self, inputs, targets):
        return self

    def predict(self, inputs):
        return self.model(torch.as_tensor(inputs))[:, 0].double().numpy()


# Each of these calibrates a peer, and returns its function from inputs to sets or to intervals `[samples, 2]`.
def fit_mapie_sets(model, inputs, labels, coverage):
    peer = SplitConformalClassifier(SklearnClassifier(model), coverage).conformalize(inputs.numpy(), labels.numpy())
    return lambda inputs: torch.from_numpy(peer.predict_set(inputs.numpy())[1][..., 0])


def fit_torchcp_sets(model, inputs, labels, coverage):
    peer = classification.predictor.SplitPredictor(classification.score.LAC(), model)
    peer.calibrate(DataLoader(TensorDataset(inputs, labels), 1024), 1 - coverage)
    return lambda inputs: peer.predict(inputs).bool()


def fit_mapie_intervals(model, inputs, targets, coverage):
    peer = SplitConformalRegressor(SklearnRegressor(model), coverage)
    peer.conformalize(inputs.numpy(), targets[:, 0].double().numpy())
    return lambda inputs: torch.from_numpy(peer.predict_interval(inputs.numpy())[1][..., 0])


def fit_torchcp_intervals(model, inputs, targets, coverage):
    peer = regression.predictor.SplitPredictor(regression.score.ABS(), model)
    peer.calibrate(DataLoader(TensorDataset(inputs, targets), 1024), 1 - coverage)
    return lambda inputs: peer.predict(inputs)[:, 0]


class HeldOutSet:
    """An MLP that is trained on the first samples, and the passes of the others."""

    def __init__(self, inputs, targets, task):
        torch.manual_seed(0)
        is_regression = task == "regression"
        layers = [nn.Linear(inputs.shape[1], 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 64), nn.ReLU()]
        self.model = nn.Sequential(*layers, nn.Dropout(0.2), nn.Linear(64, 1 if is_regression else 10))
        compute_loss = nn.functional.mse_loss if is_regression else nn.functional.cross_entropy
        optimizer = torch.optim.Adam(self.model.parameters(), 3e-3)
        for rows in torch.randint(TRAIN_SIZE, (1000, 128)):
            optimizer.zero_grad()
            compute_loss(self.model(inputs[rows]), targets[rows]).backward()
            optimizer.step()
        self.model.eval().requires_grad_(False)
        self.inputs = inputs[TRAIN_SIZE:]
        self.targets = targets[TRAIN_SIZE:]
        engine = MCDropoutPredictor(self.model, task=task).prepare(self.inputs)._engine
        self.task = engine.task
        self.passes = engine({0: self.inputs})

    def iterate_splits(self, size):
        generator = torch.Generator().manual_seed(size)
        for _ in range(SPLIT_COUNT):
            order = torch.randperm(HELD_OUT_SIZE, generator=generator)
            yield order[:size], order[-TEST_SIZE:]

    def select_passes(self, rows):
        return Passes(*(tensor[rows] for tensor in self.passes))

    def predict(self, rows, test_rows, coverage, max_error=None):
        guarantees = Guarantees(coverage, max_error, 0.95, per_class=False)
        task, calibration = fit_calibration(self.task, self.select_passes(rows), self.targets[rows], guarantees)
        return compute_outputs(task, self.select_passes(test_rows), calibration)

    def predict_with_peers(self, peers, rows, test_rows, coverage):
        arguments = self.model, self.inputs[rows], self.targets[rows], coverage
        return {name: fit_peer(*arguments)(self.inputs[test_rows]) for name, fit_peer in peers.items()}


def print_results(title, results):
    """Print the means of two figures, and the standard error of the second's difference from the predictor's."""
    rows = []
    for name, values in results.items():
        differences = (np.array(values) - np.array(results["predictor"]))[:, 1]
        first, second = np.mean(values, 0)
        rows.append([name, f"{first:.2%}", f"{second:.4f}", f"{differences.std(ddof=1) / len(values) ** 0.5:.4f}"])
    print_table([*title, "Standard error"], rows)


def compare_sets(held_out, size, coverage):
    results = defaultdict(list)
    peers = {"MAPIE": fit_mapie_sets, "TorchCP": fit_torchcp_sets}
    for rows, test_rows in held_out.iterate_splits(size):
        methods = {"predictor": held_out.predict(rows, test_rows, coverage)["prediction_set"]}
        for name, sets in (methods | held_out.predict_with_peers(peers, rows, test_rows, coverage)).items():
            is_covered = sets.gather(1, held_out.targets[test_rows, None])
            results[name].append((is_covered.float().mean(), sets.sum(1).float().mean()))
    print_results([f"Sets, {size} samples, {coverage:.0%}", "Coverage", "Size"], results)


def compare_abstention(held_out, size):
    results = defaultdict(list)
    _, (pred, confidences) = compute_class_outputs(held_out.task, held_out.passes)
    confidence = confidences[:, 0]
    is_wrong = pred != held_out.targets
    for rows, test_rows in held_out.iterate_splits(size):
        accepted = dict.fromkeys(("predictor", "result.threshold"), torch.zeros(TEST_SIZE, dtype=torch.bool))
        errors = {"result.threshold": is_wrong[test_rows], "predictor": is_wrong[test_rows]}
        try:
            outputs = held_out.predict(rows, test_rows, 0.9, MAX_ERROR)
            accepted["predictor"] = outputs["is_accepted"]
            errors["predictor"] = outputs["pred"] != held_out.targets[test_rows]
        except MCDropoutError as error:
            print(f"The predictor accepts nothing: {error}")
        try:
            threshold = select_threshold(confidence[rows], is_wrong[rows], MAX_ERROR)
            accepted["result.threshold"] = confidence[test_rows] >= threshold.confidence
        except MCDropoutError as error:
            print(f"result.threshold accepts nothing: {error}")
        for name, mask in accepted.items():
            results[name].append((errors[name][mask].sum() / mask.sum().clamp_min(1), mask.float().mean()))
    print_results([f"Abstention, {size} samples, {MAX_ERROR:.0%}", "Error", "Accepted"], results)


def compare_intervals(held_out, title, size, coverage):
    results = defaultdict(list)
    peers = {"MAPIE": fit_mapie_intervals, "TorchCP": fit_torchcp_intervals}
    for rows, test_rows in held_out.iterate_splits(size):
        outputs = held_out.predict(rows, test_rows, coverage)
        methods = {"predictor": torch.cat([outputs["lower"], outputs["upper"]], 1)}
        targets = held_out.targets[test_rows, 0]
        for name, intervals in (methods | held_out.predict_with_peers(peers, rows, test_rows, coverage)).items():
            lower, upper = intervals.T
            results[name].append((((lower <= targets) & (targets <= upper)).float().mean(), (upper - lower).mean()))
    print_results([f"{title}, {size} samples, {coverage:.0%}", "Coverage", "Width"], results)


def main(parts):
    warnings.filterwarnings("ignore", module="mapie")
    images, labels = (tensor[: TRAIN_SIZE + HELD_OUT_SIZE] for tensor in load_fashion_mnist("train", 14))
    if "sets" in parts or "abstention" in parts:
        held_out = HeldOutSet(images.flatten(1), labels, "multiclass")
        for size, coverage in CASES if "sets" in parts else ():
            compare_sets(held_out, size, coverage)
        for size in (3000, 1000) if "abstention" in parts else ():
            compare_abstention(held_out, size)
    if "intervals" in parts:
        upper_half, lower_half = (half.flatten(1) for half in images.chunk(2, 2))
        brightness = lower_half.mean(1, keepdim=True)
        held_out = HeldOutSet(upper_half, (brightness - brightness.mean()) / brightness.std(), "regression")
        for size, coverage in CASES:
            compare_intervals(held_out, "Brightness of the lower half", size, coverage)


if __name__ == "__main__":
    main(sys.argv[1:] or ("sets", "abstention", "intervals"))
