"""The interface between the collector and envs that step as one batch of tensors, on any device."""

import abc
from collections.abc import Hashable
from typing import Any, NamedTuple, override

import torch
from torch import Tensor

from fulmen.envs.base import EnvGroup
from fulmen.envs.call_log import CallLog
from fulmen.envs.config import EnvConfig
from fulmen.envs.tensor_reader import TensorReader, Tensors
from fulmen.spaces import Spaces, nest_values


class StepResult(NamedTuple):
    """Tensors with a leading env axis, as `TensorReader` returns them. They need to stay valid until the next step."""

    obs: Tensors
    """The observation to act on next."""
    next_obs: Tensors
    """The step's own outcome. It differs from `obs` only where the env was reset."""
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    info: Tensors
    """float32 [envs] for each of `BatchedEnvs.last_step_keys` and `summed_keys`."""
    skipped: Tensor | None = None
    """If `may_skip`: true where the env ignored the action and only reset. `truncated` must be true there too."""


class BatchedEnvs(EnvGroup):
    """An adapter whose `step` reads nothing from `device`. `name` identifies the env in messages."""

    has_pure_step = False
    """Whether `step` is meant to be pure tensor code that works in place, so that it can be part of a graph."""
    initial_obs: Tensors
    """The observation of the last `reset`. `_reset_envs` sets it."""

    def __init__(
        self,
        name: str,
        config: EnvConfig,
        spaces: Spaces,
        device: torch.device,
        call_log: CallLog,
        is_borrowed: bool = False,
    ) -> None:
        assert config.num_envs is not None
        super().__init__(spaces, config.num_envs, call_log, is_borrowed)
        self.name, self.device = name, torch.empty(0, device=device).device  # with its index, as tensors report it
        self.reader = TensorReader(name, spaces, self.num_envs, self.device)
        self.last_step_keys = tuple(dict.fromkeys(config.log_info))
        """The keys of `StepResult.info` whose value at an episode's last step is logged."""
        self.summed_keys = tuple(dict.fromkeys(config.log_info_sum))
        """The keys of `StepResult.info` whose sum over an episode is logged."""

    @property
    @override
    def seed_count(self) -> int:
        return 1

    @abc.abstractmethod
    def step(self, action: Tensors) -> StepResult:
        """`action` has the env's units, and is on `device`."""

    @abc.abstractmethod
    def randomize_episode_ages(self) -> None:
        """Give each running episode a uniformly random age below the time limit, so that truncations are spread."""

    def pop_logged_terms(self) -> dict[str, tuple[float, int]]:
        """Return, by metric name, the sum and the count of the values that the env has logged since the last call."""
        return {}

    def find_untraceable_cause(self) -> str | None:
        """After a reset, return why a graph would not compute what `step` does, despite `has_pure_step`."""
        return None

    def describe_constants(self) -> Hashable:
        """Return the Python values that a traced `step` treats as constant. A change causes a new trace."""
        return None

    def nest_action(self, action: Tensors) -> Any:
        """Arrange the parts of `action` in the dicts and tuples of the action space."""
        return nest_values(self.spaces.action, {part.path: action[part.name] for part in self.spaces.action_parts})
