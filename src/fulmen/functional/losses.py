"""Losses with one value per sample. No gradient flows into their targets."""

import torch
from torch import Tensor
from torch.nn import functional


def compute_squared_error(value: Tensor, target: Tensor) -> Tensor:
    return functional.mse_loss(value, target.detach(), reduction="none")


def compute_clipped_squared_error(value: Tensor, old_value: Tensor, target: Tensor, clip_range: float) -> Tensor:
    """Return the larger squared error of two: that of `value`, and that of it clipped to `old_value ± clip_range`."""
    old_value = old_value.detach()
    clipped = old_value + (value - old_value).clamp(-clip_range, clip_range)
    return torch.maximum(compute_squared_error(value, target), compute_squared_error(clipped, target))


def standardize_values(values: Tensor, weight: Tensor | None = None) -> Tensor:
    """Return `values` with a (weighted) mean of 0 and variance of 1. A single value is returned unchanged."""
    if len(values) == 1:
        return values
    if weight is None:
        centred = values - values.mean()
        return centred / (centred.square().mean().sqrt() + 1e-8)
    normalized_weight = weight / weight.sum().clamp(min=1e-8)
    centred = values - (values * normalized_weight).sum()
    return centred / ((centred.square() * normalized_weight).sum().sqrt() + 1e-8)


def compute_huber_loss(value: Tensor, target: Tensor) -> Tensor:
    """Return half the squared error where the error is at most 1, and a linear loss beyond."""
    return functional.huber_loss(value, target.detach(), reduction="none")


def compute_cross_entropy(log_probs: Tensor, target: Tensor) -> Tensor:
    """Return the cross-entropy over the last axis. `target` holds probabilities."""
    return -(target.detach() * log_probs).sum(-1)
