"""Envs whose observations and rewards come in any units. On a command line they are `units_envs:NAME-v0`."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Sign(gym.Env):
    """One-step episodes. The observation is `[obs_offset ± obs_scale, constant]`, and the action must give the sign.

    The reward is `reward_offset`, plus `reward_scale` for a correct action once `unrewarded_steps` steps have passed.
    """

    def __init__(
        self,
        obs_offset=0.0,
        obs_scale=1.0,
        constant=300_000,
        dtype="float32",
        reward_offset=0.0,
        reward_scale=1.0,
        unrewarded_steps=0,
        continuous=False,
    ):
        self.obs_offset, self.obs_scale, self.constant = obs_offset, obs_scale, constant
        self.reward_offset, self.reward_scale, self.unrewarded_steps = reward_offset, reward_scale, unrewarded_steps
        bound = np.inf if np.dtype(dtype).kind == "f" else np.iinfo(dtype).max
        self.observation_space = spaces.Box(-bound, bound, (2,), np.dtype(dtype).type)
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.step_count = 0

    def make_observation(self, sign):
        return np.array([self.obs_offset + sign * self.obs_scale, self.constant], self.observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = 2 * int(self.np_random.integers(2)) - 1
        return self.make_observation(self.sign), {}

    def step(self, action):
        self.step_count += 1
        is_correct = bool(np.sum(action) > 0) == (self.sign > 0)
        reward = self.reward_offset + self.reward_scale * (is_correct and self.step_count > self.unrewarded_steps)
        return self.make_observation(self.sign), reward, True, False, {}


gym.register("Sign-v0", Sign)


class Spot(Sign):
    """The sign is the side of an 18x18 image on which a spot of `obs_offset + obs_scale` lies."""

    def __init__(self, dtype="float32", low=0.0, high=1.0, **settings):
        super().__init__(**settings)
        self.observation_space = spaces.Box(low, high, (18, 18, 2), np.dtype(dtype).type)

    def make_observation(self, sign):
        image = np.full(self.observation_space.shape, self.obs_offset)
        image[4:12, 7 + 6 * sign : 11 + 6 * sign, 0] += self.obs_scale
        return image.astype(self.observation_space.dtype)


gym.register("Spot-v0", Spot)
