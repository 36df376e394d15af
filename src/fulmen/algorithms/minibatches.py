"""Dividing a rollout into sequences, minibatches and chunks."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fulmen.errors import UsageError
from fulmen.functional.tree import map_leaves

_PREFERRED_SEQUENCE_LENGTH = 32


def choose_sequence_length(requested_length: int | None, rollout_length: int, batch_size: int) -> int:
    """For a policy with memory. By default, the divisor of `rollout_length` that is nearest to 32."""
    divisors = [length for length in range(1, min(rollout_length, batch_size) + 1) if rollout_length % length == 0]
    length = requested_length or min(divisors, key=lambda length: abs(math.log(length / _PREFERRED_SEQUENCE_LENGTH)))
    if length not in divisors or (length == 1 < rollout_length and not requested_length):
        raise UsageError(
            f"With memory, algo.sequence_length must divide buffer.rollout_length={rollout_length} and be at most "
            f"the batch size, {batch_size}. That leaves: {', '.join(map(str, divisors))}."
        )
    return length


def map_rows(function: Callable[..., tuple[Tensor, ...]], chunk_size: int, *arguments: Any) -> tuple[Tensor, ...]:
    """Call `function` on chunks of the rows of `arguments`, whose tensors are [steps, envs, ...].

    Each of its results has one value per row, and is returned as [steps, envs]. The last argument must be a tensor.
    """
    shape, rows = arguments[-1].shape[:2], map_leaves(lambda tensor: tensor.flatten(0, 1), arguments)
    if shape.numel() <= chunk_size:
        return tuple(values.reshape(shape) for values in function(*rows))
    results: list[Tensor] = []
    for start in range(0, shape.numel(), chunk_size):
        chunk = slice(start, start + chunk_size)
        chunk_results = function(*map_leaves(operator.itemgetter(chunk), rows))
        # Small results kept between the chunks' large temporaries would stop the allocator from reusing those.
        results = results or [values.new_empty(shape) for values in chunk_results]
        for result, values in zip(results, chunk_results, strict=True):
            result.view(-1)[chunk] = values
    return tuple(results)


class MinibatchLayout(NamedTuple):
    """Without memory, `sequence_length` is 1."""

    rollout_length: int
    num_envs: int
    sequence_length: int
    batch_size: int
    requested_minibatch_count: int | None = None

    @property
    def minibatch_count(self) -> int:
        if self.requested_minibatch_count:
            return self.requested_minibatch_count
        sequence_count = self.rollout_length * self.num_envs // self.sequence_length
        return math.ceil(sequence_count / max(self.batch_size // self.sequence_length, 1))

    def iterate_indices(self, device: torch.device) -> Iterator[Tensor]:
        """Yield the row indices [sequence_length, sequences] of each minibatch of one epoch."""
        row_count = self.rollout_length * self.num_envs
        if self.sequence_length == 1 < self.minibatch_count:
            yield from torch.randperm(row_count, device=device)[None].tensor_split(self.minibatch_count, dim=1)
            return
        rows = torch.arange(row_count, device=device)
        sequences = rows.view(-1, self.sequence_length, self.num_envs).transpose(0, 1).reshape(self.sequence_length, -1)
        if self.minibatch_count > 1:
            sequences = sequences[:, torch.randperm(sequences.shape[1], device=device)]
        for indices in sequences.tensor_split(self.minibatch_count, dim=1):
            yield indices.clone(memory_format=torch.contiguous_format)
