"""The package's own LSTM and GRU cells give the numbers of torch's kernels."""

import math

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lightning_mcdu import sample_passes
from lightning_mcdu.sampling.noise import recurrent_cells


class Tagger(nn.Module):
    """Returns the outputs and the final states, so that a fault in any of them shows."""

    def __init__(self, recurrence, layout):
        super().__init__()
        self.dropout, self.recurrence, self.layout = nn.Dropout(0.3), recurrence, layout

    def forward(self, x):
        values = self.dropout(x)
        if self.layout == "packed":
            lengths = 1 + (x[:, 0, 0].abs() * 100).long() % x.shape[1]
            output, state = self.recurrence(pack_padded_sequence(values, lengths, True, False))
            output = pad_packed_sequence(output, True, total_length=x.shape[1])[0]
        else:
            batch_axis = int(self.layout == "time first")
            output, state = self.recurrence(values.transpose(0, batch_axis))
            output = output.transpose(0, batch_axis)
        states = state if isinstance(state, tuple) else [state]
        return torch.cat([output.flatten(1), *(each.transpose(0, 1).flatten(1) for each in states)], 1)


def compare_with_kernels(monkeypatch, recurrence, layout):
    """Assert equal passes, and return whether the cells ran."""
    model, inputs = Tagger(recurrence, layout), 3 * torch.randn(6, 5, 4)
    calls, run_cells = [], recurrent_cells.run_cells
    monkeypatch.setattr(recurrent_cells, "run_cells", lambda *args: calls.append(args) or run_cells(*args))
    monkeypatch.setattr(recurrent_cells, "_MIN_STATE_ELEMENTS", math.inf)
    expected = sample_passes(model, inputs, 4)
    monkeypatch.setattr(recurrent_cells, "_MIN_STATE_ELEMENTS", 0)
    torch.testing.assert_close(sample_passes(model, inputs, 4), expected)
    return bool(calls)


@pytest.mark.parametrize("layout", ["batch first", "time first", "packed"])
@pytest.mark.parametrize(
    "options", [{"dropout": 0.2}, {"bidirectional": True}, {"bidirectional": True, "dropout": 0.2}]
)
@pytest.mark.parametrize("layer_type", [nn.LSTM, nn.GRU])
def test_cells_equal_the_kernels(monkeypatch, layer_type, options, layout):
    torch.manual_seed(0)
    assert compare_with_kernels(
        monkeypatch, layer_type(4, 7, 2, batch_first=layout == "batch first", **options), layout
    )


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("options", [{"bias": False}, {"proj_size": 3}, {"bias": False, "proj_size": 3}])
def test_other_layers_keep_the_kernels(monkeypatch, options):
    torch.manual_seed(0)
    assert not compare_with_kernels(monkeypatch, nn.LSTM(4, 7, 2, **options), "time first")
