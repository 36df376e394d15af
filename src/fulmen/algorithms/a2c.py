"""Advantage actor-critic: the synchronous form of A3C (Mnih et al. 2016)."""

import functools
from typing import Any, override

import torch

from fulmen.algorithms.losses import Loss
from fulmen.algorithms.on_policy import OnPolicy
from fulmen.batches import RolloutBatch
from fulmen.compilation.traceable import traceable
from fulmen.functional.losses import compute_squared_error, standardize_values
from fulmen.nn.model import Model
from fulmen.optim.optimizer import OptimizerFactory
from fulmen.protocol import Rollout
from fulmen.settings import NonNegative, validate_arguments
from fulmen.spaces import Spaces

_RMSPROP = functools.partial(torch.optim.RMSprop, eps=1e-5)


@traceable
class A2C(OnPolicy):
    """One policy-gradient step on each short rollout.

    Settings:
        normalize_advantages: Whether to standardise the advantages of each batch.
    """

    @validate_arguments
    def __init__(
        self,
        spaces: Spaces,
        model: Model | None = None,
        *,
        normalize_advantages: bool = False,
        lr: NonNegative = 7e-4,
        optimizer: OptimizerFactory | str = _RMSPROP,
        **settings: Any,
    ) -> None:
        super().__init__(spaces, model, lr=lr, optimizer=optimizer, **settings)
        self.normalize_advantages = normalize_advantages

    @override
    def update_from_rollout(self, rollout: Rollout) -> None:
        log_prob, value, next_value = self.evaluate_rollout(rollout)
        advantage, target = rollout.buffer.estimate(rollout.steps, value, next_value, self.gamma, log_prob)
        samples = self.make_batch(rollout, log_prob, value, advantage, target)
        for indices in self.iterate_minibatches(rollout):  # there is one, unless `batch_size` is set
            self.update_parameters(samples, indices)  # one optimizer step on `loss`

    @override
    def loss(self, batch: RolloutBatch) -> Loss:
        distribution, value = self.policy.evaluate(batch.obs, batch.state, batch.restarts)
        log_prob, entropy = distribution.assess(batch.action)
        advantage = standardize_values(batch.advantage, batch.weight) if self.normalize_advantages else batch.advantage
        policy_loss = -advantage * log_prob
        value_loss = compute_squared_error(value, batch.target)
        total = policy_loss + self.value_coef * value_loss - self.entropy_coef * entropy
        return Loss(total, {"loss/policy": policy_loss, "loss/value": value_loss, "train/entropy": entropy})
