import io
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import fulmen
from fulmen.buffers.steps import Steps
from fulmen.functional.tree import map_leaves


def make_block(first_number, step_count, **flags):
    """Its observations, actions and rewards all count up from `first_number`."""
    numbers = np.arange(first_number, first_number + step_count + 1, dtype=np.float32)
    return fulmen.Block(numbers[:, None], numbers[:-1], numbers[:-1], **flags)


def make_buffer(capacity, **settings):
    return fulmen.TrajectoryBuffer(capacity, **{"sequence_length": 3, "n_step": 1, "burn_in": 1, "alpha": 1} | settings)


def measure_start_frequencies(buffer, sample_count=4000):
    starts, counts = np.unique(buffer.sample(sample_count, burn_in=0).rows.action[0], return_counts=True)
    return dict(zip(starts.tolist(), counts / sample_count, strict=True))


def test_windows_are_padded_masked_and_weighted():
    buffer = make_buffer(20, beta=1, beta_end=1)
    buffer.add(make_block(10, 2, terminated=True), [1, 3])
    windows, weight, _ = buffer.sample(4)
    assert windows.obs[:, [0, 1], 0].T.tolist() == [[10, 10, 11, 12, 12], [10, 11, 12, 12, 12]]
    assert windows.valid[:, [0, 1]].T.tolist() == [[0, 1, 1, 0], [1, 1, 0, 0]]
    assert windows.reward[:, 0].tolist() == [0, 10, 11, 0]
    assert windows.terminated[:, 0].tolist() == [0, 0, 1, 0]
    assert weight == pytest.approx([1, 1 / 3, 1 / 3, 1 / 3], rel=1e-5)
    assert buffer.sample(2, length=50, burn_in=7).rows.valid.shape == (57, 2)


def test_add_skips_empty_blocks_checks_priorities_and_stops_at_max_transitions():
    buffer = make_buffer(100, max_transitions=7)
    buffer.add([make_block(0, 0), make_block(0, 4)])
    with pytest.raises(ValueError, match="should be 3 priorities"):
        buffer.add(make_block(10, 3), [1, 1])
    buffer.add([make_block(10, 5), make_block(20, 5)])
    assert (buffer.blocks_collected, buffer.transitions_collected, buffer.episodes_collected) == (2, 7, 2)
    assert sorted(measure_start_frequencies(buffer)) == [0, 1, 2, 3, 10, 11, 12]


@given(st.integers(8, 30), st.integers(0, 999))
def test_buffer_matches_a_naive_implementation_under_random_operations(capacity, seed):
    rng, buffer = np.random.default_rng(seed), make_buffer(capacity, epsilon=1e-12)
    naive_blocks = []  # each is a slot count and a dict from start step to priority
    earlier_samples = []
    for first_number in range(0, 2000, 100):
        step_count, is_finished = int(rng.integers(3, 8)), bool(rng.integers(2))
        given_priorities = rng.integers(1, 9, step_count).astype(float) if rng.integers(2) else None
        max_priority = max((max(priorities.values()) for _, priorities in naive_blocks), default=1)
        step_priorities = np.full(step_count, max_priority) if given_priorities is None else given_priorities
        start_count = step_count if is_finished else step_count - 2
        naive_blocks.append((step_count + 1, dict(enumerate(step_priorities[:start_count], first_number))))
        while sum(slot_count for slot_count, _ in naive_blocks) > capacity:
            naive_blocks.pop(0)
        buffer.add(make_block(first_number, step_count, finished=is_finished), given_priorities)

        windows, _, handles = buffer.sample(3, burn_in=0)
        earlier_samples.append((windows.action[0], handles))
        starts, handles = earlier_samples[rng.integers(len(earlier_samples))]
        new_priorities = rng.integers(1, 9, 3).astype(float)
        buffer.update_priorities(handles, new_priorities)
        for start, priority in zip(starts, new_priorities, strict=True):
            for _, priorities in naive_blocks:
                if start in priorities:
                    priorities[start] = priority

        if rng.random() < 0.2:
            buffer.save(file := io.BytesIO())
            buffer = make_buffer(capacity, epsilon=1e-12)
            buffer.allocate_like(make_block(0, 1))
            buffer.load(io.BytesIO(file.getvalue()))
        elif rng.random() < 0.2:
            buffer = pickle.loads(pickle.dumps(buffer))

        priority_by_start = {start: value for _, priorities in naive_blocks for start, value in priorities.items()}
        total = sum(priority_by_start.values())
        expected = {start: priority / total for start, priority in priority_by_start.items()}
        assert measure_start_frequencies(buffer) == pytest.approx(expected, abs=1e-3)
        assert len(buffer) == sum(slot_count for slot_count, _ in naive_blocks)


