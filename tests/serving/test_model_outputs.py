"""One output of a multi-task model is served, and other unsupported models get an error with a remedy."""

import copy
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from serving_tools import assert_outputs_close, draw_classes, make_mlp, select_outputs
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_mcdu import MCDropoutError, MCDropoutPredictor

Outputs = namedtuple("Outputs", ["species", "weight"])
INPUTS, SPECIES = draw_classes(200, seed=0).tensors
WEIGHTS = INPUTS.sum(1)


class TwoHeads(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.net = make_mlp(4)
        self.pack = pack

    def forward(self, inputs):
        output = self.net(inputs)
        return self.pack(species=output[:, :3], weight=output[:, 3])


class KeywordModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = make_mlp()

    def forward(self, **batch):
        return self.net(batch["values"] * batch["weights"])


class Detector(nn.Module):
    def forward(self, images):
        return [{"boxes": torch.ones(1, 4), "scores": torch.ones(1), "labels": torch.ones(1).long()} for _ in images]


@pytest.mark.parametrize(("pack", "key"), [(dict, "species"), (Outputs, 0), (SimpleNamespace, "species")])
def test_selected_output_equals_a_model_with_only_that_output(pack, key):
    single_head = TwoHeads(lambda species, weight: species)
    expected = MCDropoutPredictor(single_head, 4).calibrate(TensorDataset(INPUTS, SPECIES))
    predictor = MCDropoutPredictor(TwoHeads(pack), 4, output=key)
    predictor.calibrate(TensorDataset(INPUTS, WEIGHTS, SPECIES), target_fn=lambda batch: batch[2])
    assert_outputs_close(predictor(INPUTS), expected(INPUTS))


@pytest.mark.filterwarnings("error:No complete tensor")
def test_selected_output_is_saved_and_exported(tmp_path):
    predictor = MCDropoutPredictor(TwoHeads(Outputs), 4, task="regression", output="weight")
    samples = [{"inputs": row, "species": 0, "weight": weight} for row, weight in zip(INPUTS, WEIGHTS, strict=True)]
    expected = predictor.calibrate(samples, target_fn=lambda batch: batch["weight"])(INPUTS)
    assert expected["upper"].shape == (200,)
    restored = MCDropoutPredictor(TwoHeads(Outputs))
    restored.load_state_dict(predictor.state_dict())
    torch.export.save(torch.export.export(predictor, (INPUTS,)), tmp_path / "predictor.pt2")
    program = torch.export.load(tmp_path / "predictor.pt2").module()
    for served in (restored, copy.deepcopy(predictor), program):
        assert_outputs_close(served(INPUTS), expected)


def test_model_with_variadic_keywords_is_exported():
    request = {"values": INPUTS[:5], "weights": INPUTS[5:10]}
    predictor = MCDropoutPredictor(KeywordModel(), 4).prepare(**request)
    shapes = {name: {0: torch.export.Dim("batch")} for name in request}
    program = torch.export.export(predictor, (), request, dynamic_shapes=shapes).module()
    assert_outputs_close(program(**select_outputs(request, slice(3))), select_outputs(predictor(**request), slice(3)))


@pytest.mark.parametrize(
    ("key", "message"),
    [(None, "Pass `output` to select one of"), ("size", "`output` is 'size', but .* the entries")],
)
def test_missing_output_key_lists_the_entries(key, message):
    with pytest.raises(MCDropoutError, match=message + r".* \['species', 'weight'\]"):
        MCDropoutPredictor(TwoHeads(dict), output=key)(INPUTS)


def test_ambiguous_batch_names_an_argument_of_calibrate():
    with pytest.raises(MCDropoutError, match=r"\)\. Pass `target_fn`, and batches"):
        MCDropoutPredictor(TwoHeads(dict), output="species").calibrate(TensorDataset(INPUTS, WEIGHTS, SPECIES))


def test_segmenter_is_rejected_at_its_first_batch():
    predictor = MCDropoutPredictor(nn.Sequential(nn.Dropout(), nn.Conv2d(1, 3, 1)))
    message = r"shaped \[batch, 3, 4, 4\].*`estimate_uncertainty"
    with pytest.raises(MCDropoutError, match=message):
        predictor(torch.ones(2, 1, 4, 4))
    with pytest.raises(MCDropoutError, match=message):
        predictor.calibrate(TensorDataset(torch.ones(2, 1, 4, 4), torch.zeros(2, 4, 4).long()))


def test_detector_is_rejected_at_its_first_batch():
    image = torch.ones(3, 8, 8)
    target = {"boxes": torch.ones(1, 4), "labels": torch.ones(1).long()}
    loader = DataLoader([(image, target)] * 2, 2, collate_fn=lambda samples: tuple(zip(*samples, strict=True)))
    message = "is a detector.*`estimate_uncertainty"
    with pytest.raises(MCDropoutError, match=message):
        MCDropoutPredictor(Detector())([image])
    with pytest.raises(MCDropoutError, match=message):
        MCDropoutPredictor(Detector()).calibrate(loader)
