"""The plan of one job in a sweep, which has a run directory of its own and may continue an earlier attempt."""

import os
import sys
from pathlib import Path

from hydra.conf import HydraConf
from omegaconf import DictConfig

from fulmen.analysis.runs import CONFIG_FILE
from fulmen.cli.composition.overrides import get_override_key, get_task_overrides
from fulmen.cli.launch import console
from fulmen.cli.launch.plan import JobPlan, convert_composed_config, plan_job
from fulmen.cli.launch.resume import plan_resume
from fulmen.cli.multirun import requeue, search
from fulmen.errors import UsageError


def plan_sweep_job(composed: DictConfig, hydra_config: HydraConf) -> JobPlan:
    plan, settings = plan_job(composed, hydra_config), convert_composed_config(composed)
    config, overridden_keys = plan.config, map(get_override_key, get_task_overrides(hydra_config))
    if settings.get("resume") and config["run_dir"] and "run_dir" not in overridden_keys:
        return plan  # a resumed job stays in its directory
    if search.is_search(hydra_config) and not config["eval"]["episodes"]:
        error = UsageError("A search compares evaluation returns, so eval.episodes cannot be 0.")
        sys.exit(console.report_error(error))  # an exception would fail only this trial

    run_directory = Path(str(config["run_dir"] or hydra_config.sweep.dir), str(hydra_config.sweep.subdir)).expanduser()
    if _has_earlier_attempt(run_directory, hydra_config):
        kept_keys = ["trust"] if "trust" in settings else []
        return JobPlan(*plan_resume(settings | {"resume": str(run_directory)}, kept_keys))
    config["run_dir"] = str(run_directory)
    if "group" in config["logger"] and not os.environ.get("WANDB_RUN_GROUP"):
        config["logger"]["group"] = config["logger"]["group"] or Path(hydra_config.sweep.dir).absolute().name
    return plan


def _has_earlier_attempt(run_directory: Path, hydra_config: HydraConf) -> bool:
    if requeue.is_submitit_job(hydra_config) and requeue.claim_run_directory(run_directory):
        return True
    is_resumed_trial = search.is_search(hydra_config) and search.is_resumed_trial(hydra_config)
    return is_resumed_trial and (run_directory / CONFIG_FILE).exists()
