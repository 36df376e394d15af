"""Isaac Lab's tasks, whose constructors take a config object and not the number of envs."""

import importlib
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from fulmen.envs.duck_typed import DuckTypedVectorEnv
from fulmen.envs.task_config import override_task_config

_CONFIG_KEY = "env_cfg_entry_point"


def is_isaac_lab_spec(spec: EnvSpec) -> bool:
    return _CONFIG_KEY in spec.kwargs


def make_isaac_lab_env(spec: EnvSpec, num_envs: int, device: str = "cpu", **overrides: Any) -> DuckTypedVectorEnv:
    """`overrides` is a nested dict of the fields of the task's config. The module of the id starts Isaac Sim."""
    config = _load_task_config(spec)
    config.scene.num_envs, config.sim.device = num_envs, device
    if hasattr(config, "compute_final_obs"):  # since Isaac Lab 3.0
        config.compute_final_obs = True
    override_task_config(config, overrides, spec.id)
    env = DuckTypedVectorEnv(gym.make(spec.id, cfg=config, disable_env_checker=True))
    groups = getattr(env.single_observation_space, "spaces", {})
    if "policy" in groups and "critic" in groups:
        env.actor_keys, env.critic_keys = ("policy",), ("critic",)
    return env


def _load_task_config(spec: EnvSpec) -> Any:
    try:
        utilities = importlib.import_module("isaaclab_tasks.utils")
    except ModuleNotFoundError as error:
        if error.name != "isaaclab_tasks":
            raise
    else:
        return utilities.parse_env_cfg(spec.id)  # which also resolves the presets of Isaac Lab 3.0
    config_class = spec.kwargs[_CONFIG_KEY]
    return (gym.envs.registration.load_env_creator(config_class) if isinstance(config_class, str) else config_class)()
