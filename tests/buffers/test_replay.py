import io
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from harness import NO_EVALUATION, fit, run_subprocess
from hypothesis import given
from hypothesis import strategies as st
from toy_envs import FrameCounter

import fulmen
from fulmen.buffers.sum_tree import SumTree
from fulmen.errors import NonFiniteError

ATARI = fulmen.Spaces(spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(6), frame_stack=4)


def make_rows(*numbers):
    values = np.array(numbers, np.float32)
    return fulmen.Transitions(values.astype(np.int16)[:, None], values, values, values[:, None] + 1, values)


def sample_distinct_rewards(buffer):
    return set(buffer.sample(2000).rows.reward.tolist())


@pytest.mark.parametrize("buffer_class", [fulmen.ReplayBuffer, fulmen.PrioritizedBuffer])
def test_fifo_keeps_the_newest_rows_in_their_own_dtype(buffer_class):
    buffer = buffer_class(4)
    with pytest.raises(IndexError, match="empty"):
        buffer.sample(1)
    buffer.add(make_rows(0, 1, 2))
    assert sample_distinct_rewards(buffer) == {0, 1, 2}
    buffer.add(make_rows(3, 4))
    assert sample_distinct_rewards(buffer) == {1, 2, 3, 4}
    buffer.add(make_rows(*range(5, 16)))
    assert (sample_distinct_rewards(buffer), len(buffer)) == ({12, 13, 14, 15}, 4)
    assert buffer.sample(1).rows.obs.dtype == np.int16
    with pytest.raises(ValueError, match="action should have the shape"):
        buffer.add(make_rows(1, 2)._replace(action=np.zeros(1)))
    with pytest.raises(ValueError, match="obs is stored as int16"):
        buffer.add(make_rows(1)._replace(obs=np.array([[0.5]])))


def test_random_eviction_gives_rows_a_geometric_lifetime():
    buffer = fulmen.ReplayBuffer(200, eviction="random")
    for number in range(200):
        buffer.add(make_rows(number))
    rewards = sample_distinct_rewards(buffer)
    assert rewards <= set(range(200)) and len(rewards) > 195
    for number in range(200, 400):
        buffer.add(make_rows(number))
    assert 399 in sample_distinct_rewards(buffer)
    assert sum(number < 200 for number in sample_distinct_rewards(buffer)) == pytest.approx(200 / np.e, abs=15)


@given(st.integers(1, 600), st.integers(0, 999))
def test_sum_tree_matches_a_cumulative_sum(size, seed):
    rng, tree, expected = np.random.default_rng(seed), SumTree(size), np.zeros(size)
    for _ in range(10):
        indices, weights = rng.integers(size, size=20), rng.integers(4, size=20).astype(float)
        tree.set_weights(indices, weights)
        for index, weight in zip(indices, weights, strict=True):
            expected[index] = weight
        assert tree.total == expected.sum()
        if tree.total:
            fractions = np.append(rng.random(50), 0)
            assert np.array_equal(
                tree.find_indices(fractions), np.searchsorted(expected.cumsum(), fractions * expected.sum(), "right")
            )
            assert tree.find_indices(np.ones(1)) == np.flatnonzero(expected)[-1]


def test_extreme_priorities_do_not_corrupt_the_sum_tree():
    rng, buffer = np.random.default_rng(0), fulmen.PrioritizedBuffer(1000, alpha=1, epsilon=0)
    buffer.add(make_rows(0, 1, 2, 3, 4))
    handles, tree = buffer.sample(5).handles, buffer.priorities.tree
    for _ in range(1000):
        buffer.update_priorities(rng.choice(handles, 100), 10 ** rng.uniform(-8, 8, 100))
        sample = buffer.sample(32)
        assert (sample.handles % 1000).max() <= 4 and np.isfinite(sample.weight).all()
    assert tree.total == pytest.approx(tree.leaves.sum(), rel=1e-15)
    buffer.update_priorities(handles, np.zeros(5))
    assert (
        tree.total == 0 and sample_distinct_rewards(buffer) == {0, 1, 2, 3, 4} and (buffer.sample(9).weight == 1).all()
    )
    with pytest.raises(NonFiniteError):
        buffer.update_priorities(handles, [1, 1, np.nan, 1, 1])
    assert tree.total == 0


@pytest.mark.parametrize("eviction", ["fifo", "random"])
def test_stale_handles_do_not_update_new_rows(eviction):
    buffer = fulmen.PrioritizedBuffer(4, alpha=1, epsilon=0, eviction=eviction)
    buffer.add(make_rows(0, 1, 2, 3))
    handles = buffer.sample(4).handles
    buffer.add(make_rows(4, 5), [7, 7])
    buffer.update_priorities(handles, np.full(4, 2.0))
    assert buffer.priorities.tree.leaves.tolist() == [7 if reward > 3 else 2 for reward in buffer.table.rows["reward"]]


