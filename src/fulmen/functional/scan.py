"""The first-order linear recurrence from which all returns and advantages are computed."""

import numpy as np
import torch
from torch import Tensor

from fulmen.functional.kernels import compile_kernel

_KERNEL_DTYPES = (torch.float32, torch.float64)


def scan_backward(terms: Tensor, factors: Tensor) -> Tensor:
    """Return `x` with `x[t] = terms[t] + factors[t] * x[t + 1]`, where `x` is 0 after the last step.

    Both arguments are [steps, envs], on any device, and must not require gradients.
    """
    if terms.is_cpu and terms.dtype in _KERNEL_DTYPES and not torch.compiler.is_compiling():
        return torch.from_numpy(_scan_sequentially(terms.numpy(), factors.numpy()))
    return scan_by_doubling(terms, factors)


def scan_by_doubling(terms: Tensor, factors: Tensor) -> Tensor:
    """Compute `scan_backward` in log2(steps) rounds of tensor operations (Hillis and Steele 1986)."""
    sums, factors, stride = terms.clone(), factors.clone(), 1
    while stride < len(sums):  # invariant: x[t] = sums[t] + factors[t] * x[t + stride]
        sums[:-stride] += factors[:-stride] * sums[stride:]
        factors[:-stride] = factors[:-stride] * factors[stride:]
        stride *= 2
    return sums


@compile_kernel
def _scan_sequentially(terms: np.ndarray, factors: np.ndarray) -> np.ndarray:
    sums = terms.copy()
    for step in range(len(sums) - 2, -1, -1):
        for env in range(sums.shape[1]):
            sums[step, env] += factors[step, env] * sums[step + 1, env]
    return sums
