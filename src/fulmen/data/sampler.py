"""From a replay's arrays to batches of tensors on the learner's device, and priorities back."""

from typing import IO, Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fulmen.batches import ReplayBatch, SequenceBatch
from fulmen.buffers.stored import Sample, StoredReplay
from fulmen.buffers.trajectory import TrajectoryBuffer
from fulmen.context import RunContext
from fulmen.errors import UsageError
from fulmen.functional.tree import map_leaves


class Replay(Protocol):
    """A buffer in this process, or a proxy of one on Ray."""

    def sample(self, count: int, progress: float) -> Sample: ...

    def update_priorities(self, handles: np.ndarray, priorities: np.ndarray) -> None: ...

    def save(self, file: IO[bytes]) -> None: ...

    def load(self, file: IO[bytes]) -> None: ...


class BatchSampler:
    """A `ReplaySampler`. `buffer` has the settings of `replay`, which may be its proxy."""

    def __init__(self, replay: Replay, buffer: StoredReplay, context: RunContext) -> None:
        self.replay, self.buffer, self.context = replay, buffer, context
        self.is_ready = False
        self._to_tensor: Any = torch.from_numpy if context.ranks.device.type == "cpu" else self._copy_to_device
        self._handles: np.ndarray | None = None

    def _copy_to_device(self, array: np.ndarray | Tensor) -> Tensor:
        return torch.as_tensor(array).to(self.context.ranks.device, non_blocking=True)

    def sample_batch(self) -> ReplayBatch | SequenceBatch:
        batch_size, progress, buffer = self.context.request.batch_size, self.context.clock.progress, self.buffer
        to_tensor = self._to_tensor
        if isinstance(buffer, TrajectoryBuffer):
            windows, weight, self._handles = self.replay.sample(batch_size // buffer.sequence_length, progress)
            tensors = map_leaves(to_tensor, windows._asdict() | {"weight": weight})
            return SequenceBatch(**tensors, burn_in=buffer.burn_in, n_step=buffer.n_step)
        rows, weight, self._handles = self.replay.sample(batch_size, progress)
        return ReplayBatch(
            obs={name: to_tensor(part) for name, part in rows.obs.items()},
            action=to_tensor(rows.action),
            reward=to_tensor(rows.reward),
            next_obs={name: to_tensor(part) for name, part in rows.next_obs.items()},
            discount=to_tensor(rows.discount),
            weight=None if weight is None else to_tensor(weight),
        )

    def update_priorities(self, priorities: Tensor | None) -> None:
        if (handles := self._handles) is None:
            return
        if priorities is None or priorities.shape != (len(handles),):
            found = "has none" if priorities is None else f"has one of the shape {list(priorities.shape)}"
            raise UsageError(
                f"A {type(self.buffer).__name__} takes its priorities from the metric train/td_error, with one value "
                f"for each of the {len(handles)} samples, but the update {found}. Return it in the loss's metrics."
            )
        self.replay.update_priorities(handles, priorities.cpu().numpy())
