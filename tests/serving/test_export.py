import subprocess
import sys

import pytest
import torch
import zoo
from serving_tools import assert_outputs_close, draw_classes, make_mlp
from torch import nn
from torch.export import Dim

from lightning_mcdu import MCDropoutError, MCDropoutPredictor, sample_passes
from lightning_mcdu.batch_tree import select_rows

LIBRARY_MODELS = {
    "resnet": lambda: zoo.make_timm_case("resnet", drop_rate=0.3),
    "vit": lambda: zoo.make_timm_case("vit", proj_drop_rate=0.1, attn_drop_rate=0.1, drop_path_rate=0.3),
    "bert": lambda: zoo.make_hugging_face_case("bert", hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1),
}
SERVING_SCRIPT = """
import sys

sys.modules["lightning_mcdu"] = sys.modules["lightning"] = None  # importing them now raises

import torch

torch.save(torch.export.load("predictor.pt2").module()(torch.load("inputs.pt")), "outputs.pt")
"""


class Clipper(nn.Module):
    def forward(self, inputs):
        return inputs.clamp(max=100) if inputs.max() > 100 else inputs


def test_the_exported_file_runs_in_a_process_without_the_package(calibrated_predictor, tmp_path):
    inputs = draw_classes(9, seed=6).tensors[0]
    program = torch.export.export(calibrated_predictor, (inputs[:2],), dynamic_shapes=({0: Dim("batch")},))
    torch.export.save(program, tmp_path / "predictor.pt2")
    torch.save(inputs, tmp_path / "inputs.pt")
    subprocess.run([sys.executable, "-c", SERVING_SCRIPT], cwd=tmp_path, check=True)
    assert_outputs_close(torch.load(tmp_path / "outputs.pt"), calibrated_predictor(inputs))
    assert_outputs_close(program.module()(inputs[:1]), calibrated_predictor(inputs[:1]))


def test_a_calibrated_predictor_compiles_to_one_graph(calibrated_predictor):
    inputs = draw_classes(9, seed=6).tensors[0]
    compiled = torch.compile(calibrated_predictor, fullgraph=True, backend="eager", dynamic=True)
    assert_outputs_close(compiled(inputs), calibrated_predictor(inputs))


@pytest.mark.parametrize("name", LIBRARY_MODELS)
def test_library_models_export_and_compile(name):
    torch.manual_seed(0)
    model, inputs = LIBRARY_MODELS[name]()
    if name == "vit":
        del model.blocks[0]  # it has no stochastic depth, and doubles the time
    expected = sample_passes(model.eval(), inputs, 4, masks="shared").softmax(-1).mean(0)
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
    predictor = MCDropoutPredictor(model, 4).prepare(*args, **kwargs)
    batch_axis = {0: Dim("batch")}
    dynamic_shapes = dict.fromkeys(kwargs, batch_axis) or (batch_axis,)
    exported = torch.export.export(predictor, args, kwargs, dynamic_shapes=dynamic_shapes).module()
    for rows in ([1], [2, 0, 1, 2, 0, 1, 1]):
        request_args, request_kwargs = select_rows((args, kwargs), len(expected), rows)
        torch.testing.assert_close(exported(*request_args, **request_kwargs)["probs"], expected[rows])
    compiled = torch.compile(predictor, fullgraph=True, backend="eager", dynamic=False)
    torch.testing.assert_close(compiled(*args, **kwargs)["probs"], expected)


def test_data_dependent_control_flow_is_served_and_its_export_names_the_site():
    model = nn.Sequential(make_mlp(), nn.Sequential(Clipper()))
    inputs = draw_classes(9, seed=6).tensors[0]
    predictor = MCDropoutPredictor(model, 5)
    with pytest.raises(MCDropoutError, match="Call `calibrate` or `prepare`"):
        torch.export.export(predictor, (inputs,))
    expected = sample_passes(model, inputs, 5, masks="shared").softmax(-1).mean(0)
    torch.testing.assert_close(predictor(inputs)["probs"], expected)
    site = rf"the module '1\.0' \(.*test_export\.py, line {Clipper.forward.__code__.co_firstlineno + 1}\)"
    with pytest.raises(MCDropoutError, match=site):
        torch.export.export(predictor, (inputs,))
    with pytest.raises(Exception, match=site):
        torch.compile(predictor, fullgraph=True, backend="eager")(inputs)
    torch.testing.assert_close(torch.compile(predictor, backend="eager")(inputs)["probs"], expected)


def test_a_model_that_fixes_the_batch_size_names_the_site():
    model = nn.Sequential(make_mlp(), zoo.Custom(lambda _, inputs: inputs.view(len(inputs), -1)))
    inputs = draw_classes(9, seed=6).tensors[0]
    with pytest.raises(MCDropoutError, match=r"the module '1' .*`len\(tensor\)` fixes the batch size"):
        torch.export.export(MCDropoutPredictor(model, 5).prepare(inputs), (inputs,))
