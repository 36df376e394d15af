"""The statistics of steps, through the Numba kernels and through the tensor code that other devices run."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import fulmen
from fulmen.algorithms.statistics import ObsStatistics, RewardStatistics, is_merge_due
from fulmen.buffers.steps import Steps
from fulmen.functional.tree import map_leaves
from fulmen.nn.normalizer import ObsNormalizer
from fulmen.nn.reward_normalizer import RewardNormalizer
from fulmen.runtime.ranks import Ranks

OBS_SPACE = spaces.Dict(
    count=spaces.Box(0, 9, (1,), np.int32),
    half=spaces.Box(-9, 9, (1,), np.float16),
    precise=spaces.Box(-np.inf, np.inf, (2,), np.float64),
)
SPACES = fulmen.Spaces(OBS_SPACE, spaces.Discrete(2))
LENGTH, GAMMA = 70, 0.9


def make_random_steps(num_envs, seed):
    rng, shape, steps = np.random.default_rng(seed), (LENGTH, num_envs), Steps.allocate(SPACES, LENGTH, num_envs)
    arrays = steps.arrays
    arrays.obs["count"][..., 0], arrays.obs["half"][..., 0] = rng.integers(9, size=shape), rng.normal(size=shape)
    arrays.obs["precise"][..., 0], arrays.obs["precise"][..., 1] = 1e9 + rng.normal(size=shape), 0.1
    arrays.reward[:] = rng.normal(size=shape)
    arrays.terminated[:], arrays.reset[:], arrays.skipped[:] = rng.random((3, *shape)) < 0.2
    arrays.obs["precise"][arrays.skipped] = -5
    return steps


def compute_statistics(steps, chunk_length, is_on_host, restart_step=None):
    """Return the normalisers. Before `restart_step`, new objects continue from the old ones' state."""
    normalizers = ObsNormalizer(SPACES, fulmen.Model()), RewardNormalizer(per_step=True)

    def make_statistics():
        num_envs = steps.reward.shape[1]
        return ObsStatistics(normalizers[0], Ranks()), RewardStatistics(normalizers[1], Ranks(), 1, num_envs)

    obs_statistics, reward_statistics = make_statistics()
    for start in range(0, LENGTH, chunk_length):
        if start == restart_step:
            state = copy.deepcopy(obs_statistics.state_dict() | reward_statistics.state_dict())
            obs_statistics, reward_statistics = make_statistics()
            obs_statistics.load_state_dict(state)
            reward_statistics.load_state_dict(state)
        chunk = map_leaves(lambda tensor, start=start: tensor[start : start + chunk_length], steps)
        vars(chunk)["is_on_host"] = is_on_host
        obs_statistics.add_steps(chunk)
        reward_statistics.add_steps(chunk, 0, GAMMA)
    assert reward_statistics.has_first_variation()
    obs_statistics.merge_pending()
    reward_statistics.merge_pending()
    return normalizers


@pytest.mark.parametrize("is_on_host", [True, False], ids=["host", "device"])
@settings(max_examples=15)
@given(st.integers(1, 4), st.sampled_from([1, 2, 9, LENGTH]), st.integers(0, 999))
def test_statistics_match_numpy_on_the_rows_that_are_not_skipped(is_on_host, num_envs, chunk_length, seed):
    steps = make_random_steps(num_envs, seed)
    obs_normalizer, reward_normalizer = compute_statistics(steps, chunk_length, is_on_host)

    arrays, returns = steps.arrays, np.zeros((LENGTH, num_envs))
    for step in range(LENGTH):
        returns[step] = arrays.reward[step] + GAMMA * (returns[step - 1] * ~arrays.reset[step - 1])
    reward_rows = np.stack([returns, arrays.reward, 1 - GAMMA * ~arrays.terminated], axis=2)[~arrays.skipped]
    obs_rows = np.concatenate([arrays.obs[name] for name in obs_normalizer.names], axis=2)[~arrays.skipped]
    for normalizer, rows in (
        (obs_normalizer, obs_rows),
        (reward_normalizer, reward_rows[:, :1]),
        (reward_normalizer.step_moments, reward_rows[:, 1:]),
    ):
        assert normalizer.moments.sample_count == len(rows)
        assert normalizer.moments.mean == pytest.approx(rows.mean(0), rel=1e-12)
        assert normalizer.moments.variance == pytest.approx(rows.var(0), rel=1e-6)
    assert obs_normalizer.moments.variance[-1] == 0
    assert reward_normalizer.extremes.numpy() == pytest.approx(np.stack([reward_rows.min(0), reward_rows.max(0)]))


def test_device_statistics_resume_exactly():
    steps = make_random_steps(num_envs=3, seed=0)
    expected, actual = (compute_statistics(steps, 2, is_on_host=False, restart_step=step) for step in (None, 10))
    for expected_normalizer, normalizer in zip(expected, actual, strict=True):
        torch.testing.assert_close(normalizer.state_dict(), expected_normalizer.state_dict(), rtol=0, atol=0)


def test_thousands_of_envs_do_not_merge_after_every_step():
    steps_before = range(2**20, 2**20 + 64 * 4096, 4096)
    assert sum(is_merge_due(count, count + 4096, num_envs=4096) for count in steps_before) == 4
