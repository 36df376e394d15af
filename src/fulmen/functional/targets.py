"""The regression targets of value-based algorithms. `discount` is per row, and 0 after a termination."""

import torch
from torch import Tensor

_RESCALING_EPSILON = 1e-3


def compute_td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    return (reward + discount * next_value).detach()


def project_distribution(support: Tensor, atoms: Tensor, probabilities: Tensor) -> Tensor:
    """Split each atom's probability between its two neighbours on a uniform grid (Bellemare et al. 2017).

    `support` is [points]; `atoms` and `probabilities` are [batch, atoms]. Atoms are clamped to the grid's range.
    """
    last_index = len(support) - 1
    position = ((atoms - support[0]) / (support[-1] - support[0]) * last_index).clamp(0, last_index)
    lower_index = position.nan_to_num().floor().clamp(max=last_index - 1)
    upper_mass = probabilities * (position - lower_index)
    projected = torch.zeros(len(atoms), len(support), device=atoms.device)
    projected = projected.scatter_add(1, lower_index.long(), probabilities - upper_mass)
    return projected.scatter_add(1, lower_index.long() + 1, upper_mass).detach()


def rescale_value(value: Tensor) -> Tensor:
    """Compress values to about their square roots (Pohlen et al. 2018), so that their scale matters less."""
    return value.sign() * ((value.abs() + 1).sqrt() - 1) + _RESCALING_EPSILON * value


def invert_value_rescaling(value: Tensor) -> Tensor:
    """Invert `rescale_value`, in a form that avoids catastrophic cancellation."""
    shifted = value.abs() + 1 + _RESCALING_EPSILON
    return value.sign() * ((2 * shifted / ((1 + 4 * _RESCALING_EPSILON * shifted).sqrt() + 1)).square() - 1)
