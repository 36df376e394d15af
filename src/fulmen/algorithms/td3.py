"""Twin delayed deep deterministic policy gradient (Fujimoto et al. 2018)."""

from typing import Any, override

import torch
from torch import nn

from fulmen.algorithms.action_spaces import check_bounded_box_actions
from fulmen.algorithms.footprint import check_networks_fit
from fulmen.algorithms.losses import Loss, Metrics, compute_td_metrics
from fulmen.algorithms.off_policy import OffPolicy
from fulmen.batches import ReplayBatch
from fulmen.compilation.traceable import traceable
from fulmen.functional.losses import compute_squared_error
from fulmen.nn.continuous import Critics, DeterministicPolicy
from fulmen.nn.model import Model
from fulmen.nn.target import TargetNetwork
from fulmen.runtime.threads import use_threads
from fulmen.settings import NonNegative, PositiveCount, PositiveFraction, validate_arguments
from fulmen.spaces import Spaces


@traceable
class TD3(OffPolicy):
    """A deterministic actor, with clipped double Q-learning and smoothed targets. Actions are scaled to [-1, 1].

    Settings:
        num_critics: The size of the critic ensemble, whose minimum the targets use.
        tau: The Polyak coefficient of the target networks.
        critic_lr: The critics' learning rate. None is `lr`.
        actor_every_updates: Critic updates per update of the actor and the target networks.
        exploration_noise: The standard deviation of the noise on actions in the env.
        target_noise: The standard deviation of the noise on the target actor's actions.
        target_noise_clip: The limit of that noise.
    """

    policy: DeterministicPolicy

    @validate_arguments
    def __init__(
        self,
        spaces: Spaces,
        model: Model | None = None,
        *,
        num_critics: PositiveCount = 2,
        tau: PositiveFraction = 0.005,
        critic_lr: NonNegative | None = None,
        actor_every_updates: PositiveCount = 2,
        exploration_noise: NonNegative = 0.1,
        target_noise: NonNegative = 0.2,
        target_noise_clip: NonNegative = 0.5,
        **settings: Any,
    ) -> None:
        super().__init__(spaces, model, **settings)
        check_bounded_box_actions(self, spaces)
        check_networks_fit(spaces, self.model, 1, network_count=1 + num_critics, num_critics=num_critics)
        self.tau, self.critic_lr, self.actor_every_updates = tau, critic_lr, actor_every_updates
        self.target_noise, self.target_noise_clip = target_noise, target_noise_clip

        with use_threads(1):  # an orthogonal initialisation depends on the count
            self.policy = DeterministicPolicy(spaces, self.model, exploration_noise)
            self.critics = Critics(spaces, self.model, num_critics)
        self.target_critics = TargetNetwork(self.critics)
        self.target_actor = TargetNetwork(self.policy.actor)
        self.critic_optimizer = self.make_optimizer(self.critics)
        self.actor_optimizer = self.make_optimizer(self.policy)

    @override
    def get_static_arguments(self) -> tuple[bool]:
        return (self.clock.updates % self.actor_every_updates == 0,)

    @override
    def update_networks(self, batch: ReplayBatch, *static_arguments: Any) -> Metrics:
        """One gradient step of algorithm 1."""
        (should_update_actor,) = static_arguments
        metrics = self.minimize(self.critic_optimizer, self.critic_loss, batch, name="critic")
        if should_update_actor:
            metrics |= self.minimize(self.actor_optimizer, self.actor_loss, batch, name="actor")
            self.target_actor.polyak_update(self.policy.actor, self.tau)
            self.target_critics.polyak_update(self.critics, self.tau)
        return metrics

    def critic_loss(self, batch: ReplayBatch) -> Loss:
        """The squared error from the smoothed minimum over the target critics. Values are [critics, batch]."""
        with torch.no_grad():
            next_obs = self.policy.normalize(batch.next_obs)
            next_action = self.target_actor(next_obs).tanh()
            noise = self.target_noise * torch.randn_like(next_action)
            next_action = (next_action + noise.clamp(-self.target_noise_clip, self.target_noise_clip)).clamp(-1, 1)
            target = batch.reward + batch.discount * self.target_critics(next_obs, next_action).amin(0)
        q_values = self.critics(self.policy.normalize(batch.obs), batch.action)
        loss = 0.5 * compute_squared_error(q_values, target.expand_as(q_values)).sum(0)
        return Loss(loss, compute_td_metrics(q_values, target))

    def actor_loss(self, batch: ReplayBatch) -> Loss:
        """The deterministic policy gradient, through the first critic."""
        obs = self.policy.normalize(batch.obs)
        return Loss(-self.critics(obs, self.policy.actor(obs).tanh(), members=1)[0], {})

    @property
    def exploration_noise(self) -> float:
        return self.policy.exploration_noise

    @exploration_noise.setter
    def exploration_noise(self, value: float) -> None:
        self.policy.exploration_noise = value

    @override
    def get_critic_modules(self) -> list[nn.Module]:
        return self.critic_optimizer.modules
