"""Running a job: claiming its run directory, starting its ranks, and recording how it ended."""

import contextlib
import logging
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.environments import ClusterEnvironment

from fulmen.analysis.runs import CONFIG_FILE, METRICS_FILE, SUMMARY_FILE
from fulmen.callbacks.summary import (
    RunStatus,
    RunSummary,
    create_summary,
    format_run_title,
    write_results,
    write_summary,
)
from fulmen.callbacks.wandb_logger import WandbRun
from fulmen.cli.launch import console, messages
from fulmen.cli.launch.child_processes import RankFailedError
from fulmen.cli.launch.cluster import LocalEnvironment, detect_external_launcher
from fulmen.cli.launch.job import Job
from fulmen.cli.launch.ranks import check_same_settings, join_external_ranks, start_local_ranks
from fulmen.cli.launch.rendezvous import create_assignment
from fulmen.cli.launch.run_directory import generate_run_directory_path, lock_run_directory
from fulmen.cli.launch.shutdown import exit_process
from fulmen.config.factories import get_env_name
from fulmen.config.files import write_config
from fulmen.errors import FulmenError, UsageError, format_error
from fulmen.runtime import lightning
from fulmen.runtime.checkpoint import KEY, LAST_CHECKPOINT, check_replay_files, read_checkpoint
from fulmen.runtime.files import get_display_path, open_atomic, pin_directory
from fulmen.runtime.metadata import CheckpointMetadata
from fulmen.runtime.ranks import Ranks

log = logging.getLogger(__name__)

_FORCED_SAVE_TIMEOUT_SECONDS = 300  # copying weights from a GPU can block behind a hung collective


class JobResult(NamedTuple):
    run_directory: Path
    summary: RunSummary


