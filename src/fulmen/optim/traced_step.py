"""The step of an elementwise optimizer, in a form that can be traced: it converts no tensor to a Python number."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, override

import torch
from torch import Tensor, optim
from torch.overrides import TorchFunctionMode

_TRACEABLE_OPTIONS = {"fused": False, "foreach": False, "capturable": True}
_MIN_LR = 1e-30  # capturable Adam divides by the learning rate
_UNSCALED_TERMS: dict[Any, Callable[..., Tensor]] = {
    Tensor.add_: torch.positive,
    Tensor.addcmul_: torch.mul,
    Tensor.addcdiv_: torch.div,
}


class UninitializedStateError(Exception):
    """An optimizer creates its state in its first step, so that step must run eagerly."""


def trace_step(optimizer: optim.Optimizer) -> None:
    with reject_state_creation(optimizer), _use_traceable_options(optimizer), _TensorFactorMode(), torch.no_grad():
        inspect.unwrap(type(optimizer).step)(optimizer)


@contextlib.contextmanager
def reject_state_creation(optimizer: optim.Optimizer) -> Iterator[None]:
    """If a step in the block creates state, delete that state and raise `UninitializedStateError`."""
    initialized = _find_initialized_parameters(optimizer)
    try:
        yield
    finally:
        if created := _find_initialized_parameters(optimizer) - initialized:
            for parameter in created:
                del optimizer.state[parameter]
            raise UninitializedStateError


def _find_initialized_parameters(optimizer: optim.Optimizer) -> set[Tensor]:
    return {parameter for parameter, state in optimizer.state.items() if state}


@contextlib.contextmanager
def _use_traceable_options(optimizer: optim.Optimizer) -> Iterator[None]:
    original_groups = [dict(group) for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group.update({key: value for key, value in _TRACEABLE_OPTIONS.items() if key in group})
        group["lr"] = torch.as_tensor(group["lr"]).clamp(min=_MIN_LR)
    try:
        yield
    finally:
        for group, original_group in zip(optimizer.param_groups, original_groups, strict=True):
            group.update(original_group)


class _TensorFactorMode(TorchFunctionMode):
    """Rewrites `add_(x, alpha=lr)` as `add_(x * lr)` if `lr` is a tensor, and likewise `addcmul_` and `addcdiv_`."""

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        factor = kwargs.get("alpha", kwargs.get("value"))
        if isinstance(factor, Tensor) and func in _UNSCALED_TERMS:
            return args[0].add_(_UNSCALED_TERMS[func](*args[1:]) * factor)
        return func(*args, **kwargs)
