"""Replay of single transitions, sampled uniformly or by priority."""

import contextlib
import logging
import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, override

import numpy as np
import torch
from torch import Tensor

from fulmen.buffers.archive import convert_to_host
from fulmen.buffers.device_table import DeviceTable, send_array
from fulmen.buffers.device_transitions import DeviceNStepBuilder
from fulmen.buffers.priorities import BYTES_PER_SLOT, Priorities
from fulmen.buffers.stored import ReplayItemBuilder, Sample, StoredReplay, flatten_obs
from fulmen.buffers.table import Columns, RowLayout
from fulmen.buffers.transitions import NStepBuilder, Transitions
from fulmen.settings import AnyCase, Fraction, NonNegative, PositiveCount, validate_arguments
from fulmen.spaces import Spaces

log = logging.getLogger(__name__)

_MAX_FREE_MEMORY_FRACTION = 0.5  # the rest is for the updates and the envs

Eviction = Annotated[Literal["fifo", "random"], AnyCase]


class ReplayBuffer(StoredReplay):
    """Holds `capacity` transitions. Once it is full, a new row replaces the oldest one, or a random one."""

    _COUNTER_BY_KEY: ClassVar[Mapping[str, str]] = {"added": "write_count"}

    @validate_arguments
    def __init__(
        self, capacity: PositiveCount = 1_000_000, n_step: PositiveCount = 1, eviction: Eviction = "fifo"
    ) -> None:
        super().__init__(capacity)
        self.n_step = self.steps_before_first_row = n_step
        self.eviction, self._is_ordered = eviction, eviction == "fifo"

    @override
    def __len__(self) -> int:
        return min(self.write_count, self.capacity)

    @override
    def move_to_device(self, device: torch.device, has_device_steps: bool, max_bytes: float | None = None) -> None:
        """Keep the rows on `device` if a full buffer takes at most `max_bytes`, by default half of a GPU's free memory.

        `sample` then returns tensors there. `allocate`, `load` and copies put the rows in host memory again.
        """
        if max_bytes is None:
            is_gpu = device.type == "cuda"
            max_bytes = _MAX_FREE_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0] if is_gpu else math.inf
        schema = self.table.schema._replace(uses_pools=not has_device_steps)
        required_bytes = self.capacity * RowLayout(schema).estimate_row_bytes(self._is_ordered)
        if required_bytes <= max_bytes:
            with contextlib.suppress(torch.OutOfMemoryError):  # another process may have taken the memory
                self._move_rows(DeviceTable(self.capacity, schema, self._is_ordered, device))
                return
        log.info(
            f"The replay stays in host memory, which is slower: buffer.capacity={self.capacity} needs "
            f"{required_bytes / 1e9:,.1f} GB on {device}, and it may use {max_bytes / 1e9:,.1f} GB there."
        )

    @override
    def make_item_builder(
        self, gamma: float, num_envs: int, has_device_steps: bool = False, may_skip: bool = True
    ) -> ReplayItemBuilder:
        if self.capacity < num_envs:
            log.warning(
                f"buffer.capacity={self.capacity} cannot hold one step of env.num_envs={num_envs} envs, so some rows "
                "are replaced before any update. Raise buffer.capacity."
            )
        if has_device_steps:
            return DeviceNStepBuilder(self.n_step, gamma, num_envs, may_skip)
        return NStepBuilder(self.n_step, gamma, num_envs)

    @override
    def add(self, rows: Transitions, priorities: np.ndarray | None = None) -> None:
        """Uniform replay ignores `priorities`."""
        self._insert_rows(self._prepare_columns(rows, len(rows.reward)))

    @override
    def sample(self, count: int, progress: float = 0.0) -> Sample:
        return Sample(self._read_transitions(self._sample_uniform_slots(count)))

    def _insert_rows(self, columns: Columns) -> tuple[np.ndarray, np.ndarray | slice]:
        """Return the slots written, and the indices of their rows. Of several rows for one slot, the last is kept."""
        row_count = len(columns["reward"])
        slots = np.arange(self.write_count, self.write_count + row_count)
        kept_rows: np.ndarray | slice = slice(None)
        if self.write_count + row_count > self.capacity:
            if self.eviction == "random":
                must_evict = slots >= self.capacity
                slots[must_evict] = self.rng.integers(self.capacity, size=np.count_nonzero(must_evict))
            slots %= self.capacity
            may_have_duplicates = row_count > (1 if self.eviction == "random" else self.capacity)
            if may_have_duplicates:
                slots, reversed_indices = np.unique(slots[::-1], return_index=True)
                kept_rows = row_count - 1 - reversed_indices
                reward: Any = columns["reward"]
                index: Any = send_array(kept_rows, reward.device) if isinstance(reward, Tensor) else kept_rows
                columns = {name: column[index] for name, column in columns.items()}
            if self.table.pools:
                self.table.erase_rows(slots[slots < len(self)])
        self.table.write_rows(slots, columns)
        self.write_count += row_count
        return slots, kept_rows

    def _sample_uniform_slots(self, count: int) -> np.ndarray:
        if not self.write_count:
            raise IndexError("The buffer is empty.")
        return (self.rng.random(count) * len(self)).astype(np.int64)

    def _read_transitions(self, slots: np.ndarray) -> Transitions:
        columns = self.table.read_rows(slots)
        obs, next_obs = self._unflatten_obs("obs", columns), self._unflatten_obs("next_obs", columns)
        return Transitions(obs, columns["action"], columns["reward"], next_obs, columns["discount"])

    @override
    def _make_example(self, spaces: Spaces, state_size: int) -> Transitions:
        obs, scalars = spaces.allocate_arrays(0), np.zeros(0, np.float32)
        action = np.zeros((0, spaces.action_size), np.float32)
        return Transitions(obs, action, reward=scalars, next_obs=obs, discount=scalars)

    @override
    def _prepare_columns(self, item: Transitions, row_count: int) -> Columns:
        """Tensors in the stored format go into a device table without visiting the host."""
        table = getattr(self, "table", None)
        if isinstance(table, DeviceTable) and not table.pools and isinstance(item.reward, Tensor):
            columns = self._get_columns(item, convert=torch.as_tensor)
            if columns.keys() == table.schema.columns.keys():
                table.check_columns(columns, row_count)
                return columns
        return super()._prepare_columns(item, row_count)

    @override
    def _get_columns(self, item: Transitions, convert: Callable[[Any], Any] = convert_to_host) -> Columns:
        return {
            "action": convert(item.action),
            "reward": convert(item.reward),
            "discount": convert(item.discount),
            **flatten_obs("obs", item.obs, convert),
            **flatten_obs("next_obs", item.next_obs, convert),
        }


