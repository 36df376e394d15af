"""Recurrent cells over whole sequences, on PyTorch's fused kernels for the CPU.

`x` is [steps, sequences, features], and `weights` are a cell's `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`.
"""

import itertools
from typing import Any, override

import torch
from torch import Tensor, nn

_CLOSED_GATE_LOGIT = -1e4  # its sigmoid is exactly 0
_MAX_SAVED_PASSES = 8


def unroll_cell(x: Tensor, state: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the outputs, in time-major rows, and the last state."""
    options = (True, 1, 0.0, torch.is_grad_enabled(), False, False)  # biases, layers, dropout, training, ...
    initial_states = [half.contiguous() for half in state[None].split(weights[1].shape[1], dim=2)]
    with torch.autocast("cpu", enabled=False):
        if len(initial_states) == 2:
            outputs, *last_states = torch.lstm(x.float(), initial_states, weights, *options)
        else:
            outputs, *last_states = torch.gru(x.float(), initial_states[0], weights, *options)
    return outputs.flatten(0, 1), torch.cat(last_states, dim=2)[0]


def unroll_with_restarts(x: Tensor, state: Tensor, restarts: Tensor, *weights: Tensor) -> Tensor:
    """Return the outputs, with the state reset to zero before each step where `restarts` is true.

    The fused kernels are several times faster than a loop, but cannot reset a state. So a padding step is inserted
    before each restart. It sets an extra input feature, whose weights close the gates and leave a state of exactly 0.
    """
    # The gates come in the order input, forget, cell, output; or reset, update, new.
    input_weight, hidden_weight, bias, hidden_bias = weights
    size, (steps, sequences) = hidden_weight.shape[1], restarts.shape
    remaining_logits = torch.zeros_like(bias[2 * size :]) if state.shape[1] == 2 * size else -bias[2 * size :]
    reset_weight = torch.cat([bias.new_full((2 * size,), _CLOSED_GATE_LOGIT), remaining_logits])
    input_weight = torch.cat([input_weight, reset_weight[:, None]], dim=1)

    position = torch.arange(steps, device=x.device)[:, None] + restarts.cumsum(0)
    rows = (position * sequences + torch.arange(sequences, device=x.device)).flatten()
    x = nn.functional.pad(x.flatten(0, 1), (0, 1))
    function = _OpaqueUnroll.apply if torch.compiler.is_compiling() else _unroll_padded_rows
    return function(state, rows, x, input_weight, hidden_weight, bias, hidden_bias)


def _unroll_padded_rows(state: Tensor, rows: Tensor, x: Tensor, *weights: Tensor) -> Tensor:
    """`rows` holds the index of each row of `x` in the padded input. All other rows are padding."""
    padded = x.new_zeros(int(rows.max()) // len(state) + 1, len(state), x.shape[1])
    padded[..., -1] = 1
    padded = padded.flatten(0, 1).index_copy(0, rows, x).view_as(padded)
    return unroll_cell(padded, state, *weights)[0].index_select(0, rows)


# The padded length depends on the data, so it cannot be traced. A compiled update instead calls the function above,
# and later its gradient, as two opaque operators. The first returns a handle to its autograd graph for the second.
# This makes ppo_lstm 1.3 times as fast as with eager updates.

_saved_passes: dict[int, tuple[Tensor, list[Tensor]]] = {}
_handles = itertools.count()


def _run_forward(state: Tensor, rows: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]  # the graph may reuse its buffers
    with torch.enable_grad():
        outputs = _unroll_padded_rows(state.clone(), rows.clone(), *leaves)
    _saved_passes[handle := next(_handles)] = outputs, leaves
    _saved_passes.pop(handle - _MAX_SAVED_PASSES, None)  # a frozen cell has no backward pass
    return outputs.detach(), torch.tensor(handle)


def _run_backward(handle: Tensor, gradient: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    outputs, leaves = _saved_passes.pop(int(handle))
    return tuple(
        part.clone(memory_format=torch.contiguous_format) for part in torch.autograd.grad(outputs, leaves, gradient)
    )


def _infer_forward_shapes(state: Tensor, rows: Tensor, x: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
    return state.new_empty(len(rows), weights[1].shape[1]), state.new_empty((), dtype=torch.int64)


_INPUT_SCHEMA = "Tensor x, Tensor w_ih, Tensor w_hh, Tensor b_ih, Tensor b_hh"
_LIBRARY = torch.library.Library("fulmen", "FRAGMENT")
_LIBRARY.define(f"unroll(Tensor state, Tensor rows, {_INPUT_SCHEMA}) -> (Tensor, Tensor)")
_LIBRARY.define(f"unroll_backward(Tensor handle, Tensor gradient, {_INPUT_SCHEMA}) -> ({', '.join(['Tensor'] * 5)})")
_LIBRARY.impl("unroll", _run_forward, "CPU")
_LIBRARY.impl("unroll", _infer_forward_shapes, "Meta")
_LIBRARY.impl("unroll_backward", _run_backward, "CPU")
_LIBRARY.impl("unroll_backward", lambda _, __, *inputs: tuple(part.new_empty(part.shape) for part in inputs), "Meta")


class _OpaqueUnroll(torch.autograd.Function):
    @staticmethod
    @override
    def forward(context: Any, state: Tensor, rows: Tensor, *inputs: Tensor) -> Tensor:
        outputs, handle = torch.ops.fulmen.unroll(state, rows, *inputs)
        context.save_for_backward(handle, *inputs)
        return outputs

    @staticmethod
    @override
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        handle, *inputs = context.saved_tensors
        return None, None, *torch.ops.fulmen.unroll_backward(handle, *gradients, *inputs)
