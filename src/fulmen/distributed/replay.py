"""A replay buffer in a Ray actor, and the learner's client for it."""

import collections
import pickle
from pathlib import Path
from typing import IO, Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fulmen.buffers.stored import Sample, StoredReplay
from fulmen.distributed.failures import ACTOR_DEATH_ERRORS, ReplayDiedError, unwrap_task_error
from fulmen.spaces import Spaces

type PriorityUpdate = tuple[np.ndarray, np.ndarray]
"""The arguments of `update_priorities`."""

_REQUESTS_IN_FLIGHT = 2


class ReplayServer:
    """Holds a copy of the learner's buffer, including any rows that were added before training."""

    def __init__(self, buffer: StoredReplay, spaces: Spaces, state_size: int) -> None:
        self.buffer = buffer
        buffer.allocate(spaces, state_size=state_size)

    def add(self, rows: Any, priorities: np.ndarray | None) -> None:
        self.buffer.add(rows, priorities)

    def sample_batches(
        self, updates: list[PriorityUpdate], batch_count: int, batch_size: int, progress: float
    ) -> bytes:
        """Apply `updates`, and return a pickled list of samples. Ray's own serialisation gives read-only arrays."""
        for handles, priorities in updates:
            self.buffer.update_priorities(handles, priorities)
        return pickle.dumps([self.buffer.sample(batch_size, progress) for _ in range(batch_count)], protocol=4)

    def count_rows(self) -> int:
        return len(self.buffer)

    def save(self, path: Path) -> None:
        with path.open("r+b") as file:
            self.buffer.save(file)

    def load(self, path: Path) -> None:
        with path.open("rb") as file:
            self.buffer.load(file)


class RemoteReplay:
    """The server runs on the learner's node, so it survives the loss of any other, and both see the same files.

    Each request fetches `prefetch` batches ahead of time, and carries the priority updates since the previous one.
    """

    def __init__(self, buffer: StoredReplay, spaces: Spaces, state_size: int, prefetch: int) -> None:
        on_this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        server_class: Any = ray.remote(ReplayServer).options(num_cpus=0, scheduling_strategy=on_this_node)
        self.server, self.prefetch = server_class.remote(buffer, spaces, state_size), prefetch
        self._samples: collections.deque[Sample] = collections.deque()
        self._requests: collections.deque[ray.ObjectRef[bytes]] = collections.deque()
        self._unsent_updates: list[PriorityUpdate] = []

    def __len__(self) -> int:
        return _get_result(self.server.count_rows.remote())

    def sample(self, count: int, progress: float) -> Sample:
        if not self._samples:
            while len(self._requests) < _REQUESTS_IN_FLIGHT:
                updates, self._unsent_updates = self._unsent_updates, []
                self._requests.append(self.server.sample_batches.remote(updates, self.prefetch, count, progress))
            self._samples.extend(pickle.loads(_get_result(self._requests.popleft())))
        return self._samples.popleft()

    def update_priorities(self, handles: np.ndarray, priorities: np.ndarray) -> None:
        self._unsent_updates.append((handles, priorities))

    def save(self, file: IO[bytes]) -> None:
        _get_result(self.server.save.remote(Path(file.name).resolve()))

    def load(self, file: IO[bytes]) -> None:
        _get_result(self.server.load.remote(Path(file.name).resolve()))

    def close(self) -> None:
        ray.kill(self.server)


def _get_result(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        raise unwrap_task_error(error, "The replay actor") from None
    except ACTOR_DEATH_ERRORS:
        raise ReplayDiedError from None
