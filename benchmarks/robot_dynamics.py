"""A cheap env with a legged robot's observation and action sizes. Fulmen and rsl_rl both run these functions."""

import torch
from torch import Tensor

OBSERVATION_SIZE, ACTION_SIZE = 48, 12
MAX_EPISODE_STEPS = 1000
_MAX_DISPLACEMENT = 3.0


def sample_initial_state(num_envs: int, device: torch.device | str) -> Tensor:
    return torch.rand(num_envs, OBSERVATION_SIZE, device=device) - 0.5


def compute_transition(state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Damped coordinates, of which each action element drives four. Returns the next state, reward and termination."""
    force = action.repeat(1, OBSERVATION_SIZE // ACTION_SIZE)
    next_state = 0.98 * state + 0.1 * force
    reward = 1 - next_state.square().mean(1)
    return next_state, reward, next_state[:, 0].abs() > _MAX_DISPLACEMENT
