"""A replay on a device, with the CPU as that device, against a replay in host memory."""

import copy
import io
import logging

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import fulmen
from fulmen.buffers.device_table import DeviceTable
from fulmen.functional.tree import map_leaves

CPU = torch.device("cpu")
OBS_SPACE = spaces.Dict(
    flags=spaces.Box(0, 1, (3, 1), bool),
    image=spaces.Box(0, 255, (3, 20, 20), np.uint8),
    precise=spaces.Box(0, 9, (3, 2), np.float64),
)
SPACES = fulmen.Spaces(OBS_SPACE, spaces.Discrete(9), frame_stack=3)


def make_rows(rng, count):
    def make_obs():
        arrays = SPACES.allocate_arrays(count)
        return {name: rng.integers(9, size=part.shape).astype(part.dtype) for name, part in arrays.items()}

    action, reward, discount = rng.integers(9, size=(3, count)).astype(np.float32)
    return fulmen.Transitions(make_obs(), action[:, None], reward, make_obs(), discount)


def make_buffer(capacity, eviction="fifo"):
    buffer = fulmen.PrioritizedBuffer(capacity, eviction=eviction)
    buffer.allocate(SPACES)
    return buffer


def save_to_bytes(buffer):
    buffer.save(file := io.BytesIO())
    return file.getvalue()


def assert_equal_samples(buffer, expected_buffer):
    sample, expected_sample = buffer.sample(16), expected_buffer.sample(16)
    torch.testing.assert_close(
        *map_leaves(torch.as_tensor, (sample, expected_sample)), rtol=0, atol=0, check_device=False
    )
    for updated_buffer in (buffer, expected_buffer):
        updated_buffer.update_priorities(sample.handles, np.arange(16.0))


def assert_device_replay_matches_host(device, eviction, capacity, has_device_steps, seed):
    """Both start with rows. One addition can exceed the capacity, as a step of more envs than that does."""
    rng, expected_buffer = np.random.default_rng(seed), make_buffer(capacity, eviction)
    expected_buffer.add(make_rows(rng, 3))
    buffer = copy.deepcopy(expected_buffer)
    for operation in ["keep", *rng.choice(["keep", "load", "copy", "allocate"], 6)]:
        if operation == "load":
            contents = save_to_bytes(buffer)
            (buffer := make_buffer(capacity, eviction)).load(io.BytesIO(contents))
        elif operation == "copy":
            buffer = copy.deepcopy(buffer)
        elif operation == "allocate":
            buffer.allocate(SPACES)
        if not isinstance(buffer.table, DeviceTable):
            assert_equal_samples(buffer, expected_buffer)
            buffer.move_to_device(device, has_device_steps)
        rows = make_rows(rng, int(rng.integers(15)))
        expected_buffer.add(rows)
        buffer.add(map_leaves(lambda array: torch.from_numpy(array).to(device), rows) if has_device_steps else rows)
        assert isinstance(buffer.table, DeviceTable) and bool(buffer.table.pools) != has_device_steps
        assert_equal_samples(buffer, expected_buffer)


@settings(max_examples=15)
@given(st.sampled_from(["fifo", "random"]), st.integers(1, 12), st.booleans(), st.integers(0, 999))
def test_a_device_replay_samples_what_a_host_replay_does(eviction, capacity, has_device_steps, seed):
    assert_device_replay_matches_host(CPU, eviction, capacity, has_device_steps, seed)


def test_a_device_replay_of_host_steps_writes_the_same_file():
    rng, buffers = np.random.default_rng(0), [make_buffer(8), make_buffer(8)]
    buffers[0].move_to_device(CPU, has_device_steps=False)
    for rows in [make_rows(rng, 3) for _ in range(5)]:
        for buffer in buffers:
            buffer.add(rows)
    assert save_to_bytes(buffers[0]) == save_to_bytes(buffers[1])


def test_a_replay_that_does_not_fit_stays_on_the_host_and_takes_tensors(caplog):
    buffer, rows = make_buffer(10_000), make_rows(np.random.default_rng(0), 1)
    with caplog.at_level(logging.INFO, "fulmen"):
        buffer.move_to_device(CPU, has_device_steps=True, max_bytes=10**7)
    (message,) = caplog.messages
    assert "stays in host memory" in message and "buffer.capacity=10000" in message
    buffer.add(map_leaves(torch.from_numpy, rows))
    sampled_image = buffer.sample(1).rows.obs["image"]
    assert isinstance(sampled_image, np.ndarray) and np.array_equal(sampled_image, rows.obs["image"])


def test_tensors_of_another_shape_are_refused():
    buffer, rows = make_buffer(8), map_leaves(torch.from_numpy, make_rows(np.random.default_rng(0), 2))
    buffer.move_to_device(CPU, has_device_steps=True)
    with pytest.raises(ValueError, match="discount should have the shape"):
        buffer.add(rows._replace(discount=torch.zeros(1)))
