"""`fulmen train` and `train.py`: Hydra composes each job's config, and this runs the jobs."""

import contextlib
import logging
import math
import os
import sys
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import ConfigCompositionException, HydraException
from hydra.types import RunMode
from hydra.utils import UNSAFE_DISABLE_EXECUTION_CHECKS
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from fulmen.callbacks.summary import RunStatus
from fulmen.cli.composition.hydra_errors import JobFailedError, explain_hydra_error, explain_plugin_error
from fulmen.cli.composition.hydra_setup import PRIMARY_CONFIG, register_config_sources
from fulmen.cli.composition.overrides import MULTIRUN_FLAGS, get_task_overrides, normalize_arguments
from fulmen.cli.launch import console
from fulmen.cli.launch.job import Job
from fulmen.cli.launch.plan import plan_job
from fulmen.cli.launch.runner import JobRunner
from fulmen.cli.multirun import parallel_jobs, requeue, search
from fulmen.cli.multirun.job_plan import plan_sweep_job
from fulmen.config.files import format_config
from fulmen.config.groups import CONF_DIRECTORY
from fulmen.errors import UsageError

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> int:
    register_config_sources()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises errors instead of printing them
    try:
        try:
            _run_hydra(arguments)
        except ConfigCompositionException as error:
            if "hydra.mode changed" not in str(error):
                raise
            _run_hydra(["-m", *arguments])  # Hydra 1.4 does not let a file, such as a search, select this mode
    except (HydraException, OmegaConfBaseException) as error:
        raise explain_hydra_error(error) from None
    except (ValueError, RuntimeError) as error:
        if explanation := explain_plugin_error(error):
            raise explanation from None
        raise
    return 0


def _run_hydra(arguments: list[str]) -> None:
    task = _run_task
    for index in range(len(arguments) - 1):
        if arguments[index] in ("--cfg", "-c") and arguments[index + 1] == "job":
            task = _print_config  # Hydra's `--cfg job` would omit the constructors' defaults
            arguments = [item for item in arguments[:index] + arguments[index + 2 :] if item != "--resolve"]
            if MULTIRUN_FLAGS.isdisjoint(arguments):
                arguments.append("hydra.mode=RUN")
            break
    flags, overrides = normalize_arguments(arguments)
    sys.argv = [sys.argv[0], *flags, *overrides]
    # Hydra composes only the command line and the user's own files, never a run directory. A whitelist would
    # reject their `hydra.callbacks`, and would also apply to each `instantiate` call inside their envs.
    hydra.main(str(CONF_DIRECTORY), PRIMARY_CONFIG, execution_whitelist=UNSAFE_DISABLE_EXECUTION_CHECKS)(task)()


def _print_config(composed: DictConfig) -> None:
    try:
        print(format_config(_create_job(composed).config), end="")
    except UsageError as error:
        sys.exit(console.report_error(error))


def _run_task(composed: DictConfig) -> float | None:
    console.configure_output()  # a parallel sweep runs this in a new process
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        return _run_sweep_job(composed)
    try:
        return _run_job(composed)
    except Exception as error:
        sys.exit(console.report_error(error))


def _run_sweep_job(composed: DictConfig) -> float | None:
    hydra_config = HydraConfig.get()
    job_index = hydra_config.job.num
    supervise_job = (
        requeue.defer_requeue_signal if requeue.is_submitit_job(hydra_config) else parallel_jobs.supervise_job
    )
    try:
        with supervise_job():
            log.info(f"\nJob {job_index}: {' '.join(get_task_overrides(hydra_config))}")
            try:
                return _run_job(composed)
            except Exception as error:
                console.report_error(error, f" in job {job_index}")
                if search.is_search(hydra_config) and hydra_config.sweeper.max_failure_rate >= 1:
                    return math.nan  # Optuna records a failed trial, and Hydra does not repeat the error
                raise JobFailedError(f"Job {job_index} failed, as shown above. The other jobs have run.") from None
    finally:
        if str(hydra_config.sweep.subdir):
            with contextlib.suppress(OSError):  # Hydra's directory stays empty if the job has another, or never started
                Path(hydra_config.runtime.output_dir).rmdir()


def _run_job(composed: DictConfig) -> float | None:
    """Return the final evaluation return, which a search maximises."""
    summary = JobRunner(_create_job(composed), owns_process=True).run_job().summary
    if summary.status is RunStatus.INTERRUPTED:
        sys.exit(console.INTERRUPT_EXIT_CODE)  # this also ends a sweep
    return summary.eval_return_mean


def _create_job(composed: DictConfig) -> Job:
    hydra_config = HydraConfig.get()
    is_sweep = hydra_config.mode == RunMode.MULTIRUN
    return Job(plan_sweep_job(composed, hydra_config) if is_sweep else plan_job(composed, hydra_config))
