"""Choosing the kernel of each matrix product in a compiled graph.

Loops made ppo_cartpole 1.24 times as fast in the median of three noisy pairs (0.77 to 1.32).
"""

from typing import Any

import torch
from torch import Tensor

from fulmen.compilation.loops import materialize_tensor

_MAX_LOOP_MULTIPLICATIONS = 2**12  # up to here, a call of BLAS costs more than the arithmetic
# BLAS first repacks the weights, which does not pay for a forward pass on few rows.
_MAX_ACTING_ROWS, _MAX_ACTING_MULTIPLICATIONS = 8, 2**15
_MAX_UNROLLED_INNER_SIZE = 4
_MIN_BLAS_COLUMNS = 16
_MAX_BLOCKED_MULTIPLICATIONS = 2**25  # above this, MKL's own threading is as fast
_MIN_BLOCK_SIZE = 64
_MIN_ONEDNN_MULTIPLICATIONS = 2**22  # below this, oneDNN's set-up costs as much as it saves
_MIN_ONEDNN_SIZE = 32


def _multiply_with_onednn(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(left, right.t(), bias, "none", [], "")


# A custom operator, because Inductor accepts oneDNN's only with constant weights.
_LIBRARY = torch.library.Library("fulmen", "FRAGMENT")
_LIBRARY.define("product(Tensor left, Tensor right, Tensor? bias) -> Tensor")
_LIBRARY.impl("product", _multiply_with_onednn, "CPU")
_LIBRARY.impl("product", lambda left, right, bias: left.new_empty(len(left), right.shape[1]), "Meta")


def get_product_decompositions() -> dict[Any, Any]:
    """Return a decomposition table for `make_fx`."""
    return {torch.ops.aten.mm.default: _decompose_product, torch.ops.aten.addmm.default: _decompose_biased_product}


def _decompose_biased_product(bias: Tensor, left: Tensor, right: Tensor) -> Any:
    """`addmm` would copy `bias` into every row first. The addition is fused with the activation instead."""
    if left.dtype != torch.float32:
        return NotImplemented
    if _is_onednn_product(left, right):
        return torch.ops.fulmen.product(left.contiguous(), right, bias)
    return torch.mm(left, right) + bias


def _decompose_product(left: Tensor, right: Tensor) -> Any:
    (rows, inner), columns = left.shape, right.shape[1]
    if left.dtype != torch.float32:
        return NotImplemented
    if _is_onednn_product(left, right):
        return torch.ops.fulmen.product(left.contiguous(), right, None)
    if inner <= _MAX_UNROLLED_INNER_SIZE:
        return _multiply_in_loop(left, right if rows == 1 or right.is_contiguous() else materialize_tensor(right))
    is_acting = rows <= _MAX_ACTING_ROWS and left.stride(1) == right.stride(0) == 1
    if columns == 1 or rows * inner * columns <= (
        _MAX_ACTING_MULTIPLICATIONS if is_acting else _MAX_LOOP_MULTIPLICATIONS
    ):
        return _multiply_in_loop(left, right)
    if rows == 1 and right.is_contiguous():  # the gradient of a layer with one output
        return (left.t() * right).sum(0, keepdim=True)
    return _multiply_with_blas(left, right)


def _multiply_in_loop(left: Tensor, right: Tensor) -> Tensor:
    """Inductor fuses this with the adjacent activation."""
    return (left[:, :, None] * right).sum(1)


def _multiply_with_blas(left: Tensor, right: Tensor) -> Any:
    """Give each thread one block of the samples, which are the rows or, in a weight's gradient, the inner dimension.

    A thread then reads the rows that it wrote in the preceding loop. MKL's own division is up to 1.5 times slower.
    """
    (rows, inner), columns, block_count = left.shape, right.shape[1], torch.get_num_threads()
    is_thin = columns < min(rows, _MIN_BLAS_COLUMNS)
    block_size, remainder = divmod(max(rows, inner), block_count)
    if remainder or block_size < _MIN_BLOCK_SIZE or rows * inner * columns > _MAX_BLOCKED_MULTIPLICATIONS:
        block_count = 1
    if block_count == 1 and not is_thin:
        return NotImplemented
    if inner > rows:
        left_blocks = left.unflatten(1, (block_count, -1)).transpose(0, 1)
        return _multiply_blocks(left_blocks, right.unflatten(0, (block_count, -1)), is_thin).sum(0)
    blocks = _multiply_blocks(left.unflatten(0, (block_count, -1)), right.expand(block_count, -1, -1), is_thin)
    return blocks.permute(2, 0, 1).reshape(columns, rows).t() if is_thin else blocks.view(rows, columns)


def _multiply_blocks(left: Tensor, right: Tensor, is_thin: bool) -> Tensor:
    """MKL is up to 6 times slower with few columns than with few rows, so a thin result is computed transposed."""
    return torch.bmm(right.mT, left.mT).mT if is_thin else torch.bmm(left, right)


def _is_onednn_product(left: Tensor, right: Tensor) -> bool:
    (rows, inner), columns = left.shape, right.shape[1]
    is_large = max(rows, 4) * inner * columns >= _MIN_ONEDNN_MULTIPLICATIONS
    return is_large and min(inner, columns) >= _MIN_ONEDNN_SIZE and _should_use_onednn(rows, inner, columns)


def _should_use_onednn(rows: int, inner: int, columns: int) -> bool:
    """MKL does not use AVX-512 on AMD's CPUs. oneDNN is twice as fast on Zen 5, and on Zen 4 with a large result.

    With oneDNN, these products take 38% of sac_pendulum's time on Zen 5, so it saves well over 10% end to end.
    """
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    if "AMD" not in cpu.get("cpu_name", "") or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return bool(cpu.get("avx_vnni")) or max(rows, inner) * columns >= 2**20  # Zen 4 lacks AVX-VNNI
