"""Conversion of consecutive steps into self-contained n-step transitions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fulmen.buffers.steps import Steps
from fulmen.functional.n_step import complete_transitions
from fulmen.functional.tree import map_leaves
from fulmen.spaces import Arrays


class Transitions(NamedTuple):
    """Rows of a replay buffer. Observations are arrays, or dicts of arrays. On a device, all arrays are tensors."""

    obs: Any
    action: Any
    reward: Any
    """The discounted sum of the rewards between `obs` and `next_obs`."""
    next_obs: Any
    discount: Any
    """Gamma to the power of the number of steps between `obs` and `next_obs`, or 0 if the episode terminated."""


class _History(NamedTuple):
    """Arrays are [steps, envs, ...]. Checkpoints store the fields by position."""

    obs: Arrays
    action: np.ndarray
    reward: np.ndarray
    next_obs: Arrays


class NStepBuilder:
    """Each step starts one transition, which is complete after `n_step` steps or at the end of its episode."""

    def __init__(self, n_step: int, gamma: float, num_envs: int) -> None:
        self.n_step, self.gamma = n_step, gamma
        self._pending_counts = np.zeros(num_envs, np.int64)
        self._history: _History | None = None  # the last `n_step - 1` steps

    def build_items(self, steps: Steps) -> Transitions:
        """Return the transitions that `steps` complete, in the order of their completion."""
        arrays = steps.arrays
        history = _History(arrays.obs, arrays.action, arrays.reward, arrays.next_obs)
        if self._history is not None:
            history = map_leaves(lambda old, new: np.concatenate([old, new]), self._history, history)
        if self.n_step > 1:
            self._history = map_leaves(lambda array: array[1 - self.n_step :].copy(), history)
        return self._gather_transitions(history, arrays.terminated, arrays.truncated, arrays.skipped)

    def truncate_episodes(self, envs: Sequence[int]) -> Transitions | None:
        """Return the pending transitions of `envs`, completed as at a time limit."""
        if self._history is None:
            return None
        is_selected = np.isin(np.arange(len(self._pending_counts)), envs) & (self._pending_counts > 0)
        self._pending_counts -= is_selected  # the last step is processed a second time, as a truncated one
        truncated = is_selected[None]
        return self._gather_transitions(self._history, np.zeros_like(truncated), truncated, skipped=~truncated)

    def _gather_transitions(
        self, history: _History, terminated: np.ndarray, truncated: np.ndarray, skipped: np.ndarray
    ) -> Transitions:
        first_rows, last_rows, reward, discount = complete_transitions(
            history.reward, terminated, truncated, skipped, self._pending_counts, self.n_step, self.gamma
        )
        obs = {name: _take_rows(part, first_rows) for name, part in history.obs.items()}
        next_obs = {name: _take_rows(part, last_rows) for name, part in history.next_obs.items()}
        return Transitions(obs, _take_rows(history.action, first_rows), reward, next_obs, discount)

    def state_dict(self) -> dict[str, Any]:
        """The keys are those of checkpoint format 1."""
        return {"open": self._pending_counts, "tail": self._history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pending_counts = state["open"]
        self._history = None if state["tail"] is None else _History(*state["tail"])


def _take_rows(array: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
    return array.reshape(-1, *array.shape[2:]).take(row_indices, axis=0)
