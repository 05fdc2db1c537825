"""The handler for stacked recurrent layers, whose kernels draw their own dropout. It runs the layers one by one."""

import warnings
from typing import Any

import torch
from torch import Tensor

from lightning_mcdu.sampling.noise import recurrent_cells
from lightning_mcdu.sampling.noise.dropout import apply_dropout
from lightning_mcdu.sampling.noise.folding import fold_passes_into_batch
from lightning_mcdu.sampling.noise.interception import Handler, Interceptor
from lightning_mcdu.sampling.noise.untraceable import call_as_one_operation


def _handle_recurrent(mode: Interceptor, func: Any, /, values: Tensor, *args: Any) -> Any:
    # A packed input has a leading argument `batch_sizes`, and any other a trailing argument `batch_first`.
    is_packed = not isinstance(args[2], bool)
    leading_args = args[:1] if is_packed else ()
    state, weights, has_biases, layer_count, rate, training, bidirectional, *trailing_args = args[len(leading_args) :]
    draws = [mode.add_dropout_draw("recurrent dropout", rate, training) for _ in range(layer_count - 1)]
    states = [state] if isinstance(state, Tensor) else list(state)
    batch_axis = 0 if trailing_args and trailing_args[0] else 1

    def run_layers(values: Tensor, states: list[Tensor], weights: list[Tensor], layer_count: int) -> Any:
        def call_kernel(values: Tensor, *states: Tensor) -> Any:
            if recurrent_cells.is_supported(func, values, states, weights):
                batch_sizes = leading_args[0] if is_packed else None
                steps = values if is_packed else values.transpose(1, batch_axis)
                output, *final = recurrent_cells.run_cells(func, steps, batch_sizes, states, weights, layer_count)
                return output if is_packed else output.transpose(1, batch_axis), *final
            state = states[0] if len(states) == 1 else states
            options = has_biases, layer_count, 0.0, False, bidirectional
            return func(values, *leading_args, state, weights, *options, *trailing_args)

        if mode.vectorised and not is_packed:
            return fold_passes_into_batch(call_kernel, [values, *states], [batch_axis, 1, 1])
        return call_kernel(values, *states)

    if not any(draws) and mode.observer and not mode.supply:  # tracing each time step would add no information
        return call_as_one_operation("linear", mode, run_layers, values, states, weights, layer_count)
    if not any(draws):
        return run_layers(values, states, weights, layer_count)
    final_states = []
    weight_count = len(weights) // layer_count
    for index, draw in enumerate([*draws, None]):
        layer_states = [state.chunk(layer_count)[index] for state in states]
        layer_weights = weights[index * weight_count : (index + 1) * weight_count]
        with warnings.catch_warnings():  # cuDNN warns when it copies the weights of a call into one buffer
            warnings.filterwarnings("ignore", "RNN module weights are not part")
            values, *final_state = run_layers(values, layer_states, layer_weights, 1)
        final_states.append(final_state)
        if draw:
            draw.ordered = not is_packed
            values = apply_dropout(mode, draw, values)
    return values, *map(torch.cat, zip(*final_states, strict=True))


HANDLERS: dict[Any, Handler] = dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), _handle_recurrent)
