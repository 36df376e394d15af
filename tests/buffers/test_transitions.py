import functools

import numpy as np
import pytest
from gymnasium import spaces
from harness import NO_EVALUATION, fit
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_envs import Counter

import fulmen
from fulmen.buffers.device_transitions import DeviceNStepBuilder
from fulmen.buffers.steps import Steps
from fulmen.buffers.transitions import NStepBuilder
from fulmen.functional.tree import map_leaves
from fulmen.runtime.plain import pack_state, unpack_state

SPACES = fulmen.Spaces(spaces.Box(0, np.inf, (1,)), spaces.Discrete(2))


def make_numbered_steps(length, num_envs=1):
    """The observation is the step's index plus 100 times the env's."""
    steps = Steps.allocate(SPACES, length, num_envs)
    steps.arrays.obs["obs"][..., 0] = np.arange(length)[:, None] + 100 * np.arange(num_envs)
    steps.next_obs["obs"][:] = steps.obs["obs"] + 1
    return steps


def list_transitions(rows):
    columns = rows.obs["obs"][:, 0], rows.next_obs["obs"][:, 0], rows.reward, rows.discount
    return list(zip(*(column.tolist() for column in columns), strict=True))


@pytest.mark.parametrize(("ending", "discounts"), [("truncated", [1 / 8, 1 / 4, 1 / 2]), ("terminated", [0, 0, 0])])
def test_transitions_stop_at_the_episode_end(ending, discounts):
    steps = make_numbered_steps(4)
    steps.arrays.reward[:, 0] = [1, 2, 4, 1000]
    getattr(steps, ending)[2] = True
    rows = NStepBuilder(3, 0.5, 1).build_items(steps)
    assert (rows.reward.tolist(), rows.discount.tolist()) == ([3, 4, 4], discounts)


@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 7), st.integers(0, 99))
def test_transitions_match_a_naive_loop_for_any_chunk_length(n_step, num_envs, chunk_length, seed):
    rng, steps = np.random.default_rng(seed), make_numbered_steps(20, num_envs)
    arrays = steps.arrays
    arrays.reward[:] = rng.integers(8, size=(20, num_envs))
    arrays.terminated[:], arrays.truncated[:] = rng.random((2, 20, num_envs)) < 0.15
    expected = []
    for first, env in np.ndindex(20, num_envs):
        last = next(step for step in range(first, 20) if step in (first + n_step - 1, 19) or arrays.ended[step, env])
        reward = sum(0.5 ** (step - first) * arrays.reward[step, env] for step in range(first, last + 1))
        discount = 0 if arrays.terminated[last, env] else 0.5 ** (last + 1 - first)
        expected.append((first + 100 * env, last + 1 + 100 * env, reward, discount))

    builder, actual = NStepBuilder(n_step, 0.5, num_envs), []
    for start in range(0, 20, chunk_length):
        chunk = map_leaves(lambda tensor, start=start: tensor[start : start + chunk_length], steps)
        actual += list_transitions(builder.build_items(chunk))
    if pending := builder.truncate_episodes(range(num_envs)):
        actual += list_transitions(pending)
    assert sorted(actual) == sorted(expected)


def make_episodic_steps(num_envs, may_skip, seed):
    """With `may_skip`, a skipped row follows each episode, as with next-step autoreset."""
    rng, steps = np.random.default_rng(seed), make_numbered_steps(20, num_envs)
    arrays = steps.arrays
    arrays.reward[:] = rng.integers(8, size=(20, num_envs))
    arrays.terminated[:], arrays.truncated[:] = rng.random((2, 20, num_envs)) < 0.15
    for step in range(1, 20 if may_skip else 0):
        arrays.skipped[step] = arrays.ended[step - 1]
        arrays.terminated[step] &= ~arrays.skipped[step]
        arrays.truncated[step] &= ~arrays.skipped[step]
    return steps


def build_transitions(builder, steps, start, stop, chunk_length):
    transitions = []
    for first in range(start, stop, chunk_length):
        span = slice(first, min(first + chunk_length, stop))
        transitions += list_transitions(builder.build_items(map_leaves(lambda tensor, span=span: tensor[span], steps)))
    return transitions


@settings(max_examples=60)
@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 7), st.booleans(), st.integers(0, 12), st.integers(0, 99))
def test_device_transitions_match_the_hosts_across_a_restart(n_step, num_envs, chunk_length, may_skip, split, seed):
    """At step `split`, a new builder loads the state of either kind, and env 0 starts a new episode."""
    steps = make_episodic_steps(num_envs, may_skip, seed)

    def build_all(first_builder, second_builder):
        transitions = build_transitions(first_builder, steps, 0, split, chunk_length)
        second_builder.load_state_dict(unpack_state(pack_state(first_builder.state_dict())))
        if pending := second_builder.truncate_episodes([0]):
            transitions += list_transitions(pending)
        transitions += build_transitions(second_builder, steps, split, 20, chunk_length)
        return sorted(row for row in transitions if row[0] % 100 <= 20 - n_step)

    make_host_builder = functools.partial(NStepBuilder, n_step, 0.5, num_envs)
    make_device_builder = functools.partial(DeviceNStepBuilder, n_step, 0.5, num_envs, may_skip)
    expected = build_all(make_host_builder(), make_host_builder())
    assert build_all(make_device_builder(), make_device_builder()) == expected
    assert build_all(make_host_builder(), make_device_builder()) == expected
    actual = build_all(make_device_builder(), make_host_builder())
    assert set(actual) <= set(expected)
    assert all(split - n_step < row[0] % 100 < split for row in set(expected) - set(actual))


def test_a_capacity_below_the_number_of_envs_gives_a_warning(caplog):
    for capacity in (8, 7):
        fulmen.ReplayBuffer(capacity).make_item_builder(0.5, num_envs=8)
    (message,) = caplog.messages
    assert "buffer.capacity=7 cannot hold one step of env.num_envs=8" in message


def test_no_transition_wraps_around_the_ring():
    buffer = fulmen.ReplayBuffer(capacity=8, n_step=3)
    experience = fulmen.Experience(lambda: Counter(10**6), buffer, total_steps=11, evaluation=NO_EVALUATION)
    fit(fulmen.DQN(experience.spaces, gamma=0.5, train_every_steps=1), experience)
    assert set(list_transitions(buffer.sample(500).rows)) == {(step, step + 3, 1.75, 1 / 8) for step in range(1, 9)}
