"""Replay buffers that have rows before training, and copies of them."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from harness import NO_EVALUATION, fit
from toy_envs import Counter

import fulmen
from fulmen.nn.actions import ActionDecoder

VECTOR = spaces.Box(-np.inf, np.inf, (1,))
SPACES = fulmen.Spaces(VECTOR, spaces.Discrete(2))
SMALL_MODEL = fulmen.Model(hidden_sizes=(16,), normalize_obs=False)


def make_rows(row_count, **fields):
    """Rows as the manual makes them: plain float64 observations, and integer actions of the shape [rows]."""
    obs = np.arange(row_count + 1.0)[:, None]
    action, reward = np.arange(row_count) % 2, np.arange(row_count, dtype=float)
    return fulmen.Transitions(obs[:-1], action, reward, obs[1:], np.zeros(row_count))._replace(**fields)


def make_image_rows(first_number, row_count):
    frames = np.arange(first_number, first_number + row_count + 2, dtype=np.uint8)[:, None, None]
    frames = np.broadcast_to(frames, (row_count + 2, 32, 32))
    stacks = np.stack([frames[:-1], frames[1:]], axis=1)
    return make_rows(row_count, obs=stacks[:-1], next_obs=stacks[1:], reward=stacks[:-1, 0, 0, 0].astype(float))


def serialize(buffer):
    buffer.save(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("buffer_class", [fulmen.ReplayBuffer, fulmen.PrioritizedBuffer])
def test_dqn_learns_from_prefilled_rows(buffer_class):
    """Only the prefilled rows have the observation -1, in which action 1 earns 5 and action 0 earns -5."""
    buffer, obs = buffer_class(1000), np.full((500, 1), -1.0)
    buffer.add(make_rows(500, obs=obs, next_obs=obs, reward=10.0 * (np.arange(500) % 2) - 5))
    experience = fulmen.Experience(Counter, buffer, total_steps=150, evaluation=NO_EVALUATION)
    settings = {"warmup_steps": 0, "train_every_steps": 1, "batch_size": 32, "normalize_rewards": False}
    dqn = fulmen.DQN(experience.spaces, SMALL_MODEL, lr=0.03, compile=False, **settings)
    fit(dqn, experience)
    assert len(buffer) == 650
    q_values, _ = dqn.policy.network({"obs": torch.tensor([[-1.0]])})
    assert q_values.ravel().tolist() == pytest.approx([-5, 5], abs=1)


def test_r2d2_trains_on_prefilled_blocks_without_recurrent_states():
    buffer = fulmen.TrajectoryBuffer(500, block_length=8, sequence_length=4, burn_in=2, n_step=1)
    buffer.add(fulmen.Block(np.full((31, 1), -1.0), np.ones(30, int), np.ones(30), terminated=True))
    experience = fulmen.Experience(Counter, buffer, total_steps=32, evaluation=NO_EVALUATION)
    r2d2 = fulmen.R2D2(experience.spaces, SMALL_MODEL, warmup_steps=0, batch_size=16, compile=False)
    fit(r2d2, experience)
    assert r2d2.clock.updates > 0
    assert (buffer.sample(200).rows.obs["obs"] == -1).any()


def test_allocate_keeps_priorities_handles_and_the_eviction_order():
    buffer = fulmen.PrioritizedBuffer(4, alpha=1, epsilon=0)
    buffer.add(make_rows(6), priorities=np.ones(6))
    sample = buffer.sample(4)
    buffer.allocate(SPACES)
    buffer.allocate(SPACES)
    buffer.update_priorities(sample.handles, sample.rows.reward)
    buffer.add(make_rows(1), priorities=[8])  # it replaces the oldest row, whose reward is 2

    rows = buffer.sample(20).rows
    assert np.bincount(rows.reward.astype(int)).tolist() == [8, 0, 0, 3, 4, 5]
    assert np.array_equal(rows.obs["obs"][:, 0], rows.reward) and np.array_equal(rows.action[:, 0], rows.reward % 2)
    assert {array.dtype for array in (rows.obs["obs"], rows.action, rows.reward)} == {np.dtype(np.float32)}


def test_allocate_deduplicates_the_frames_of_prefilled_stacks():
    buffer = fulmen.ReplayBuffer(10)
    buffer.add(make_image_rows(0, 6))
    buffer.allocate(fulmen.Spaces(spaces.Box(0, 255, (2, 32, 32), np.uint8), spaces.Discrete(2), frame_stack=2))
    assert len(buffer.table.pools["obs/obs"]) == 8
    rows = buffer.sample(20).rows
    assert np.array_equal(rows.next_obs["obs"][:, :, 0, 0], rows.reward[:, None] + [1, 2])


@pytest.mark.parametrize(
    "action_space",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 1], [0, -2]]),
        spaces.MultiBinary(3),
        spaces.Box(np.float32([-2, 0, -np.inf, 1]), np.float32([2, 0.1, np.inf, np.inf])),
        spaces.Box(-3, 5, (2,), np.int32),
    ],
    ids=lambda space: type(space).__name__,
)
def test_actions_with_plain_observations_are_converted_from_the_env_units(action_space):
    action_space.seed(0)
    env_actions, env_spaces = np.array([action_space.sample() for _ in range(20)]), fulmen.Spaces(VECTOR, action_space)
    buffer = fulmen.ReplayBuffer(20)
    buffer.add(make_rows(20, action=env_actions))
    buffer.allocate(env_spaces)
    rows = buffer.sample(50).rows
    decoded = ActionDecoder(env_spaces)(torch.tensor(rows.action))["action"]
    np.testing.assert_allclose(decoded.numpy(), env_actions[rows.reward.astype(int)], atol=1e-6)


FLOAT_COLUMN = np.zeros(2, np.float32)
STORED_ROWS = fulmen.Transitions(
    {"obs": FLOAT_COLUMN[:, None]}, np.float32([[0], [2]]), FLOAT_COLUMN, {"obs": FLOAT_COLUMN[:, None]}, FLOAT_COLUMN
)
TWO_PARTS = spaces.Dict(position=VECTOR, velocity=VECTOR)


@pytest.mark.parametrize(
    ("rows", "env_spaces", "message"),
    [
        (make_rows(2, action=np.array([0, 2])), SPACES, "element 0 is 2, and an integer from 0 to 1"),
        (make_rows(2, action=np.array([0, 0.5])), SPACES, "is 0.5, and an integer"),
        (make_rows(2, action=np.zeros((2, 3))), SPACES, r"shape \(3,\), but the action space Discrete\(2\)"),
        (make_rows(2, obs=np.zeros((2, 4))), SPACES, r"obs has the shape \(4,\).*needs \(1,\)"),
        (make_rows(2, reward=np.array([0, np.nan])), SPACES, "reward has the value nan"),
        (make_rows(2, obs=np.full((2, 1), 0.5)), fulmen.Spaces(spaces.Box(0, 9, (1,), int), SPACES.action), "0.5"),
        (make_rows(2), fulmen.Spaces(TWO_PARTS, SPACES.action), r"plain arrays.*\['position', 'velocity'\]"),
        (STORED_ROWS, fulmen.Spaces(TWO_PARTS, spaces.Discrete(3)), r"keys \['obs'\].*\['position', 'velocity'\]"),
        (STORED_ROWS, fulmen.Spaces(VECTOR, spaces.Box(-2, 2, (1,))), "is 2, and a number from -1 to 1"),
    ],
)
def test_rows_that_do_not_fit_the_spaces_are_refused_and_kept(rows, env_spaces, message):
    buffer = fulmen.ReplayBuffer(4)
    buffer.add(rows)
    contents = serialize(buffer)
    with pytest.raises(fulmen.UsageError, match=message):
        buffer.allocate(env_spaces)
    assert serialize(buffer) == contents


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda buffer: pickle.loads(pickle.dumps(buffer))])
def test_a_copy_is_independent_and_behaves_like_the_original(duplicate):
    original = fulmen.PrioritizedBuffer(8, eviction="random")
    assert len(duplicate(original)) == 0
    original.allocate_like(make_image_rows(0, 1), frame_stack=2)
    original.add(make_image_rows(0, 12), priorities=np.arange(12))
    contents, copied = serialize(original), duplicate(original)

    copied.add(make_image_rows(50, 3))
    assert serialize(original) == contents
    original.add(make_image_rows(50, 3))
    np.testing.assert_equal(tuple(copied.sample(16)), tuple(original.sample(16)))


def test_a_pickle_omits_unused_capacity():
    buffer = fulmen.PrioritizedBuffer(100_000)
    buffer.add(make_image_rows(0, 4))
    assert len(pickle.dumps(buffer)) < 20_000


def test_load_replaces_existing_rows():
    saved, target = fulmen.PrioritizedBuffer(8), fulmen.PrioritizedBuffer(8)
    saved.add(make_image_rows(0, 2))
    target.add(make_image_rows(50, 8), priorities=np.full(8, 1000))
    target.load(io.BytesIO(serialize(saved)))
    assert set(target.sample(100).rows.reward) == {0, 1}
    for buffer in (saved, target):
        buffer.add(make_image_rows(100, 8))
    assert len(target.table.pools["obs"]) == len(saved.table.pools["obs"])


def test_a_failed_load_leaves_the_earlier_rows_or_none():
    buffer = fulmen.ReplayBuffer(4)
    for operation in (buffer.save, buffer.load):
        with pytest.raises(fulmen.UsageError, match="allocate"):
            operation(io.BytesIO())
    buffer.add(make_rows(2))
    contents = serialize(buffer)
    for invalid_contents, expected_length in ((contents.replace(b" 4,", b" 5,"), 2), (contents[:-9], 0)):
        with pytest.raises(fulmen.UsageError, match="damaged"):
            buffer.load(io.BytesIO(invalid_contents))
        assert len(buffer) == expected_length
