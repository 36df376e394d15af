"""Rewriting operators for which Inductor would generate slow loops on a CPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor.inductor_prims import force_stride_order

_SUM_BLOCK_ROWS = 32
_MAX_UNROLLED_SIZE = 7  # Inductor unrolls reductions up to this size


def get_loop_decompositions() -> dict[Any, Any]:
    """Return a decomposition table for `make_fx`."""
    return {
        torch.ops.aten.sum.dim_IntList: _decompose_column_sum,
        torch.ops.aten.gather.default: _decompose_gather,
        torch.ops.aten.scatter_add.default: _decompose_scatter_add,
    }


def materialize_tensor(tensor: Tensor) -> Tensor:
    """Make Inductor store `tensor` contiguously, where it would compute each element again at each use."""
    return force_stride_order(tensor, torch.empty(tensor.shape, device="meta").stride())


def _decompose_column_sum(matrix: Tensor, dims: Sequence[int] | None, keepdim: bool = False, **options: Any) -> Any:
    """Sum a bias's gradient in blocks of rows. Inductor would pass over all rows once for each vector of columns."""
    if options or matrix.ndim != 2 or list(dims or ()) != [0] or not matrix.is_contiguous():
        return NotImplemented
    block_count, remainder = divmod(len(matrix), _SUM_BLOCK_ROWS)
    if remainder or block_count <= _MAX_UNROLLED_SIZE:
        return NotImplemented
    total = matrix.view(block_count, 1, _SUM_BLOCK_ROWS, -1).sum(2).sum(0)
    return total if keepdim else total[0]


def _is_small_choice(values: Tensor, dim: int, index: Tensor) -> bool:
    """Whether `index` selects one of a few elements along `dim`, for every position along the other dimensions."""
    if not values.ndim or not values.is_floating_point():
        return False
    expected_shape = list(values.shape)
    expected_shape[dim] = 1
    return values.shape[dim] <= _MAX_UNROLLED_SIZE and list(index.shape) == expected_shape


def _make_one_hot(values: Tensor, dim: int, index: Tensor) -> Tensor:
    shape = [1] * values.ndim
    shape[dim] = -1
    return index == torch.arange(values.shape[dim], device=values.device).view(shape)


def _decompose_gather(values: Tensor, dim: int, index: Tensor, **options: Any) -> Any:
    """A comparison vectorises over the batch, and an indirect load does not."""
    if options or not _is_small_choice(values, dim, index):
        return NotImplemented
    return torch.where(_make_one_hot(values, dim, index), values, 0.0).sum(dim, keepdim=True)


def _decompose_scatter_add(values: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    """The gradient of `gather`."""
    if not _is_small_choice(values, dim, index) or source.shape != index.shape:
        return NotImplemented
    return torch.where(_make_one_hot(values, dim, index), values + source, values)
