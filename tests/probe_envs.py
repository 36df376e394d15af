"""An env whose optimal policy and optimal value are known exactly."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

CUES = (-1, 1)


class DelayedReward(gym.Env):
    """Episodes of two steps. The first action alone determines the reward, which the second step returns.

    The first observation is `[cue, 0, 0]`, and the second is `[0, 1, reward]`. The action `2 + cue` earns 1, so the
    optimal value of the first observation is `gamma`. Other discrete actions earn 0, and a continuous action earns
    1 minus a quarter of its squared error. A policy that ignores the cue averages at most 0.5 or 0.75, respectively.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (3,))

    def __init__(self, continuous=False):
        self.continuous = continuous
        self.action_space = spaces.Box(0, 4, (1,)) if continuous else spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.pending_reward = self.np_random.choice(CUES), None
        return make_first_observation(self.cue), {}

    def step(self, action):
        if self.pending_reward is not None:
            return np.zeros(3, np.float32), self.pending_reward, True, False, {}
        error = np.asarray(action).item() - get_optimal_action(self.cue)
        self.pending_reward = 1 - error**2 / 4 if self.continuous else float(error == 0)
        return np.array([0, 1, self.pending_reward], np.float32), 0.0, False, False, {}


def make_first_observation(cue):
    return np.array([cue, 0, 0], np.float32)


def get_optimal_action(cue):
    return 2 + cue
