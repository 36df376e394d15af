"""The policy of the on-policy algorithms: a distribution over actions, and a state value."""

from typing import override

import torch
from torch import Tensor, nn

from fulmen.compilation.traceable import traceable
from fulmen.nn.distributions import Distribution, DistributionHead
from fulmen.nn.encoders import make_encoder
from fulmen.nn.memory import make_memory
from fulmen.nn.model import Model
from fulmen.nn.normalizer import Obs
from fulmen.nn.policy import Policy
from fulmen.spaces import MASK, Spaces


@traceable
class ActorCritic(Policy):
    """A stochastic policy for any action space, with a state-value function. PPO, A2C and IMPALA train it.

        policy = ActorCritic(spaces, model)
        distribution, value = policy.evaluate(batch.obs, batch.state, batch.restarts)
        log_prob, entropy = distribution.assess(batch.action)

    Its methods take observations that are not yet normalised. The MLPs `actor` and `critic` share `encoder`, which for
    vectors has no weights. If `model.actor_keys` and `model.critic_keys` select different parts, the critic has a
    `critic_encoder` of its own. With `model.memory`, each has a recurrent cell of its own.
    """

    stored_name = "ActorCritic"
    default_hidden_sizes = (64, 64)
    default_activation = "tanh"
    can_select_parts = True

    def __init__(self, spaces: Spaces, model: Model | None = None) -> None:
        super().__init__(spaces, model)
        model = self.model
        critic_spaces = model.select_critic_spaces(spaces)
        self._critic_part_names = tuple(part.name for part in critic_spaces.input_parts)
        self.encoder = make_encoder(self.actor_spaces, model)
        shares_encoder = self._critic_part_names == self._actor_part_names
        self.critic_encoder = None if shares_encoder else make_encoder(critic_spaces, model)
        self.actor_memory = make_memory(model, self.encoder.size)
        self.critic_memory = make_memory(model, (self.critic_encoder or self.encoder).size)
        self.state_size = 2 * self.actor_memory.state_size
        self.head = DistributionHead(spaces, model.log_std_init)
        self.actor = model.make_mlp(self.actor_memory.size, self.head.size).initialize_orthogonal(output_gain=0.01)
        self.critic = model.make_mlp(self.critic_memory.size, 1).initialize_orthogonal(output_gain=1.0)

    @override
    def select_action(self, obs: Obs, state: Tensor, deterministic: bool) -> tuple[Tensor, Tensor]:
        """With memory, the critic's half of the state advances too if `obs` has its parts, as it does in training."""
        if self.state_size and all(name in obs for name in self._critic_part_names):
            actor_features, _, state = self._compute_features(obs, state)
        else:
            actor_features, state = self._compute_actor_features(obs, state)
        distribution = self.head(self.actor(actor_features), obs.get(MASK))
        return distribution.mode() if deterministic else distribution.sample(), state

    def evaluate(self, obs: Obs, state: Tensor, restarts: Tensor | None = None) -> tuple[Distribution, Tensor]:
        """Return the action distribution and the value [batch] of each row of `obs`.

        If `state` has fewer rows than `obs`, then `obs` holds one sequence per state, in time-major order, and
        `restarts` marks the rows that begin an episode.
        """
        actor_features, critic_features, _ = self._compute_features(obs, state, restarts)
        return self.head(self.actor(actor_features), obs.get(MASK)), self.critic(critic_features).squeeze(1)

    def predict_values(self, obs: Obs, state: Tensor) -> Tensor:
        """Return the value [batch] of each row of `obs`."""
        _, critic_features, _ = self._compute_features(obs, state)
        return self.critic(critic_features).squeeze(1)

    def get_critic_modules(self) -> list[nn.Module]:
        """Return the modules that only the value depends on."""
        modules: list[nn.Module] = [self.critic_memory, self.critic]
        return modules if self.critic_encoder is None else [self.critic_encoder, *modules]

    def _compute_actor_features(self, obs: Obs, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the actor's input, and the next state with the critic's half unchanged."""
        features = self.encoder(self.normalize_actor_parts(obs))
        if not self.state_size:
            return features, state
        actor_state, critic_state = state.chunk(2, dim=1)
        features, actor_state = self.actor_memory(features, actor_state)
        return features, torch.cat([actor_state, critic_state], dim=1)

    def _compute_features(
        self, obs: Obs, state: Tensor, restarts: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the actor's input, the critic's input and the next state."""
        obs = self.normalize(obs)
        actor_features = self.encoder(obs)
        critic_features = actor_features if self.critic_encoder is None else self.critic_encoder(obs)
        if not self.state_size:
            return actor_features, critic_features, state
        actor_state, critic_state = state.chunk(2, dim=1)
        actor_features, actor_state = self.actor_memory(actor_features, actor_state, restarts)
        critic_features, critic_state = self.critic_memory(critic_features, critic_state, restarts)
        return actor_features, critic_features, torch.cat([actor_state, critic_state], dim=1)
