"""Ending a run before its budget: by a rule, or by a signal."""

import logging
import threading
from collections.abc import Callable
from typing import Any, override

from pytorch_lightning import Callback, LightningModule, Trainer

from fulmen.algorithms.base import get_algorithm
from fulmen.data.experience import Experience
from fulmen.errors import UsageError
from fulmen.runtime import lightning
from fulmen.runtime.clock import Condition
from fulmen.runtime.signals import SignalListener
from fulmen.settings import Finite, Positive, validate_arguments

log = logging.getLogger(__name__)


class Stop(Callback):
    """Stops once the evaluation return reaches `eval_return`, or after `minutes` of total training time.

    A signal such as SIGINT, SIGTERM or SIGHUP, on any rank, stops all ranks after the running iteration and sets
    `interrupted`. It cancels a running evaluation, which a resume repeats. A second signal raises KeyboardInterrupt.
    """

    @validate_arguments
    def __init__(self, eval_return: Finite | None = None, minutes: Positive | None = None) -> None:
        self.eval_return, self.minutes = eval_return, minutes
        self.interrupted = False
        self.listener: SignalListener | None = None
        self.on_unresponsive: Callable[[], None] | None = None
        """See `SignalListener`. The caller that sets this must call `close_listener` after an exception."""

    @property
    def signal(self) -> int | None:
        """The first stop signal that this rank has received."""
        return self.listener.received_signal if self.listener else None

    def check_evaluation(self, experience: Experience) -> None:
        if self.eval_return is not None and not (experience.eval_config and experience.eval_every_steps):
            raise UsageError("stop.eval_return needs periodic evaluation, but eval.episodes or eval.every_steps is 0.")

    def close_listener(self) -> None:
        if self.listener:
            self.listener.close()

    @override
    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        clock = get_algorithm(trainer).clock
        self.interrupted, self.listener = False, None
        clock.polled_conditions[Condition.INTERRUPT] = lambda: self.signal is not None
        if minutes := self.minutes:
            clock.polled_conditions[Condition.TIME_LIMIT] = lambda: clock.elapsed_seconds >= 60 * minutes
            trainer.should_stop |= clock.earlier_seconds >= 60 * minutes
        if threading.current_thread() is threading.main_thread():
            self.listener = SignalListener()
            self.listener.on_unresponsive = self.on_unresponsive
            self.listener.install_handlers()
            lightning.drop_sigterm_broadcast(trainer)
        self._check_score(trainer)  # a resumed run may be past its threshold already

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        conditions = get_algorithm(trainer).clock.triggered_conditions
        if trainer.should_stop:
            return
        if Condition.INTERRUPT in conditions:
            self._interrupt_training(trainer)
        elif Condition.TIME_LIMIT in conditions:
            log.info(f"Stopping: the training time has reached stop.minutes={self.minutes:g}.")
            trainer.should_stop = True

    @override
    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        algorithm = get_algorithm(trainer)
        self._check_score(trainer)
        has_finished = trainer.should_stop and algorithm.reporter.score is not None
        if Condition.INTERRUPT in algorithm.clock.triggered_conditions and not has_finished:
            self._interrupt_training(trainer)

    @override
    def on_exception(self, *_: Any) -> None:
        if not self.on_unresponsive:
            self.close_listener()

    @override
    def teardown(self, *_: Any, **__: Any) -> None:
        self.close_listener()

    def _interrupt_training(self, trainer: Trainer) -> None:
        if self.signal is None:
            log.info("Another rank has received a signal: stopping and saving.")
        self.interrupted = True
        lightning.stop_without_validating(trainer)

    def _check_score(self, trainer: Trainer) -> None:
        score = get_algorithm(trainer).reporter.score
        if self.eval_return is not None and score is not None and score >= self.eval_return:
            log.info(f"Stopping: the evaluation return {score:g} has reached {self.eval_return:g}.")
            trainer.should_stop = True