@given(st.integers(1, 6), st.integers(0, 4), st.integers(1, 4), st.integers(1, 9), st.integers(0, 99))
def test_every_step_starts_exactly_one_complete_window_across_blocks(block_length, burn_in, n_step, chunk_length, seed):
    buffer = make_buffer(5000, block_length=block_length, burn_in=burn_in, n_step=n_step)
    steps = Steps.allocate(fulmen.Spaces(spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)), 40, 2, state_size=1)
    arrays = steps.arrays
    arrays.reward[:] = arrays.obs["obs"][..., 0] = arrays.state[..., 0] = np.arange(40)[:, None] + [0, 100]
    arrays.next_obs["obs"][:] = arrays.obs["obs"] + 1
    arrays.terminated[:] = np.random.default_rng(seed).random((40, 2)) < 0.08
    builder = buffer.make_item_builder(0.5, 2)
    for start in range(0, 40, chunk_length):
        chunk = map_leaves(lambda tensor, start=start: tensor[start : start + chunk_length], steps)
        buffer.add(builder.build_items(chunk))
    buffer.add(builder.truncate_episodes([0, 1]))

    windows = buffer.sample(80).rows  # with equal priorities, stratified sampling gives each of the 80 starts once
    assert sorted(windows.reward[burn_in]) == sorted(arrays.reward.ravel())
    episode_indices = np.cumsum(arrays.terminated, 0) - arrays.terminated
    for window, number in enumerate(windows.reward[burn_in].astype(int)):
        env, start = divmod(number, 100)
        step_indices = np.arange(start - burn_in, start + 2 + n_step)
        is_same_episode = np.array(
            [0 <= step < 40 and episode_indices[step, env] == episode_indices[start, env] for step in step_indices]
        )
        expected_numbers = 100 * env + step_indices[is_same_episode]
        assert np.array_equal(windows.valid[:, window], is_same_episode)
        assert np.array_equal(windows.obs["obs"][1:, window, 0][is_same_episode], expected_numbers + 1)
        assert windows.state[window, 0] == expected_numbers[0]


@settings(max_examples=25)
@given(st.integers(8, 60), st.sampled_from([None, 50]), st.integers(0, 99))
def test_a_batch_of_blocks_is_added_like_its_blocks_one_by_one(capacity, max_transitions, seed):
    rng, spec = np.random.default_rng(seed), fulmen.Spaces(spaces.Box(0, 1, (1,)), spaces.Discrete(2))
    buffers = [make_buffer(capacity, block_length=3, burn_in=1, max_transitions=max_transitions) for _ in range(2)]
    steps = Steps.allocate(spec, 15, num_envs=9)
    steps.arrays.obs["obs"][:], steps.arrays.next_obs["obs"][:] = rng.random((2, 15, 9, 1))
    steps.arrays.reward[:], steps.arrays.terminated[:] = rng.random((15, 9)), rng.random((15, 9)) < 0.15
    for batch in buffers[0].make_item_builder(0.5, 9).build_items(steps):
        buffers[0].add([batch])
        for index, stop in enumerate((batch.step_counts + 1).cumsum()):
            start = stop - batch.step_counts[index] - 1
            obs, rows = {"obs": batch.obs["obs"][start:stop]}, slice(start, stop - 1)
            flags = (batch.terminated[index], batch.finished[index], batch.context[index])
            buffers[1].add(fulmen.Block(obs, batch.action[rows], batch.reward[rows], *flags))
    files = [io.BytesIO(), io.BytesIO()]
    for buffer, file in zip(buffers, files, strict=True):
        buffer.save(file)
    assert files[0].getvalue() == files[1].getvalue()


def test_frames_are_stored_once():
    frames = np.arange(9, dtype=np.uint8)[:, None, None].repeat(40, 1).repeat(40, 2)
    stacks = np.stack([frames[:-1], frames[1:]], axis=1)
    buffer, episode = make_buffer(20), fulmen.Block(stacks, np.zeros(7), np.zeros(7))
    buffer.allocate_like(episode, frame_stack=2)
    buffer.add([episode] * 3)
    assert len(buffer.table.pools["obs"]) == 9
