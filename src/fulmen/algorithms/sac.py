"""Soft actor-critic (Haarnoja et al. 2018, "Soft Actor-Critic Algorithms and Applications")."""

from typing import Annotated, Any, Literal, override

import torch
from torch import Tensor, nn

from fulmen.algorithms.action_spaces import check_bounded_box_actions
from fulmen.algorithms.footprint import check_networks_fit
from fulmen.algorithms.losses import Loss, Metrics, compute_td_metrics
from fulmen.algorithms.off_policy import OffPolicy
from fulmen.batches import ReplayBatch
from fulmen.compilation.traceable import traceable
from fulmen.functional.losses import compute_squared_error
from fulmen.nn.continuous import Critics, SquashedGaussianPolicy
from fulmen.nn.model import Model
from fulmen.nn.target import TargetNetwork
from fulmen.runtime.threads import use_threads
from fulmen.settings import AnyCase, Finite, NonNegative, Positive, PositiveCount, PositiveFraction, validate_arguments
from fulmen.spaces import Spaces


@traceable
class SAC(OffPolicy):
    """A stochastic actor that maximises the critics' value plus an entropy bonus. Actions are scaled to [-1, 1].

    Settings:
        num_critics: The size of the critic ensemble, whose minimum the targets and the actor use.
        tau: The Polyak coefficient of the target critics.
        critic_lr: The critics' learning rate. None is `lr`.
        temperature: The weight of the entropy, in the env's reward units, or `auto` to learn it.
        initial_temperature: The first value of a learned temperature.
        target_entropy: The entropy that a learned temperature aims at. None is minus the number of action elements.
    """

    policy: SquashedGaussianPolicy

    @validate_arguments
    def __init__(
        self,
        spaces: Spaces,
        model: Model | None = None,
        *,
        num_critics: PositiveCount = 2,
        tau: PositiveFraction = 0.005,
        critic_lr: NonNegative | None = None,
        temperature: Annotated[Literal["auto"], AnyCase] | NonNegative = "auto",
        initial_temperature: Positive = 1.0,
        target_entropy: Finite | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(spaces, model, **settings)
        check_bounded_box_actions(self, spaces)
        check_networks_fit(spaces, self.model, 1, network_count=1 + num_critics, num_critics=num_critics)
        self.tau, self.critic_lr, self.temperature = tau, critic_lr, temperature
        self.target_entropy = -float(spaces.action_size) if target_entropy is None else target_entropy

        with use_threads(1):  # an orthogonal initialisation depends on the count
            self.policy = SquashedGaussianPolicy(spaces, self.model)
            self.critics = Critics(spaces, self.model, num_critics)
        self.target_critics = TargetNetwork(self.critics)
        self.critic_optimizer = self.make_optimizer(self.critics)
        self.actor_optimizer = self.make_optimizer(self.policy)
        if temperature == "auto":
            self.log_temperature = nn.ParameterList([torch.tensor(initial_temperature).log()])
            self.temperature_optimizer = self.make_optimizer(self.log_temperature)

    @override
    def update_networks(self, batch: ReplayBatch, *static_arguments: Any) -> Metrics:
        """One gradient step of algorithm 1."""
        metrics = self.minimize(self.critic_optimizer, self.critic_loss, batch, name="critic")
        metrics |= self.minimize(self.actor_optimizer, self.actor_loss, batch, name="actor")
        if self.temperature == "auto":
            optimizer, entropy = self.temperature_optimizer, metrics["train/entropy"]
            metrics |= self.minimize(optimizer, self.temperature_loss, batch, entropy, name="temperature")
        self.target_critics.polyak_update(self.critics, self.tau)
        return metrics

    def critic_loss(self, batch: ReplayBatch) -> Loss:
        """The soft Bellman residual (equation 5), summed over the critics. Their values are [critics, batch]."""
        with torch.no_grad():
            next_obs = self.policy.normalize(batch.next_obs)
            next_action, next_log_prob = self.policy.sample_action(next_obs)
            next_value = self.target_critics(next_obs, next_action).amin(0) - self.alpha * next_log_prob
            target = batch.reward + batch.discount * next_value  # the discount is gamma, or 0 after a termination
        q_values = self.critics(self.policy.normalize(batch.obs), batch.action)
        loss = 0.5 * compute_squared_error(q_values, target.expand_as(q_values)).sum(0)
        return Loss(loss, compute_td_metrics(q_values, target))

    def actor_loss(self, batch: ReplayBatch) -> Loss:
        """Equation 9, on reparameterised actions."""
        obs = self.policy.normalize(batch.obs)
        action, log_prob = self.policy.sample_action(obs)
        return Loss(self.alpha * log_prob - self.critics(obs, action).amin(0), {"train/entropy": -log_prob})

    def temperature_loss(self, batch: ReplayBatch, entropy: Tensor) -> Loss:
        """Equation 18, with the logarithm of the temperature in place of the temperature."""
        log_temperature = self.log_temperature[0]
        return Loss(log_temperature * (entropy - self.target_entropy), {"train/temperature": log_temperature.exp()})

    @property
    def alpha(self) -> Tensor | float:
        """The temperature, in the units of the normalised reward."""
        if self.temperature == "auto":
            return self.log_temperature[0].detach().exp()
        if self.reward_normalizer is None:
            return self.temperature
        _, reward_scale = self.reward_normalizer.transform.unbind()
        return self.temperature / reward_scale

    @override
    def get_critic_modules(self) -> list[nn.Module]:
        return self.critic_optimizer.modules
