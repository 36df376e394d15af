"""The services of one run, which the algorithm, the data module and the callbacks share."""

import contextlib
from collections.abc import Callable

from pytorch_lightning import Trainer
from torch import nn

from fulmen.compilation.executor import Executor
from fulmen.protocol import DataRequest, DataSpec
from fulmen.runtime import lightning
from fulmen.runtime.clock import Clock
from fulmen.runtime.ranks import Ranks
from fulmen.runtime.reporter import Reporter


class RunContext:
    """A new context suits a learner on its own: one rank, no budget and eager execution. `fit` attaches data to it."""

    request: DataRequest
    """What the learner currently needs. It exists once data is attached."""

    def __init__(self, ranks: Ranks | None = None) -> None:
        self.clock, self.ranks = Clock(), ranks or Ranks()
        self.reporter = Reporter(self.clock, self.ranks)
        self.executor = Executor(nn.Module(), [], self.ranks.device, enabled=False)
        self.should_compile_acting = False
        self.log_every_steps = 0
        self.eval_every_steps: int | None = None
        self.is_evaluation_due = False
        self.is_isolated = False
        """Set after an error. A checkpoint then uses neither the envs nor the other ranks."""
        self.iteration_hooks: list[Callable[[], None]] = []
        """Called before each iteration collects. Lightning has no hook between a callback and the next batch."""
        self.exit_stack = contextlib.ExitStack()
        """Undoes the changes to the process and the Trainer when `fit` ends, with or without an error."""

    @property
    def is_attached(self) -> bool:
        return bool(self.iteration_hooks)

    @property
    def is_log_point(self) -> bool:
        return self.clock.is_finished or self.clock.has_crossed(self.log_every_steps)

    @property
    def is_evaluation_point(self) -> bool:
        period = self.eval_every_steps
        return period is not None and (self.clock.is_finished or self.clock.has_crossed(period))

    def attach_data(self, data: DataSpec, request: DataRequest, iteration_hook: Callable[[], None]) -> None:
        self.request, self.iteration_hooks = request, [iteration_hook]
        self.log_every_steps, self.eval_every_steps = data.log_every_steps, data.eval_every_steps
        self.clock.total_steps, self.clock.periods = (
            data.total_steps,
            {data.log_every_steps, data.eval_every_steps or 0},
        )
        self.clock.is_iterating = self.is_isolated = False
        self.clock.triggered_conditions.clear()

    def detach_data(self) -> None:
        """The counters stay, so that another `fit` can continue the run."""
        self.iteration_hooks.clear()
        self.clock.polled_conditions.clear()
        self.clock.stop_timer()
        self.exit_stack.close()

    def begin_iteration(self) -> None:
        self.clock.begin_iteration()
        for hook in self.iteration_hooks:
            hook()

    def end_iteration(self, trainer: Trainer) -> None:
        """Decide whether to stop and to evaluate. An evaluation publishes the metrics together with its own."""
        self.clock.end_iteration(self.ranks)
        lightning.advance_global_step(trainer)
        trainer.should_stop |= self.clock.is_finished
        self.is_evaluation_due = self.is_evaluation_point
        lightning.schedule_validation(trainer, self.is_evaluation_due)
        if self.is_log_point and not (self.is_evaluation_due and lightning.is_validation_scheduled(trainer)):
            self.reporter.publish_metrics(trainer)
