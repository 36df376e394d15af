"""Envs with an observation group for the actor, and one for the critic."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

VECTOR = spaces.Box(-np.inf, np.inf, (1,))


class HiddenGoal(gym.Env):
    """One step. `critic` is the best action, -1 or 1, and `policy` is noise.

    The reward is `goal * (1 + action / 4)`, so the value is near `goal` for any policy that cannot see it.
    """

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, names=("policy", "critic")):
        self.observation_space = spaces.Dict(dict.fromkeys(names, VECTOR))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal, self.noise = self.np_random.choice([-1.0, 1.0]), self.np_random.normal()
        return self.observe_state(), {}

    def step(self, action):
        return self.observe_state(), self.goal * (1 + float(action[0]) / 4), True, False, {}

    def observe_state(self):
        names = self.observation_space
        return {name: np.float32([self.goal if name == "critic" else self.noise]) for name in names}


gym.register("HiddenGoal-v0", HiddenGoal, max_episode_steps=5)


class UnboundedRobot(gym.Env):
    """It has Isaac Lab's groups. Its actions are unbounded, bounded below, and bounded above."""

    observation_space = spaces.Dict(policy=spaces.Box(-1, 1, (2,)), critic=spaces.Box(-1, 1, (3,)))
    action_space = spaces.Box(np.float32([-np.inf, 5, -np.inf]), np.float32([np.inf, np.inf, -5]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample_observation(), {}

    def step(self, action):
        assert action in self.action_space
        return self.sample_observation(), -float(np.abs(action - [3, 8, -8]).sum()), True, False, {}

    def sample_observation(self):
        return {
            key: np.float32(self.np_random.uniform(-1, 1, box.shape)) for key, box in self.observation_space.items()
        }


gym.register("UnboundedRobot-v0", UnboundedRobot, max_episode_steps=5)
