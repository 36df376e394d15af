"""ALE games on ALE's own vector env, which does the standard preprocessing in C++."""

import inspect
import math
import re
from collections.abc import Sequence
from typing import Any, override

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from fulmen.envs.call_log import CallLog
from fulmen.envs.config import EnvConfig
from fulmen.envs.registry import get_spec
from fulmen.envs.vector import VectorEnvs, extract_env_info
from fulmen.errors import UsageError, format_name_suggestion, import_extra
from fulmen.spaces import Spaces

# Fulmen applies these itself, to learning only: ALE's versions would also change the reported scores.
_SETTING_BY_ALE_ARGUMENT = {
    "episodic_life": "env.life_loss",
    "life_loss_info": "env.life_loss",
    "reward_clipping": "env.clip_rewards",
    "stack_num": "env.frame_stack",
    "num_envs": "env.num_envs",
}
_ATARI_ENV_DEFAULTS: dict[str, Any] = {"repeat_action_probability": 0.25, "frameskip": 4}

_GAMES_THAT_WAIT_FOR_FIRE = {"breakout"}
_FIRE = 1  # in the minimal and in the full action set
_MAX_MISS_PROBABILITY = 1e-7
_MAX_FIRE_FRAMES = 60


class AtariEnvs(VectorEnvs):
    def __init__(self, config: EnvConfig, spaces: Spaces, call_log: CallLog) -> None:
        assert config.num_envs is not None
        super().__init__(make_ale_vector_env(config, config.num_envs), config, spaces, call_log, is_borrowed=False)
        # Finished games are reset by `VectorEnvs`, because ALE's same-step mode drops their last info.
        self.autoreset_mode, self.may_skip = AutoresetMode.DISABLED, False

    @override
    def _get_seed_argument(self, seeds: Sequence[int]) -> Any:
        return np.array(seeds)


class AtariGame(gym.Env[Any, Any]):
    """One game of ALE's vector env as an ordinary env, with the preprocessing of `AtariEnvs`."""

    def __init__(self, config: EnvConfig) -> None:
        self._config, self._vector_env = config, make_ale_vector_env(config, num_envs=1)
        self.observation_space = self._vector_env.single_observation_space
        self.action_space = self._vector_env.single_action_space
        self.stack_size = config.frame_stack or 1

    @override
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        seeds: Any = None if seed is None else np.array([seed])
        obs, info = self._vector_env.reset(seed=seeds)
        return obs[0], extract_env_info(info, 0)

    @override
    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self._vector_env.step(np.array([action]))
        return obs[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), extract_env_info(info, 0)

    @override
    def close(self) -> None:
        self._vector_env.close()

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return AtariGame, (self._config,)


class FireAtLifeStart(VectorWrapper):
    """Replaces the action by FIRE at the start of each life, for as long as sticky actions could drop it."""

    def __init__(self, env: VectorEnv[Any, Any, Any], sticky_probability: float, frameskip: int) -> None:
        super().__init__(env)
        frame_count = next(
            (count for count in range(1, _MAX_FIRE_FRAMES) if sticky_probability**count <= _MAX_MISS_PROBABILITY),
            _MAX_FIRE_FRAMES,
        )
        self.fire_steps = math.ceil(frame_count / frameskip)
        self.fire_steps_after_reset = self.fire_steps if sticky_probability else 0  # ALE itself fires once
        self.remaining_steps, self.lives = np.zeros((2, env.num_envs), np.int64)

    @override
    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        obs, info = self.env.reset(seed=seed, options=options)
        self.remaining_steps[options["reset_mask"] if options else slice(None)] = self.fire_steps_after_reset
        self.lives[:] = info["lives"]
        return obs, info

    @override
    def step(self, actions: Any) -> Any:
        actions, is_firing = actions.copy(), self.remaining_steps > 0
        actions[is_firing if actions.ndim == 1 else (is_firing, 2)] = _FIRE  # element 2 of a continuous action fires
        *result, info = self.env.step(actions)
        self.remaining_steps = np.where(info["lives"] < self.lives, self.fire_steps, self.remaining_steps - 1)
        self.lives[:] = info["lives"]
        return *result, info


def make_ale_vector_env(config: EnvConfig, num_envs: int) -> VectorEnv[Any, Any, Any]:
    ale_py = import_extra("ale_py", extra="atari")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # otherwise ALE prints its banner to stderr
    if config.wrappers:
        raise UsageError("env.wrappers cannot wrap ALE's vector env. Its preprocessing is set with env.kwargs.")
    if config.reset_options:
        raise UsageError("ALE's vector env takes no reset options. Remove env.reset_options and eval.reset_options.")
    known_arguments = set(inspect.signature(ale_py.AtariVectorEnv).parameters) - {
        "batch_size",
        "autoreset_mode",
        *_SETTING_BY_ALE_ARGUMENT,
    }
    for key in config.kwargs:
        if key in _SETTING_BY_ALE_ARGUMENT:
            raise UsageError(f"Set {_SETTING_BY_ALE_ARGUMENT[key]} instead of env.kwargs.{key}.")
        if key not in known_arguments:
            raise UsageError(
                f"ALE's vector env takes no argument {key}. {format_name_suggestion(key, known_arguments)}"
            )

    kwargs = _convert_registration(get_spec(config.id), known_arguments)
    if config.sticky_actions is not None:
        kwargs["repeat_action_probability"] = config.sticky_actions
    kwargs |= config.kwargs
    vector_env = ale_py.AtariVectorEnv(**kwargs, num_envs=num_envs, stack_num=config.frame_stack, reward_clipping=False)
    if kwargs["game"] in _GAMES_THAT_WAIT_FOR_FIRE and kwargs.get("use_fire_reset", True):
        return FireAtLifeStart(vector_env, kwargs["repeat_action_probability"], kwargs["frameskip"])
    return vector_env


def _convert_registration(spec: EnvSpec, known_arguments: set[str]) -> dict[str, Any]:
    """Return the vector env's arguments for a registration of `AtariEnv`, or refuse what it has no argument for."""
    registered_kwargs = {key: value for key, value in spec.kwargs.items() if value is not None and key != "render_mode"}
    kwargs = _ATARI_ENV_DEFAULTS | registered_kwargs
    if re.fullmatch(rf"{kwargs.get('game', '').title().replace('_', '')}(NoFrameskip)?-v[04]", spec.id):
        kwargs["frameskip"] = 4  # ALE's legacy ids get the standard preprocessing too
    if kwargs.get("obs_type") in ("rgb", "grayscale"):
        kwargs["grayscale"] = kwargs.pop("obs_type") == "grayscale"
    unsupported = [key for key in kwargs if key not in known_arguments or isinstance(kwargs[key], tuple | list)]
    unsupported += [key for key in ("max_episode_steps", "additional_wrappers") if getattr(spec, key)]
    if unsupported:
        raise UsageError(
            f"{spec.id} is registered with {', '.join(unsupported)}, which ALE's vector env does not support. With the "
            "class as its entry point, gymnasium.register(..., entry_point=ale_py.AtariEnv), it runs as an ordinary "
            "env, with the preprocessing that env.wrappers and env.frame_stack give it."
        )
    return kwargs
