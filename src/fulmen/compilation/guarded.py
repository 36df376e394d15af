"""Compilation with `torch.compile`, which recompiles when a Python value that the function reads has changed."""

import types
from collections.abc import Callable
from typing import Any

import torch

from fulmen.compilation.versions import is_tested_torch_version


def compile_with_guards(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """`function` may call `torch.autograd.grad`."""
    function = _copy_function(function)
    if not is_tested_torch_version():
        # The graph breaks at `torch.autograd.grad`, which then runs the compiled backward pass.
        return torch.compile(function, dynamic=False, options={"fallback_random": True})

    from fulmen.compilation import inductor  # it imports PyTorch's private compiler API

    return inductor.compile_with_autograd(function, device)


def _copy_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo limits the recompilations of each code object. With a copy, each run has a limit of its own."""
    assert isinstance(function, types.FunctionType)
    copy = types.FunctionType(
        function.__code__.replace(), function.__globals__, argdefs=function.__defaults__, closure=function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
