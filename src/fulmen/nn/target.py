"""Target networks, which track an online network by Polyak averaging."""

import copy
from typing import Any, Self, override

import torch
from torch import nn

from fulmen.compilation.traceable import traceable


@traceable
class TargetNetwork(nn.Module):
    """A copy of `online`, for TD targets. It is called as `online` is, gets no gradients and stays in evaluation mode.

    target_critics = TargetNetwork(critics)
    next_q_values = target_critics(next_obs, next_action)
    target_critics.polyak_update(critics, tau=0.005)  # after each update
    """

    def __init__(self, online: nn.Module) -> None:
        super().__init__()
        self.network = copy.deepcopy(online).requires_grad_(False).eval()

    @override
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.network(*args, **kwargs)

    @override
    def train(self, mode: bool = True) -> Self:
        return self

    @torch.no_grad()
    def polyak_update(self, online: nn.Module, tau: float) -> None:
        """Set each parameter to `(1 - tau) * target + tau * online`, and copy the buffers. `tau=1` is a hard update."""
        for target_parameter, online_parameter in zip(self.network.parameters(), online.parameters(), strict=True):
            if tau == 1:
                target_parameter.copy_(online_parameter)
            else:
                target_parameter.lerp_(online_parameter, tau)
        for target_buffer, online_buffer in zip(self.network.buffers(), online.buffers(), strict=True):
            target_buffer.copy_(online_buffer)
