"""mjlab's tasks, as Gymnasium vector envs of tensors. Only its envs are used: its trainer uploads to W&B."""

import contextlib
import importlib
import io
import logging
from typing import Any, override

import torch
from torch import Tensor

from fulmen.envs.duck_typed import DuckTypedVectorEnv
from fulmen.envs.task_config import override_task_config
from fulmen.errors import UsageError
from fulmen.functional.tree import map_leaves

log = logging.getLogger(__name__)

_INSTALL_HINT = (
    "It needs an older MuJoCo and PyTorch, so give it a Python environment of its own. In a clone of Fulmen, run "
    "`make .venv-mjlab/.ready`, and then use .venv-mjlab/bin/fulmen."
)


def list_mjlab_tasks() -> list[str]:
    try:
        importlib.import_module("mjlab.tasks")
        return list(importlib.import_module("mjlab.tasks.registry").list_tasks())
    except (ModuleNotFoundError, AttributeError) as error:  # the second under a PyTorch without torch.jit.script
        raise UsageError(f"This env needs mjlab 1.6, which cannot be imported: {error}. {_INSTALL_HINT}") from None


def make_mjlab_env(
    task: str, num_envs: int, device: str = "cpu", render_mode: str | None = None, **overrides: Any
) -> "MjlabEnv":
    """`overrides` is a nested dict of the fields of the task's `ManagerBasedRlEnvCfg`."""
    _silence_warp()
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import load_env_cfg, load_rl_cfg

    config = load_env_cfg(task)
    override_task_config(config, overrides, f"mjlab/{task}")
    config.scene.num_envs, config.auto_reset = num_envs, False
    if getattr(config.commands.get("motion"), "motion_file", None) == "":
        raise UsageError(f"mjlab/{task} needs a motion to track: env.kwargs.commands.motion.motion_file=FILE.npz")
    with contextlib.redirect_stdout(io.StringIO()) as tables:
        env = ManagerBasedRlEnv(config, device=device, render_mode=render_mode)
    log.debug(tables.getvalue())
    runner_config = load_rl_cfg(task)
    vector_env = MjlabEnv(env, runner_config.clip_actions)
    vector_env.actor_keys, vector_env.critic_keys = (
        tuple(runner_config.obs_groups[side]) for side in ("actor", "critic")
    )
    return vector_env


def _silence_warp() -> None:
    """Warp would print a line for each kernel that it loads, which mjlab makes it do at every reset."""
    warp = importlib.import_module("warp")
    if warp.config.log_level == warp.LOG_INFO:
        warp.config.log_level = warp.LOG_WARNING


class MjlabEnv(DuckTypedVectorEnv):
    """With `auto_reset=False`, mjlab returns the last observation. This then resets the finished envs in that step."""

    def __init__(self, env: Any, action_limit: float | None = None) -> None:
        super().__init__(env)
        self._action_limit = action_limit

    @override
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:  # mjlab's own seeding would also print, and set PYTHONHASHSEED
            torch.manual_seed(seed)
        return self.env.reset()

    @override
    def step(self, actions: Tensor) -> Any:
        if self._action_limit is not None:
            actions = actions.clamp(-self._action_limit, self._action_limit)
        obs, reward, terminated, truncated, extras = super().step(actions)
        if self.unwrapped.cfg.auto_reset:
            return obs, reward, terminated, truncated, extras
        env_indices = (terminated | truncated).nonzero().squeeze(-1)  # mjlab's step has just made the same read
        if not len(env_indices):
            return obs, reward, terminated, truncated, extras | {"final_obs": obs}
        final_obs, reward, terminated, truncated = map_leaves(Tensor.clone, (obs, reward, terminated, truncated))
        step_terms = dict(extras["log"])
        reset_obs, extras = self.env.reset(env_ids=env_indices)
        obs = map_leaves(lambda old, new: old.index_copy(0, env_indices, new[env_indices]), final_obs, reset_obs)
        return obs, reward, terminated, truncated, extras | {"final_obs": final_obs, "log": step_terms | extras["log"]}
