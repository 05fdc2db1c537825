"""LSTM and GRU layers for many rows on the CPU, where they are faster than torch's kernels.

They reuse the memory of one time step's gates, which stays in the processor's cache.
"""

from collections.abc import Callable, Sequence
from itertools import batched
from typing import Any

import torch
from torch import Tensor

from lightning_mcdu.batch_tree import is_plain_tensor
from lightning_mcdu.sampling.internals import is_mapped

_MIN_STATE_ELEMENTS = 2**14  # with fewer in a time step, interpreter overhead dominates

type _Cell = Callable[[Tensor, Sequence[Tensor]], None]  # updates the states `[rows, width]`, given one step's input


def is_supported(func: Any, values: Tensor, states: Sequence[Tensor], weights: list[Tensor]) -> bool:
    """Return whether ``run_cells`` can replace ``func``, and is faster. It needs biases, and has no projection."""
    tensors = values, *states, *weights
    if func not in _CELL_FACTORIES or any(map(is_mapped, tensors)):
        return False
    if not all(is_plain_tensor(each.detach()) and each.is_cpu and each.dtype == torch.float32 for each in tensors):
        return False
    is_eager = not (torch.is_autocast_enabled("cpu") or torch.is_grad_enabled() or torch.compiler.is_compiling())
    return is_eager and len(weights) == 4 * len(states[0]) and states[0][0].numel() >= _MIN_STATE_ELEMENTS


def run_cells(
    func: Any,
    values: Tensor,
    batch_sizes: Tensor | None,
    states: Sequence[Tensor],
    weights: list[Tensor],
    layer_count: int,
) -> tuple[Tensor, ...]:
    """Return the output and the final states of ``torch.lstm`` or ``torch.gru``.

    Args:
        values: ``[steps, rows, features]`` or, with ``batch_sizes``, the data of a packed sequence.
        states: ``[layers * directions, rows, width]`` each.
    """

    def split_steps(tensor: Tensor) -> Sequence[Tensor]:
        return tensor.unbind() if batch_sizes is None else tensor.split(batch_sizes.tolist())

    states = [state.clone(memory_format=torch.contiguous_format) for state in states]
    cell_count, row_count, width = states[0].shape
    direction_count = cell_count // layer_count
    cells = [_CELL_FACTORIES[func](row_count, *each) for each in batched(weights, 4, strict=True)]
    for layer in batched(zip(cells, *states, strict=True), direction_count, strict=True):
        output = values.new_empty(*values.shape[:-1], direction_count * width)
        for order, columns, (update_states, *own_states) in zip((1, -1), output.split(width, -1), layer, strict=False):
            for step_input, step_output in zip(
                split_steps(values)[::order], split_steps(columns)[::order], strict=True
            ):
                active_states = [state[: len(step_input)] for state in own_states]
                update_states(step_input, active_states)
                step_output.copy_(active_states[0])
        values = output
    return values, *states


def _apply_tanh(doubled: Tensor) -> Tensor:
    """Overwrite ``2 * x`` by ``tanh(x)``. On some processors, torch's ``tanh`` takes twice as long."""
    return doubled.sigmoid_().mul_(2).sub_(1)


def _make_lstm_cell(row_count: int, weight_ih: Tensor, weight_hh: Tensor, bias_ih: Tensor, bias_hh: Tensor) -> _Cell:
    buffer = weight_ih.new_empty(row_count, len(weight_ih))
    bias = bias_ih + bias_hh

    def update_states(values: Tensor, states: Sequence[Tensor]) -> None:
        hidden, cell = states
        gates = torch.addmm(bias, values, weight_ih.T, out=buffer[: len(values)]).addmm_(hidden, weight_hh.T)
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
        candidate.mul_(2)  # its tanh is `2 * sigmoid(2 * x) - 1`
        gates.sigmoid_()
        cell.mul_(forget_gate).sub_(input_gate).addcmul_(input_gate, candidate, value=2)
        _apply_tanh(torch.mul(cell, 2, out=hidden)).mul_(output_gate)

    return update_states


def _make_gru_cell(row_count: int, weight_ih: Tensor, weight_hh: Tensor, bias_ih: Tensor, bias_hh: Tensor) -> _Cell:
    width = weight_hh.shape[1]
    gate_buffer = weight_ih.new_empty(row_count, 2 * width)
    candidate_buffer = weight_ih.new_empty(row_count, width)
    gate_ih, candidate_ih = weight_ih.T.split(2 * width, 1)
    gate_hh, candidate_hh = weight_hh.T.split(2 * width, 1)
    gate_bias = (bias_ih + bias_hh)[: 2 * width]

    def update_states(values: Tensor, states: Sequence[Tensor]) -> None:
        (hidden,) = states
        gates = torch.addmm(gate_bias, values, gate_ih, out=gate_buffer[: len(values)]).addmm_(hidden, gate_hh)
        reset_gate, update_gate = gates.sigmoid_().chunk(2, 1)
        candidate = torch.addmm(bias_hh[-width:], hidden, candidate_hh, out=candidate_buffer[: len(values)])
        candidate.mul_(reset_gate).add_(bias_ih[-width:]).addmm_(values, candidate_ih, beta=2, alpha=2)
        torch.lerp(_apply_tanh(candidate), hidden, update_gate, out=hidden)

    return update_states


_CELL_FACTORIES: dict[Any, Callable[..., _Cell]] = {torch.lstm: _make_lstm_cell, torch.gru: _make_gru_cell}
