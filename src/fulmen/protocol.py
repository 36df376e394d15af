"""What passes between a learner and its data source, so that neither imports nor holds the other.

The source describes its data in a `DataSpec`, and the learner answers with a `DataRequest`. Each iteration, the
dataset then yields one item: a `Rollout`, or an iterator of `ReplayRound`s.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from fulmen.batches import ReplayBatch, SequenceBatch
from fulmen.buffers.rollout import RolloutBuffer
from fulmen.buffers.steps import Steps
from fulmen.buffers.stored import StoredReplay
from fulmen.nn.policy import Policy
from fulmen.spaces import Spaces


@dataclasses.dataclass(frozen=True)
class DataSpec:
    """What one rank's data source provides."""

    spaces: Spaces
    buffer: RolloutBuffer | StoredReplay
    num_envs: int
    """Per collector."""
    collector_count: int
    """1, or the number of Ray actors."""
    total_steps: int
    log_every_steps: int
    eval_every_steps: int | None
    """0 for an evaluation at the end only, and None for no evaluation."""


class UpdateSchedule(NamedTuple):
    """After `warmup_steps`, `updates_per_train` updates are due for every `train_every_steps` steps of one rank."""

    warmup_steps: int
    train_every_steps: int
    updates_per_train: int


class DataRequest(NamedTuple):
    """What a learner needs from its data source. The learner renews it whenever its settings may have changed."""

    policy: Policy
    seed: int
    gamma: float
    """For n-step returns."""
    batch_size: int
    """Transitions per update."""
    schedule: UpdateSchedule | None = None
    """None for an on-policy learner."""
    compute_actor_epsilon: Callable[[int, int], float] | None = None
    """From a Ray actor's index and the number of actors. By default, actors use the policy's epsilon."""
    compute_initial_priorities: Callable[..., np.ndarray] | None = None
    """From a policy and new transitions, on a Ray actor. By default, new transitions get the largest priority."""


@dataclasses.dataclass(frozen=True)
class Rollout:
    """The item of an on-policy dataset. The next iteration overwrites the tensors of `steps`."""

    steps: Steps
    buffer: RolloutBuffer
    """Its `estimate` method computes advantages and value targets."""
    collector_index: int = 0
    may_skip: bool = False
    """Whether `steps.skipped` can be true anywhere."""


class ReplaySampler(Protocol):
    """A replay as a learner uses it."""

    @property
    def is_ready(self) -> bool:
        """Whether the replay of every rank is certain to have rows."""

    def sample_batch(self) -> ReplayBatch | SequenceBatch:
        """Return `DataRequest.batch_size` transitions on the learner's device."""

    def update_priorities(self, priorities: Tensor | None) -> None:
        """Set the priorities of the last sampled batch, if the replay has priorities."""


class ReplayRound(NamedTuple):
    """The newly collected `steps`, which the next round overwrites, and the number of updates that are due."""

    steps: Steps
    update_count: int
    replay: ReplaySampler
    collector_index: int = 0


class DataSource(Protocol):
    """The Trainer's data module, as a learner's Lightning hooks use it."""

    def get_data_spec(self) -> DataSpec: ...

    def start_collection(self, state: dict[str, Any] | None, has_steps_left: bool) -> None: ...

    def report_metrics(self) -> None: ...

    def get_rank_state(self, include_envs: bool) -> dict[str, Any]: ...

    def list_interface_wrappers(self) -> list[str]: ...
