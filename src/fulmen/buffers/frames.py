"""Deduplicated storage of frames, which frame stacks and consecutive rows would otherwise repeat."""

import math
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from fulmen.buffers.ram import get_usable_bytes
from fulmen.errors import FulmenError

OVERHEAD_BYTES_PER_FRAME = 160  # the digest, the reference count and the dict entry
_DIGEST_DTYPE = np.dtype("V16")


class FramePool:
    """Reference-counted frames, identified by a 128-bit hash of their contents.

    The pool is therefore independent of episodes, padding and row order. Free indices are reused before new ones, so
    only the first `used_count` frames of the array are ever committed to memory.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, max_frame_count: int) -> None:
        capacity = min(max_frame_count, int(get_usable_bytes() / (math.prod(shape) * dtype.itemsize)))
        self.shape, self.dtype = shape, dtype
        self.frames: Any = np.empty((capacity, *shape), dtype)
        self.reference_counts = np.zeros(capacity, np.int32)
        self.digests = np.zeros(capacity, _DIGEST_DTYPE)
        self.used_count = 0
        self._index_by_digest: dict[bytes, int] = {}
        self._free_indices: list[int] = []

    def __len__(self) -> int:
        return len(self._index_by_digest)

    def acquire_frames(self, frames: np.ndarray) -> np.ndarray:
        """Store the frames that are new, and return each frame's index. Pass each index to `release_frames` once."""
        frame_indices = []
        for frame in np.ascontiguousarray(frames, self.dtype):
            digest = xxh3_128_digest(frame)
            index = self._index_by_digest.get(digest)
            if index is None:
                index = self._index_by_digest[digest] = self._allocate_index()
                self.digests[index] = digest
                self._store_frame(index, frame)
            self.reference_counts[index] += 1
            frame_indices.append(index)
        return np.array(frame_indices, np.int32)

    def release_frames(self, frame_indices: np.ndarray) -> None:
        for index in frame_indices.ravel().tolist():
            self.reference_counts[index] -= 1
            if not self.reference_counts[index]:
                del self._index_by_digest[self.digests[index].tobytes()]
                self._free_indices.append(index)

    def _store_frame(self, index: int, frame: np.ndarray) -> None:
        self.frames[index] = frame

    def _allocate_index(self) -> int:
        if self._free_indices:
            return self._free_indices.pop()
        if self.used_count == len(self.digests):
            raise FulmenError(
                f"The replay's {self.used_count:,} distinct frames fill the memory. Lower buffer.capacity."
            )
        self.used_count += 1
        return self.used_count - 1

    def list_arrays(self) -> list[Any]:
        """Return views of the contents. To restore a pool, set `used_count`, fill these and call `rebuild_index`."""
        return [array[: self.used_count] for array in (self.frames, self.reference_counts, self.digests)]

    def rebuild_index(self) -> None:
        is_referenced = self.reference_counts[: self.used_count] > 0
        indices = np.flatnonzero(is_referenced)
        self._index_by_digest = dict(zip(self.digests[indices].tolist(), indices.tolist(), strict=True))
        self._free_indices = np.flatnonzero(~is_referenced).tolist()
