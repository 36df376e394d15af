"""A table in a device's memory. Its bytes are those of a host table, so both have the same replay files."""

import math
from collections.abc import Mapping
from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from fulmen.buffers.archive import view_bytes
from fulmen.buffers.frames import FramePool
from fulmen.buffers.table import ColumnSpec, Schema, Table
from fulmen.functional.dtypes import get_torch_dtype

_GROWTH_FACTOR = 1.1


def send_array(array: np.ndarray, device: torch.device) -> Tensor:
    """The call does not wait for the device's earlier work, and `array` may change as soon as it returns."""
    return torch.from_numpy(array).to(device, non_blocking=True)


class DeviceFramePool(FramePool):
    """`frames` is [frames, bytes] on `device`. The digests and reference counts stay on the host.

    Device memory is not committed lazily, so `frames` starts with room for `expected_count` frames, and grows.
    """

    def __init__(self, spec: ColumnSpec, max_frame_count: int, expected_count: float, device: torch.device) -> None:
        super().__init__(*spec, max_frame_count)
        self._device, self._frame_bytes = device, math.prod(spec.shape) * spec.dtype.itemsize
        self._allocate_frames(expected_count)

    def _allocate_frames(self, expected_count: float) -> None:
        frame_count = min(math.ceil(_GROWTH_FACTOR * expected_count), len(self.digests))
        self.frames = torch.empty((frame_count, self._frame_bytes), dtype=torch.uint8, device=self._device)

    def _reserve_frames(self) -> None:
        if self.used_count > len(self.frames):
            self.frames = old_frames = self.frames.cpu()  # the old and the new tensor may not both fit on the device
            self._allocate_frames(self.used_count)
            self.frames[: len(old_frames)].copy_(old_frames)

    @override
    def _store_frame(self, index: int, frame: np.ndarray) -> None:
        self._reserve_frames()
        self.frames[index].copy_(torch.from_numpy(view_bytes(frame).copy()), non_blocking=True)

    @override
    def list_arrays(self) -> list[Any]:
        self._reserve_frames()
        frames, *host_arrays = super().list_arrays()
        return [frames.flatten(), *host_arrays]


class DeviceTable(Table):
    """A batch takes one transfer of slot indices, one gather of whole rows, and one gather per pooled column.

    `write_rows` takes arrays, or without pools also tensors. `read_rows` returns tensors on `device`.
    """

    def __init__(self, capacity: int, schema: Schema, is_ordered: bool, device: torch.device) -> None:
        self.device = device
        super().__init__(capacity, schema, is_ordered)
        # To release the frames of evicted rows, the host keeps a copy of their indices.
        self._columns = {name: np.zeros(capacity, self.layout.dtype[name]) for name in self._pool_by_column}
        self._dtypes = {name: get_torch_dtype(column.dtype) for name, column in schema.columns.items()}
        self._byte_ranges = {
            name: slice(offset, offset + dtype.itemsize)
            for name, (dtype, offset, *_) in (self.layout.dtype.fields or {}).items()
        }

    @override
    def _allocate_rows(self, copies: int) -> None:
        shape = (self.capacity, self.layout.dtype.itemsize)
        self._row_bytes = torch.zeros(shape, dtype=torch.uint8, device=self.device)

    @override
    def _make_pool(self, name: str) -> FramePool:
        layout, capacity = self.layout, self.capacity
        expected_count = capacity * layout.estimate_new_frames(name, self.is_ordered)
        max_frame_count = capacity * layout.frames_per_row[name]
        return DeviceFramePool(layout.frame_specs[name], max_frame_count, expected_count, self.device)

    @override
    def write_rows(self, slots: np.ndarray, columns: Mapping[str, Any]) -> None:
        if not len(slots):
            return
        if (np.diff(slots) == 1).all():
            self._pack_rows(columns, slots, self._row_bytes[int(slots[0]) : int(slots[-1]) + 1])
        else:
            packed = self._row_bytes.new_zeros((len(slots), self._row_bytes.shape[1]))
            self._pack_rows(columns, slots, packed)
            self._row_bytes.index_copy_(0, send_array(slots, self.device), packed)

    def _pack_rows(self, columns: Mapping[str, Any], slots: np.ndarray, destination: Tensor) -> None:
        """Write the bytes of the rows into `destination`, which is [rows, bytes]. Host arrays take one transfer."""
        if isinstance(columns["reward"], Tensor):
            for name, dtype in self._dtypes.items():
                destination[:, self._byte_ranges[name]].view(dtype).copy_(columns[name].reshape(len(slots), -1))
            return
        rows = np.zeros(len(slots), self.layout.dtype)
        for name in self._dtypes:
            if name in self._pool_by_column:
                rows[name] = self._columns[name][slots] = self._acquire_frames(name, columns[name])
            else:
                rows[name] = columns[name]
        destination.copy_(torch.from_numpy(view_bytes(rows).reshape(destination.shape)), non_blocking=True)

    @override
    def read_rows(self, slots: np.ndarray) -> dict[str, Any]:
        rows, columns = self._row_bytes.index_select(0, send_array(slots.ravel(), self.device)), {}
        for name, shape in self.layout.shapes.items():
            data = rows[:, self._byte_ranges[name]]
            if (pool := self._pool_by_column.get(name)) is not None:
                data = pool.frames.index_select(0, data.view(torch.int32).flatten())
            columns[name] = data.view(self._dtypes[name]).view(*slots.shape, *shape)
        return columns

    @override
    def list_arrays(self, slot_count: int) -> list[Any]:
        """The rows and the frames are flat tensors of bytes."""
        pool_arrays = [array for pool in self.pools.values() for array in pool.list_arrays()]
        return [self._row_bytes[:slot_count].flatten(), *pool_arrays]

    @override
    def rebuild_indices(self) -> None:
        super().rebuild_indices()
        for name, pool in self._pool_by_column.items():
            if pool.used_count:
                self._columns[name][:] = self._row_bytes[:, self._byte_ranges[name]].view(torch.int32).numpy(force=True)
