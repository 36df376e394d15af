"""The result of a loss function, and its reduction to a gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fulmen.batches import Batch
from fulmen.errors import UsageError
from fulmen.optim.optimizer import FlatOptimizer

type Metrics = dict[str, Tensor]
"""By name, one value per sample or a scalar. Their means are logged."""

TD_ERROR = "train/td_error"
"""The metric, one non-negative value per sample, that becomes the priorities of prioritized replay."""
Q_VALUE = "train/q_value"
"""The metric that is logged in the env's reward units, although a loss computes it in normalised ones."""


class Loss(NamedTuple):
    """What a loss function returns. `Algorithm.minimize` takes the weighted mean of `per_sample`."""

    per_sample: Tensor
    metrics: Metrics


def compute_td_metrics(q_values: Tensor, target: Tensor) -> Metrics:
    """Return `Q_VALUE` and `TD_ERROR`, averaged over the ensemble. `q_values` is [critics, batch]."""
    q_values = q_values.detach()
    return {Q_VALUE: q_values.mean(0), TD_ERROR: (q_values - target).abs().mean(0)}


def call_with_autocast[Result](device_type: str | None, function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` under bfloat16 autocast for `device_type`, or without autocast if that is None."""
    if device_type is None:
        return function(*arguments)
    with torch.autocast(device_type, torch.bfloat16, cache_enabled=False):
        return function(*arguments)


def compute_loss_gradient(
    optimizer: FlatOptimizer,
    loss_function: Callable[..., Loss],
    autocast_device: str | None,
    batch: Batch,
    arguments: tuple[Any, ...],
) -> tuple[Tensor, Tensor, Metrics]:
    """Return the gradient for `optimizer`, the weighted mean of the loss, and the loss's metrics."""
    per_sample, metrics = call_with_autocast(autocast_device, loss_function, batch, *arguments)
    sample_count = len(batch.action if batch.weight is None else batch.weight)
    if per_sample.shape != (sample_count,):
        raise UsageError(
            f"Loss.per_sample has the shape {list(per_sample.shape)}, and [{sample_count}] is expected: one value "
            "per sample, so that `minimize` can apply the batch's weights. Do not reduce it over the batch."
        )
    mean = (per_sample if batch.weight is None else per_sample * batch.weight).mean()
    metrics = {
        name: value.detach() if isinstance(value, Tensor) else mean.new_full((), value)
        for name, value in metrics.items()
    }
    return optimizer.compute_gradient(mean), mean.detach(), metrics
