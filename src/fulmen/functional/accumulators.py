"""Statistics of steps, which are [steps, envs, ...] and whose `skipped` rows are ignored.

`accumulate_*` update host statistics in place. They run after every collection, so each is one Numba call. `compute_*`
return the same quantities for tensors on any device, and read nothing from it. Moments have the layout of
`Moments.convert_to_array`. Sums are taken around the first row, so the variance of a constant column is exactly 0.
"""

import numpy as np
import torch
from torch import Tensor

from fulmen.functional.kernels import compile_kernel
from fulmen.functional.scan import scan_backward


@compile_kernel
def accumulate_observations(statistics: np.ndarray, first_column: int, part: np.ndarray, skipped: np.ndarray) -> None:
    """Add one observation part to the columns from `first_column` on. The last part advances the sample count."""
    width, size = part.size // skipped.size, len(statistics) // 2
    rows = np.ascontiguousarray(part).reshape(skipped.size, width)
    origin, sums, square_sums, row_count = np.empty(width), np.zeros(width), np.zeros(width), 0
    for index, is_skipped in enumerate(skipped.flat):
        if is_skipped:
            continue
        if not row_count:
            for column in range(width):
                origin[column] = rows[index, column]
        row_count += 1
        for column in range(width):
            deviation = rows[index, column] - origin[column]
            sums[column] += deviation
            square_sums[column] += deviation * deviation
    if not row_count:
        return

    weight = row_count / (statistics[0] + row_count)  # the update of `Moments.merge`
    means, variances = statistics[1 + first_column :], statistics[1 + size + first_column :]
    for column in range(width):
        mean_deviation = sums[column] / row_count
        variance = square_sums[column] / row_count - mean_deviation * mean_deviation
        delta = origin[column] - means[column] + mean_deviation
        means[column] += weight * delta
        variances[column] = weight * variance + (1.0 - weight) * (variances[column] + weight * delta * delta)
    if first_column + width == size:
        statistics[0] += row_count


@compile_kernel
def accumulate_rewards(
    statistics: np.ndarray,
    extremes: np.ndarray,
    running_returns: np.ndarray,
    reward: np.ndarray,
    terminated: np.ndarray,
    reset: np.ndarray,
    skipped: np.ndarray,
    gamma: float,
) -> None:
    """Add three columns: the discounted sum of the episode's rewards so far, the reward, and `1 - discount`.

    `running_returns` carries each env's sum between calls. `extremes` is [minimum and maximum, column].
    """
    rows = np.empty((*reward.shape, 3))
    for step in range(reward.shape[0]):
        for env in range(reward.shape[1]):
            rows[step, env, 0] = gamma * running_returns[env] + reward[step, env]
            rows[step, env, 1] = reward[step, env]
            rows[step, env, 2] = 1.0 if terminated[step, env] else 1.0 - gamma
            running_returns[env] = 0.0 if reset[step, env] else rows[step, env, 0]
            if not skipped[step, env]:
                for column in range(3):
                    extremes[0, column] = min(extremes[0, column], rows[step, env, column])
                    extremes[1, column] = max(extremes[1, column], rows[step, env, column])
    accumulate_observations(statistics, 0, rows, skipped)


def compute_moments(rows: Tensor, skipped: Tensor) -> Tensor:
    """Return the float64 moments of `rows`, which is [rows, columns]. `skipped` is [rows]."""
    row_count = (~skipped).sum(0, keepdim=True, dtype=torch.float64)
    origin = rows.index_select(0, skipped.view(torch.uint8).argmin(0, keepdim=True)).double()
    deviations = (rows - origin).masked_fill_(skipped[:, None], 0)
    mean_deviation = deviations.sum(0) / row_count
    variance = deviations.square_().sum(0) / row_count - mean_deviation.square()
    return torch.cat([row_count, origin[0] + mean_deviation, variance])


def compute_extremes(rows: Tensor, skipped: Tensor) -> Tensor:
    """Return [minimum and maximum, column] of `rows`, which is [rows, columns]. `skipped` is [rows]."""
    mask = skipped[:, None]
    return torch.stack([rows.masked_fill(mask, torch.inf).amin(0), rows.masked_fill(mask, -torch.inf).amax(0)])


def compute_reward_columns(
    running_returns: Tensor, reward: Tensor, terminated: Tensor, reset: Tensor, gamma: float
) -> Tensor:
    """Return the columns of `accumulate_rewards` as [steps, envs, 3], and update `running_returns` in place."""
    reward = reward.double()
    returns = reward[:1].add(running_returns, alpha=gamma)
    if len(reward) > 1:
        factors = torch.full_like(reward, gamma).masked_fill_(reset.roll(1, 0), 0)
        returns = scan_backward(torch.cat([returns, reward[1:]]).flip(0), factors.flip(0)).flip(0)
    running_returns.copy_(returns[-1]).masked_fill_(reset[-1], 0)
    return torch.stack([returns, reward, torch.full_like(reward, 1 - gamma).masked_fill_(terminated, 1)], dim=2)
