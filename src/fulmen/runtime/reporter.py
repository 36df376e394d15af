"""Metrics: summed as they arrive, and published as means at each log point."""

import collections
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from fulmen.errors import DivergenceError
from fulmen.runtime.clock import Clock
from fulmen.runtime.ranks import Ranks

_MAX_PENDING_UPDATES = 1024


class Measurements(NamedTuple):
    """The means of one update's metrics in one tensor, so that recording them reads nothing from the device."""

    names: tuple[str, ...]
    values: Tensor


def collect_measurements(metrics: Mapping[str, Tensor]) -> Measurements:
    """Metrics of equal shape are averaged in one operation, whose overhead exceeds its arithmetic."""
    names_by_shape: dict[torch.Size, list[str]] = {}
    for name, value in metrics.items():
        names_by_shape.setdefault(value.shape, []).append(name)
    groups = [torch.stack([metrics[name] for name in names]).float() for names in names_by_shape.values()]
    means = [group.flatten(1).mean(1) if group.ndim > 1 else group for group in groups]
    return Measurements(tuple(name for names in names_by_shape.values() for name in names), torch.cat(means))


@runtime_checkable
class CollectsMetrics(Protocol):
    """A logger that keeps what callbacks send to it directly, such as `LearningRateMonitor`, for the next row."""

    def pop_metrics(self) -> dict[str, float]: ...


class Reporter:
    """It writes to Lightning's loggers and `callback_metrics` directly, since `self.log` costs 0.4 ms per key."""

    def __init__(self, clock: Clock, ranks: Ranks) -> None:
        self.clock, self.ranks = clock, ranks
        self.totals: dict[str, list[float]] = {}
        """The sum and the count of each metric since the last log point."""
        self.latest: dict[str, float] = {}
        """The last published value of each metric."""
        self.evaluated_at: int | None = None
        """The value of `clock.env_steps` at the last evaluation."""
        self._pending: dict[tuple[str, ...], list[Tensor]] = collections.defaultdict(list)

    @property
    def score(self) -> float | None:
        """The evaluation return of the current policy, or None if it was not evaluated after its last update."""
        return self.latest["eval/return"] if self.evaluated_at == self.clock.env_steps else None

    def add_metric(self, name: str, total: float, count: int = 1) -> None:
        """Add `count` values that sum to `total`. The next published row has their mean."""
        entry = self.totals.setdefault(name, [0.0, 0])
        entry[0] += total
        entry[1] += count

    def record_update(self, measurements: Measurements) -> None:
        rows = self._pending[measurements.names]
        rows.append(measurements.values)
        if len(rows) >= _MAX_PENDING_UPDATES:
            self.flush_updates()

    def flush_updates(self) -> None:
        """Add the recorded updates to `totals`. Raises `DivergenceError` if a value is not finite."""
        pending, self._pending = self._pending, collections.defaultdict(list)
        for names, rows in pending.items():
            totals = (rows[0] if len(rows) == 1 else torch.stack(rows).double().sum(0)).tolist()
            if not math.isfinite(sum(totals)):
                raise self._make_divergence_error(names, torch.stack(rows))
            for name, total in zip(names, totals, strict=True):
                self.add_metric(name, total, len(rows))

    def _make_divergence_error(self, names: tuple[str, ...], rows: Tensor) -> DivergenceError:
        first_row = rows[(~rows.isfinite()).any(1).int().argmax()].tolist()
        description = ", ".join(
            f"{name} is {value}" for name, value in zip(names, first_row, strict=True) if not math.isfinite(value)
        )
        return DivergenceError(
            f"An update diverged by env step {self.clock.env_steps:,}: {description}. "
            "Try a lower algo.lr, or smaller rewards and observations."
        )

    def publish_metrics(self, trainer: Trainer, evaluation: Mapping[str, float] | None = None) -> None:
        """Send one row of means, over all ranks, to the loggers and the callbacks."""
        totals_by_rank, self.totals = self.ranks.gather_objects(self.totals), {}
        for totals in totals_by_rank:
            for name, (total, count) in totals.items():
                self.add_metric(name, total, count)
        row = {"env_steps": self.clock.env_steps, "elapsed_seconds": self.clock.elapsed_seconds}
        row |= {name: total / count for name, (total, count) in sorted(self.totals.items())}
        if evaluation:
            row |= evaluation
            self.evaluated_at = self.clock.env_steps
        self.totals = {}
        self.latest |= row

        user_metrics = {name: float(value) for name, value in trainer.logged_metrics.items() if name not in self.latest}
        for logger in trainer.loggers:
            if isinstance(logger, CollectsMetrics):
                user_metrics |= {name: value for name, value in logger.pop_metrics().items() if name not in self.latest}
        for logger in trainer.loggers:
            logger.log_metrics(row | user_metrics, step=self.clock.env_steps)
        trainer.callback_metrics.update(zip(row, torch.tensor(list(row.values()), dtype=torch.float64), strict=True))
        trainer.progress_bar_metrics.update({key: row[key] for key in ("env_steps", "episode/return") if key in row})

    def state_dict(self) -> dict[str, Any]:
        return {"totals": self.totals, "latest": self.latest, "evaluated_at": self.evaluated_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.totals, self.latest, self.evaluated_at = state["totals"], state["latest"], state["evaluated_at"]
