"""The record needed to replay each running episode: the state before its reset, and the actions and calls since.

Envs cannot be saved in general, since unpickling a MuJoCo env constructs a new one. Most can be replayed.
"""

import copy
from typing import Any

import gymnasium as gym
import numpy as np

from fulmen.envs.base import StepBuffers
from fulmen.envs.generators import EnvGenerators, GeneratorState
from fulmen.envs.seeding import find_spaces
from fulmen.spaces import Arrays

MAX_LOGGED_STEPS = 20_000


class EpisodeHistory:
    """`generators` is None for envs that draw from their `np_random` only. Otherwise `env_index` must be active."""

    def __init__(
        self, envs: list[gym.Env[Any, Any]], step_buffers: StepBuffers, generators: EnvGenerators | None
    ) -> None:
        self._envs, self._step_buffers, self._generators = envs, step_buffers, generators
        self._spaces = [find_spaces(env) if generators else [] for env in envs]
        spec = envs[0].spec
        self.capacity = min((spec and spec.max_episode_steps) or MAX_LOGGED_STEPS, MAX_LOGGED_STEPS)
        self._actions = {
            name: np.zeros((self.capacity, *rows.shape), rows.dtype) for name, rows in step_buffers.action.items()
        }
        self._first_obs = {name: np.zeros_like(rows) for name, rows in step_buffers.obs.items()}
        self._has_state = envs[0].has_wrapper_attr("state_dict") and envs[0].has_wrapper_attr("load_state_dict")
        self._origins: list[dict[str, Any]] = [{} for _ in envs]
        """Per env, the last seed, and the state before the reset if that reset had no seed."""
        self._generator_states: list[GeneratorState] = [None] * len(envs)
        self._call_steps: list[dict[int, int]] = [{} for _ in envs]
        """Per env, for each call during its episode, the `call_index` and the number of steps before the call."""
        self._start_steps = [0] * len(envs)
        self._step_count = 0

    def record_origin(self, env_index: int, seed: int | None) -> None:
        """Call this before each reset."""
        if seed is not None:
            self._origins[env_index] = {"seed": seed}
            return
        bit_generator = getattr(self._envs[env_index].unwrapped.np_random, "bit_generator", None)
        origin = self._origins[env_index] = {
            "seed": self._origins[env_index]["seed"],
            "rng": bit_generator and bit_generator.state,
            "state": self._get_env_state(env_index),
        }
        if self._generators:
            origin["space_rngs"] = [space.np_random.bit_generator.state for space in self._spaces[env_index]]
            self._generator_states[env_index] = self._generators.get_state()

    def start_episode(self, env_index: int) -> None:
        """Call this after each reset."""
        self._start_steps[env_index], self._call_steps[env_index] = self._step_count, {}
        for name, rows in self._step_buffers.obs.items():
            self._first_obs[name][env_index] = rows[env_index]

    def record_actions(self) -> None:
        for name, rows in self._step_buffers.action.items():
            self._actions[name][self._step_count % self.capacity] = rows
        self._step_count += 1

    def record_call(self, call_index: int) -> None:
        for call_steps, start_step in zip(self._call_steps, self._start_steps, strict=True):
            if self._step_count - start_step <= self.capacity:
                call_steps[call_index] = self._step_count - start_step

    def state_dict(self, env_index: int) -> dict[str, Any]:
        episode_length = self._step_count - self._start_steps[env_index]
        origin, actions = self._origins[env_index], None
        if self._generators and "rng" in origin:
            arrays = self._generators.export_state(self._generator_states[env_index], origin["seed"])
            origin = origin | {"generators": arrays}
        if episode_length <= self.capacity:
            actions = {name: rows[self._get_row_indices(env_index), env_index] for name, rows in self._actions.items()}
        return {
            "origin": origin,
            "steps": episode_length,
            "actions": actions,
            "call_steps": dict(self._call_steps[env_index]),
            "first_obs": _copy_row(self._first_obs, env_index),
            "obs": _copy_row(self._step_buffers.obs, env_index),
            "state": self._get_env_state(env_index),
        }

    def load_state_dict(self, env_index: int, state: dict[str, Any]) -> None:
        """Continue the record of an episode that has just been replayed."""
        self._start_steps[env_index] = self._step_count - state["steps"]
        self._call_steps[env_index] = dict(state.get("call_steps", {}))
        for name, rows in state["actions"].items():
            self._actions[name][self._get_row_indices(env_index), env_index] = rows
        for name, row in state["first_obs"].items():
            self._first_obs[name][env_index] = row[0]

    def restore_origin(self, env_index: int, origin: dict[str, Any]) -> None:
        """Put an env into the state that it had just before the reset that started its episode."""
        self.load_env_state(env_index, origin["state"])
        if origin["rng"]:
            self._envs[env_index].unwrapped.np_random.bit_generator.state = origin["rng"]
        for space, state in zip(self._spaces[env_index], origin.get("space_rngs", ()), strict=False):
            space.np_random.bit_generator.state = state
        if self._generators and "generators" in origin:
            self._generators.seed_env(env_index, origin["seed"], origin["generators"])

    def load_env_state(self, env_index: int, state: Any) -> None:
        if self._has_state and state is not None:
            self._envs[env_index].get_wrapper_attr("load_state_dict")(copy.deepcopy(state))

    def _get_env_state(self, env_index: int) -> Any:
        return copy.deepcopy(self._envs[env_index].get_wrapper_attr("state_dict")()) if self._has_state else None

    def _get_row_indices(self, env_index: int) -> np.ndarray:
        return np.arange(self._start_steps[env_index], self._step_count) % self.capacity


def _copy_row(arrays: Arrays, env_index: int) -> Arrays:
    return {name: rows[env_index : env_index + 1].copy() for name, rows in arrays.items()}
