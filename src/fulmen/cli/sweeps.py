"""A sweep's controller process: its directory, and the set-up that its launcher and its sweeper need."""

import contextlib
import logging
import os
import re
import sys
from pathlib import Path
from typing import Any, cast, override

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fulmen.cli.composition.interpolation import convert_omegaconf_error
from fulmen.cli.composition.overrides import clear_run_dir, get_override_key, get_task_overrides, set_hydra_value
from fulmen.cli.launch import console
from fulmen.cli.launch.messages import format_train_command
from fulmen.cli.launch.run_directory import create_unwritable_directory_error
from fulmen.cli.multirun import parallel_jobs, search

log = logging.getLogger(__name__)

# Hydra pickles its callbacks for the jobs, so they cannot hold locks or signal handlers themselves.
_controller_resources = contextlib.ExitStack()


class SweepController(Callback):
    """Runs in the controller process, before Hydra creates the sweeper and the launcher."""

    @override
    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        try:
            os.environ.pop("WANDB_RUN_ID", None)  # all jobs would log to that one run
            _set_sweep_directory(config)
            if search.is_search(config.hydra):
                _controller_resources.enter_context(search.open_study(config))
            _create_sweep_directory(Path(config.hydra.sweep.dir))
            if "joblib" in config.hydra.launcher._target_:
                _controller_resources.enter_context(parallel_jobs.supervise_workers())
        except OmegaConfBaseException as error:
            sys.exit(console.report_error(convert_omegaconf_error(error)))
        except Exception as error:  # Hydra would turn it into a warning, and start the sweep
            sys.exit(console.report_error(error))

    @override
    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        _controller_resources.close()


def _set_sweep_directory(config: DictConfig) -> None:
    """Turn `run_dir` into `hydra.sweep.dir`, unless it differs between the jobs."""
    run_directory = cast(dict[str, Any], OmegaConf.to_container(config)).get("run_dir")
    directory = None
    if run_directory not in (None, "", "???"):
        references = set(re.findall(r"\$\{([\w.]+)\}", str(run_directory)))
        references |= set(re.findall(r"\$\{hydra:runtime\.choices\.([\w/]+)\}", str(run_directory)))
        swept_keys = _find_swept_keys(config)
        has_job_identifier = re.search(r"hydra[:.]job\.(num|id)\b|override_dirname", str(run_directory))
        if has_job_identifier or (swept_keys and swept_keys <= references and not search.is_search(config.hydra)):
            set_hydra_value(config, "sweep.subdir", "")  # run_dir already differs for every job
        elif not swept_keys & references:
            with contextlib.suppress(OmegaConfBaseException):  # a key that only a job's defaults or preset define
                directory = str(config.run_dir)
    if directory is not None:
        clear_run_dir(config)
    if directory is not None or config.hydra.sweep.dir.startswith("~"):
        set_hydra_value(config, "sweep.dir", str(Path(directory or config.hydra.sweep.dir).expanduser()))


def _find_swept_keys(config: DictConfig) -> set[str]:
    sweeper = cast(dict[str, Any], OmegaConf.to_container(config.hydra.sweeper))
    lines = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
    overrides = OverridesParser.create().parse_overrides(lines + get_task_overrides(config.hydra))
    is_swept = {override.key_or_group: override.is_sweep_override() for override in overrides}
    return {key for key in is_swept if is_swept[key]}


def _create_sweep_directory(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise create_unwritable_directory_error(directory, error) from None


class BestCommand(Callback):
    """After a search, prints the command of its best trial."""

    @override
    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        if sys.exception():  # the search was interrupted, and the results file is missing or from an earlier command
            return
        results = yaml.safe_load(Path(config.hydra.sweep.dir, "optimization_results.yaml").read_bytes())
        replaced_keys = {"hparams_search", "run_dir", *map(get_override_key, results["best_params"])}
        overrides = [item for item in get_task_overrides(config.hydra) if get_override_key(item) not in replaced_keys]
        overrides += [f"{key}={value}" for key, value in results["best_params"].items()]
        if not any(item.startswith("algo=") for item in overrides):
            overrides.insert(0, f"algo={config.hydra.runtime.choices.algo}")
        log.info(
            f"\nThe best trial scored {results['best_value']:g}. To run it again:\n{format_train_command(overrides)}"
        )
