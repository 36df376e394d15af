"""Reading an env's `info`: logged values, their sums over an episode, and lost lives."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fulmen.envs.base import DoneEvent
from fulmen.envs.config import EnvConfig
from fulmen.envs.wrappers import FALLBACK_TRUNCATED
from fulmen.errors import UsageError
from fulmen.spaces import MASK, Spaces
from fulmen.spaces.arrays import convert_to_array

_NUMBER_TYPES = (float, int, np.floating)


class InfoReader:
    def __init__(self, config: EnvConfig, spaces: Spaces, num_envs: int) -> None:
        self.sums = [dict.fromkeys(config.log_info_sum, 0.0) for _ in range(num_envs)]
        """Per env, the sums of `env.log_info_sum` over its running episode."""
        self._last_step_keys, self._summed_keys = config.log_info, tuple(dict.fromkeys(config.log_info_sum))
        self._has_life_loss = bool(config.life_loss)
        self._lives = [0] * num_envs
        self._expects_no_mask = spaces.expects_no_mask
        self._is_first_episode = True
        self._seen_summed_keys: set[str] = set()

    def read_reset(self, env_index: int, info: Mapping[str, Any]) -> None:
        if self._has_life_loss:
            self._lives[env_index] = int(info.get("lives", 0))
        if self._summed_keys:
            self.sums[env_index] = dict.fromkeys(self._summed_keys, 0.0)

    def read_step(self, env_index: int, info: Mapping[str, Any]) -> DoneEvent | None:
        """Read the info of a step that did not end the episode. Return an event if a life was lost."""
        if self._expects_no_mask and MASK in info:
            raise UsageError("The env's step gives an action_mask but its reset does not. Return one from both.")
        if self._summed_keys:
            self._add_to_sums(env_index, info)
        if self._has_life_loss:
            previous_lives, self._lives[env_index] = self._lives[env_index], int(info.get("lives", 0))
            if self._lives[env_index] < previous_lives:
                return DoneEvent(env_index, terminated=True, truncated=False, reset=False)
        return None

    def read_last_step(
        self,
        env_index: int,
        terminated: Any,
        truncated: Any,
        info: Mapping[str, Any],
        all_keys: Iterable[Any] | None = None,
    ) -> DoneEvent:
        """`all_keys` are the keys that the env gave, if `info` holds only some of them."""
        keys = (*self._last_step_keys, FALLBACK_TRUNCATED)
        logged = {key: convert_to_float(info[key], f"info[{key!r}]") for key in keys if info.get(key) is not None}
        if self._summed_keys:
            self._add_to_sums(env_index, info)
            for key, total in self.sums[env_index].items():
                logged[f"{key}_sum" if key in self._last_step_keys else key] = total
        missing_info = {}
        if self._is_first_episode:
            self._is_first_episode = False
            missing_info = self._describe_missing_keys(info, info if all_keys is None else all_keys)
        return DoneEvent(env_index, bool(terminated), bool(truncated), logged, missing_info=missing_info)

    def _add_to_sums(self, env_index: int, info: Mapping[str, Any]) -> None:
        for key in self._summed_keys:
            if (value := info.get(key)) is not None:
                self.sums[env_index][key] += convert_to_float(value, f"info[{key!r}]")
                self._seen_summed_keys.add(key)

    def _describe_missing_keys(self, info: Mapping[str, Any], all_keys: Iterable[Any]) -> dict[str, str]:
        names = ", ".join(sorted(str(key) for key in all_keys if key != FALLBACK_TRUNCATED))
        warnings = {}
        for key in self._last_step_keys:
            if key not in info:
                warnings[key] = f"env.log_info={key}: the info of the first episode's last step has no such key. " + (
                    f"Its keys are: {names}." if names else "It is empty."
                )
        for key in self._summed_keys:
            if key not in self._seen_summed_keys:
                warnings[key] = (
                    f"env.log_info_sum={key}: no step of the first episode has that key in its info, so the sum is 0. "
                    + (f"The last step's keys are: {names}." if names else "The last step's info is empty.")
                )
        return warnings


def convert_to_float(value: Any, description: str) -> float:
    """Convert a number of any type, or an array or tensor that holds exactly one."""
    if isinstance(value, _NUMBER_TYPES):
        return float(value)
    try:
        return float(convert_to_array(value).item())
    except (TypeError, ValueError):
        raise UsageError(f"The env's {description} should be one number, but is {value!r:.80}.") from None
