"""The step counters and the timer of a run. They are equal on all ranks, except for the time."""

import enum
import time
from collections.abc import Callable
from typing import Any

from fulmen.runtime.ranks import Ranks


class Condition(enum.Enum):
    """An event that only one rank may see, and that all ranks must act on in the same iteration."""

    INTERRUPT = enum.auto()
    TIME_LIMIT = enum.auto()
    SAVE_TIMER = enum.auto()


def count_crossings(before: int, after: int, period: int) -> int:
    """Return the number of multiples of `period` in (before, after], or 0 if `period` is 0."""
    return after // period - before // period if period else 0


class Clock:
    """`total_steps` is 0 for a learner that has no env."""

    def __init__(self, total_steps: int = 0) -> None:
        self.total_steps = total_steps
        self.env_steps = 0
        self.rank_steps = 0
        """The env steps of one rank, which off-policy schedules count."""
        self.updates = 0
        self.periods: set[int] = set()
        """An off-policy iteration ends as soon as `env_steps` reaches a multiple of one of these."""
        self.polled_conditions: dict[Condition, Callable[[], bool]] = {}
        """Predicates that `poll_conditions` evaluates after each iteration."""
        self.triggered_conditions: set[Condition] = set()
        """The conditions whose predicate returned True on at least one rank in the last poll."""
        self.is_iterating = False
        """While this is true, the envs may be in the middle of a step."""
        self.earlier_seconds = 0.0
        """The training time before the last `start_timer` call."""
        self._iteration_env_steps = self._iteration_rank_steps = 0
        self._start_time: float | None = None

    @property
    def progress(self) -> float:
        return min(self.env_steps / self.total_steps, 1.0) if self.total_steps else 0.0

    @property
    def is_finished(self) -> bool:
        return self.env_steps >= self.total_steps

    @property
    def elapsed_seconds(self) -> float:
        """The training time, summed over resumes."""
        return self.earlier_seconds + (0.0 if self._start_time is None else time.monotonic() - self._start_time)

    def start_timer(self) -> None:
        self._start_time = time.monotonic()

    def stop_timer(self) -> None:
        self.earlier_seconds, self._start_time = self.elapsed_seconds, None

    def begin_iteration(self) -> None:
        self._iteration_env_steps, self._iteration_rank_steps = self.env_steps, self.rank_steps
        self.is_iterating = True

    def discard_iteration(self) -> None:
        """Subtract the steps of an iteration that an error has ended, so that a resume collects them again."""
        if self.is_iterating:
            self.env_steps, self.rank_steps = self._iteration_env_steps, self._iteration_rank_steps

    def end_iteration(self, ranks: Ranks) -> None:
        self.is_iterating = False
        self.poll_conditions(ranks)

    def poll_conditions(self, ranks: Ranks) -> None:
        """A collective: all ranks must call it, with the same conditions."""
        if conditions := self.polled_conditions:
            flags = ranks.reduce_any(*(predicate() for predicate in conditions.values()))
            self.triggered_conditions = {condition for condition, flag in zip(conditions, flags, strict=True) if flag}

    def has_crossed(self, period: int) -> bool:
        """Whether the current iteration has reached a multiple of `period`. A period of 0 is never reached."""
        return count_crossings(self._iteration_env_steps, self.env_steps, period) > 0

    def get_next_boundary(self) -> int:
        """Return the next value of `env_steps` that is `total_steps` or a multiple of one of `periods`."""
        return min([self.total_steps, *((self.env_steps // period + 1) * period for period in self.periods if period)])

    def state_dict(self) -> dict[str, Any]:
        return {
            "env_steps": self.env_steps,
            "rank_steps": self.rank_steps,
            "updates": self.updates,
            "elapsed_seconds": self.elapsed_seconds,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.env_steps = self._iteration_env_steps = state["env_steps"]
        self.rank_steps, self.updates = state["rank_steps"], state["updates"]
        self.earlier_seconds = state["elapsed_seconds"]
