"""Proximal policy optimisation (Schulman et al. 2017)."""

import functools
from typing import Any, override

import torch
from torch import Tensor

from fulmen.algorithms.losses import Loss, Metrics
from fulmen.algorithms.on_policy import OnPolicy
from fulmen.batches import RolloutBatch
from fulmen.compilation.traceable import traceable
from fulmen.errors import UsageError
from fulmen.functional.losses import compute_clipped_squared_error, compute_squared_error, standardize_values
from fulmen.functional.schedules import MAX_ADAPTIVE_LR, MIN_ADAPTIVE_LR, compute_adaptive_lr, compute_decay_factor
from fulmen.nn.model import Model
from fulmen.optim.optimizer import FlatOptimizer, OptimizerFactory
from fulmen.protocol import DataSpec, Rollout
from fulmen.settings import Positive, PositiveCount, Schedule, SettingError, validate_arguments
from fulmen.spaces import Spaces

_ADAM = functools.partial(torch.optim.Adam, eps=1e-5)


@traceable
class PPO(OnPolicy):
    """Several epochs of minibatch steps on each rollout, with a clipped probability ratio.

    Settings:
        epochs: Passes over each rollout.
        clip_range: The distance from 1 at which the probability ratio is clipped.
        clip_schedule: `constant`, or a `linear` or `cosine` decay of `clip_range` to 0.
        value_clip_range: The distance from its old prediction at which the value is clipped. None disables that.
        normalize_advantages: Whether to standardise the advantages of each minibatch.
        target_kl: A rollout's updates end once the approximate KL divergence exceeds 1.5 times this.
        lr_schedule: `constant`, a `linear` or `cosine` decay to 0 over the run, or `adaptive`.
        desired_kl: With `lr_schedule="adaptive"`, the learning rate is divided by 1.5 at each minibatch whose KL
            divergence is above twice this, and multiplied by 1.5 at each one below half of it, within 1e-5 and 1e-2.
        batch_size: Samples per update. None is 128, or the whole rollout if that is smaller.
    """

    default_batch_size = 128
    can_adapt_lr = True
    clip_now: Tensor
    """The scheduled `clip_range`. A compiled graph reads a buffer's current value."""

    @validate_arguments
    def __init__(
        self,
        spaces: Spaces,
        model: Model | None = None,
        *,
        epochs: PositiveCount = 10,
        clip_range: Positive = 0.2,
        clip_schedule: Schedule = "constant",
        value_clip_range: Positive | None = None,
        normalize_advantages: bool = True,
        target_kl: Positive | None = None,
        desired_kl: Positive = 0.01,
        optimizer: OptimizerFactory | str = _ADAM,
        **settings: Any,
    ) -> None:
        super().__init__(spaces, model, optimizer=optimizer, **settings)
        self.epochs, self.clip_range, self.clip_schedule = epochs, clip_range, clip_schedule
        self.value_clip_range, self.normalize_advantages = value_clip_range, normalize_advantages
        self.target_kl, self.desired_kl = target_kl, desired_kl
        if self.lr_schedule == "adaptive" and not MIN_ADAPTIVE_LR <= self.lr <= MAX_ADAPTIVE_LR:
            raise SettingError(
                f"lr={self.lr:g} is outside the range of lr_schedule=adaptive, {MIN_ADAPTIVE_LR:g} to "
                f"{MAX_ADAPTIVE_LR:g}. Choose a rate in that range, or lr_schedule=constant."
            )
        self.register_buffer("clip_now", torch.tensor(clip_range), persistent=False)

    @override
    def update_from_rollout(self, rollout: Rollout) -> None:
        """Algorithm 1 of the paper, after the collection."""
        log_prob, value, next_value = self.evaluate_rollout(rollout)
        # With buffer=gae: A[t] = delta[t] + gamma * gae_lambda * A[t+1], where delta = reward + gamma * V' - V.
        advantage, target = rollout.buffer.estimate(rollout.steps, value, next_value, self.gamma, log_prob)
        samples = self.make_batch(rollout, log_prob, value, advantage, target)
        for _ in range(self.epochs):
            for indices in self.iterate_minibatches(rollout):
                result = self.update_parameters(samples, indices)  # one optimizer step on `loss`
                # The mean over ranks makes all of them stop at the same update.
                if self.target_kl and self.ranks.reduce_mean(result.metrics["train/approx_kl"]) > 1.5 * self.target_kl:
                    return

    @override
    def loss(self, batch: RolloutBatch) -> Loss:
        """Equation 9, negated."""
        distribution, value = self.policy.evaluate(batch.obs, batch.state, batch.restarts)
        log_prob, entropy = distribution.assess(batch.action)  # under the current weights
        log_ratio = log_prob - batch.log_prob
        ratio = log_ratio.exp()

        # Equation 7: the minimum of the two terms. Where the clipped one is smaller it is flat, hence the `detach`.
        advantage = standardize_values(batch.advantage, batch.weight) if self.normalize_advantages else batch.advantage
        unclipped = ratio * advantage
        clipped = ratio.detach().clamp(1 - self.clip_now, 1 + self.clip_now) * advantage
        policy_loss = -torch.where(clipped < unclipped, clipped, unclipped)

        if self.value_clip_range is None:
            value_loss = compute_squared_error(value, batch.target)
        else:
            value_loss = compute_clipped_squared_error(value, batch.value, batch.target, self.value_clip_range)

        total = policy_loss + self.value_coef * value_loss
        if self.entropy_coef:
            total = total - self.entropy_coef * entropy
        ratio_change = ratio.detach() - 1
        metrics = {
            "loss/policy": policy_loss,
            "loss/value": value_loss,
            "train/entropy": entropy,
            "train/approx_kl": ratio_change - log_ratio.detach(),  # unbiased and never negative (Schulman 2020)
            "train/clip_fraction": ratio_change.abs() > self.clip_now,
        }
        return Loss(total, metrics)

    @override
    def _prepare_step(self, optimizer: FlatOptimizer, batch: RolloutBatch, metrics: Metrics) -> None:
        """Adapt the learning rate to the KL divergence of `batch`, so that the step on `batch` uses the new rate.

        The sampled estimate has the expectation of the analytic divergence. It needs no stored distributions, and
        works for every action space.
        """
        if self.lr_schedule != "adaptive" or optimizer is not self.optimizer:
            return
        if (kl := metrics.get("train/approx_kl")) is None:
            raise UsageError("algo.lr_schedule=adaptive needs the metric train/approx_kl, which `loss` did not return.")
        mean_kl = self.ranks.reduce_mean((kl if batch.weight is None else kl * batch.weight).mean())
        optimizer.adapt_lr(lambda lr: compute_adaptive_lr(lr, mean_kl, self.desired_kl))

    @override
    def check_data(self, data: DataSpec, local_rank_count: int = 1) -> None:
        super().check_data(data, local_rank_count)
        if self.lr_schedule == "adaptive" and self.epochs * self._make_data_layout(data).minibatch_count == 1:
            raise UsageError(
                "algo.lr_schedule=adaptive needs several updates per rollout, since the KL divergence is 0 in the "
                "first. Raise algo.epochs or algo.minibatches."
            )

    @override
    def follow_schedules(self, progress: float) -> None:
        super().follow_schedules(progress)
        self.clip_now.fill_(self.clip_range * compute_decay_factor(self.clip_schedule, progress))
