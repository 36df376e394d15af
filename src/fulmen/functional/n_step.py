"""N-step returns: one formula, applied to tensors on any device and to new transitions on the host.

All callers are in this file because Numba invalidates a kernel's cache only when the kernel's own file changes.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fulmen.functional.kernels import compile_kernel


def _compute_n_step_return(rewards: Any, step_count: Any, has_terminated: Any, gamma: float) -> tuple[Any, Any]:
    """Return the discounted sum of `rewards` over its first axis, and the discount of the value after them.

    Rewards from index `step_count` on must be 0. The arguments are tensors or, under Numba, one array and scalars.
    """
    reward_sum = 0.0
    for step in range(len(rewards)):
        reward_sum = reward_sum + gamma**step * rewards[step]
    return reward_sum, gamma**step_count * ~has_terminated


_compute_n_step_return_on_host = compile_kernel(_compute_n_step_return)


def compute_n_step_returns(
    reward: Tensor, terminated: Tensor, valid: Tensor, n_step: int, gamma: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the n-step reward sums, their bootstrap discounts, and the indices of the steps to bootstrap from.

    The arguments are [steps, sequences], and each sequence is `valid` up to some step. The results omit the last
    `n_step - 1` steps.
    """
    return _reduce_windows(reward, terminated, valid.unfold(0, n_step, 1), gamma)


def compute_episodic_n_step_returns(
    reward: Tensor, terminated: Tensor, ended: Tensor, n_step: int, gamma: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Like `compute_n_step_returns`, for [steps, envs] that span episodes. The indices are those of the last steps."""
    ended_windows = ended.unfold(0, n_step, 1)
    is_in_episode = ended_windows.cumsum(2) == ended_windows
    reward_sums, discounts, next_steps = _reduce_windows(reward, terminated, is_in_episode, gamma)
    return reward_sums, discounts, next_steps - 1


def _reduce_windows(reward: Tensor, terminated: Tensor, valid: Tensor, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
    """`valid` is [start steps, sequences, n_step], and marks the steps that each return includes."""
    n_step = valid.shape[2]
    rewards = (reward.unfold(0, n_step, 1) * valid).movedim(2, 0)
    step_counts = valid.sum(2)
    has_terminated = (terminated.unfold(0, n_step, 1) & valid).any(2)
    reward_sums, discounts = _compute_n_step_return(rewards, step_counts, has_terminated, gamma)
    start_steps = torch.arange(len(reward_sums), device=reward.device)[:, None]
    return reward_sums, discounts, start_steps + step_counts


@compile_kernel
def complete_transitions(
    reward: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    skipped: np.ndarray,
    pending_counts: np.ndarray,
    n_step: int,
    gamma: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return each completed transition's first and last row, as flat indices into `reward`, its return and discount.

    Arrays are [steps, envs]. The three flags cover only the new steps, which are the last ones of `reward`.
    `pending_counts` holds each env's number of incomplete transitions, and is updated in place.
    """
    num_envs, old_step_count = reward.shape[1], len(reward) - len(terminated)
    first_rows, last_rows = np.empty(reward.size, np.int64), np.empty(reward.size, np.int64)
    returns, discounts = np.empty(reward.size, np.float32), np.empty(reward.size, np.float32)
    row_count = 0
    for new_step in range(len(terminated)):
        last_step = old_step_count + new_step
        for env in range(num_envs):
            if skipped[new_step, env]:
                continue
            pending_counts[env] += 1
            has_ended = terminated[new_step, env] or truncated[new_step, env]
            while pending_counts[env] > (0 if has_ended else n_step - 1):
                first_step = last_step + 1 - pending_counts[env]
                first_rows[row_count] = first_step * num_envs + env
                last_rows[row_count] = last_step * num_envs + env
                returns[row_count], discounts[row_count] = _compute_n_step_return_on_host(
                    reward[first_step : last_step + 1, env], pending_counts[env], terminated[new_step, env], gamma
                )
                row_count += 1
                pending_counts[env] -= 1
    return first_rows[:row_count], last_rows[:row_count], returns[:row_count], discounts[:row_count]
