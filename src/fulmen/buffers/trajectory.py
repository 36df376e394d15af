"""Prioritized replay of sequences, as in R2D2 and EfficientZero."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, override

import numpy as np

from fulmen.buffers.blocks import Block, BlockBatch, BlockBuilder, enumerate_rows
from fulmen.buffers.priorities import BYTES_PER_SLOT, Priorities
from fulmen.buffers.stored import Sample, StoredReplay, flatten_obs
from fulmen.buffers.table import Columns
from fulmen.errors import UsageError
from fulmen.settings import Count, Fraction, NonNegative, Positive, PositiveCount, validate_arguments
from fulmen.spaces import Spaces

# The columns that hold the number of a block's slots before and after each of its slots.
_SLOTS_BEFORE, _SLOTS_AFTER = "before", "after"


class Windows(NamedTuple):
    """Arrays are [steps, windows, ...]. Steps outside a window's block repeat its first or last row, with reward 0."""

    obs: Any
    """It has one step more than the other fields."""
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    valid: np.ndarray
    """False for the steps outside the block."""
    state: np.ndarray
    """[windows, state size]: the recurrent state before each window's first valid step."""


class TrajectoryBuffer(StoredReplay):
    """Blocks of consecutive steps, with one priority per step. Once it is full, the oldest blocks are evicted whole.

    A block occupies one of the `capacity` slots per step, and one for its final observation. A sampled step starts a
    sequence of `sequence_length` steps, which needs `burn_in` steps before it and `n_step` steps for each target. The
    last `lookahead` steps of an unfinished block are therefore never sampled. `max_transitions` limits the total number
    of start steps that are accepted.
    """

    _COUNTER_BY_KEY: ClassVar[Mapping[str, str]] = {
        "added": "write_count",
        "_evicted": "_evicted_slot_count",
        "blocks_collected": "blocks_collected",
        "transitions_collected": "transitions_collected",
        "episodes_collected": "episodes_collected",
    }
    _extra_row_bytes = 2 * BYTES_PER_SLOT
    _evicted_slot_count: int
    blocks_collected: int
    transitions_collected: int
    episodes_collected: int
    priorities: Priorities

    @validate_arguments
    def __init__(
        self,
        capacity: PositiveCount = 1_000_000,
        *,
        block_length: PositiveCount = 200,
        sequence_length: PositiveCount = 16,
        burn_in: Count = 8,
        n_step: PositiveCount = 5,
        alpha: NonNegative = 0.9,
        beta: Fraction = 0.6,
        beta_end: Fraction = 0.6,
        epsilon: Positive = 1e-6,
        max_transitions: PositiveCount | None = None,
    ) -> None:
        super().__init__(capacity)
        self.block_length, self.sequence_length, self.burn_in = block_length, sequence_length, burn_in
        self.n_step, self.max_transitions = n_step, max_transitions
        self.alpha, self.beta, self.beta_end, self.epsilon = alpha, beta, beta_end, epsilon
        self.lookahead = sequence_length + n_step - 2
        self.steps_before_first_row = block_length + self.lookahead

    @override
    def __len__(self) -> int:
        return self.write_count - self._evicted_slot_count

    @override
    def allocate(self, spaces: Spaces, num_envs: int = 1, state_size: int = 0, copies: int = 1) -> None:
        slots_per_block = self.burn_in + self.block_length + self.lookahead + 1
        if slots_per_block > self.capacity:
            raise UsageError(
                f"buffer.capacity={self.capacity} cannot hold one block, which occupies {slots_per_block} slots. "
                "Raise it, or lower buffer.block_length."
            )
        super().allocate(spaces, num_envs, state_size, copies)

    @override
    def make_item_builder(
        self, gamma: float, num_envs: int, has_device_steps: bool = False, may_skip: bool = True
    ) -> BlockBuilder:
        """Blocks have no fixed shape, so steps from a device are copied to the host, and the buffer stays there."""
        return BlockBuilder(self.block_length, self.burn_in, self.lookahead, num_envs)

    @override
    def add(self, blocks: Block | Sequence[Block | BlockBatch], priorities: Any = None) -> None:
        """Add one block with an array of priorities, or a list of blocks with a list of such arrays.

        Without `priorities`, the steps get the largest one now in the buffer, or 1 if it is empty.
        """
        if isinstance(blocks, Block):
            blocks, priorities = [blocks], [priorities]
        elif priorities is None:
            priorities = [None] * len(blocks)
        if len(priorities) != len(blocks):
            raise ValueError(f"There are {len(blocks)} blocks, but priorities for {len(priorities)}.")
        for block, block_priorities in zip(blocks, priorities, strict=True):
            if isinstance(block, BlockBatch):
                self._add_batch(block, block_priorities)
            elif len(block.reward):
                self._add_batch(BlockBatch.from_block(block), block_priorities)

    @override
    def sample(
        self, count: int, progress: float = 0.0, length: int | None = None, burn_in: int | None = None
    ) -> Sample:
        """Sample `count` windows, each with `burn_in` steps before a sampled step and `length` steps from it on.

        By default, a window covers the buffer's burn-in, one sequence, and the steps that its targets need.
        """
        if not len(self):
            raise IndexError("The buffer is empty.")
        burn_in = self.burn_in if burn_in is None else burn_in
        length = length or self.lookahead + 1
        slots, weight = self.priorities.sample_slots(count, self.rng, progress)

        min_offsets, max_offsets = -self.table.rows[_SLOTS_BEFORE][slots], self.table.rows[_SLOTS_AFTER][slots]
        offsets = np.arange(-burn_in, length + 1)[:, None]
        columns = self.table.read_rows((slots + offsets.clip(min_offsets, max_offsets)) % self.capacity)
        valid = ((offsets >= min_offsets) & (offsets < max_offsets))[:-1]
        windows = Windows(
            obs=self._unflatten_obs("obs", columns),
            action=columns["action"][:-1],
            reward=columns["reward"][:-1] * valid,
            terminated=columns["terminated"][:-1] & valid,
            valid=valid,
            state=columns["state"][0],
        )
        return Sample(windows, weight, self.priorities.make_handles(slots))

    @override
    def update_priorities(self, handles: np.ndarray, priorities: np.ndarray) -> None:
        """Handles of steps that were evicted after sampling are ignored."""
        self.priorities.update_weights(handles, priorities)

    def _add_batch(self, batch: BlockBatch, priorities: np.ndarray | None) -> None:
        """`priorities` has one element for each step of each block."""
        slot_counts = batch.step_counts + 1
        blocks, offsets = enumerate_rows(slot_counts)
        columns = self._prepare_columns(batch, len(blocks))
        if slot_counts.max() > self.capacity:
            raise ValueError(f"A block of {batch.step_counts.max()} steps does not fit a capacity of {self.capacity}.")
        weights = np.full(len(blocks), self.priorities.max_weight or 1.0)
        if priorities is not None:
            is_step = offsets < batch.step_counts[blocks]
            weights[is_step] = self.priorities.compute_weights(priorities, int(batch.step_counts.sum()))

        start_counts = np.maximum(batch.step_counts - batch.context - self.lookahead * ~batch.finished, 0)
        if self.max_transitions is not None:
            remaining_count = max(self.max_transitions - self.transitions_collected, 0)
            start_counts = np.diff(np.minimum(start_counts.cumsum(), remaining_count), prepend=0)
        weights *= (offsets >= batch.context[blocks]) & (offsets < (batch.context + start_counts)[blocks])

        is_accepted = start_counts > 0
        rows = np.flatnonzero(is_accepted[blocks])
        while len(rows):  # more than once only if the batch exceeds the capacity
            row_count = len(rows) if len(rows) <= self.capacity else self.capacity - offsets[rows[self.capacity]]
            chunk, rows = np.split(rows, [row_count])
            self._append_rows({name: column[chunk] for name, column in columns.items()}, weights[chunk])
        self.blocks_collected += int(is_accepted.sum())
        self.transitions_collected += int(start_counts.sum())
        self.episodes_collected += int(batch.finished[is_accepted].sum())

    def _append_rows(self, columns: Columns, weights: np.ndarray) -> None:
        """The rows are whole blocks, and fit the capacity."""
        if (excess_count := len(self) + len(weights) - self.capacity) > 0:
            self._evict_oldest_blocks(excess_count)
        slots = self._list_slots(self.write_count, len(weights))
        self.table.write_rows(slots, columns)
        self.priorities.reassign_slots(slots, weights)
        self.write_count += len(weights)

    def _evict_oldest_blocks(self, min_slot_count: int) -> None:
        last_slot = (self._evicted_slot_count + min_slot_count - 1) % self.capacity
        slot_count = min_slot_count + int(self.table.rows[_SLOTS_AFTER][last_slot])
        slots = self._list_slots(self._evicted_slot_count, slot_count)
        self.table.erase_rows(slots)
        self.priorities.reassign_slots(slots, np.zeros(slot_count))
        self._evicted_slot_count += slot_count

    @override
    def _make_example(self, spaces: Spaces, state_size: int) -> Block:
        return Block(
            obs=spaces.allocate_arrays(1),
            action=np.zeros((0, spaces.action_size), np.float32),
            reward=np.zeros(0, np.float32),
            state=np.zeros((0, state_size), np.float32),
        )

    @override
    def _get_columns(self, item: Block | BlockBatch) -> Columns:
        batch = BlockBatch.from_block(item) if isinstance(item, Block) else item
        blocks, offsets = enumerate_rows(batch.step_counts + 1)
        remaining_counts = batch.step_counts[blocks] - offsets
        return {
            "action": batch.action,
            "reward": batch.reward,
            "state": batch.state,
            **flatten_obs("obs", batch.obs),
            "terminated": (remaining_counts == 1) & batch.terminated[blocks],
            _SLOTS_BEFORE: offsets.astype(np.int32),
            _SLOTS_AFTER: remaining_counts.astype(np.int32),
        }

    @override
    def _make_priorities(self) -> Priorities:
        return Priorities(self.capacity, self.alpha, self.beta, self.beta_end, self.epsilon, tracks_maximum=True)
