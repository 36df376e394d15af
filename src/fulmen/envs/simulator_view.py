"""A simulator with one env, as an ordinary Gymnasium env of arrays."""

import dataclasses
from collections.abc import Mapping
from typing import Any, override

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from fulmen.envs.config import EnvConfig
from fulmen.envs.simulator import Simulator
from fulmen.envs.vector_api import find_mask_function, get_autoreset_mode, get_final_observations, select_env_row
from fulmen.functional.tree import map_leaves
from fulmen.spaces import MASK, nest_values
from fulmen.spaces.arrays import convert_to_array


class SimulatorView(gym.Env[Any, Any]):
    """If the simulator gives no last observation, an episode's last step repeats the one before it."""

    def __init__(self, config: EnvConfig) -> None:
        self.simulator = Simulator(dataclasses.replace(config, num_envs=1, frame_stack=1, randomize_episode_ages=False))
        self.vector_env = env = self.simulator.vector_env
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        self.metadata = {key: value for key, value in env.metadata.items() if key != "autoreset_mode"}
        self.render_mode = env.render_mode or getattr(env.unwrapped, "render_mode", None)
        self._get_masks = find_mask_function(env, config.mask_method)
        self._obs: Any = None

    @override
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        obs, info = self.vector_env.reset(seed=seed, options=options)
        self._obs = _copy_first_row(obs, self.observation_space)
        return self._obs, self._read_info(info or {})

    @override
    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.vector_env.step(self._batch_action(action))
        terminated, truncated, info = bool(terminated[0]), bool(truncated[0]), info or {}
        if (terminated or truncated) and get_autoreset_mode(self.vector_env) is AutoresetMode.SAME_STEP:
            obs, info = get_final_observations(info), info.get("final_info", info)
        self._obs = self._obs if obs is None else _copy_first_row(obs, self.observation_space)
        return self._obs, float(reward[0]), terminated, truncated, self._read_info(info)

    def _batch_action(self, action: Any) -> Any:
        leaves, device = {}, self.simulator.device
        for part in self.simulator.spaces.action_parts:
            leaf = action
            for key in part.path:
                leaf = leaf[key]
            rows = np.array(leaf, part.dtype).reshape(1, *part.shape)
            leaves[part.path] = rows if device is None else torch.from_numpy(rows).to(device)
        return nest_values(self.action_space, leaves)

    def _read_info(self, info: Mapping[str, Any]) -> dict[str, Any]:
        """Keep the entries that have one row per env."""
        info = {MASK: self._get_masks(), **info} if self._get_masks else info
        keys = [key for key in info if not key.startswith(("_", "final_"))]
        return {key: _copy_array(info[key][0]) for key in keys if tuple(getattr(info[key], "shape", ()))[:1] == (1,)}

    @override
    def render(self) -> Any:
        frames: Any = self.vector_env.render()
        if frames is None:
            return None
        frames = convert_to_array(frames)
        return frames[0] if frames.ndim == 4 else frames

    @override
    def close(self) -> None:
        self.simulator.close()


def _copy_first_row(batch: Any, space: gym.Space[Any]) -> Any:
    return map_leaves(_copy_array, select_env_row(batch, 0, space))


def _copy_array(value: Any) -> Any:
    """Return a NumPy scalar for a value with no axes, as a Discrete space expects."""
    return convert_to_array(value).copy()[()]
