"""Preallocated rows of named columns, in which large observations are indices into frame pools."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from fulmen.buffers.frames import OVERHEAD_BYTES_PER_FRAME, FramePool
from fulmen.buffers.ram import check_memory_fits

type Columns = dict[str, np.ndarray]
"""Arrays with a leading row axis. An observation is `obs`, or one `obs/PART` per part, and likewise `next_obs`."""

_MIN_POOLED_BYTES = 1024  # below this, a pool's overhead per frame outweighs the saving
_NEW_FRAMES_PER_ORDERED_ROW = 1.01  # one per step, and one more per episode
_ROWS_PER_CHUNK = 4096


class ColumnSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


class Schema(NamedTuple):
    """What one row holds. An observation whose first axis has the length `frame_stack` is stored frame by frame."""

    columns: dict[str, ColumnSpec]
    frame_stack: int
    uses_pools: bool = True
    """False stores each observation whole. Finding equal frames takes their contents, which must be on the host."""

    @classmethod
    def from_columns(cls, columns: Columns, frame_stack: int) -> Self:
        return cls({name: ColumnSpec(rows.shape[1:], rows.dtype) for name, rows in columns.items()}, frame_stack)


def is_obs_column(name: str) -> bool:
    return name.partition("/")[0] in ("obs", "next_obs")


def split_slots(slots: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `slots` in chunks, which bounds the temporary memory that reading their rows takes."""
    for start in range(0, len(slots), _ROWS_PER_CHUNK):
        yield slots[start : start + _ROWS_PER_CHUNK]


class RowLayout:
    """The record `dtype` of a row, and the frames of each pool. A pooled column holds frame indices."""

    def __init__(self, schema: Schema) -> None:
        self.shapes = {name: column.shape for name, column in schema.columns.items()}
        self.frame_specs: dict[str, ColumnSpec] = {}
        self.frames_per_row: dict[str, int] = {}
        fields: list[tuple[str, np.dtype, tuple[int, ...]]] = []
        for name, (shape, dtype) in schema.columns.items():
            if schema.uses_pools and is_obs_column(name) and math.prod(shape) * dtype.itemsize >= _MIN_POOLED_BYTES:
                depth = schema.frame_stack if len(shape) > 1 and shape[0] == schema.frame_stack else 1
                pool_name = _get_pool_name(name)
                self.frame_specs[pool_name] = ColumnSpec(shape[1:] if depth > 1 else shape, dtype)
                self.frames_per_row[pool_name] = self.frames_per_row.get(pool_name, 0) + depth
                fields.append((name, np.dtype(np.int32), (depth,)))
            else:
                fields.append((name, dtype, shape))
        self.dtype = np.dtype(fields, align=True)

    def estimate_new_frames(self, pool_name: str, is_ordered: bool) -> float:
        """Per row. `is_ordered` means that consecutive transitions stay in the table together, and so share frames."""
        return _NEW_FRAMES_PER_ORDERED_ROW if is_ordered else self.frames_per_row[pool_name]

    def estimate_row_bytes(self, is_ordered: bool) -> float:
        return self.dtype.itemsize + sum(
            (math.prod(shape) * dtype.itemsize + OVERHEAD_BYTES_PER_FRAME) * self.estimate_new_frames(name, is_ordered)
            for name, (shape, dtype) in self.frame_specs.items()
        )

    def describe_format(self) -> str:
        """Replay files store this text, so it must not change."""
        return repr((self.dtype.descr, self.shapes))


