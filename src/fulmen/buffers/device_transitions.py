"""N-step transitions from steps on a device, in shapes that do not depend on the steps' contents."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fulmen.buffers.archive import convert_to_host
from fulmen.buffers.steps import Steps
from fulmen.buffers.transitions import Transitions
from fulmen.functional.n_step import compute_episodic_n_step_returns
from fulmen.functional.tree import map_leaves


class _History(NamedTuple):
    """Tensors are [steps, envs, ...]. The first four fields are those of `NStepBuilder`'s history."""

    obs: dict[str, Tensor]
    action: Tensor
    reward: Tensor
    next_obs: dict[str, Tensor]
    terminated: Tensor
    truncated: Tensor
    skipped: Tensor


class DeviceNStepBuilder:
    """Each step's transition is returned `n_step - 1` steps later, even if its episode has ended before that.

    The number of rows is thus known without a read from the device. With `may_skip`, one read counts the skipped rows.
    """

    def __init__(self, n_step: int, gamma: float, num_envs: int, may_skip: bool) -> None:
        self.n_step, self.gamma, self.num_envs, self.may_skip = n_step, gamma, num_envs, may_skip
        self._history: _History | None = None  # the last `n_step - 1` steps. A loaded one is on the host at first

    def build_items(self, steps: Steps) -> Transitions:
        """The rows may be views of `steps`."""
        history = _History(*(getattr(steps, name) for name in _History._fields))
        if self._history is not None:
            history = map_leaves(lambda old, new: torch.cat([old.to(new.device), new]), self._history, history)
        if self.n_step > 1:
            self._history = map_leaves(lambda tensor: tensor[1 - self.n_step :].clone(), history)

        start_count = max(len(history.reward) - self.n_step + 1, 0)
        reward, discount, next_obs = self._compute_targets(history, start_count)
        rows = Transitions(history.obs, history.action, reward, next_obs, discount)
        rows = map_leaves(lambda tensor: tensor[:start_count].flatten(0, 1), rows)
        if self.may_skip:
            indices = (~history.skipped[:start_count]).flatten().nonzero()[:, 0]
            rows = map_leaves(lambda tensor: tensor[indices], rows)
        return rows

    def _compute_targets(self, history: _History, start_count: int) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return the reward sums, discounts and next observations of at least the first `start_count` steps."""
        if self.n_step == 1 or not start_count:
            return history.reward, self.gamma * ~history.terminated, history.next_obs
        ended = history.terminated | history.truncated
        reward, discount, last_steps = compute_episodic_n_step_returns(
            history.reward, history.terminated, ended, self.n_step, self.gamma
        )
        envs = torch.arange(self.num_envs, device=reward.device)
        return reward, discount, {name: part[last_steps, envs] for name, part in history.next_obs.items()}

    def truncate_episodes(self, envs: Sequence[int]) -> None:
        """End the episodes of `envs` as at a time limit. Later calls of `build_items` return their transitions."""
        if self._history is not None:
            self._history.truncated[-1, list(envs)] = True

    def state_dict(self) -> dict[str, Any]:
        """`NStepBuilder` can load this, less the waiting transitions of episodes that have ended."""
        if self._history is None:
            return {"open": np.zeros(self.num_envs, np.int64), "tail": None}
        *tail, terminated, truncated, skipped = map_leaves(lambda tensor: convert_to_host(tensor).copy(), self._history)
        pending_counts = np.cumprod(~(terminated | truncated | skipped)[::-1], axis=0).sum(0)
        return {"open": pending_counts, "tail": tuple(tail), "flags": (terminated, truncated, skipped)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["tail"] is None:
            self._history = None
            return
        flags = state.get("flags")
        if flags is None:  # from `NStepBuilder`, which has returned the transitions of all but the pending steps
            length = len(state["tail"][1])
            skipped = np.arange(length)[:, None] < length - state["open"]
            flags = (np.zeros_like(skipped), skipped.copy(), skipped)
        self.may_skip |= bool(flags[2].any())
        self._history = map_leaves(torch.from_numpy, _History(*state["tail"], *flags))
