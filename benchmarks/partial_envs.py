"""Wrappers that hide part of an env's state."""

from typing import Any

import gymnasium as gym
import numpy as np


class NoVelocities(gym.ObservationWrapper[Any, Any, Any]):
    """For CartPole, whose observation has velocities at the indices 1 and 3."""

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation * np.array([1, 0, 1, 0], np.float32)
