"""`resume=`: the saved config, with only those overrides that do not change what the run learns."""

import dataclasses
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fulmen.analysis.runs import CONFIG_FILE, METRICS_FILE, SUMMARY_FILE, read_rows
from fulmen.callbacks.checkpoint_directory import SAVED_MARKER
from fulmen.cli.composition import schema
from fulmen.cli.composition.interpolation import resolve_interpolations
from fulmen.cli.launch.run_directory import CHECKPOINT_SUBDIRECTORY
from fulmen.config.files import is_run_config, read_config
from fulmen.config.keys import TARGET_SECTIONS
from fulmen.config.tree import Config, Difference, find_differences, get_value, is_key_within, merge_configs
from fulmen.config.trust import open_config
from fulmen.env_references import conceal_references
from fulmen.envs.registry import resolve_id
from fulmen.errors import UsageError
from fulmen.runtime.checkpoint import LAST_CHECKPOINT, find_checkpoint
from fulmen.runtime.metadata import CheckpointMetadata, read_metadata
from fulmen.runtime.migrations import migrate_config

log = logging.getLogger(__name__)

# These set the budget, the placement and what is recorded. All other keys change what is learned.
_CHANGEABLE_KEYS = (
    *("total_steps", "log_every_steps", "run_dir", "resume", "compile", "threads", "trust"),
    *("eval", "checkpoint", "stop", "logger", "callbacks", "trainer", "collector"),
    *("env.vectorization", "env.restore", "env.log_info", "env.log_info_sum"),
)
# The key that an override of a config group, such as `env=ID`, sets.
_KEY_BY_GROUP = {"env": "env.id", "trainer": "trainer.accelerator"} | {
    section: f"{section}._target_" for section in TARGET_SECTIONS
}


@dataclasses.dataclass(frozen=True)
class Resumption:
    """The saved state that a job continues from. The defaults describe a new run."""

    checkpoint_path: Path | None = None
    """Also None for a run that was killed before its first save, and restarts from step 0."""
    metadata: CheckpointMetadata | None = None
    saved_config: Config | None = None
    """The migrated config that the checkpoint was made with."""
    source_directory: Path | None = None
    """The run directory that is resumed. None for a checkpoint file outside any."""
    checkpoint_subdirectory: Path = CHECKPOINT_SUBDIRECTORY
    """Relative to the run directory. A run from Python may have chosen another."""

    @property
    def env_steps(self) -> int:
        return self.metadata.env_steps if self.metadata else 0

    def check_config(self, config: Config, rank_count: int) -> None:
        """Refuse a `config`, with validated values, that contradicts the saved run."""
        if self.saved_config is None:
            return
        if self.metadata and self.metadata.rank_count != rank_count:
            raise UsageError(
                f"The run has {self.metadata.rank_count} rank(s), each with its own envs and random streams, and "
                f"cannot resume on trainer.devices={rank_count}. init_from= starts a new run from its weights on any "
                "number."
            )
        total_steps = config["total_steps"]
        if total_steps < self.env_steps and total_steps != self.saved_config.get("total_steps"):
            raise UsageError(f"total_steps={total_steps} is less than the {self.env_steps:,} already taken.")
        has_final_score = self.metadata and self.metadata.score is not None and self.env_steps >= total_steps
        for difference in find_differences(self.saved_config, conceal_references(config)):
            if not is_key_within(difference.key, _CHANGEABLE_KEYS):
                raise _create_contradiction_error(difference)
            if has_final_score and is_key_within(difference.key, ["eval"]):
                raise UsageError(
                    f"The run has no steps left, so {difference.key} would have no effect. Use `fulmen eval`."
                )


def plan_resume(composed: Config, overridden_keys: Sequence[str]) -> tuple[Config, Resumption]:
    """Return the config to continue with. Of `composed`, only `resume`, `trust` and `overridden_keys` are used."""
    composed = resolve_interpolations({key: value for key, value in composed.items() if key != "suggest"})
    source_directory, checkpoint_path = _locate_run(Path(str(composed["resume"])).expanduser())
    metadata = read_metadata(checkpoint_path) if checkpoint_path else None
    checkpoint_config = metadata.config if metadata else None
    if metadata and not checkpoint_config:
        raise UsageError(f"{checkpoint_path} holds no config. Resume it from Python, with Trainer.fit(ckpt_path=...).")

    # Continuing from an earlier checkpoint in the run's own directory would overwrite the later ones.
    is_latest = checkpoint_path is None or checkpoint_path.name == LAST_CHECKPOINT
    run_directory = source_directory if is_latest else None
    has_config_file = run_directory is not None and (run_directory / CONFIG_FILE).exists()
    saved = read_config(run_directory / CONFIG_FILE) if run_directory and has_config_file else checkpoint_config
    assert saved is not None
    if run_directory and not checkpoint_path:
        _check_run_never_saved(run_directory)

    config = migrate_config(saved) | {"run_dir": run_directory and str(run_directory), "trust": None}
    for key in overridden_keys:
        config = _apply_override(config, key, composed)
    config = open_config(saved, config, is_trusted=composed.get("trust") is True)
    defaults = schema.create_default_config(config)
    schema.check_keys(config, defaults)

    if source_directory and (source_directory / METRICS_FILE).exists():
        _check_metrics_file(source_directory / METRICS_FILE, metadata.logged_steps if metadata else 0)
    resumption = Resumption(
        checkpoint_path=checkpoint_path,
        metadata=metadata,
        saved_config=migrate_config(checkpoint_config or saved),
        source_directory=source_directory,
        checkpoint_subdirectory=_find_checkpoint_subdirectory(run_directory)
        if run_directory
        else CHECKPOINT_SUBDIRECTORY,
    )
    return merge_configs(defaults, config), resumption


