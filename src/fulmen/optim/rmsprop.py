"""RMSprop as TensorFlow 1 defines it, which the published A2C and IMPALA settings assume."""

from collections.abc import Iterable
from typing import Any, override

import torch
from torch import Tensor, optim


class RMSpropTF(optim.Optimizer):
    """Unlike in `torch.optim.RMSprop`, `eps` is inside the square root, the mean square starts at 1, and the momentum
    buffer includes the learning rate.

    A step never reads from the device, so `capturable` changes nothing. It declares that CUDA graphs can record it.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-5,
        momentum: float = 0.0,
        centered: bool = False,
        capturable: bool = False,
    ) -> None:
        if not (0 <= alpha <= 1 and eps >= 0 and momentum >= 0):
            raise ValueError(f"Expected alpha in [0, 1], eps >= 0 and momentum >= 0, not {alpha}, {eps}, {momentum}.")
        settings = {"alpha": alpha, "eps": eps, "momentum": momentum, "centered": centered, "capturable": capturable}
        super().__init__(params, {"lr": lr, **settings})

    @override
    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update_parameter(parameter, parameter.grad, group)
        return loss

    def _update_parameter(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, weight = self.state[parameter], 1 - group["alpha"]
        if not state:
            state["square_avg"] = torch.ones_like(parameter)
            for name, setting in (("grad_avg", "centered"), ("momentum_buffer", "momentum")):
                if group[setting]:
                    state[name] = torch.zeros_like(parameter)
        variance = state["square_avg"].lerp_(gradient.square(), weight)
        if group["centered"]:
            variance = variance - state["grad_avg"].lerp_(gradient, weight).square()
        update = group["lr"] * gradient * (variance + group["eps"]).rsqrt()
        if group["momentum"]:
            update = state["momentum_buffer"].mul_(group["momentum"]).add_(update)
        parameter.sub_(update)
