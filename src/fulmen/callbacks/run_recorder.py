"""The files that make a directory a run directory, for a run that was assembled in Python."""

import logging
import sys
from pathlib import Path

from pytorch_lightning import Trainer
from pytorch_lightning.utilities.exceptions import SIGTERMException

from fulmen.algorithms.base import get_algorithm
from fulmen.analysis.runs import CONFIG_FILE, SUMMARY_FILE
from fulmen.callbacks.checkpoint_directory import SAVED_MARKER
from fulmen.callbacks.checkpoints import Checkpoints
from fulmen.callbacks.run_config import derive_config
from fulmen.callbacks.stop import Stop
from fulmen.callbacks.summary import RunStatus, create_summary, format_run_title, write_results
from fulmen.config.files import is_run_config, write_config
from fulmen.config.tree import Config
from fulmen.data.experience import get_experience

log = logging.getLogger(__name__)


class RunRecorder:
    """Writes `config.yaml`, `summary.json` and `curve.png` for one call of `trainer.fit`."""

    def __init__(self, run_directory: Path, trainer: Trainer) -> None:
        self._run_directory, self._trainer = run_directory, trainer
        self._checkpoints = next((item for item in trainer.checkpoint_callbacks if isinstance(item, Checkpoints)), None)
        self._config: Config | None = None
        if self._checkpoints:
            self._checkpoints.marker_path = run_directory / SAVED_MARKER

    def record_start(self) -> Config:
        """Call once training has begun, so that a refused `fit` leaves an earlier run's files as they are."""
        if self._config is None:
            checkpoints, trainer = self._checkpoints, self._trainer
            self._config = checkpoints.get_derived_config(trainer) if checkpoints else derive_config(trainer, None)
            write_config(self._run_directory / CONFIG_FILE, self._config)
            (self._run_directory / SUMMARY_FILE).unlink(missing_ok=True)
        return self._config

    def record_end(self, has_failed: bool) -> None:
        algorithm, experience = get_algorithm(self._trainer), get_experience(self._trainer)
        if experience.has_started:
            title = format_run_title(algorithm, self.record_start())
            summary = create_summary(self._get_status(has_failed), algorithm, experience)
            write_results(self._run_directory, summary, title)

    def _get_status(self, has_failed: bool) -> RunStatus:
        if has_failed:
            is_interrupt = isinstance(sys.exception(), KeyboardInterrupt | SIGTERMException)
            return RunStatus.INTERRUPTED if is_interrupt else RunStatus.FAILED
        callbacks = self._trainer.callbacks  # type: ignore[attr-defined]
        is_interrupted = any(isinstance(callback, Stop) and callback.interrupted for callback in callbacks)
        return RunStatus.INTERRUPTED if is_interrupted else RunStatus.FINISHED


def create_recorder(run_directory: Path, trainer: Trainer) -> RunRecorder | None:
    """Return None, with a warning, if the run's files would replace files that are not a run's."""
    existing_paths = [path for name in (CONFIG_FILE, SUMMARY_FILE) if (path := run_directory / name).exists()]
    if existing_paths and not is_run_config(run_directory / CONFIG_FILE):
        log.warning(
            f"{existing_paths[0]} is not a Fulmen run's, so no {CONFIG_FILE} or {SUMMARY_FILE} is written beside it. "
            "For `fulmen report`, give MetricsFile a path in a directory of its own."
        )
        return None
    return RunRecorder(run_directory, trainer)
