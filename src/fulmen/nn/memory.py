"""Recurrent cores. State is one flat vector per env, all zeros at an episode's start."""

from typing import override

import torch
from torch import Tensor, nn

from fulmen.compilation.traceable import traceable
from fulmen.nn.model import Model
from fulmen.nn.unrolling import unroll_cell, unroll_with_restarts


@traceable
class Memory(nn.Module):
    """An LSTM or a GRU over rows in time-major order: `x` is [steps * sequences, features].

    With one step per sequence it is a plain cell. `restarts` marks rows that begin a new episode.
    """

    def __init__(self, kind: str, input_size: int, size: int) -> None:
        super().__init__()
        self.is_lstm, self.size = kind == "lstm", size
        self.cell = nn.LSTMCell(input_size, size) if self.is_lstm else nn.GRUCell(input_size, size)
        self.state_size = 2 * size if self.is_lstm else size

    @override
    def forward(self, x: Tensor, state: Tensor, restarts: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the outputs and the last state. With `restarts`, the returned state is undefined."""
        if x.shape[0] == state.shape[0]:
            return self._step_cell(x, state)
        x = x.unflatten(0, (-1, len(state)))
        restarts = None if restarts is None else restarts.view(x.shape[:2])
        if not x.is_cpu:
            return self.unroll_stepwise(x, state, restarts)
        weights = tuple(self.cell.parameters())
        if restarts is None:
            return unroll_cell(x, state, *weights)
        return unroll_with_restarts(x.float(), state, restarts, *weights), state

    def unroll_stepwise(self, x: Tensor, state: Tensor, restarts: Tensor | None) -> tuple[Tensor, Tensor]:
        """For `x` [steps, sequences, features]. No shape depends on `restarts`, so a CUDA graph can capture it.

        cuDNN's kernels would round to TF32, and so disagree with the cell that acted.
        """
        outputs = []
        for step, step_x in enumerate(x.unbind()):
            if restarts is not None:
                state = state.masked_fill(restarts[step, :, None], 0.0)
            output, state = self._step_cell(step_x, state)
            outputs.append(output)
        return torch.cat(outputs).float(), state

    def _step_cell(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if self.is_lstm:
            hidden, cell = self.cell(x, state.chunk(2, dim=1))
            return hidden, torch.cat([hidden, cell], dim=1).float()
        hidden = self.cell(x, state)
        return hidden, hidden.float()


@traceable
class NoMemory(nn.Module):
    state_size = 0

    def __init__(self, input_size: int) -> None:
        super().__init__()
        self.size = input_size


def make_memory(model: Model, input_size: int) -> Memory | NoMemory:
    if model.memory is None or model.memory == "none":
        return NoMemory(input_size)
    return Memory(model.memory, input_size, model.memory_size)
