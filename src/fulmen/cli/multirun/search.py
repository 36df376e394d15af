"""Continuing an Optuna search from `hydra.sweeper.storage`. Trial N has the directory N, in every command."""

import contextlib
import hashlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import filelock
from hydra.conf import HydraConf
from omegaconf import DictConfig, OmegaConf

from fulmen.cli.composition.overrides import get_override_key, get_task_overrides, set_hydra_value
from fulmen.errors import UsageError

log = logging.getLogger(__name__)

_DIRECTORY_ATTRIBUTE = "sweep_directory"
_RESUMED_COUNT_VARIABLE = "FULMEN_RESUMED_TRIAL_COUNT"
_KEYS_WITHOUT_EFFECT_ON_SCORES = ("run_dir", "threads", "compile", "trust", "logger", "checkpoint", "log_every_steps")


def is_search(hydra_config: HydraConf) -> bool:
    return "optuna" in hydra_config.sweeper._target_


def is_resumed_trial(hydra_config: HydraConf) -> bool:
    """In a job: whether an earlier command started this trial and did not record its result."""
    return bool(hydra_config.job.num < int(hydra_config.job.env_set.get(_RESUMED_COUNT_VARIABLE, 0)))


@contextlib.contextmanager
def open_study(config: DictConfig) -> Iterator[None]:
    """Lock the stored study, if there is one, and adjust `config` so that the sweeper continues it."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    logging.getLogger("hydra_plugins.hydra_optuna_sweeper").setLevel(logging.ERROR)  # it repeats each job's error
    if not config.hydra.sweeper.storage:
        yield
        return

    if not config.hydra.sweeper.study_name:  # Optuna would generate a random name, and so create a new study
        set_hydra_value(config, "sweeper.study_name", _derive_study_name(config))
    storage, study = _load_study(config.hydra.sweeper)
    unresolved = cast(dict[str, Any], OmegaConf.to_container(config.hydra.sweep))
    if "${now:" in unresolved["dir"] and _DIRECTORY_ATTRIBUTE in study.user_attrs:
        set_hydra_value(config, "sweep.dir", study.user_attrs[_DIRECTORY_ATTRIBUTE])
    directory = Path(config.hydra.sweep.dir).absolute()

    with _lock_study(Path(study.user_attrs.get(_DIRECTORY_ATTRIBUTE, directory)), study.study_name):
        if _DIRECTORY_ATTRIBUTE not in study.user_attrs:
            study.set_user_attr(_DIRECTORY_ATTRIBUTE, str(directory))
        if study.trials:
            _continue_trials(config, storage, study)
        else:
            log.info(f"Starting the study {study.study_name} in {directory}.")
        yield


def _derive_study_name(config: DictConfig) -> str:
    """Name the study after the settings that its scores depend on, so that different searches can share a storage."""
    overrides = [
        item
        for item in get_task_overrides(config.hydra)
        if get_override_key(item).partition(".")[0] not in _KEYS_WITHOUT_EFFECT_ON_SCORES
    ]
    digest = hashlib.sha256("\n".join(sorted(overrides)).encode()).hexdigest()
    return f"{config.hydra.runtime.choices.algo}-{digest[:8]}"


def _load_study(sweeper: DictConfig) -> tuple[Any, Any]:
    import optuna
    import sqlalchemy.exc

    directions = sweeper.direction if OmegaConf.is_list(sweeper.direction) else [sweeper.direction]
    try:
        storage = optuna.storages.get_storage(sweeper.storage)
        directions = [getattr(direction, "name", direction) for direction in directions]
        study = optuna.create_study(
            storage=storage, study_name=sweeper.study_name, directions=directions, load_if_exists=True
        )
    except (sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.OptunaError, ImportError, RuntimeError) as error:
        reason = str(error.__cause__ or error).splitlines()[0].rstrip(".")
        raise UsageError(
            f"Cannot open hydra.sweeper.storage: {reason}. It takes a database URL, such as sqlite:///search.db."
        ) from None
    return storage, study


@contextlib.contextmanager
def _lock_study(directory: Path, study_name: str) -> Iterator[None]:
    """Exclude a second controller, which would treat this one's RUNNING trials as interrupted."""
    lock = filelock.FileLock(directory / ".study.lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UsageError(
            f"Another process is running the study {study_name} in {directory}. "
            "For parallel trials, set hydra.sweeper.n_jobs and hydra/launcher in one command."
        ) from None
    except OSError as error:
        raise UsageError(f"Cannot write to the study's directory {directory}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


def _continue_trials(config: DictConfig, storage: Any, study: Any) -> None:
    """Queue the unfinished trials first, with their parameters, and number the jobs as Optuna numbers the trials."""
    from optuna.trial import TrialState

    trials, study_id = study.trials, storage.get_study_id_from_name(study.study_name)
    unfinished_numbers = [trial.number for trial in trials if not trial.state.is_finished()]
    for number in unfinished_numbers:
        trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, number)
        storage.set_trial_state_values(trial_id, TrialState.WAITING)
    set_hydra_value(config, f"job.env_set.{_RESUMED_COUNT_VARIABLE}", str(len(unfinished_numbers)))

    OmegaConf.register_resolver("trial_number", _compute_trial_number, replace=True, annotation_validation="off")
    trial_number = f"${{trial_number:${{hydra.job.num}},{unfinished_numbers},{len(trials)}}}"
    subdirectory = cast(dict[str, Any], OmegaConf.to_container(config.hydra.sweep))["subdir"]
    set_hydra_value(config, "sweep.subdir", subdirectory.replace("${hydra.job.num}", trial_number))

    # With the same seed, a sampler would repeat the first trials' parameters. Grid and QMC samplers do not.
    sampler = config.hydra.sweeper.sampler
    if sampler.get("seed") is not None and not sampler._target_.endswith(("GridSampler", "QMCSampler")):
        set_hydra_value(config, "sweeper.sampler.seed", sampler.seed + len(trials))
    log.info(
        f"Continuing the study {study.study_name}: {len(trials) - len(unfinished_numbers)} trial(s) are done. Running "
        f"hydra.sweeper.n_trials={config.hydra.sweeper.n_trials} more, {len(unfinished_numbers)} interrupted first."
    )


def _compute_trial_number(job_index: int, unfinished_numbers: Sequence[int], trial_count: int) -> int:
    if job_index < len(unfinished_numbers):
        return unfinished_numbers[job_index]
    return trial_count + job_index - len(unfinished_numbers)
