"""One job from a list of arguments, without a Hydra application and without ending the process."""

from collections.abc import Sequence
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf.errors import OmegaConfBaseException

from fulmen.callbacks.summary import RunStatus
from fulmen.cli.composition.hydra_errors import explain_hydra_error
from fulmen.cli.composition.hydra_setup import compose_isolated_config
from fulmen.cli.composition.overrides import CONFIG_DIRECTORY_FLAGS, MULTIRUN_FLAGS, normalize_arguments
from fulmen.cli.launch.job import Job
from fulmen.cli.launch.plan import JobPlan, plan_job
from fulmen.cli.launch.runner import JobRunner
from fulmen.errors import UsageError

_SWEEP_MESSAGE = "run_training trains one run. For a sweep, call it in a loop, or use `fulmen train -m`."


def run_single_job(arguments: Sequence[str]) -> Path:
    result = JobRunner(Job(_plan_single_job(arguments)), owns_process=False).run_job()
    if result.summary.status is RunStatus.INTERRUPTED:
        raise KeyboardInterrupt
    return result.run_directory


def _plan_single_job(arguments: Sequence[str]) -> JobPlan:
    flags, overrides = normalize_arguments(arguments)
    try:
        with compose_isolated_config(overrides, _parse_config_directory(flags)) as composed:
            if HydraConfig.get().mode == RunMode.MULTIRUN:  # an experiment file may select a search
                raise UsageError(_SWEEP_MESSAGE)
            return plan_job(composed, HydraConfig.get())
    except (HydraException, OmegaConfBaseException) as error:
        if "Ambiguous value for argument" in str(error):
            raise UsageError(f"{str(error).splitlines()[0]}. A list is written [a,b]. {_SWEEP_MESSAGE}") from None
        raise explain_hydra_error(error) from None


def _parse_config_directory(flags: list[str]) -> Path | None:
    if not flags:
        return None
    if not MULTIRUN_FLAGS.isdisjoint(flags):
        raise UsageError(_SWEEP_MESSAGE)
    if len(flags) != 2 or flags[0] not in CONFIG_DIRECTORY_FLAGS:
        raise UsageError(f"run_training takes KEY=VALUE overrides and one --config-dir=DIR, but got {' '.join(flags)}.")
    if not Path(flags[1]).is_dir():
        raise UsageError(f"--config-dir {flags[1]} is not a directory.")
    return Path(flags[1])
