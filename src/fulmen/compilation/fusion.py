"""Fusing a function's kernels with Inductor and Triton. This module is imported only on tested PyTorch versions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._inductor
from torch import Tensor

from fulmen.compilation.tracing import trace_function

_OPTIONS: dict[str, Any] = {
    "fallback_random": True,  # the same random numbers as in eager mode
    "deterministic": True,  # no timer chooses the order of a sum
    "compile_threads": 1,  # no pool of worker processes
}


def fuse_kernels(function: Callable[..., list[Tensor]], examples: list[Tensor]) -> Callable[..., Sequence[Tensor]]:
    """Return a form of `function` for a CUDA graph to capture. Its first call loads the kernels."""
    module, storages = trace_function(function, examples, {})
    with torch.no_grad():
        compiled: Any = torch._inductor.compile(module, [*examples, *storages], _OPTIONS)
    return torch.no_grad()(lambda *tensors: compiled(*tensors, *storages))
