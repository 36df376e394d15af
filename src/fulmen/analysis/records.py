"""Finding run directories and reading what a report needs from them, as data: nothing is imported or interpolated."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fulmen.analysis.runs import (
    CONFIG_FILE,
    EVALUATION_RETURN,
    METRICS_FILE,
    SUMMARY_FILE,
    TRAINING_RETURN,
    extract_series,
    read_rows,
)
from fulmen.errors import UsageError, format_name_suggestion
from fulmen.runtime.migrations import migrate_config

type Settings = dict[str, str]
"""A config as text, by dotted key."""

READ_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, yaml.YAMLError)
# Runs end and evaluate at multiples of their rollout size, so step counts within this ratio count as equal.
STEP_TOLERANCE = 1.05


@dataclasses.dataclass(eq=False)
class Run:
    """One run directory. `problem` is the reason for leaving it out. `compare_runs` fills in the fields after it."""

    directory: Path
    settings: Settings = dataclasses.field(default_factory=dict)
    rows: list[dict[str, str]] = dataclasses.field(default_factory=list)
    steps: int | None = None
    budget_steps: int = 0
    """`steps`, or `total_steps` if `stop.eval_return` ended the run: its final policy is the result of that budget."""
    score_column: str = TRAINING_RETURN
    final_evaluation: float | None = None
    """The last value of `score_column`, if evaluations log that column."""
    problem: str = ""
    task: str = ""
    group: str = ""
    score: float | None = None

    @property
    def is_evaluated(self) -> bool:
        """Whether the score comes from evaluations."""
        return self.final_evaluation is not None

    def get_values(self, column: str) -> np.ndarray:
        return extract_series(self.rows, "env_steps", column)[1]

    def compute_score(self, steps: int) -> float | None:
        """Return the score after `steps`, which is at most `budget_steps`, or None if there was none that early.

        An evaluation metric is interpolated linearly. Any other is averaged over the last tenth of `steps`.
        """
        assert self.steps is not None
        logged_steps, values = extract_series(self.rows, "env_steps", self.score_column)
        if self.final_evaluation is None:
            is_reached = logged_steps <= steps * STEP_TOLERANCE
            logged_steps, values = logged_steps[is_reached], values[is_reached]
            return float(values[logged_steps >= 0.9 * logged_steps.max()].mean()) if len(values) else None
        if self.steps <= steps * STEP_TOLERANCE:
            return self.final_evaluation
        evaluations = dict(zip(logged_steps, values, strict=True)) | {self.steps: self.final_evaluation}
        nearest_steps = min(evaluations, key=lambda evaluated_steps: abs(evaluated_steps - steps))
        if steps / STEP_TOLERANCE <= nearest_steps <= steps * STEP_TOLERANCE:
            return float(evaluations[nearest_steps])
        if steps < min(evaluations):
            return None
        return float(np.interp(steps, *np.array(sorted(evaluations.items())).T))


def find_runs(directories: Iterable[Path]) -> list[Run]:
    paths_by_target: dict[Path, Path] = {}
    for directory in directories:
        if not directory.is_dir():
            raise UsageError(f"{directory} is not a directory.")
        paths = list(_find_run_directories(directory, set()))
        if not paths:
            raise UsageError(f"There are no runs in {directory}.")
        for path in sorted(paths, key=lambda path: (str(path.parent), len(path.name), path.name)):
            paths_by_target.setdefault(path.resolve(), path)
    return [_read_run(directory) for directory in paths_by_target.values()]


def select_score_column(runs: list[Run], column: str) -> None:
    """Score the finished `runs` by `column` in place of their return. A run without finite values in it is left out."""
    finished_runs = [run for run in runs if not run.problem]
    logged_columns = {name for run in finished_runs for row in run.rows for name, cell in row.items() if cell}
    if finished_runs and column not in logged_columns:
        message = f"--metric {column} is not a column that these runs logged."
        hint = format_name_suggestion(column, logged_columns) or "The first line of a run's metrics.csv lists them."
        if suffix_matches := sorted(name for name in logged_columns if name.endswith(f"/{column}")):
            hint = f"Did you mean {' or '.join(suffix_matches)}?"
        elif "/info/" in column:
            hint += f" Training logs an info key only with env.log_info=[{column.partition('/info/')[2]}]."
        raise UsageError(f"{message} {hint}")
    for run in finished_runs:
        values = run.get_values(column)
        if not len(values):
            run.problem = f"did not log {column}"
        elif not np.isfinite(values).all():
            run.problem = f"{column} is not finite"
        elif column != run.score_column:
            run.score_column = column
            run.final_evaluation = float(values[-1]) if column.startswith("eval/") else None


def _find_run_directories(directory: Path, visited: set[Path]) -> Iterator[Path]:
    """Follow symbolic links, and do not descend into a run. A directory that cannot be listed counts as a run."""
    if directory.resolve() in visited:
        return
    visited.add(directory.resolve())
    try:
        # A sweep's job that was refused leaves an empty directory.
        is_job = directory.name.isdigit() and (directory.parent / "multirun.yaml").exists()
        is_run = is_job or (directory / CONFIG_FILE).exists() or (directory / METRICS_FILE).exists()
        children = [] if is_run else [child for child in sorted(directory.iterdir()) if child.is_dir()]
    except OSError:
        is_run, children = True, []
    if is_run:
        yield directory
    for child in children:
        yield from _find_run_directories(child, visited)


def _read_run(directory: Path) -> Run:
    run = Run(directory)
    try:
        file_names = {path.name for path in directory.iterdir()}
        if CONFIG_FILE not in file_names:
            return Run(directory, problem="never started")
        run.settings = read_settings(directory)
        summary = (
            json.loads((directory / SUMMARY_FILE).read_bytes())
            if SUMMARY_FILE in file_names
            else {"status": "unfinished"}
        )
        if summary["status"] == "finished":
            _read_results(run, summary)
        else:
            run.problem = str(summary["status"]) or "unreadable"
    except (*READ_ERRORS, OverflowError):
        run.problem = "unreadable"
    return run


def _read_results(run: Run, summary: dict[str, Any]) -> None:
    run.rows = read_rows(run.directory / METRICS_FILE)
    run.steps = run.budget_steps = int(summary.get("env_steps") or run.rows[-1]["env_steps"])
    if (score := summary.get("eval_return_mean")) is not None:
        run.score_column, run.final_evaluation = EVALUATION_RETURN, float(score)
        threshold = run.settings.get("stop.eval_return", "None")
        if threshold != "None" and run.final_evaluation >= float(threshold):
            run.budget_steps = max(run.steps, int(float(run.settings["total_steps"])))
    columns = ("elapsed_seconds", TRAINING_RETURN, EVALUATION_RETURN, "eval/length", "eval/cut_fraction")
    values = np.concatenate([[run.final_evaluation or 0], *map(run.get_values, columns)])
    extract_series(run.rows, "elapsed_seconds", TRAINING_RETURN)  # raises if the figure could not read it
    if not np.isfinite(values).all() or "env.id" not in run.settings:
        raise ValueError(f"{run.directory} has a value that is not finite, or no env.id")


def read_settings(directory: Path) -> Settings:
    """Read a run's config, with the settings that its release predates. It raises one of `READ_ERRORS`."""
    config = yaml.load((directory / CONFIG_FILE).read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    sections: dict[str, Any] = {name: {} for name in ("algo", "buffer", "env", "eval", "model")}
    return dict(_flatten_config(migrate_config(sections | config)))


def _flatten_config(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten_config(value, f"{prefix}{key}.")
        elif key == "_target_":
            name = value.rpartition(".")[2]
            yield prefix.rstrip("."), name.removesuffix("Buffer").lower() if value.startswith("fulmen.") else name
        else:
            yield f"{prefix}{key}", f"{value:.10g}" if isinstance(value, float) else str(value)
