"""The replay file format: one line of JSON, the raw bytes of the buffer's arrays, and a checksum of both.

The arrays are written from and read into their own memory, so neither direction needs a second copy. Tensors are
written from their device, one chunk at a time.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from fulmen.errors import UsageError

_CHUNK_BYTES = 2**20  # small enough to be hashed while it is still in the CPU's cache


def write_archive(file: IO[bytes], header: dict[str, Any], arrays: Sequence[np.ndarray | Tensor]) -> None:
    header_line = json.dumps(header).encode() + b"\n"
    checksum = xxhash.xxh3_64(header_line)
    file.write(header_line)
    for chunk in _iterate_chunks(arrays):
        checksum.update(chunk)
        file.write(chunk)
    file.write(checksum.digest())


def read_archive(file: IO[bytes], prepare_arrays: Callable[[dict[str, Any]], Sequence[np.ndarray]]) -> None:
    """`prepare_arrays` takes the header and returns the arrays to fill. It raises ValueError to reject the header."""
    error = UsageError(
        f"{getattr(file, 'name', 'The replay file')} is damaged, or was saved by a buffer with another class, "
        "capacity or row layout."
    )
    header_line = file.readline(_CHUNK_BYTES)
    try:
        arrays = prepare_arrays(json.loads(header_line))
    except (ValueError, KeyError, TypeError):
        raise error from None
    checksum = xxhash.xxh3_64(header_line)
    for chunk in _iterate_chunks(arrays):
        if file.readinto(chunk) != len(chunk):  # type: ignore[attr-defined]
            raise error
        checksum.update(chunk)
    if file.read() != checksum.digest():
        raise error


def copy_arrays(destinations: Sequence[np.ndarray | Tensor], sources: Sequence[np.ndarray | Tensor]) -> None:
    """Copy bytes between the arrays of two buffers with one layout, on any devices."""
    for pair in zip(destinations, sources, strict=True):
        destination, source = (array if isinstance(array, Tensor) else view_bytes(array) for array in pair)
        if len(source):
            torch.as_tensor(destination).copy_(torch.as_tensor(source))


def view_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _iterate_chunks(arrays: Sequence[np.ndarray | Tensor]) -> Iterator[memoryview]:
    """Tensors must be flat and of the dtype uint8."""
    for array in arrays:
        data = array if isinstance(array, Tensor) else view_bytes(array)
        for start in range(0, len(data), _CHUNK_BYTES):
            yield convert_to_host(data[start : start + _CHUNK_BYTES]).data


def convert_to_host(array: Any) -> np.ndarray:
    if type(array) is np.ndarray:  # the common case: `isinstance(array, Tensor)` is slow
        return array
    return array.numpy(force=True) if isinstance(array, Tensor) else np.asarray(array)