class JobRunner:
    """`owns_process` is true on the command line. Without it, the runner never ends the process."""

    def __init__(self, job: Job, owns_process: bool) -> None:
        self._job, self._owns_process = job, owns_process
        self._locked_directory: Path | None = None
        job.stop.on_unresponsive = lambda: self._handle_blocked_training(KeyboardInterrupt())

    def run_job(self) -> JobResult:
        """Train as rank 0, or as the rank that an external launcher has made this process."""
        job, cluster, ranks = self._job, detect_external_launcher(), Ranks()
        if cluster is None and job.hardware.node_count > 1:
            raise UsageError("trainer.num_nodes needs a launcher that starts the ranks: torchrun, or srun.")
        console.ignore_output_errors()
        run_directory = self._choose_run_directory()
        with contextlib.ExitStack() as stack:
            if cluster:
                ranks = stack.enter_context(join_external_ranks(job.hardware, cluster))
                check_same_settings(ranks, job.config, job.resumption.env_steps)
                run_directory = Path(ranks.gather_objects(str(run_directory))[0])
            lightning.set_logging_rank(ranks.rank)
            with ranks.share_errors():
                if ranks.rank == 0:
                    job.config["run_dir"] = str(run_directory)
                    run_directory = self._locked_directory = self._claim_run_directory(run_directory, stack)
            if cluster and ranks.rank > 0:
                console.configure_output(warnings_only=True)
                if run_directory.is_dir():  # another node may have no shared file system
                    run_directory = stack.enter_context(pin_directory(run_directory))
                status = self._run_training(lambda: job.fit_algorithm(run_directory, cluster, loggers=[]))
                summary = self._create_summary(status)
            else:
                summary = self._run_rank_zero(run_directory, cluster)
            return JobResult(run_directory.resolve(), summary)

    def _choose_run_directory(self) -> Path:
        config = self._job.config
        if config["run_dir"]:
            return Path(str(config["run_dir"])).expanduser()
        return generate_run_directory_path(type(self._job.algorithm).__name__, get_env_name(config["env"]["id"]))

    def _claim_run_directory(self, run_directory: Path, stack: contextlib.ExitStack) -> Path:
        """Lock the directory until `stack` closes, and return its pinned path."""
        source, checkpoint_path = self._job.resumption.source_directory, self._job.resumption.checkpoint_path
        is_in_place = source is not None and source.resolve() == run_directory.resolve()
        if is_in_place and checkpoint_path and checkpoint_path.name != LAST_CHECKPOINT:
            raise UsageError(f"Resuming from {checkpoint_path.name} would overwrite later results. Drop run_dir=.")
        pinned_directory = stack.enter_context(lock_run_directory(run_directory, may_hold_run=is_in_place))
        if is_in_place:
            self._check_last_checkpoint(pinned_directory)
        elif source and (source / METRICS_FILE).exists():
            shutil.copyfile(source / METRICS_FILE, pinned_directory / METRICS_FILE)
        return pinned_directory

    def _check_last_checkpoint(self, run_directory: Path) -> None:
        """Read it again under the lock, since the previous process may have saved after the job was planned."""
        job, resumption = self._job, self._job.resumption
        path = run_directory / resumption.checkpoint_subdirectory / LAST_CHECKPOINT
        checkpoint = read_checkpoint(path) if path.exists() else None
        saved_steps = CheckpointMetadata.from_checkpoint(checkpoint).env_steps if checkpoint else 0
        if saved_steps != resumption.env_steps:
            raise UsageError(
                f"{get_display_path(run_directory)} was still saving when this started. Run the same command again."
            )
        if checkpoint and job.checkpoints.replay and saved_steps < job.config["total_steps"]:
            check_replay_files(path, checkpoint[KEY])

    def _run_rank_zero(self, run_directory: Path, cluster: ClusterEnvironment | None) -> RunSummary:
        job = self._job
        loggers = job.create_loggers(run_directory)
        replaced_paths = (run_directory / CONFIG_FILE, run_directory / SUMMARY_FILE)
        previous_files = {path: path.read_bytes() for path in replaced_paths if path.exists()}
        write_config(run_directory / CONFIG_FILE, job.config)
        (run_directory / SUMMARY_FILE).unlink(missing_ok=True)
        messages.log_setup(job.config, job.algorithm, job.experience, job.hardware, get_display_path(run_directory))
        if job.resumption.checkpoint_path:
            log.info(f"Resuming at step {job.resumption.env_steps:,}, from {job.resumption.checkpoint_path}")

        status = RunStatus.FAILED
        try:
            status = self._run_training(lambda: self._fit_algorithm_on_all_ranks(run_directory, cluster, loggers))
        finally:
            summary = self._create_summary(status)
            job.experience.close()
            if previous_files and not job.experience.has_started:  # a resume that failed before its first step
                _restore_files(previous_files)
            else:
                write_results(run_directory, summary, format_run_title(job.algorithm, job.config))
            for logger in loggers:
                if isinstance(logger, WandbRun):
                    logger.finish_run(summary, job.checkpoints.directory / LAST_CHECKPOINT)
            self._log_outcome(summary, run_directory)
        return summary

    def _fit_algorithm_on_all_ranks(
        self, run_directory: Path, cluster: ClusterEnvironment | None, loggers: list[Logger]
    ) -> None:
        job = self._job
        if cluster or job.hardware.rank_count == 1:
            job.fit_algorithm(run_directory, cluster or LocalEnvironment(0), loggers)
            return
        assignment = create_assignment(job.config, run_directory, job.resumption)
        with start_local_ranks(job.hardware, assignment, self._handle_blocked_training) as children:
            job.checkpoints.was_rank_killed = children.was_rank_killed
            job.fit_algorithm(run_directory, LocalEnvironment(0), loggers)

    def _run_training(self, fit: Callable[[], None]) -> RunStatus:
        """Call `fit`. An error after a stop signal counts as the interrupt, since the env may have received it too."""
        checkpoints, stop = self._job.checkpoints, self._job.stop
        try:
            fit()
        except BaseException as error:
            is_interrupt = console.is_interrupt(error)
            if is_interrupt and checkpoints.has_failed:
                raise FulmenError("The run was interrupted, and saving it failed, as shown above.") from None
            if checkpoints.has_failed or not (is_interrupt or stop.signal):
                if isinstance(error, SystemExit):
                    raise FulmenError(format_error(error)) from None
                raise
            if not is_interrupt and not isinstance(error, RankFailedError):
                log.warning(f"While stopping: {format_error(error).splitlines()[-1]}")
            return RunStatus.INTERRUPTED
        return RunStatus.INTERRUPTED if stop.interrupted else RunStatus.FINISHED

    def _handle_blocked_training(self, error: BaseException) -> None:
        """Save from another thread while the main one is blocked in native code, and exit if `owns_process`."""
        save_thread = threading.Thread(
            target=self._job.checkpoints.save_emergency_checkpoint, args=(error,), daemon=True
        )
        save_thread.start()
        save_thread.join(_FORCED_SAVE_TIMEOUT_SECONDS)
        is_interrupted = self._job.stop.signal is not None
        try:
            if self._locked_directory:
                status = RunStatus.INTERRUPTED if is_interrupted else RunStatus.FAILED
                write_summary(self._locked_directory, self._create_summary(status))
        finally:
            exit_code = console.INTERRUPT_EXIT_CODE if is_interrupted else console.report_error(error)
            if self._owns_process:
                exit_process(exit_code)
            log.warning("Training is blocked in native code. If it does not return, end this process and resume.")

    def _create_summary(self, status: RunStatus) -> RunSummary:
        return create_summary(status, self._job.algorithm, self._job.experience)

    def _log_outcome(self, summary: RunSummary, run_directory: Path) -> None:
        messages.log_outcome(summary, self._job.algorithm)
        display_path = get_display_path(run_directory)
        if summary.status is RunStatus.FINISHED:
            log.info(f"Results are in {display_path}")
        elif (run_directory / self._job.resumption.checkpoint_subdirectory / LAST_CHECKPOINT).exists():
            format_command = messages.format_train_command if self._owns_process else messages.format_training_call
            log.info(f"To continue: {format_command([f'resume={display_path}'])}")


def _restore_files(contents_by_path: dict[Path, bytes]) -> None:
    for path, contents in contents_by_path.items():
        with open_atomic(path) as file:
            file.write(contents)