class Table:
    """Rows in host memory. A row's columns are adjacent, so that reading a random row costs one cache miss.

    The last three arguments affect only the memory check. `copies` is the number of such tables on this machine.
    """

    def __init__(
        self, capacity: int, schema: Schema, is_ordered: bool, copies: int = 1, extra_row_bytes: int = 0
    ) -> None:
        self.capacity, self.schema, self.layout, self.is_ordered = capacity, schema, RowLayout(schema), is_ordered
        self.row_bytes = self.layout.estimate_row_bytes(is_ordered) + extra_row_bytes
        self._integer_columns = {name for name, column in schema.columns.items() if column.dtype.kind != "f"}
        self._allocate_rows(copies)
        self.pools = {name: self._make_pool(name) for name in self.layout.frame_specs}
        self._pool_by_column = {
            name: self.pools[_get_pool_name(name)] for name in schema.columns if _get_pool_name(name) in self.pools
        }

    def _allocate_rows(self, copies: int) -> None:
        check_memory_fits("buffer.capacity", self.capacity, self.row_bytes, copies)
        self.rows = np.zeros(self.capacity, self.layout.dtype)
        self._columns = {name: self.rows[name] for name in self.schema.columns}
        self._raw_rows = self.rows.view(f"V{self.rows.itemsize}")  # NumPy copies these whole, and not field by field

    def _make_pool(self, name: str) -> FramePool:
        return FramePool(*self.layout.frame_specs[name], self.capacity * self.layout.frames_per_row[name])

    def check_columns(self, columns: Mapping[str, Any], row_count: int) -> None:
        """Raise a ValueError for arrays or tensors that a write would silently broadcast or truncate to integers."""
        for name, shape in self.layout.shapes.items():
            rows = columns.get(name)
            if rows is None:
                raise ValueError(f"The rows lack the column {name!r}. They have: {', '.join(columns)}.")
            if name in self._integer_columns and _is_floating_point(rows):
                raise ValueError(
                    f"{name} is stored as {self.schema.columns[name].dtype}, and cannot take {rows.dtype}."
                )
            if rows.shape != (row_count, *shape):
                raise ValueError(f"{name} should have the shape {(row_count, *shape)}, but has {rows.shape}.")

    def write_rows(self, slots: np.ndarray, columns: Mapping[str, np.ndarray]) -> None:
        """`slots` must be distinct, and either never written or erased."""
        for name, column in self._columns.items():
            column[slots] = self._acquire_frames(name, columns[name]) if name in self._pool_by_column else columns[name]

    def _acquire_frames(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Return the frame indices that stand for `rows` in the pooled column `name`."""
        pool = self._pool_by_column[name]
        return pool.acquire_frames(rows.reshape(-1, *pool.shape)).reshape(-1, self._columns[name].shape[1])

    def erase_rows(self, slots: np.ndarray) -> None:
        for name, pool in self._pool_by_column.items():
            pool.release_frames(self._columns[name][slots])

    def read_rows(self, slots: np.ndarray) -> dict[str, Any]:
        """Return copies whose leading axes are those of `slots`."""
        rows, shapes = self._raw_rows.take(slots).view(self.rows.dtype), self.layout.shapes
        columns = {name: rows[name] for name in shapes}
        for name, pool in self._pool_by_column.items():
            columns[name] = pool.frames.take(columns[name], axis=0).reshape(*slots.shape, *shapes[name])
        return columns

    @property
    def frame_counts(self) -> list[int]:
        """The `used_count` of each pool."""
        return [pool.used_count for pool in self.pools.values()]

    @frame_counts.setter
    def frame_counts(self, counts: list[int]) -> None:
        for pool, count in zip(self.pools.values(), counts, strict=True):
            pool.used_count = count

    def list_arrays(self, slot_count: int) -> list[Any]:
        """Return views of the first `slot_count` rows and of the pools.

        To restore a table, set `frame_counts`, fill these views and call `rebuild_indices`.
        """
        return [self._raw_rows[:slot_count], *(array for pool in self.pools.values() for array in pool.list_arrays())]

    def rebuild_indices(self) -> None:
        for pool in self.pools.values():
            pool.rebuild_index()


def _is_floating_point(rows: np.ndarray | Tensor) -> bool:
    return rows.dtype.kind == "f" if isinstance(rows, np.ndarray) else rows.is_floating_point()


def _get_pool_name(column_name: str) -> str:
    """A part of `obs` and the same part of `next_obs` share one pool."""
    return column_name.removeprefix("next_")
