"""Making the env of a saved run."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from fulmen.config.factories import build_env_settings
from fulmen.config.tree import Config
from fulmen.config.trust import open_config
from fulmen.envs.config import EnvConfig
from fulmen.envs.make import make_env, resolve_env_config
from fulmen.envs.running_statistics import describe_missing_statistics, find_running_statistics
from fulmen.errors import UsageError
from fulmen.runtime.checkpoint import KEY, find_checkpoint, read_checkpoint
from fulmen.runtime.migrations import migrate_config
from fulmen.runtime.randomness import fork_rng

log = logging.getLogger(__name__)


def load_env(
    path: str | os.PathLike[str], /, *, evaluation: bool = False, trust: bool = False, **env_kwargs: Any
) -> gym.Env[Any, Any]:
    """Make one env as the policy of a run directory, or of a `.ckpt` file, saw it in training.

    It has the run's kwargs, wrappers, frame stack, reset options and Atari preprocessing, and its rewards are not
    clipped. `evaluation=True` applies the run's `eval.env`, `eval.env_kwargs` and `eval.reset_options`. `env_kwargs`,
    such as `render_mode`, override the run's. Another user's run that names code needs `trust=True`.
    """
    checkpoint_path = find_checkpoint(path)
    saved_config = read_checkpoint(checkpoint_path)[KEY].get("config")
    if not saved_config:
        raise UsageError(f"{checkpoint_path} has no config, so it does not name its env. Make the env yourself.")
    with fork_rng():
        env = make_env(build_env_config(saved_config, trust, is_evaluation=evaluation, env_kwargs=env_kwargs))
    if names := find_running_statistics(env):
        log.warning(describe_missing_statistics(names))
    return env


def build_env_config(
    saved_config: Config, trust: bool, *, is_evaluation: bool, env_kwargs: Mapping[str, Any], env_id: str | None = None
) -> EnvConfig:
    """Return the resolved config of a run's env. The caller's `env_kwargs` and `env_id` override the run's.

    Only the settings that remain in use pass the trust check, so an override also replaces a setting that needs trust.
    """
    config = migrate_config(saved_config)
    env_section, eval_section = config["env"], config["eval"] if is_evaluation else {}
    eval_id = None if env_id else eval_section.get("env")
    eval_kwargs = _omit_keys(eval_section.get("env_kwargs", {}), env_kwargs)
    training_kwargs = _omit_keys(env_section["kwargs"], {**eval_kwargs, **env_kwargs})
    used_config = {
        "env": env_section | {"id": None if env_id or eval_id else env_section["id"], "kwargs": training_kwargs},
        "eval": {"env": eval_id, "env_kwargs": eval_kwargs, "reset_options": eval_section.get("reset_options", {})},
    }
    used_config = open_config(saved_config, used_config, trust)
    env_section, eval_section = used_config["env"], used_config["eval"]
    overrides = {
        "id": env_id or eval_section["env"] or env_section["id"],
        "kwargs": env_section["kwargs"] | eval_section["env_kwargs"],
        "reset_options": env_section.get("reset_options", {}) | eval_section["reset_options"],
        "life_loss": False,
        "randomize_episode_ages": False,
    }
    if (env_id or eval_id) and env_section.get("vectorization") != "async":  # another env gets its own default
        overrides["vectorization"] = None
    settings = build_env_settings(env_section | overrides)
    settings["kwargs"] = {**settings["kwargs"], **env_kwargs}
    return resolve_env_config(EnvConfig(**settings), 1)


def _omit_keys(values: Mapping[str, Any], omitted: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in omitted}
