"""Conversion of consecutive steps into blocks: whole episodes, or overlapping segments of long ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from fulmen.buffers.steps import Steps
from fulmen.functional.tree import map_leaves
from fulmen.spaces import Arrays


class Block(NamedTuple):
    """Consecutive steps of one episode."""

    obs: Any
    """An array, or a dict of arrays. It has one extra row: the observation that the last step returned."""
    action: np.ndarray
    reward: np.ndarray
    terminated: bool = False
    finished: bool = True
    """False if the episode continues in a later block."""
    context: int = 0
    """The number of leading steps that repeat the previous block's. They serve only as burn-in."""
    state: np.ndarray | None = None
    """The recurrent state before each step."""


class BlockBatch(NamedTuple):
    """Several blocks. The first four fields have a row for each step, and after each block's steps one more row.

    That row has the observation that the last step returned, and otherwise repeats the last step. The other fields
    have one element per block.
    """

    obs: Any
    action: np.ndarray
    reward: np.ndarray
    state: np.ndarray
    step_counts: np.ndarray
    terminated: np.ndarray
    finished: np.ndarray
    context: np.ndarray

    @classmethod
    def from_block(cls, block: Block) -> Self:
        step_count = len(block.reward)
        state = np.zeros((step_count, 0), np.float32) if block.state is None else block.state
        step_fields = (np.concatenate([rows, rows[-1:]]) for rows in (block.action, block.reward, state))
        block_fields = (step_count, bool(block.terminated), bool(block.finished), block.context)
        return cls(block.obs, *step_fields, *(np.array([value]) for value in block_fields))


def enumerate_rows(row_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For consecutive groups of `row_counts` rows, return each row's group index and its offset in that group."""
    groups = np.repeat(np.arange(len(row_counts)), row_counts)
    return groups, np.arange(len(groups)) - (row_counts.cumsum() - row_counts)[groups]


class _StepFields(NamedTuple):
    """Arrays are [steps, envs, ...]. Checkpoints store the fields by position."""

    obs: Arrays
    action: np.ndarray
    reward: np.ndarray
    state: np.ndarray

    def list_arrays(self) -> list[np.ndarray]:
        return [*self.obs.values(), self.action, self.reward, self.state]


class BlockBuilder:
    """A full block has `length` steps at which a sequence can start, `burn_in` steps before and `lookahead` after them.

    The next block's start steps follow directly, so each step of an episode is a start step exactly once.
    """

    gamma = 1.0  # unused, since blocks hold one-step rewards

    def __init__(self, length: int, burn_in: int, lookahead: int, num_envs: int) -> None:
        self.length, self.burn_in, self.lookahead = length, burn_in, lookahead
        self._env_indices = np.arange(num_envs)
        self._step_counts = np.zeros(num_envs, np.int64)
        self._context_lengths = np.zeros(num_envs, np.int64)
        self._pending: _StepFields | None = None

    def build_items(self, steps: Steps) -> list[BlockBatch]:
        """Return the blocks that `steps` complete, in one batch for each step that completes any."""
        arrays = steps.arrays
        new_fields = _StepFields(arrays.obs, arrays.action, arrays.reward, arrays.state)
        if self._pending is None:
            row_count = self.burn_in + self.length + self.lookahead + 1
            self._pending = map_leaves(lambda array: np.zeros((row_count, *array.shape[1:]), array.dtype), new_fields)
        pending = self._pending
        array_pairs = list(zip(pending.list_arrays(), new_fields.list_arrays(), strict=True))
        batches, ended = [], arrays.ended
        for step in range(arrays.length):
            is_transition = ~arrays.skipped[step]
            for destination, source in array_pairs:
                destination[self._step_counts, self._env_indices] = source[step]
            self._step_counts += is_transition
            for name, part in arrays.next_obs.items():
                pending.obs[name][self._step_counts, self._env_indices] = part[step]
            is_full = self._step_counts == self._context_lengths + self.length + self.lookahead
            envs = np.flatnonzero((ended[step] | is_full) & is_transition)
            if len(envs):
                batches.append(self._pop_blocks(envs, arrays.terminated[step, envs], ended[step, envs]))
        return batches

    def truncate_episodes(self, envs: Sequence[int]) -> list[BlockBatch]:
        """Return the pending blocks of `envs`, finished as at a time limit."""
        pending_envs = np.intersect1d(envs, np.flatnonzero(self._step_counts)).astype(np.int64)
        finished = np.ones(len(pending_envs), bool)
        return [self._pop_blocks(pending_envs, ~finished, finished)] if len(pending_envs) else []

    def _pop_blocks(self, envs: np.ndarray, terminated: np.ndarray, finished: np.ndarray) -> BlockBatch:
        """Return the pending steps of `envs`, and keep those that their next blocks repeat."""
        pending = self._pending
        assert pending is not None
        step_counts, context = self._step_counts[envs], self._context_lengths[envs]
        blocks, offsets = enumerate_rows(step_counts + 1)
        obs = {name: part[offsets, envs[blocks]] for name, part in pending.obs.items()}
        step_index = (np.minimum(offsets, step_counts[blocks] - 1), envs[blocks])
        action, reward, state = pending.action[step_index], pending.reward[step_index], pending.state[step_index]

        next_context = np.minimum(self.burn_in, step_counts - self.lookahead) * ~finished
        overlaps = (next_context + self.lookahead) * ~finished
        blocks, offsets = enumerate_rows(overlaps + 1)
        for array in pending.list_arrays():
            array[offsets, envs[blocks]] = array[(step_counts - overlaps)[blocks] + offsets, envs[blocks]]
        self._step_counts[envs], self._context_lengths[envs] = overlaps, next_context
        return BlockBatch(obs, action, reward, state, step_counts, terminated, finished, context)

    def state_dict(self) -> dict[str, Any]:
        """The keys are those of checkpoint format 1."""
        return {"filled": self._step_counts, "context": self._context_lengths, "held": self._pending}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step_counts, self._context_lengths = state["filled"], state["context"]
        self._pending = None if state["held"] is None else _StepFields(*state["held"])