class PrioritizedBuffer(ReplayBuffer):
    """Rows are sampled in proportion to `(priority + epsilon) ** alpha` (Schaul et al. 2016).

    The exponent of the importance weights moves linearly from `beta` to `beta_end` over the run.
    """

    _COUNTER_BY_KEY: ClassVar[Mapping[str, str]] = {"added": "write_count", "_largest": "_max_weight_seen"}
    _extra_row_bytes = BYTES_PER_SLOT
    _max_weight_seen: float
    priorities: Priorities

    @validate_arguments
    def __init__(
        self,
        capacity: PositiveCount = 1_000_000,
        *,
        n_step: PositiveCount = 1,
        eviction: Eviction = "fifo",
        alpha: NonNegative = 0.6,
        beta: Fraction = 0.4,
        beta_end: Fraction = 1.0,
        epsilon: NonNegative = 1e-6,
    ) -> None:
        super().__init__(capacity, n_step, eviction)
        self.alpha, self.beta, self.beta_end, self.epsilon = alpha, beta, beta_end, epsilon

    @override
    def add(self, rows: Transitions, priorities: np.ndarray | None = None) -> None:
        """Without `priorities`, the rows get the largest one seen so far, or 1, so that they are sampled soon."""
        row_count = len(rows.reward)
        columns = self._prepare_columns(rows, row_count)
        if priorities is None:
            weights = np.full(row_count, self._max_weight_seen or 1.0)
        else:
            weights = self.priorities.compute_weights(priorities, row_count)
        slots, kept_rows = self._insert_rows(columns)
        self.priorities.reassign_slots(slots, weights[kept_rows])
        self._track_max_weight(weights)

    @override
    def sample(self, count: int, progress: float = 0.0) -> Sample:
        if self.write_count and self.priorities.tree.total:
            slots, weight = self.priorities.sample_slots(count, self.rng, progress)
        else:  # all priorities are 0
            slots, weight = self._sample_uniform_slots(count), np.ones(count, np.float32)
        return Sample(self._read_transitions(slots), weight, self.priorities.make_handles(slots))

    @override
    def update_priorities(self, handles: np.ndarray, priorities: np.ndarray) -> None:
        """Handles of rows that were replaced after sampling are ignored."""
        self._track_max_weight(self.priorities.update_weights(handles, priorities))

    def _track_max_weight(self, weights: np.ndarray) -> None:
        self._max_weight_seen = float(weights.max(initial=self._max_weight_seen))

    @override
    def _make_priorities(self) -> Priorities:
        return Priorities(self.capacity, self.alpha, self.beta, self.beta_end, self.epsilon)
