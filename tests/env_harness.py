"""Making and stepping env adapters without a policy."""

import contextlib

from fulmen.envs.config import EnvConfig
from fulmen.envs.make import make_envs, probe_spaces, resolve_env_config


def make_config(source, num_envs=None, **settings):
    return resolve_env_config(EnvConfig(source, num_envs, **settings), 1)


def open_envs(source, num_envs=None, *, call_log=None, **settings):
    config = make_config(source, num_envs, **settings)
    return contextlib.closing(make_envs(config, probe_spaces(config), call_log))


def collect_outcomes(envs, step_count):
    """Return each step's observations, rewards and logged infos, as lists."""
    outcomes = []
    for _ in range(step_count):
        infos = [event.info for event in envs.step() if not event.skipped]
        outcomes.append((envs.step_buffers.obs["obs"].tolist(), envs.step_buffers.reward.tolist(), infos))
    return outcomes
