"""Progress in env steps: a bar on a terminal, and a line every few seconds elsewhere."""

import datetime
import sys
import time
from typing import Any, override

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import ProgressBar
from rich import progress

from fulmen.algorithms.base import get_algorithm

_BAR_INTERVAL_SECONDS = 0.25
_LINE_INTERVAL_SECONDS = 10.0
_COMPILING_ITERATIONS = 2  # these do not count towards the speed


class Progress(ProgressBar):
    def __init__(self) -> None:
        super().__init__()
        self._is_enabled = True
        self._bar: progress.Progress | None = None
        self._iteration_count = self._start_steps = 0
        self._start_time = self._shown_time = 0.0

    @override
    def enable(self) -> None:
        self._is_enabled = True

    @override
    def disable(self) -> None:
        self._is_enabled = False

    @override
    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        clock = get_algorithm(trainer).clock
        self._start_time = self._shown_time = time.monotonic()
        self._start_steps, self._iteration_count = clock.env_steps, 0
        if self._is_enabled and sys.stdout.isatty():
            columns = progress.BarColumn(bar_width=None), progress.TextColumn("{task.description}")
            self._bar = progress.Progress(*columns, auto_refresh=False, expand=True)
            self._bar.add_task("starting", total=clock.total_steps, completed=clock.env_steps)
            self._bar.start()

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        now = time.monotonic()
        self._iteration_count += 1
        if self._iteration_count == _COMPILING_ITERATIONS:
            self._start_time, self._start_steps = now, get_algorithm(trainer).clock.env_steps
        interval_seconds = _BAR_INTERVAL_SECONDS if self._bar else _LINE_INTERVAL_SECONDS
        if self._is_enabled and now - self._shown_time >= interval_seconds:
            self._show_progress(trainer)

    @override
    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._is_enabled:
            self._show_progress(trainer)
        self._close_bar()

    @override
    def on_exception(self, *_: Any) -> None:
        self._close_bar()

    def _close_bar(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _show_progress(self, trainer: Trainer) -> None:
        algorithm = get_algorithm(trainer)
        steps, total_steps, metrics = algorithm.clock.env_steps, algorithm.clock.total_steps, algorithm.reporter.latest
        self._shown_time = time.monotonic()
        fields = [f"{steps:,}/{total_steps:,} steps"]
        if "episode/return" in metrics:
            fields.append(f"return {metrics['episode/return']:.5g}")
        if steps > self._start_steps:
            steps_per_second = (steps - self._start_steps) / (self._shown_time - self._start_time)
            remaining_time = datetime.timedelta(seconds=round(max(total_steps - steps, 0) / steps_per_second))
            fields += [f"{steps_per_second:,.0f} steps/s", f"{remaining_time} left"]
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=steps, description="  ".join(fields), refresh=True)
        else:
            print("  ".join(fields), flush=True)
