"""The policy of the DQN family: greedy on action values, and random with probability epsilon."""

import functools
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

from fulmen.compilation.traceable import traceable
from fulmen.errors import UsageError
from fulmen.nn.distributions import MASKED_LOGIT
from fulmen.nn.encoders import make_encoder
from fulmen.nn.layers import NoisyLinear
from fulmen.nn.memory import make_memory
from fulmen.nn.model import Model
from fulmen.nn.normalizer import Obs
from fulmen.nn.policy import Policy
from fulmen.nn.reward_normalizer import normalize_reward
from fulmen.spaces import MASK, Spaces
from fulmen.spaces.parts import describe_space


@traceable
class QNetwork(nn.Module):
    """Maps normalised observations to [batch, actions, atoms]: Q-values if there is one atom, and otherwise logits."""

    def __init__(self, spaces: Spaces, model: Model, dueling: bool, atoms: int, noise_sigma: float | None) -> None:
        super().__init__()
        self.action_count, self.atom_count = int(spaces.action_parts[0].choice_counts[0]), atoms
        self.dueling, self.has_noise = dueling, noise_sigma is not None
        self.encoder = make_encoder(spaces, model)
        self.memory = make_memory(model, self.encoder.size)
        layer = nn.Linear if noise_sigma is None else functools.partial(NoisyLinear, sigma=noise_sigma)
        # With dueling (Wang et al. 2016), one further row of outputs is the state value.
        self.layers = model.make_mlp(self.memory.size, (self.action_count + dueling) * atoms, layer)

    @override
    def forward(self, obs: Obs, state: Tensor | None = None, noisy: bool = True) -> tuple[Tensor, Tensor | None]:
        features = self.encoder(obs)
        if self.memory.state_size:
            features, state = self.memory(features, state)
        outputs = self.layers(features, noisy) if self.has_noise else self.layers(features)
        return self.combine_outputs(outputs), state

    def combine_outputs(self, outputs: Tensor) -> Tensor:
        """Reshape the last layer's outputs to [batch, actions, atoms], and combine the streams of a dueling head."""
        outputs = outputs.reshape(outputs.shape[0], self.action_count + self.dueling, self.atom_count)
        if self.dueling:
            value, advantages = outputs.split([1, self.action_count], dim=1)
            outputs = value + advantages - advantages.mean(1, keepdim=True)
        return outputs


@traceable
class QPolicy(Policy):
    """An epsilon-greedy policy for a Discrete action space. DQN, Rainbow, Ape-X and R2D2 train it.

        policy = QPolicy(spaces, model)
        outputs, _ = policy.network(policy.normalize(batch.obs))  # [batch, actions, atoms]
        q_values = policy.compute_q_values(outputs)  # [batch, actions]

    Args:
        dueling: Whether the network has separate value and advantage streams.
        atoms: With more than 1, the network gives the logits of a distribution over the returns in `support`.
        noise_sigma: The initial noise scale of `NoisyLinear` layers, or None for plain layers.

    Attributes:
        epsilon: The probability of a uniformly random allowed action when sampling. Set it with `epsilon.fill_`.
        value_transform: (offset, scale), such that `offset + scale * q_values` is in the env's reward units.
    """

    stored_name = "QPolicy"
    default_hidden_sizes = (128, 128)

    epsilon: Tensor
    value_transform: Tensor
    support: Tensor

    def __init__(
        self,
        spaces: Spaces,
        model: Model | None = None,
        dueling: bool = False,
        atoms: int = 1,
        noise_sigma: float | None = None,
    ) -> None:
        super().__init__(spaces, model)
        if spaces.action_size != 1 or spaces.action_parts[0].is_box:
            raise UsageError(f"A QPolicy needs a Discrete action space, and not {describe_space(spaces.action)}.")
        self.network = QNetwork(spaces, self.model, dueling, atoms, noise_sigma)
        self.state_size = self.network.memory.state_size
        self.register_buffer("epsilon", torch.zeros(()))
        self.register_buffer("support", torch.linspace(-1, 1, atoms))
        self.register_buffer("value_transform", torch.tensor([0.0, 1.0]))
        self.register_load_state_dict_pre_hook(_add_format_1_defaults)

    def compute_q_values(self, outputs: Tensor) -> Tensor:
        """Reduce the last axis of the network's `outputs`, which holds the atoms, to the expected return."""
        return outputs.squeeze(-1) if outputs.shape[-1] == 1 else (outputs.softmax(-1) * self.support).sum(-1)

    @override
    def select_action(self, obs: Obs, state: Tensor, deterministic: bool) -> tuple[Tensor, Tensor]:
        outputs, state = self.network(self.normalize(obs), state, noisy=not deterministic)
        scores = self.compute_q_values(outputs)
        if not deterministic:  # the argmax of random scores is uniform over the allowed actions
            uniform = torch.rand(scores.shape[0], scores.shape[1] + 1, device=scores.device)
            scores = torch.where(uniform[:, :1] < self.epsilon, uniform[:, 1:], scores)
        return select_greedy_action(scores, obs).float(), state


def _add_format_1_defaults(policy: QPolicy, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    state_dict.setdefault(f"{prefix}value_transform", torch.tensor([0.0, 1.0]))


def select_greedy_action(scores: Tensor, obs: Obs) -> Tensor:
    """Return [batch, 1]: the action with the highest of `scores` among those that the mask in `obs` allows."""
    if MASK in obs:
        scores = torch.where(obs[MASK], scores, MASKED_LOGIT)
    return scores.argmax(1, keepdim=True)


def gather_q_values(outputs: Tensor, action: Tensor) -> Tensor:
    """Return [batch, atoms]: each row's `outputs` for its `action`."""
    return outputs.gather(1, action.long().unsqueeze(2).expand(-1, 1, outputs.shape[2])).squeeze(1)


@torch.no_grad()
def compute_initial_priorities(policy: QPolicy, rows: Any) -> np.ndarray:
    """Return the absolute TD errors of the `Transitions` in `rows`, for a Ray actor, which has no target network."""
    obs = {name: torch.from_numpy(values) for name, values in rows.obs.items()}
    next_obs = {name: torch.from_numpy(values) for name, values in rows.next_obs.items()}
    outputs, _ = policy.network(policy.normalize(obs))
    next_outputs, _ = policy.network(policy.normalize(next_obs))
    next_action = select_greedy_action(policy.compute_q_values(next_outputs), next_obs)
    value = policy.compute_q_values(gather_q_values(outputs, torch.from_numpy(rows.action)))
    next_value = policy.compute_q_values(gather_q_values(next_outputs, next_action))
    reward = normalize_reward(rows.reward, rows.discount, *policy.value_transform.tolist())
    return np.abs(reward + rows.discount * next_value.numpy() - value.numpy())
