"""Values that change over a run. `progress` goes from 0 to 1."""

import math

import torch
from torch import Tensor

MIN_ADAPTIVE_LR, MAX_ADAPTIVE_LR = 1e-5, 1e-2
_ADAPTIVE_LR_FACTOR = 1.5


def compute_decay_factor(schedule: str, progress: float) -> float:
    """Return the factor, from 1 down to 0, by which `schedule` multiplies its initial value."""
    if schedule == "linear":
        return 1.0 - progress
    if schedule == "cosine":
        return 0.5 * (1.0 + math.cos(math.pi * progress))
    return 1.0


def compute_adaptive_lr(lr: Tensor, kl: Tensor, desired_kl: float) -> Tensor:
    """Return `lr` divided by 1.5 if `kl` is above twice `desired_kl`, or multiplied by 1.5 if it is below half of it.

    This is rsl_rl's rule. A rate never moves past a limit, nor further beyond one.
    """
    decreased = torch.minimum(lr, (lr / _ADAPTIVE_LR_FACTOR).clamp(min=MIN_ADAPTIVE_LR))
    increased = torch.maximum(lr, (lr * _ADAPTIVE_LR_FACTOR).clamp(max=MAX_ADAPTIVE_LR))
    return torch.where(kl > 2 * desired_kl, decreased, torch.where(kl < desired_kl / 2, increased, lr))


def interpolate_linearly(start: float, end: float, progress: float, end_progress: float = 1.0) -> float:
    """Return a value that moves linearly from `start` to `end`, and stays at `end` from `end_progress` on."""
    return end if progress >= end_progress else start + (end - start) * progress / end_progress