def _locate_run(path: Path) -> tuple[Path | None, Path | None]:
    """Return the run directory and the checkpoint that `resume=path` names. Either may be None."""
    if not path.exists():
        raise UsageError(f"resume={path} does not exist.")
    if not path.is_dir():
        return _find_run_directory(path.absolute().parent), path
    run_directory = path
    if not _is_run_directory(path) and not (path / CHECKPOINT_SUBDIRECTORY).is_dir():
        run_directory = _find_run_directory(path) or path
    last_path = run_directory / _find_checkpoint_subdirectory(run_directory) / LAST_CHECKPOINT
    if last_path.is_file():
        return run_directory, last_path
    if (run_directory / CONFIG_FILE).is_file():
        return run_directory, None
    raise UsageError(
        f"resume={path} is not a run directory: it has no {CONFIG_FILE} and no checkpoints/{LAST_CHECKPOINT}."
    )


def _find_run_directory(checkpoint_directory: Path) -> Path | None:
    for candidate in (checkpoint_directory, checkpoint_directory.parent):
        if (
            _is_run_directory(candidate)
            and candidate / _find_checkpoint_subdirectory(candidate) == checkpoint_directory
        ):
            return candidate
    return None


def _find_checkpoint_subdirectory(run_directory: Path) -> Path:
    try:
        return find_checkpoint(run_directory).parent.relative_to(run_directory)
    except UsageError:
        return CHECKPOINT_SUBDIRECTORY


def _is_run_directory(directory: Path) -> bool:
    return (directory / SAVED_MARKER).exists() or is_run_config(directory / CONFIG_FILE)


def _check_metrics_file(path: Path, logged_steps: int) -> None:
    rows = read_rows(path)
    last_steps = int(rows[-1]["env_steps"]) if rows else 0
    if last_steps < logged_steps:
        log.warning(f"{path} is truncated: its rows from env_steps={last_steps} to {logged_steps} are missing.")


def _check_run_never_saved(run_directory: Path) -> None:
    """A restart overwrites the run's results, which is correct only if it was killed before its first save."""
    summary_path = run_directory / SUMMARY_FILE
    summary = summary_path.read_bytes() if summary_path.exists() else b""  # it may be corrupt, so it is not parsed
    has_ended_after_steps = re.search(rb'"finished"|"interrupted",\s*"env_steps": [1-9]', summary)
    patterns = [SAVED_MARKER, "checkpoints/step-*.ckpt", "checkpoints/final-*.ckpt", "checkpoints/replay-*.bin"]
    if has_ended_after_steps or any(any(run_directory.glob(pattern)) for pattern in patterns):
        checkpoint_paths = sorted(run_directory.glob("checkpoints/*.ckpt"), key=lambda path: path.stat().st_mtime)
        alternative = (
            f"continue from an earlier one with resume={checkpoint_paths[-1]}"
            if checkpoint_paths
            else "start a new run"
        )
        raise UsageError(f"{run_directory}/checkpoints/{LAST_CHECKPOINT} is missing. Restore it, or {alternative}")
    log.info(f"{run_directory} has no {LAST_CHECKPOINT} yet, so it restarts from step 0.")


def _apply_override(config: Config, key: str, composed: Config) -> Config:
    if key == "logger":
        is_same_class = config["logger"].get("_target_") == composed["logger"].get("_target_")
        logger = merge_configs(config["logger"], composed["logger"]) if is_same_class else composed["logger"]
        return config | {"logger": logger}
    key = _KEY_BY_GROUP.get(key, key)
    if key.partition(".")[0] not in composed:
        raise UsageError(f"{key}= cannot be combined with resume=, which takes single keys only.")
    value: Any = get_value(composed, key)
    if key == "env.id":
        value = resolve_id(str(value))
    if key in ("env.id", "algo._target_", "buffer._target_", "collector._target_"):
        if value != (saved_value := get_value(config, key)):
            raise _create_contradiction_error(Difference(key.removesuffix("._target_"), saved_value, value))
        return config
    if key == "preset" and value == "auto":
        return config
    for name in reversed(key.split(".")):
        value = {name: value}
    return merge_configs(config, value)


def _create_contradiction_error(difference: Difference) -> UsageError:
    key, old_value, new_value = difference
    return UsageError(
        f"{key}={new_value} contradicts the checkpoint, which has {key}={old_value}. "
        "To continue with other settings, start a new run from its weights with init_from=."
    )