def test_frequencies_importance_weights_and_default_priority():
    buffer = fulmen.PrioritizedBuffer(8, alpha=1, beta=0.5, epsilon=0)
    buffer.add(make_rows(1, 2, 3, 4), [1, 2, 3, 4])
    sample = buffer.sample(1000, progress=1.0)
    assert np.bincount(sample.rows.reward.astype(int)).tolist() == [0, 100, 200, 300, 400]
    assert sample.weight == pytest.approx(1 / sample.rows.reward)
    assert buffer.sample(1000, progress=0.5).weight == pytest.approx(sample.rows.reward**-0.75)

    buffer = fulmen.PrioritizedBuffer(8, alpha=0.5, epsilon=0)
    buffer.add(make_rows(0))
    buffer.update_priorities(buffer.sample(1).handles, [9])
    buffer.add(make_rows(1))
    assert buffer.priorities.tree.leaves[:2].tolist() == [3, 3]


@given(st.sampled_from(["fifo", "random"]), st.integers(1, 12), st.integers(0, 999), st.booleans())
def test_frame_pool_matches_undeduplicated_stacks_under_random_operations(eviction, capacity, seed, has_device_copy):
    rng, expected = np.random.default_rng(seed), []
    palette = rng.integers(256, size=(30, 20, 20), dtype=np.uint8)

    def make_stacks(count):
        obs, next_obs = palette[rng.integers(30, size=(2, count, 3))]
        expected.extend(zip(obs, next_obs, strict=True))
        numbers = np.arange(len(expected) - count, len(expected))
        return fulmen.Transitions({"image": obs}, numbers, numbers, {"image": next_obs}, numbers)

    def make_empty_buffer():
        new_buffer = fulmen.PrioritizedBuffer(capacity, eviction=eviction)
        new_buffer.allocate_like(make_stacks(0), frame_stack=3)
        return new_buffer

    buffer = make_empty_buffer()
    for _ in range(12):
        buffer.add(make_stacks(int(rng.integers(1, 15))))
        if rng.random() < 0.3:
            buffer.save(file := io.BytesIO())
            (buffer := make_empty_buffer()).load(io.BytesIO(file.getvalue()))
            buffer.move_to_device(torch.device("cpu"), has_device_steps=False, max_bytes=10**6 * has_device_copy)
            assert torch.is_tensor(buffer.sample(1).rows.reward) == has_device_copy
        sampled = buffer.sample(len(buffer)).rows
        expected_stacks = np.array([expected[number] for number in sampled.action])
        assert np.array_equal(np.stack([sampled.obs["image"], sampled.next_obs["image"]], axis=1), expected_stacks)
        (pool,) = buffer.table.pools.values()
        assert len(pool) == len(np.unique(expected_stacks.reshape(-1, 400), axis=0))


def test_stored_stacks_equal_the_observed_stacks():
    buffer = fulmen.ReplayBuffer(100)
    experience = fulmen.Experience(
        lambda: FrameCounter(3, "truncated"), buffer, total_steps=12, frame_stack=4, evaluation=NO_EVALUATION
    )
    fit(fulmen.DQN(experience.spaces, gamma=0.5), experience)
    sampled = buffer.sample(100).rows
    pairs = np.stack([sampled.obs["obs"], sampled.next_obs["obs"]], axis=1)[..., 5, 7]
    assert np.unique(pairs, axis=0).tolist() == [
        [[0, 0, 0, 0], [0, 0, 0, 1]],
        [[0, 0, 0, 1], [0, 0, 1, 2]],
        [[0, 0, 1, 2], [0, 1, 2, 3]],
    ]
    assert (sampled.discount == 0.5).all() and len(buffer.table.pools["obs/obs"]) == 4


MEASURE_ALLOCATION = """
import fulmen, psutil, gymnasium.spaces as s
buffer = fulmen.PrioritizedBuffer(500_000)
spaces = fulmen.Spaces(s.Box(0, 255, (4, 84, 84), "uint8"), s.Discrete(6), frame_stack=4)
before = psutil.Process().memory_info().rss
buffer.allocate(spaces)
print(psutil.Process().memory_info().rss - before)
"""


def test_atari_frames_are_stored_once_in_memory_that_is_committed_lazily():
    # In a new process, whose heap holds nothing that earlier tests have freed.
    assert int(run_subprocess(sys.executable, "-c", MEASURE_ALLOCATION).assert_success().stdout) < 50e6
    (buffer := fulmen.PrioritizedBuffer(500_000, n_step=3)).allocate(ATARI)
    assert buffer.table.row_bytes <= 7500

    experience = fulmen.Experience("ALE/Breakout-v5", buffer, total_steps=600, num_envs=2, evaluation=NO_EVALUATION)
    fit(fulmen.DQN(experience.spaces, warmup_steps=590, batch_size=4, compile=False), experience)
    assert 100 < len(buffer.table.pools["obs/obs"]) <= 620


def test_memory_error_suggests_a_capacity_that_fits():
    with pytest.raises(fulmen.UsageError, match=r"needs 7,\d+\.\d GB") as error:
        fulmen.ReplayBuffer(10**9).allocate(ATARI)
    fulmen.ReplayBuffer(int(str(error.value).rpartition("=")[2].split()[0])).allocate(ATARI)


def test_a_damaged_file_is_refused():
    (buffer := fulmen.ReplayBuffer(4)).add(make_rows(1, 2))
    buffer.save(file := io.BytesIO())
    valid_contents = file.getvalue()
    for contents in (
        valid_contents[:-9],
        valid_contents[:-12] + b"x" + valid_contents[-11:],
        b"",
        valid_contents.replace(b" 4,", b" 5,"),
    ):
        with pytest.raises(fulmen.UsageError, match="damaged"):
            buffer.load(io.BytesIO(contents))
