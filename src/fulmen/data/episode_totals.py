"""The returns, lengths and logged values of a batch of envs' episodes, accumulated on the envs' device."""

from typing import Any

import torch
from torch import Tensor

from fulmen.data.collector import Episode
from fulmen.envs.batched import BatchedEnvs, StepResult


class EpisodeTotals:
    """`add_step` is in-place tensor code. Only the `pop_*` methods read from the device."""

    def __init__(self, envs: BatchedEnvs, device: torch.device) -> None:
        self._summed_keys, self._last_step_keys = envs.summed_keys, envs.last_step_keys
        summed_names = [f"{key}_sum" if key in envs.last_step_keys else key for key in envs.summed_keys]
        self._info_names = [*summed_names, *envs.last_step_keys]
        self._running = torch.zeros(2 + len(summed_names), envs.num_envs, dtype=torch.float64, device=device)
        """Rows: the return, the length and each sum of the running episodes."""
        self._finished = self._running.new_zeros(3 + len(self._info_names), envs.num_envs)
        """Rows: the number of finished episodes, the totals of `_running` over them, and those of their last infos."""
        self._has_random_age = torch.zeros(envs.num_envs, dtype=torch.bool, device=device)

    def begin_episodes(self, has_random_ages: bool = False) -> None:
        """An episode that a random age truncates early is left out, since its return covers too few steps."""
        self._running.zero_()
        self._has_random_age.fill_(has_random_ages)

    def add_step(self, result: StepResult, ended: Tensor) -> None:
        ones = torch.ones_like(result.reward)
        running = self._running + torch.stack([result.reward, ones, *(result.info[key] for key in self._summed_keys)])
        is_counted = ended & (result.terminated | ~self._has_random_age)
        if result.skipped is not None:
            is_counted = is_counted & ~result.skipped
        last_values = [result.info[key][None] for key in self._last_step_keys]
        self._finished += torch.where(is_counted, torch.cat([ones[None], running, *last_values]), 0)
        self._running.copy_(running.masked_fill(ended, 0))
        self._has_random_age &= ~ended

    def pop_metrics(self) -> dict[str, tuple[float, int]]:
        """Return, by metric name, the sum over the episodes that have finished since the last call, and their count."""
        episode_count, *totals = self._finished.sum(1).tolist()
        if not episode_count:
            return {}
        self._finished.zero_()
        names = ["return", "length", *(f"info/{name}" for name in self._info_names)]
        return {f"episode/{name}": (total, int(episode_count)) for name, total in zip(names, totals, strict=True)}

    def pop_episodes(self) -> list[Episode]:
        """Return the finished episodes one by one. Call it after every step, so that no env has finished two."""
        env_indices = self._finished[0].nonzero()[:, 0]
        if not len(env_indices):
            return []
        columns = self._finished[1:, env_indices].T.tolist()
        self._finished.zero_()
        return [
            Episode(env, score, int(length), dict(zip(self._info_names, info, strict=True)))
            for env, (score, length, *info) in zip(env_indices.tolist(), columns, strict=True)
        ]

    def state_dict(self) -> dict[str, Any]:
        rows = dict(zip(self._list_running_names(), self._running.to("cpu", copy=True), strict=True))
        return {"running": rows, "has_random_age": self._has_random_age.to("cpu", copy=True)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A key that `env.log_info_sum` has gained since is summed from here on."""
        self._has_random_age.copy_(state["has_random_age"])
        for name, row in zip(self._list_running_names(), self._running, strict=True):
            row.copy_(state["running"].get(name, 0))

    def _list_running_names(self) -> list[str]:
        return ["return", "length", *(f"info/{key}" for key in self._summed_keys)]
