"""Views of the memory in which the global generators keep their state.

This is for speed. The public functions that get and set the three states take 45 us, and copying the same bytes
takes 1 us. With a user's own CartPole class as the env, A2C runs 3.3 to 4.0 times as fast as with the public functions.
Each region is found by searching its owner for values that the public API reports.
"""

import ctypes
import functools
import random
import struct
import sys
from typing import Any, NamedTuple

import numpy as np
import torch

_MARKER_SEED, _MARKER_SAMPLE = 0x1234_5678_9ABC_DEF1, 0.123456789
# What `Generator.get_state` returns: the Mersenne Twister, then the cached double and float, each with its flag.
_TORCH_STATE_FORMAT = "5016s8xd8xi4xf?3x"
_TORCH_HEADER_BYTES = 256  # the seed lies within these
_TORCH_STATE_BYTES = 2560  # the Mersenne Twister and the two cached normal samples lie within these, after the seed


class StateViews(NamedTuple):
    python: memoryview
    numpy: memoryview
    numpy_normal_cache: memoryview
    torch: memoryview


def find_state_views() -> StateViews | None:
    """Return None if this interpreter or one of these libraries keeps its state in another way."""
    python_generator, numpy_generator = vars(random).get("_inst"), getattr(np.random.normal, "__self__", None)
    bit_generator = np.random.get_bit_generator()
    is_standard = sys.implementation.name == "cpython" and type(bit_generator) is np.random.MT19937
    if not is_standard or None in (python_generator, numpy_generator) or (torch_region := _find_torch_region()) is None:
        return None
    *python_key, python_position = random.getstate()[1]
    numpy_state: Any = np.random.get_state()
    _, numpy_key, numpy_position, *_ = numpy_state
    np.random.set_state(("MT19937", numpy_key, numpy_position, 1, _MARKER_SAMPLE))
    try:
        views: list[Any] = [
            _find_bytes(python_generator, struct.pack("i624I", python_position, *python_key)),
            _find_bytes(bit_generator, struct.pack("624Ii", *numpy_key, numpy_position)),
            _find_bytes(numpy_generator, struct.pack("id", 1, _MARKER_SAMPLE)),
            _view_torch_region(torch.default_generator, *torch_region),
        ]
    finally:
        np.random.set_state(numpy_state)
    return None if any(view is None for view in views) else StateViews(*views)


def _find_bytes(owner: object, content: bytes) -> memoryview | None:
    offset = ctypes.string_at(id(owner), type(owner).__basicsize__).find(content)
    return None if offset < 0 else _view_memory(owner, id(owner) + offset, len(content))


@functools.cache
def _find_torch_region() -> tuple[int, int] | None:
    """Return the offset and size of a CPU generator's state: from its seed to the flag after its cached double."""
    generator = torch.Generator().manual_seed(_MARKER_SEED)
    if not (address := getattr(generator, "_cdata", None)):
        return None
    offset = ctypes.string_at(address, _TORCH_HEADER_BYTES).find(struct.pack("Q", _MARKER_SEED))
    if offset < 0:
        return None
    torch.rand((), generator=generator, device="cpu")
    marked_state = generator.get_state()
    if len(marked_state) != struct.calcsize(_TORCH_STATE_FORMAT):
        return None
    twister, *_ = struct.unpack(_TORCH_STATE_FORMAT, marked_state.numpy().data)
    struct.pack_into(_TORCH_STATE_FORMAT, marked_state.numpy().data, 0, twister, _MARKER_SAMPLE, 1, 0.5, True)
    expected_state = generator.set_state(marked_state).get_state()
    content, cached = ctypes.string_at(address + offset, _TORCH_STATE_BYTES), struct.pack("d?", _MARKER_SAMPLE, True)
    if cached not in content:
        return None
    size = content.index(cached) + len(cached)
    _view_torch_region(generator.manual_seed(0), offset, size)[:] = content[:size]
    return (offset, size) if torch.equal(generator.get_state(), expected_state) else None


def _view_torch_region(generator: Any, offset: int, size: int) -> memoryview:
    return _view_memory(generator, generator._cdata + offset, size)


def _view_memory(owner: object, address: int, size: int) -> memoryview:
    array: Any = (ctypes.c_char * size).from_address(address)
    array.owner = owner  # keeps the memory alive
    return memoryview(array).cast("B")
