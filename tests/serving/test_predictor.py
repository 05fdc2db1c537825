import copy
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import zoo
from serving_tools import assert_outputs_close, draw_classes, make_mlp, select_outputs
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lightning_mcdu import MCDropoutError, MCDropoutPredictor, estimate_uncertainty, sample_passes

INPUTS = draw_classes(40, seed=5).tensors[0]


def reload_state(predictor):
    file = io.BytesIO()
    torch.save(predictor.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def count_flops(function, *args):
    with FlopCounterMode(display=False) as counter:
        function(*args)
    return counter.get_total_flops()


def test_an_input_gets_one_answer_in_any_row_batch_and_thread(calibrated_predictor):
    expected = calibrated_predictor(INPUTS)
    generator = torch.Generator().manual_seed(0)
    batches = [torch.randint(40, (size,), generator=generator) for size in (1, 2, 3, 30, 5000) * 3]
    with ThreadPoolExecutor(4) as pool:
        for rows, outputs in zip(
            batches, pool.map(lambda rows: calibrated_predictor(INPUTS[rows]), batches), strict=True
        ):
            assert_outputs_close(outputs, select_outputs(expected, rows))
    with torch.inference_mode():
        assert_outputs_close(calibrated_predictor(input=INPUTS.T.contiguous().T), expected)


def test_concurrent_first_requests_leave_the_model_and_the_generator_unchanged():
    model = nn.Sequential(nn.Dropout(0.5, inplace=True), nn.BatchNorm1d(4), make_mlp())
    model[2][2].eval()  # it is frozen, so it stays off
    flags = [module.training for module in model.modules()]
    state = copy.deepcopy(model.state_dict())
    generator_state = torch.get_rng_state()
    inputs = INPUTS.clone()
    predictor = MCDropoutPredictor(model, 70)  # more than one group of passes
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(predictor, [inputs] * 3))
    assert [module.training for module in model.modules()] == flags
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert torch.get_rng_state().equal(generator_state)
    assert inputs.equal(INPUTS)
    expected = sample_passes(model, inputs, 70, masks="shared").softmax(-1).mean(0)
    for outputs in (*answers, predictor.eval()(inputs), predictor.train()(inputs)):
        torch.testing.assert_close(outputs["probs"], expected)


def test_the_layers_before_the_first_dropout_run_once():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, 3))
    predictor = MCDropoutPredictor(model, 30, add_dropout=0.3).prepare(INPUTS)
    assert count_flops(predictor, INPUTS) == count_flops(model, INPUTS) + 30 * count_flops(model[2], torch.ones(40, 64))
    expected = estimate_uncertainty(model, INPUTS, add_dropout=0.3, masks="shared").bald
    torch.testing.assert_close(predictor(INPUTS)["bald"], expected)


@pytest.mark.filterwarnings("ignore:The predictor keeps a temperature")
def test_a_state_calibrated_after_new_weights_loads_into_a_predictor_with_other_keywords():
    model = make_mlp()
    model[2] = nn.AlphaDropout(0.3)
    original = MCDropoutPredictor(model, 7, seed=3, layers=nn.Dropout).prepare(INPUTS)
    model[0].weight.data *= 2
    original.calibrate(draw_classes(100, seed=1))
    restored = MCDropoutPredictor(copy.deepcopy(model).eval())
    nn.init.zeros_(restored.model[0].weight)
    restored.load_state_dict(reload_state(original))
    assert_outputs_close(restored(INPUTS), original(INPUTS))


def test_the_calibration_survives_a_state_dict_a_copy_and_a_cast(calibrated_predictor):
    expected = calibrated_predictor(INPUTS)
    container = nn.ModuleList([MCDropoutPredictor(make_mlp())])
    container.load_state_dict(reload_state(nn.ModuleList([calibrated_predictor])))
    assert_outputs_close(container[0](INPUTS), expected)
    copied = copy.deepcopy(calibrated_predictor)
    assert copied.model is not calibrated_predictor.model
    assert_outputs_close(copied.double()(INPUTS.double()), expected)


def test_a_state_of_another_format_or_model_is_rejected(calibrated_predictor):
    state = reload_state(calibrated_predictor)
    model = make_mlp()
    model[2].p = 0.5
    with pytest.raises(MCDropoutError, match="passes differ"):
        MCDropoutPredictor(model).load_state_dict(state)
    state["_extra_state"]["format_version"] += 1
    with pytest.raises(MCDropoutError, match="format version 2"):
        MCDropoutPredictor(make_mlp()).load_state_dict(state)


def test_a_request_of_another_shape_gets_the_same_answer_as_after_prepare():
    torch.manual_seed(0)
    layers = [nn.Conv1d(2, 4, 1), nn.Dropout(0.4), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4, 3)]
    predictor = MCDropoutPredictor(nn.Sequential(*layers), 5).prepare(torch.randn(4, 2, 6))
    inputs = torch.randn(3, 2, 9)
    outputs = predictor(inputs)
    with pytest.raises(MCDropoutError, match=r"traced for other arguments \(input: torch.float32 \[batch, 2, 6\]"):
        torch.export.export(predictor, (inputs,))
    assert_outputs_close(torch.export.export(predictor.prepare(inputs), (inputs,)).module()(inputs), outputs)


def test_noise_that_takes_no_mask_raises_with_its_site():
    model, inputs = zoo.make_noise_case(lambda x: x * torch.from_numpy(np.random.rand(*x.shape) > 0.3))
    with pytest.raises(MCDropoutError, match=r"Python or NumPy noise in '\w+'"):
        MCDropoutPredictor(model.eval())(*inputs)
