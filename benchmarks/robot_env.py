"""The robot-sized env, as Fulmen sees it."""

from typing import override

import gymnasium as gym
import numpy as np
import robot_dynamics
from torch import Tensor

import fulmen


class Robot(fulmen.TensorEnv):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (robot_dynamics.OBSERVATION_SIZE,))
    action_space = gym.spaces.Box(-np.inf, np.inf, (robot_dynamics.ACTION_SIZE,))
    max_episode_steps = robot_dynamics.MAX_EPISODE_STEPS

    @override
    def sample_initial_state(self, num_envs: int) -> Tensor:
        return robot_dynamics.sample_initial_state(num_envs, self.device)

    @override
    def compute_observation(self, state: Tensor) -> Tensor:
        return state

    @override
    def compute_transition(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return robot_dynamics.compute_transition(state, action)
