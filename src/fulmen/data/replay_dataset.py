"""The off-policy dataset: collecting, storing and sampling, at a fixed ratio of updates to steps."""

import logging
from collections.abc import Callable, Iterator
from typing import Any, override

from fulmen.buffers.steps import Steps
from fulmen.buffers.stored import StoredReplay
from fulmen.context import RunContext
from fulmen.data.datasets import CollectedSteps, ExperienceDataset
from fulmen.data.sampler import BatchSampler
from fulmen.protocol import ReplayRound, UpdateSchedule
from fulmen.runtime.clock import Condition, count_crossings

log = logging.getLogger(__name__)

# An iteration ends after this many steps of one rank, or updates, so that a stop never waits long.
_MAX_STEPS_PER_ITERATION = 256
_MAX_UPDATES_PER_ITERATION = 64
# One step of thousands of envs can make thousands of updates due. Those beyond this limit get rounds with no steps.
_MAX_UPDATES_PER_ROUND = 256
_STOP_CONDITIONS = {Condition.INTERRUPT, Condition.TIME_LIMIT}


def get_schedule(context: RunContext) -> UpdateSchedule:
    schedule = context.request.schedule
    assert schedule is not None, "an off-policy learner requests a schedule"
    return schedule


class ReplayDataset(ExperienceDataset[Iterator[ReplayRound]]):
    """An item yields its rounds lazily, so each is collected with the latest weights.

    The logging and checkpoint intervals decide where an item ends, and so have no effect on learning.
    After `steps_to_fill` steps of this rank, the replay is certain to have rows.
    """

    def __init__(
        self,
        collect_steps: Callable[[], CollectedSteps],
        context: RunContext,
        sampler: BatchSampler,
        steps_to_fill: int,
    ) -> None:
        super().__init__(collect_steps, context)
        self.sampler, self._steps_to_fill = sampler, steps_to_fill
        self.is_replay_restored = False
        """Whoever loads the replay from a checkpoint sets this, on all ranks or on none."""
        self._fixed_first_update_step: int | None = None
        self._due_update_count = 0

    @property
    def first_update_step(self) -> int:
        """One rank's step count at the first update. It is equal on all ranks."""
        return self._start_delay if self._fixed_first_update_step is None else self._fixed_first_update_step

    @property
    def _start_delay(self) -> int:
        return max(get_schedule(self.context).warmup_steps, self._steps_to_fill)

    @override
    def make_item(self) -> Iterator[ReplayRound]:
        clock = self.context.clock
        while self._due_update_count:  # left by a stop. A checkpoint needs new steps, so these come before any other
            yield self._make_round_without_steps()
        boundary, max_rank_steps = clock.get_next_boundary(), clock.rank_steps + _MAX_STEPS_PER_ITERATION
        max_updates = clock.updates + _MAX_UPDATES_PER_ITERATION
        while True:
            yield self._collect_round()
            while self._due_update_count:
                if self._is_stop_requested():
                    return
                yield self._make_round_without_steps()
            if not clock.updates:
                self._start_early_if_needed()
            if clock.env_steps >= boundary or clock.rank_steps >= max_rank_steps or clock.updates >= max_updates:
                return

    def _collect_round(self) -> ReplayRound:
        clock, schedule = self.context.clock, get_schedule(self.context)
        steps_before, last_idle_step = clock.rank_steps, self.first_update_step - 1
        steps, collector_index = self.collect_steps()
        self.sampler.is_ready = clock.rank_steps > last_idle_step
        train_count = count_crossings(
            max(steps_before, last_idle_step), max(clock.rank_steps, last_idle_step), schedule.train_every_steps
        )
        if not (train_count or clock.updates) and clock.is_finished:
            train_count = self._count_final_trainings()
        self._due_update_count = train_count * schedule.updates_per_train
        return ReplayRound(steps, self._pop_update_count(), self.sampler, collector_index)

    def _make_round_without_steps(self) -> ReplayRound:
        self.sampler.is_ready = True
        steps = Steps.allocate(self.context.request.policy.spaces, length=0, num_envs=0)
        return ReplayRound(steps, self._pop_update_count(), self.sampler)

    def _pop_update_count(self) -> int:
        update_count = min(self._due_update_count, _MAX_UPDATES_PER_ROUND)
        self._due_update_count -= update_count
        return update_count

    def _is_stop_requested(self) -> bool:
        """A collective. A finished run is not resumed, so its last updates are all made."""
        clock = self.context.clock
        clock.poll_conditions(self.context.ranks)
        return not clock.is_finished and bool(clock.triggered_conditions & _STOP_CONDITIONS)

    def _start_early_if_needed(self) -> None:
        """If the budget ends before the replay is certain to have rows, start as soon as every rank's has some."""
        clock, ranks, replay = self.context.clock, self.context.ranks, self.sampler.replay
        is_too_late = self.first_update_step >= clock.total_steps / ranks.size
        is_warmed_up = clock.rank_steps >= get_schedule(self.context).warmup_steps
        if is_too_late and is_warmed_up and isinstance(replay, StoredReplay) and not ranks.reduce_any(not replay)[0]:
            self._fixed_first_update_step = min(self.first_update_step, clock.rank_steps)

    def _count_final_trainings(self) -> int:
        """For a budget that ends before the first multiple of `train_every_steps` after the warm-up."""
        if self.sampler.is_ready:
            return 1
        log.warning(
            f"No update was made: the replay can be sampled only after {self.first_update_step:,} steps of each rank. "
            "Raise total_steps, or lower env.num_envs, buffer.n_step or buffer.block_length."
        )
        return 0

    @override
    def get_rank_state(self) -> dict[str, Any]:
        return {"learn_from": self.first_update_step, "due_updates": self._due_update_count}

    @override
    def load_rank_state(self, state: dict[str, Any]) -> None:
        self._fixed_first_update_step = state["learn_from"]
        if self.is_replay_restored:
            self._due_update_count = state.get("due_updates", 0)
        else:
            self._fixed_first_update_step = self.context.clock.rank_steps + self._start_delay + 1
            log.warning("The checkpoint has no replay, so the policy refills the buffer before learning goes on.")
