"""Returns and advantages of a rollout, on any device. Tensors are [steps, envs], and require no gradient.

`terminated` disables the bootstrap. `ended` is true where the episode terminated or was truncated, and cuts the trace.
"""

import torch
from torch import Tensor

from fulmen.functional.scan import scan_backward


def compute_td_errors(reward: Tensor, value: Tensor, next_value: Tensor, terminated: Tensor, gamma: float) -> Tensor:
    """Return the one-step errors. At a time limit, `next_value` must be that of the episode's final observation."""
    return (reward - value).add_(next_value.masked_fill(terminated, 0), alpha=gamma)


def compute_discounted_sums(terms: Tensor, ended: Tensor, discount: float) -> Tensor:
    """Return, for each step, the discounted sum of `terms` from that step to the first one where `ended` is true."""
    return scan_backward(terms, torch.full_like(terms, discount).masked_fill_(ended, 0))


def compute_gae(td_error: Tensor, ended: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Return the generalised advantage estimates (Schulman et al. 2016, equation 16).

    Adding the value gives the lambda-return, which for `gae_lambda=1` is the bootstrapped discounted return.
    """
    return compute_discounted_sums(td_error, ended, gamma * gae_lambda)


def compute_vtrace(
    td_error: Tensor, ended: Tensor, rho: Tensor, trace: Tensor, gamma: float, gae_lambda: float
) -> tuple[Tensor, Tensor]:
    """Return V-trace's advantages, and its value targets minus the values (Espeholt et al. 2018, equation 1, remark 2).

    `rho` and `trace` are the clipped importance ratios. Where they are 1, both results equal `compute_gae`.
    """
    decay = torch.full_like(td_error, gamma * gae_lambda).masked_fill_(ended, 0)
    correction = scan_backward(rho * td_error, trace * decay)
    next_correction = torch.cat([correction[1:], torch.zeros_like(correction[:1])])
    return rho * (td_error + decay * next_correction), correction


def compute_return_range(reward: Tensor, terminated: Tensor, gamma: float) -> Tensor:
    """Return the minimum and the maximum, over all steps, of the discounted sum of the rewards from that step on."""
    return torch.stack(compute_discounted_sums(reward, terminated, gamma).aminmax())
