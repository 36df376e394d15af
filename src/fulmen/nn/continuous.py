"""The actors and critics of SAC and TD3. Actions are in units in which the bounds are -1 and 1."""

import dataclasses
import math
from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional

from fulmen.compilation.traceable import traceable
from fulmen.nn.distributions import LOG_SQRT_2PI
from fulmen.nn.encoders import make_encoder
from fulmen.nn.model import Model
from fulmen.nn.normalizer import Obs
from fulmen.nn.policy import Policy
from fulmen.spaces import Spaces

_LOG_STD_RANGE = (-20.0, 2.0)


@traceable
class Actor(nn.Module):
    """An encoder and an MLP, from the normalised parts in `model.actor_keys` to [batch, output_size]."""

    def __init__(self, spaces: Spaces, model: Model, output_size: int) -> None:
        super().__init__()
        self.encoder = make_encoder(model.select_actor_spaces(spaces), model)
        self.layers = model.make_mlp(self.encoder.size, output_size)

    @override
    def forward(self, obs: Obs) -> Tensor:
        return self.layers(self.encoder(obs))


@traceable
class Critics(nn.Module):
    """An ensemble of `member_count` action-value functions Q(obs, action), which share one encoder.

        critics = Critics(spaces, policy.model, 2)
        q_values = critics(policy.normalize(batch.obs), batch.action)  # [2, batch]

    Observations must be normalised, and actions in the policy's units. Only `model.critic_keys` are read.
    """

    def __init__(self, spaces: Spaces, model: Model | None = None, member_count: int = 2) -> None:
        super().__init__()
        model = (model or Model()).apply_defaults(spaces, Policy.default_hidden_sizes, Policy.default_activation)
        if not model.hidden_sizes:  # without a hidden layer, action and observation could not interact
            model = dataclasses.replace(model, hidden_sizes=(256,))
        self.encoder = make_encoder(model.select_critic_spaces(spaces), model)
        input_size = self.encoder.size + spaces.action_size
        self.members = nn.ModuleList(model.make_mlp(input_size, 1) for _ in range(member_count))

    @override
    def forward(self, obs: Obs, action: Tensor, members: int | None = None) -> Tensor:
        """Return the values [members, batch] of the first `members` critics, or by default of all."""
        inputs = torch.cat([self.encoder(obs), action], dim=1)
        # On a CPU a loop is faster than a batched product, whose activations no longer fit the cache.
        return torch.stack([member(inputs).squeeze(1) for member in list(self.members)[:members]])


@traceable
class ContinuousPolicy(Policy):
    """The base of policies for bounded Box actions. `actor` has `outputs_per_element` outputs per action element.

    When sampling, it takes a uniformly random action with probability `epsilon`, which is 1 during the warm-up.
    """

    can_select_parts = True

    epsilon: Tensor

    def __init__(self, spaces: Spaces, model: Model | None, outputs_per_element: int) -> None:
        super().__init__(spaces, model)
        self.actor = Actor(spaces, self.model, outputs_per_element * spaces.action_size)
        self.register_buffer("epsilon", torch.zeros(()))

    def mix_random_actions(self, action: Tensor) -> Tensor:
        """Replace each row of `action` by a uniformly random one with probability `epsilon`."""
        uniform = torch.rand(action.shape[0], action.shape[1] + 1, device=action.device)
        return torch.where(uniform[:, :1] < self.epsilon, 2 * uniform[:, 1:] - 1, action)


@traceable
class SquashedGaussianPolicy(ContinuousPolicy):
    """SAC's policy: a Gaussian with a state-dependent mean and standard deviation, followed by tanh.

    policy = SquashedGaussianPolicy(spaces, model)
    action, log_prob = policy.sample_action(policy.normalize(batch.obs))
    """

    stored_name = "SquashedGaussianPolicy"

    def __init__(self, spaces: Spaces, model: Model | None = None) -> None:
        super().__init__(spaces, model, outputs_per_element=2)

    @override
    def select_action(self, obs: Obs, state: Tensor, deterministic: bool) -> tuple[Tensor, Tensor]:
        obs = self.normalize_actor_parts(obs)
        if deterministic:
            mean, _ = self.actor(obs).chunk(2, dim=1)
            return mean.tanh(), state
        action, _ = self.sample_action(obs)
        return self.mix_random_actions(action), state

    def sample_action(self, obs: Obs) -> tuple[Tensor, Tensor]:
        """Return reparameterised actions for normalised `obs`, and their log-densities (Haarnoja et al. 2018)."""
        mean, log_std = self.actor(obs).chunk(2, dim=1)
        log_std, noise = log_std.clamp(*_LOG_STD_RANGE), torch.randn(mean.shape, device=mean.device)
        pre_tanh = mean + log_std.exp() * noise
        log_jacobian = 2 * (math.log(2) - pre_tanh - functional.softplus(-2 * pre_tanh))  # log(1 - tanh^2), stably
        return pre_tanh.tanh(), (-0.5 * noise.square() - log_std - LOG_SQRT_2PI - log_jacobian).sum(1)


@traceable
class DeterministicPolicy(ContinuousPolicy):
    """TD3's policy. When sampling, it adds Gaussian noise whose standard deviation is `exploration_noise`.

    policy = DeterministicPolicy(spaces, model, exploration_noise=0.1)
    action = policy.actor(policy.normalize(batch.obs)).tanh()
    """

    stored_name = "DeterministicPolicy"

    def __init__(self, spaces: Spaces, model: Model | None = None, exploration_noise: float = 0.1) -> None:
        super().__init__(spaces, model, outputs_per_element=1)
        self.exploration_noise = exploration_noise

    @override
    def select_action(self, obs: Obs, state: Tensor, deterministic: bool) -> tuple[Tensor, Tensor]:
        action = self.actor(self.normalize_actor_parts(obs)).tanh()
        if deterministic:
            return action, state
        noisy_action = (action + self.exploration_noise * torch.randn_like(action)).clamp(-1, 1)
        return self.mix_random_actions(noisy_action), state
