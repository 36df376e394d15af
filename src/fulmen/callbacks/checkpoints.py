"""Saving a run: periodically between two iterations, and immediately when an exception ends it."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast, override

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint

from fulmen.algorithms.base import get_algorithm
from fulmen.callbacks import checkpoint_directory as files
from fulmen.callbacks.run_config import derive_config, describe_evaluation
from fulmen.config.tree import Config
from fulmen.config.trust import record_trusted_config
from fulmen.data.experience import get_experience
from fulmen.data.replay_dataset import ReplayDataset
from fulmen.data.sampler import Replay
from fulmen.env_references import conceal_references
from fulmen.errors import DivergenceError, FulmenError, UsageError
from fulmen.runtime import lightning, signals
from fulmen.runtime.checkpoint import BEST_CHECKPOINT, KEY, LAST_CHECKPOINT, check_replay_files, write_checkpoint
from fulmen.runtime.clock import Condition
from fulmen.runtime.files import get_display_path, open_atomic
from fulmen.runtime.metadata import CheckpointMetadata
from fulmen.runtime.ranks import is_shared_error
from fulmen.runtime.trust import record_trusted_policy
from fulmen.settings import Count, NonNegative, validate_arguments

log = logging.getLogger(__name__)

_KEYS_WITHOUT_EFFECT_ON_SCORE = ("every_steps", "video")


class Checkpoints(Checkpoint):
    """Keeps `last.ckpt`, `best.ckpt` by evaluation return, and `keep` earlier checkpoints in the directory `folder`.

    With `replay`, each rank's replay goes into a file beside `last.ckpt`. Those are written first, under new names,
    and the old ones are deleted only after `last.ckpt` is replaced, so a kill at any moment leaves a complete set.

    Each checkpoint stores the run's `config`, so that it can be evaluated or resumed on its own. By default that is
    derived from the algorithm and the `Experience`.
    """

    @validate_arguments
    def __init__(
        self,
        folder: str | Path,
        config: dict[str, Any] | None = None,
        *,
        every_steps: Count = 0,
        every_minutes: NonNegative = 5.0,
        keep: Count = 0,
        replay: bool = True,
    ) -> None:
        self.directory, self.config = Path(folder).expanduser(), config
        self.every_steps, self.every_minutes, self.keep, self.replay = every_steps, every_minutes, keep, replay
        self.marker_path: Path | None = None
        """A file to create with `last.ckpt`, which distinguishes a deleted checkpoint from one never written."""
        self.was_rank_killed: Callable[[], bool] | None = None
        self.has_failed = False
        """Whether a save has failed in the current `fit`."""
        self._derived_config: Config | None = None
        self._evaluation_settings: Config = {}
        self._last = files.LastCheckpoint()
        self._best_score: float | None = None
        self._saved_time = 0.0
        self._trainer: Trainer | None = None
        """Set between `on_train_start` and `on_train_end`, until `save_emergency_checkpoint` has run."""

    def get_derived_config(self, trainer: Trainer) -> Config:
        """Return the config of a run from Python. It is derived once per `fit`."""
        if self._derived_config is None:
            self._derived_config = derive_config(trainer, self)
            record_trusted_config(self._derived_config)
        return self._derived_config

    @override
    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self.has_failed, self._derived_config = False, None
        self._write_lock = threading.RLock()  # not in the constructor, since `ddp_spawn` pickles its callbacks

    @override
    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        algorithm, path = get_algorithm(trainer), Path(str(trainer.ckpt_path))
        if algorithm.clock.is_finished:
            return
        if self.replay and path.resolve() == (self.directory / LAST_CHECKPOINT).resolve():
            check_replay_files(path, checkpoint[KEY])
        if not (replay_names := CheckpointMetadata.from_checkpoint(checkpoint).replay_names):
            return
        replay_path, source = path.parent / replay_names[algorithm.ranks.rank], get_experience(trainer).source
        (is_any_missing,) = algorithm.ranks.reduce_any(not replay_path.exists())
        if not is_any_missing:
            with replay_path.open("rb") as file:
                cast(Replay, source.replay).load(file)
            cast(ReplayDataset, source.dataset).is_replay_restored = True

    @override
    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        algorithm = get_algorithm(trainer)
        self._evaluation_settings = self._get_evaluation_settings(trainer)
        self._read_directory(trainer)
        if self._last.env_steps and not algorithm.clock.env_steps:
            raise UsageError(
                f"{self.directory} holds another run's checkpoints. Resume it, or choose another directory."
            )
        algorithm.clock.periods.add(self.every_steps)
        if self.every_minutes:
            algorithm.clock.polled_conditions[Condition.SAVE_TIMER] = self._has_timer_expired
        if trainer.is_global_zero:
            record_trusted_policy(algorithm.policy.get_constructor_parameters())
        self._saved_time, self._trainer = time.monotonic(), trainer

    @override
    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        # At the first iteration the algorithm has resolved its defaults, such as `warmup_steps`.
        if self.config is None:
            self.get_derived_config(trainer)

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        clock = get_algorithm(trainer).clock
        is_due = clock.has_crossed(self.every_steps) or Condition.SAVE_TIMER in clock.triggered_conditions
        if is_due or trainer.should_stop:
            self._save_last_checkpoint(trainer)

    @override
    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        algorithm = get_algorithm(trainer)
        score = algorithm.reporter.score
        if score is not None and (self._best_score is None or score >= self._best_score):
            if self._best_score is None and trainer.is_global_zero:
                files.rename_best_checkpoint(self.directory)
            self._best_score = score
            self._save_checkpoint(trainer, BEST_CHECKPOINT)
        if trainer.should_stop or algorithm.clock.env_steps == self._last.env_steps:
            self._save_last_checkpoint(trainer)  # if it was saved before the evaluation, this adds the score

    @override
    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if get_algorithm(trainer).clock.env_steps != self._last.env_steps:
            self._save_last_checkpoint(trainer)
        self._trainer = None

    @override
    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self.save_emergency_checkpoint(exception)

    def save_emergency_checkpoint(self, error: BaseException) -> None:
        """Save the current weights after `error`. Any thread may call this, and only the first call saves."""
        if self._trainer is None:
            return
        signals.disable_abort()
        with self._write_lock:
            trainer, self._trainer = self._trainer, None
            if trainer is None or isinstance(error, DivergenceError):
                return
            context, experience = get_algorithm(trainer).context, get_experience(trainer)
            context.is_isolated = context.ranks.size > 1 and not is_shared_error(error)
            if experience.source.replay is None:  # a rollout is not saved
                context.clock.discard_iteration()
            has_progress = experience.has_started and context.clock.env_steps != self._last.env_steps
            if has_progress and (trainer.is_global_zero or not context.is_isolated):
                try:
                    self._save_weights_then_replay(trainer)
                except Exception as save_error:  # `error` is the one to raise
                    self.has_failed = True
                    log.warning(f"The weights of step {context.clock.env_steps:,} were not saved: {save_error}")

    def _has_timer_expired(self) -> bool:
        return time.monotonic() - self._saved_time >= 60 * self.every_minutes

    def _get_evaluation_settings(self, trainer: Trainer) -> Config:
        """Return the settings that a score depends on."""
        settings = (self.config or {}).get("eval") or describe_evaluation(get_experience(trainer))
        return {
            key: value
            for key, value in conceal_references(settings).items()
            if key not in _KEYS_WITHOUT_EFFECT_ON_SCORE
        }

    def _read_directory(self, trainer: Trainer) -> None:
        """Rank 0 reads for all ranks, since other nodes may not share its file system."""
        last, best_score = files.LastCheckpoint(), None
        if trainer.is_global_zero:
            last = files.read_last_checkpoint(self.directory)
            best_score = files.read_best_score(self.directory, self._evaluation_settings)
        last_fields, self._best_score = get_algorithm(trainer).ranks.gather_objects([tuple(last), best_score])[0]
        self._last = files.LastCheckpoint(*last_fields)

    def _save_last_checkpoint(self, trainer: Trainer) -> None:
        clock, previous = get_algorithm(trainer).clock, self._last
        has_new_steps = clock.env_steps != previous.env_steps
        is_interrupted = Condition.INTERRUPT in clock.triggered_conditions
        # A scheduler may send SIGKILL before a large replay has been written.
        needs_weights_checkpoint = is_interrupted and has_new_steps and self._has_replay(trainer)
        weights_checkpoint_name = f"step-{clock.env_steps}.ckpt"
        if needs_weights_checkpoint:
            self._save_checkpoint(trainer, weights_checkpoint_name)

        replay_names = previous.replay_names
        if has_new_steps:
            replay_names = self._write_replay(trainer)
            with self._report_save_errors(trainer):
                if trainer.is_global_zero:
                    files.copy_last_checkpoint(self.directory, previous, only_if_final=self.keep == 0)
        is_final = clock.is_finished or (trainer.should_stop and not is_interrupted)
        self._save_checkpoint(trainer, LAST_CHECKPOINT, replay_names, is_final)
        self._last, self._saved_time = files.LastCheckpoint(clock.env_steps, replay_names, is_final), time.monotonic()

        with self._report_save_errors(trainer):  # also a barrier: no rank begins its next file during the pruning
            if trainer.is_global_zero:
                if needs_weights_checkpoint:
                    (self.directory / weights_checkpoint_name).unlink()
                files.prune_checkpoints(self.directory, self.keep)
                files.prune_replays(self.directory, replay_names)

    def _save_weights_then_replay(self, trainer: Trainer) -> None:
        """Write `last.ckpt` with the previous replay files, then add the new replay if all ranks can write theirs."""
        context = get_algorithm(trainer).context
        try:
            checkpoint = self._dump_checkpoint(trainer, self._last.replay_names)
        except Exception:  # such as from an env's `state_dict`
            context.is_isolated = True
            checkpoint = self._dump_checkpoint(trainer, self._last.replay_names)
        is_saved = trainer.is_global_zero and self._write_emergency_file(checkpoint, context.clock.env_steps)
        if self.has_failed and is_saved and self._has_replay(trainer):
            log.warning(
                "That checkpoint lacks the latest replay. Set checkpoint.replay=false to save without the replay."
            )
        if context.is_isolated:
            return
        (can_add_replay,) = context.ranks.reduce_any(is_saved and not self.has_failed)
        if can_add_replay and self._has_replay(trainer):
            try:
                checkpoint[KEY]["replay_files"] = list(self._write_replay(trainer))
            except Exception as error:  # Ray's replay actor may have died, too
                log.warning(f"The replay was not saved: {error}")
                return
            if trainer.is_global_zero:
                write_checkpoint(checkpoint, self.directory / LAST_CHECKPOINT)

    def _write_emergency_file(self, checkpoint: dict[str, Any], env_steps: int) -> bool:
        """Return whether `checkpoint` went into `directory`, and not into a recovery directory."""
        # If a rank received SIGKILL, `last.ckpt` is kept, since only it allows an exact resume.
        keeps_last = self._last.env_steps and self.was_rank_killed and self.was_rank_killed()
        path = self.directory / (f"step-{env_steps}.ckpt" if keeps_last else LAST_CHECKPOINT)
        try:
            files.prune_replays(self.directory, self._last.replay_names)
            if not keeps_last:
                files.copy_last_checkpoint(self.directory, self._last, only_if_final=False)
            self._write_file(checkpoint, path)
        except OSError:
            self.has_failed = True
            if (recovery_path := files.write_recovery_checkpoint(checkpoint)) is None:
                raise
            path = recovery_path
        log.warning(f"The weights of step {env_steps:,} are saved in {get_display_path(path)}")
        return path.parent == self.directory

    def _has_replay(self, trainer: Trainer) -> bool:
        return self.replay and get_experience(trainer).source.replay is not None

    def _write_replay(self, trainer: Trainer) -> tuple[str, ...]:
        """Write this rank's file, and return the names of all ranks' files."""
        if not self._has_replay(trainer):
            return ()
        context = get_algorithm(trainer).context
        names = files.get_replay_names(context.clock.env_steps, context.ranks.size)
        path = self.directory / names[context.ranks.rank]
        with self._report_save_errors(trainer), self._write_lock, open_atomic(path) as file:
            cast(Replay, get_experience(trainer).source.replay).save(file)
        return names

    def _dump_checkpoint(
        self, trainer: Trainer, replay_names: tuple[str, ...], is_final: bool = False
    ) -> dict[str, Any]:
        checkpoint = lightning.dump_checkpoint(trainer)
        checkpoint[KEY].update(
            replay_files=list(replay_names),
            config=conceal_references(self.get_derived_config(trainer) if self.config is None else self.config),
            evaluation=self._evaluation_settings,
            is_final=is_final,
        )
        return checkpoint

    def _save_checkpoint(
        self, trainer: Trainer, name: str, replay_names: tuple[str, ...] = (), is_final: bool = False
    ) -> None:
        checkpoint = self._dump_checkpoint(trainer, replay_names, is_final)
        with self._report_save_errors(trainer):
            if trainer.is_global_zero:
                self._write_file(checkpoint, self.directory / name)

    def _write_file(self, checkpoint: dict[str, Any], path: Path) -> None:
        with self._write_lock:
            write_checkpoint(checkpoint, path)
        if self.marker_path and path.name == LAST_CHECKPOINT and not self.marker_path.exists(follow_symlinks=False):
            self.marker_path.parent.mkdir(parents=True, exist_ok=True)
            self.marker_path.touch()

    @contextlib.contextmanager
    def _report_save_errors(self, trainer: Trainer) -> Iterator[None]:
        try:
            with get_algorithm(trainer).ranks.share_errors():
                try:
                    yield
                except OSError as error:
                    directory, reason = get_display_path(self.directory), error.strerror or error
                    raise FulmenError(
                        f"Saving to {directory} failed: {reason}. Earlier checkpoints are intact."
                    ) from None
        except Exception:
            self.has_failed = True
            raise
