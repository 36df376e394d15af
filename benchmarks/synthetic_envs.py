"""Envs with a negligible step time, and with spaces that Gymnasium's own envs do not have."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class RandomEnv(gym.Env[Any, Any]):
    def __init__(self, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.observations = [observation_space.sample() for _ in range(64)]

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self.observations[0], {}

    def step(self, action: Any) -> Any:
        reward = self.np_random.random()
        return self.observations[int(64 * reward)], reward, False, False, {}


_DICT_SPACE = spaces.Dict(box=spaces.Box(-1, 1, (12,)), discrete=spaces.Discrete(5), multi_binary=spaces.MultiBinary(8))
for name, env_spaces in {
    "DictSpaces-v0": (_DICT_SPACE, spaces.MultiDiscrete([3, 4, 5])),
    "BinarySpaces-v0": (spaces.MultiBinary(16), spaces.MultiBinary(6)),
    "ColorImages-v0": (spaces.Box(0, 255, (64, 64, 3), np.uint8), spaces.Discrete(4)),
}.items():
    gym.register(name, lambda env_spaces=env_spaces: RandomEnv(*env_spaces), max_episode_steps=100)
