"""tanh and ELU as inline arithmetic in a compiled graph. Inductor would call SLEEF for each vector.

It makes cartpole_256 1.12 times as fast (one pair), which pays for the private `fma` and `materialize_tensor`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor.inductor_prims import fma

from fulmen.compilation.loops import materialize_tensor

# tanh(x) = x * P(x^2) / Q(x^2): a minimax fit on [-8, 8]. In float32, its relative error is below 4e-7.
_NUMERATOR = (1.529245e-08, 2.1939117e-05, 0.003574313, 0.13446794, 1.0)
_DENOMINATOR = (8.54769e-07, 0.00034157178, 0.026174802, 0.46780124, 1.0)
_SATURATION = 8.0


def get_activation_decompositions() -> dict[Any, Any]:
    """Return a decomposition table for `make_fx`."""
    return {torch.ops.aten.tanh.default: _decompose_tanh, torch.ops.aten.elu_.default: _decompose_inplace_elu}


def _decompose_tanh(x: Tensor) -> Any:
    if x.dtype != torch.float32:
        return NotImplemented
    numerator, denominator = _compute_tanh_fraction(x)
    result = torch.where(x > _SATURATION, 1.0, torch.where(x < -_SATURATION, -1.0, numerator / denominator))
    return materialize_tensor(result) if x.is_contiguous() else result


def _decompose_inplace_elu(x: Tensor, *coefficients: float) -> Any:
    """exp(x) - 1 = 2t / (1 - t), where t = tanh(x / 2). For x <= 0, no digits cancel."""
    if x.dtype != torch.float32 or any(coefficient != 1 for coefficient in coefficients):
        return NotImplemented
    numerator, denominator = _compute_tanh_fraction(0.5 * x)
    negative_branch = torch.where(x < -2 * _SATURATION, -1.0, (numerator + numerator) / (denominator - numerator))
    return x.copy_(materialize_tensor(torch.where(x > 0, x, negative_branch)))


def _compute_tanh_fraction(x: Tensor) -> tuple[Tensor, Tensor]:
    square = x * x
    return x * _evaluate_polynomial(_NUMERATOR, square), _evaluate_polynomial(_DENOMINATOR, square)


def _evaluate_polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    """Horner's rule. `coefficients` start with that of the highest power."""
    result = torch.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        result = fma(result, x, torch.full_like(x, coefficient))
    return result
