"""The base of the algorithms that learn from replay: the warm-up, the normalisers, and rounds of updates."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, override

import torch
from torch import Tensor

from fulmen.algorithms.base import Algorithm, NetworkDefaults
from fulmen.algorithms.losses import Q_VALUE, Metrics
from fulmen.algorithms.statistics import is_merge_due
from fulmen.algorithms.training_mode import enable_training
from fulmen.batches import ReplayBatch, SequenceBatch
from fulmen.buffers.replay import ReplayBuffer
from fulmen.errors import UsageError
from fulmen.nn.continuous import ContinuousPolicy
from fulmen.nn.model import Model
from fulmen.nn.q_policy import QPolicy
from fulmen.nn.reward_normalizer import RewardNormalizer, normalize_reward
from fulmen.protocol import DataRequest, DataSpec, ReplayRound, UpdateSchedule
from fulmen.runtime.checkpoint import KEY
from fulmen.settings import Count, PositiveCount, validate_arguments
from fulmen.spaces import Spaces

DEFAULT_WARMUP_STEPS = 1000


def limit_warmup_steps(warmup_steps: int, rank_steps: int) -> int:
    """For a warm-up that the user did not choose: leave at least half of one rank's budget for learning."""
    return min(warmup_steps, rank_steps // 2)


class OffPolicy(Algorithm):
    """A subclass builds `self.policy` and its optimizers, and writes `update_networks`.

    That method's metric `train/td_error`, one value per sample, becomes the priorities of prioritized replay.
    Settings that count steps count those of one rank, over all of its envs.

    Settings:
        batch_size: Transitions per update.
        warmup_steps: Steps of random actions before the first update. None is 1,000, or half of the budget if less.
        train_every_steps: Steps between two rounds of updates.
        updates_per_train: Updates per round.
        normalize_rewards: Whether to scale rewards by their root mean square.
    """

    buffer_types: ClassVar[tuple[type, ...]] = (ReplayBuffer,)
    default_network = NetworkDefaults(hidden_sizes=(256, 256), activation="relu")
    policy: QPolicy | ContinuousPolicy

    @validate_arguments
    def __init__(
        self,
        spaces: Spaces,
        model: Model | None = None,
        *,
        batch_size: PositiveCount = 256,
        warmup_steps: Count | None = None,
        train_every_steps: PositiveCount = 1,
        updates_per_train: PositiveCount = 1,
        normalize_rewards: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__(spaces, model, **settings)
        self.batch_size, self._has_default_warmup = batch_size, warmup_steps is None
        self.warmup_steps = DEFAULT_WARMUP_STEPS if warmup_steps is None else warmup_steps
        self.train_every_steps, self.updates_per_train = train_every_steps, updates_per_train
        self._should_normalize_rewards = normalize_rewards
        self.return_moments = RewardNormalizer(per_step=True) if normalize_rewards else None
        self._epsilon = math.nan

    def compute_epsilon(self, progress: float) -> float:
        """Return the probability of a random action after the warm-up."""
        return 0.0

    @override
    def follow_schedules(self, progress: float) -> None:
        super().follow_schedules(progress)
        if not self.context.is_attached:  # an update with no env leaves the exploration rate as it is
            return
        acts_randomly = self.clock.rank_steps < self.warmup_steps and not self.is_warm_started
        epsilon = 1.0 if acts_randomly else self.compute_epsilon(progress)
        if epsilon != self._epsilon:
            self._epsilon = epsilon
            self.policy.epsilon.fill_(epsilon)

    @override
    def learn_from_item(self, rounds: Iterator[ReplayRound]) -> None:
        clock = self.clock
        for replay_round in rounds:
            if replay_round.steps.length:
                self.process_collected_steps(replay_round)
            replay = replay_round.replay
            for _ in range(replay_round.update_count):
                result = self.update_parameters(replay.sample_batch())
                replay.update_priorities(result.priorities)
            self.follow_schedules(clock.progress)
            self._renew_request()
        if self.context.is_log_point:
            self.reporter.add_metric("train/epsilon", self._epsilon)

    def process_collected_steps(self, replay_round: ReplayRound) -> None:
        """Called with each round that has steps, before its updates."""
        steps, clock = replay_round.steps, self.clock
        self._obs_statistics.add_steps(steps)
        self._reward_statistics.add_steps(steps, replay_round.collector_index, self.gamma)
        is_due = is_merge_due(clock.rank_steps - steps.row_count, clock.rank_steps, steps.reward.shape[1])
        if is_due or (replay_round.update_count and not clock.updates) or self._has_first_reward(replay_round):
            self.merge_statistics(replay_round)

    def _has_first_reward(self, replay_round: ReplayRound) -> bool:
        """Whether the rewards' scale has just become known, on any rank."""
        return self._reward_statistics.has_first_variation()

    def merge_statistics(self, replay_round: ReplayRound) -> None:
        """Merge the pending statistics of all ranks, which call this at the same steps."""
        self._obs_statistics.merge_pending()
        self._reward_statistics.merge_pending()

    @override
    def _compute_update_metrics(
        self, batch: ReplayBatch | SequenceBatch, indices: Tensor | None, *static_arguments: Any
    ) -> Metrics:
        """The replay holds the env's rewards, so that old transitions follow the current statistics."""
        if indices is not None:
            raise UsageError(f"{type(self).__name__}.update_parameters takes a whole batch, and no indices.")
        normalizer = self.reward_normalizer
        if normalizer is not None:
            offset, scale = normalizer.transform.unbind()
            discount = batch.discount if isinstance(batch, ReplayBatch) else self.gamma * ~batch.terminated
            batch = batch._replace(reward=normalize_reward(batch.reward, discount, offset, scale))
        with enable_training(self._training_mode.modules):
            metrics = self.update_networks(batch, *static_arguments)
        self._training_mode.average_statistics(self.ranks)
        if normalizer is not None and Q_VALUE in metrics:
            metrics[Q_VALUE] = torch.addcmul(offset, scale, metrics[Q_VALUE])
        return metrics

    # The data.

    @override
    def check_data(self, data: DataSpec, local_rank_count: int = 1) -> None:
        super().check_data(data, local_rank_count)
        if self.policy.model.memory != "none" and isinstance(data.buffer, ReplayBuffer):
            raise UsageError(
                f"{type(self).__name__} learns from single transitions, so it has no memory. "
                "ppo, a2c and r2d2 can have one."
            )

    @override
    def check_budget(self, total_steps: int, rank_count: int) -> None:
        rank_steps = math.ceil(total_steps / rank_count)
        if self._has_default_warmup:
            self.warmup_steps = limit_warmup_steps(self.warmup_steps, rank_steps)
        elif self.warmup_steps >= rank_steps:
            per_rank = f" ({rank_steps} per rank)" if rank_count > 1 else ""
            raise UsageError(
                f"total_steps={total_steps}{per_rank} ends within algo.warmup_steps={self.warmup_steps}, so nothing "
                "would be learned. Raise total_steps or lower algo.warmup_steps."
            )

    @override
    def make_data_request(self, data: DataSpec) -> DataRequest:
        return DataRequest(self.policy, self.seed, self.gamma, self.batch_size, self._make_schedule())

    def _make_schedule(self) -> UpdateSchedule:
        return UpdateSchedule(self.warmup_steps, self.train_every_steps, self.updates_per_train)

    @override
    def _renew_request(self) -> None:
        request, schedule = self.context.request, self._make_schedule()
        if (self.gamma, self.batch_size, schedule) != (request.gamma, request.batch_size, request.schedule):
            self.context.request = request._replace(gamma=self.gamma, batch_size=self.batch_size, schedule=schedule)

    @override
    def count_updates_per_step(self, data: DataSpec) -> float:
        return self.updates_per_train / self.train_every_steps

    @override
    def prepare_training(self, data: DataSpec) -> None:
        if not self.clock.env_steps:
            self.check_budget(data.total_steps, self.ranks.size)
        super().prepare_training(data)
        self._epsilon = math.nan

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY]["warmup_steps"] = self.warmup_steps

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self._has_default_warmup:  # a larger budget must not restart a warm-up that was shortened
            self.warmup_steps = checkpoint[KEY].get("warmup_steps", DEFAULT_WARMUP_STEPS)
