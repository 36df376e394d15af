"""CartPole with a cost per step, as a substitute for a slow simulator."""

import time
from typing import Any

import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv


class SlowCartPole(CartPoleEnv):
    def __init__(self, compute_seconds: float = 0.0, sleep_seconds: float = 0.0) -> None:
        super().__init__()
        self.compute_seconds, self.sleep_seconds = compute_seconds, sleep_seconds

    def step(self, action: Any) -> Any:
        deadline = time.thread_time() + self.compute_seconds
        while time.thread_time() < deadline:
            pass
        if self.sleep_seconds:
            time.sleep(self.sleep_seconds)
        return super().step(action)


gym.register("Computing-v0", SlowCartPole, max_episode_steps=500, kwargs={"compute_seconds": 0.001})
gym.register("Sleeping-v0", SlowCartPole, max_episode_steps=500, kwargs={"sleep_seconds": 0.01})
