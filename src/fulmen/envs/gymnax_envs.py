"""gymnax's envs, as Gymnasium vector envs of tensors. JAX and PyTorch share the results' memory through DLPack."""

import dataclasses
import importlib
import inspect
import os
from typing import Any, override

import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from fulmen.errors import UsageError, format_name_suggestion, import_extra


def list_gymnax_envs() -> list[str]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take three quarters of the GPU's memory
    return list(import_extra("gymnax", extra="gymnax").registered_envs)


class GymnaxEnv(VectorEnv[Any, Any, Any]):
    """`settings` are fields of the env's `EnvParams` and arguments of its constructor.

    The env runs on `device` if JAX has a backend for it, and otherwise on the CPU.
    """

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012  # Gymnasium's attribute

    def __init__(self, name: str, num_envs: int, device: str = "cpu", **settings: Any) -> None:
        from gymnax.environments.spaces import gymnax_space_to_gym_space

        self._jax = jax = importlib.import_module("jax")
        self._env, self._params = _make_env(name, settings)
        self.num_envs, self.max_episode_length = num_envs, int(self._params.max_steps_in_episode)
        space = gymnax_space_to_gym_space(self._env.observation_space(self._params))
        obs, _ = jax.eval_shape(self._env.reset, jax.random.PRNGKey(0), self._params)
        if isinstance(space, Box) and obs.dtype.kind == "f":  # Catch-bsuite declares integers, and returns floats
            space = Box(space.low.astype(obs.dtype), space.high.astype(obs.dtype), dtype=obs.dtype.type)
        self.single_observation_space = space
        self.single_action_space = gymnax_space_to_gym_space(self._env.action_space(self._params))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        torch_device = torch.device(device)
        has_gpu = torch_device.type == "cuda" and jax.default_backend() == "gpu"
        self._device = jax.devices("gpu")[torch_device.index or 0] if has_gpu else jax.devices("cpu")[0]
        self._key, self._state = self._make_key(0), None
        self._reset_batch, self._step_batch = jax.jit(self._compute_reset), jax.jit(self._compute_step)

    def _make_key(self, seed: int) -> Any:
        return self._jax.device_put(self._jax.random.PRNGKey(seed), self._device)

    def _compute_reset(self, key: Any) -> Any:
        keys = self._jax.random.split(key, self.num_envs + 1)
        return keys[0], *self._jax.vmap(self._env.reset, (0, None))(keys[1:], self._params)

    def _compute_step(self, key: Any, state: Any, actions: Any) -> Any:
        keys = self._jax.random.split(key, self.num_envs + 1)
        step_envs = self._jax.vmap(self._env.step, (0, 0, 0, None))
        obs, state, reward, terminated, truncated, info = step_envs(keys[1:], state, actions, self._params)
        final_obs = info.pop("final_observation")
        return keys[0], state, (obs, final_obs, reward, terminated.astype(bool), truncated), info

    @override
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._key, obs, self._state = self._reset_batch(self._key if seed is None else self._make_key(seed))
        return self._jax.tree.map(torch.from_dlpack, obs), {}

    @override
    def step(self, actions: Any) -> Any:
        tree = self._jax.tree
        actions = tree.map(self._convert_to_jax, actions)
        self._key, self._state, outputs, info = self._step_batch(self._key, self._state, actions)
        obs, final_obs, reward, terminated, truncated = tree.map(torch.from_dlpack, outputs)
        return obs, reward, terminated, truncated, _LazyInfo(info, final_obs=final_obs)

    def _convert_to_jax(self, action: Tensor) -> Any:
        if action.is_cpu:
            return action.numpy()
        return self._jax.dlpack.from_dlpack(action.int() if action.dtype == torch.int64 else action)

    def randomize_episode_ages(self) -> None:
        state: Any = self._state
        self._key, key = self._jax.random.split(self._key)
        ages = self._jax.random.randint(key, (self.num_envs,), 0, self.max_episode_length)
        self._state = state.replace(time=ages.astype(state.time.dtype))


class _LazyInfo(dict[str, Any]):
    """Converts a JAX array only when it is read, since each conversion costs about 10 microseconds."""

    @override
    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        return torch.from_dlpack(value) if hasattr(value, "__dlpack__") and not isinstance(value, Tensor) else value


def _make_env(name: str, settings: dict[str, Any]) -> tuple[Any, Any]:
    import gymnax

    env, params = gymnax.make(name)
    param_names = {field.name for field in dataclasses.fields(params)}
    if arguments := {key: value for key, value in settings.items() if key not in param_names}:
        argument_names = inspect.signature(type(env)).parameters.keys()
        if unknown_keys := arguments.keys() - argument_names:
            suggestion = format_name_suggestion(min(unknown_keys), [*param_names, *argument_names])
            raise UsageError(f"gymnax/{name} takes no argument {min(unknown_keys)}. {suggestion}")
        env, params = gymnax.make(name, **arguments)
    return env, params.replace(**{key: value for key, value in settings.items() if key in param_names})
