"""Scoring each task's groups at equal env steps, and comparing them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fulmen.analysis import statistics
from fulmen.analysis.grouping import split_groups, split_tasks
from fulmen.analysis.records import STEP_TOLERANCE, Run, select_score_column
from fulmen.analysis.runs import extract_series
from fulmen.analysis.statistics import Estimate

_MAX_GROUPS_FOR_ALL_PAIRS = 4
_CURVE_BIN_COUNT = 40
_SAMPLES_PER_BIN = 25

type _RunsByLabel = dict[str, list[Run]]


class Group(NamedTuple):
    label: str
    runs: list[Run]
    score: Estimate
    """At the task's `steps`."""

    @property
    def scores(self) -> np.ndarray:
        return np.array([run.score for run in self.runs])

    @property
    def final_steps(self) -> int:
        return round(np.mean([run.budget_steps for run in self.runs]))

    @property
    def final_score(self) -> float:
        scores = np.array([run.compute_score(run.budget_steps) for run in self.runs])
        return float(statistics.compute_interquartile_mean(scores))

    def compute_curve(self, x_column: str, y_column: str) -> tuple[np.ndarray, Estimate] | None:
        """Return `y_column` averaged within equal bins of `x_column`, up to the end of the shortest run."""
        series = [extract_series(run.rows, x_column, y_column) for run in self.runs]
        if not all(len(x) for x, _ in series):
            return None
        start, end = min(x[0] for x, _ in series), min(x[-1] for x, _ in series)
        grid = np.linspace(start, end, _CURVE_BIN_COUNT * _SAMPLES_PER_BIN).reshape(_CURVE_BIN_COUNT, -1)
        bin_means = np.stack([np.interp(grid, x, y).mean(1) for x, y in series], axis=1)
        return grid.mean(1), statistics.bootstrap_estimate(statistics.compute_interquartile_mean, bin_means)


class Improvement(NamedTuple):
    group: Group
    baseline: Group
    probability: Estimate
    """That a run of `group` has a better score than a run of `baseline`."""


class Metric(NamedTuple):
    """What runs are ranked by: a column of `metrics.csv`, or with None their return."""

    column: str | None = None
    is_lower_better: bool = False


DEFAULT_METRIC = Metric()


class Task(NamedTuple):
    """Groups of runs whose scores are comparable."""

    name: str
    metric: Metric
    steps: int
    """The env steps at which all groups are scored: the smallest budget of any run."""
    groups: list[Group]
    """Best first."""
    improvements: list[Improvement]

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs]

    @property
    def is_evaluated(self) -> bool:
        return self.groups[0].runs[0].is_evaluated

    @property
    def has_unequal_budgets(self) -> bool:
        return any(run.budget_steps > self.steps * STEP_TOLERANCE for run in self.runs)

    @property
    def score_label(self) -> str:
        if not self.is_evaluated:
            label = f"{self.metric.column or 'training return'}, last tenth"
        else:
            label = ("" if self.has_unequal_budgets else "final ") + (self.metric.column or "evaluation return")
        return f"{label} (lower is better)" if self.metric.is_lower_better else label


def compare_runs(runs: list[Run], metric: Metric = DEFAULT_METRIC) -> list[Task]:
    """Return the tasks that `runs` form. This also sets each run's `task`, `group` and `score`, or its `problem`."""
    if metric.column is not None:
        select_score_column(runs, metric.column)
    for run in runs:
        if not run.problem and run.compute_score(run.budget_steps) is None:
            run.problem = "no episode ended"
    tasks = []
    for name, task_runs in split_tasks([run for run in runs if not run.problem]):
        groups = {}
        for label, members in split_groups(task_runs):
            for run in members:
                run.task, run.group = name, label
            groups[label] = _drop_duplicates(members)
        tasks += [_score_task(name, metric, comparable_groups) for comparable_groups in _split_by_budget(groups)]
    return sorted(tasks, key=lambda task: task.name)


def _drop_duplicates(runs: list[Run]) -> list[Run]:
    originals: dict[tuple[str | None, str], Run] = {}
    for run in runs:
        key = run.settings.get("seed"), run.settings.get("init_from", "None")
        if (original := originals.setdefault(key, run)) is not run:
            run.problem = f"duplicate of {original.directory}"
    return list(originals.values())


def _get_common_steps(groups: _RunsByLabel) -> int:
    return min(run.budget_steps for runs in groups.values() for run in runs)


def _split_by_budget(groups: _RunsByLabel) -> Iterator[_RunsByLabel]:
    """Yield sets of groups whose runs all have a score at their common steps, the largest budgets first.

    Runs that end before a longer run's first score start a new set, even within a group.
    """
    labelled_runs = [(label, run) for label, runs in groups.items() for run in runs]
    comparable_runs: list[list[Run]] = []
    for _, run in sorted(labelled_runs, key=lambda item: -item[1].budget_steps):
        if comparable_runs and _have_scores(comparable_runs[-1], run.budget_steps):
            comparable_runs[-1].append(run)
        else:
            comparable_runs.append([run])
    for members in map(set, comparable_runs):
        subsets = {label: [run for run in runs if run in members] for label, runs in groups.items()}
        yield {label: runs for label, runs in subsets.items() if runs}


def _have_scores(runs: list[Run], steps: int) -> bool:
    """`runs` are in descending order of budget, and all have a score at the last one's."""
    return runs[-1].budget_steps == steps or all(run.compute_score(steps) is not None for run in runs)


def _score_task(name: str, metric: Metric, runs_by_label: _RunsByLabel) -> Task:
    steps, groups = _get_common_steps(runs_by_label), []
    for label, runs in runs_by_label.items():
        for run in runs:
            run.score = run.compute_score(steps)
        scores = np.array([run.score for run in runs])
        groups.append(Group(label, runs, statistics.bootstrap_estimate(statistics.compute_interquartile_mean, scores)))
    sign = -1 if metric.is_lower_better else 1
    groups.sort(key=lambda group: -sign * group.score.value)

    if len(groups) <= _MAX_GROUPS_FOR_ALL_PAIRS:
        pairs = list(itertools.combinations(groups, 2))
    else:
        pairs = [(groups[0], baseline) for baseline in groups[1:]]
    improvements = []
    for group, baseline in pairs:
        samples = sign * group.scores, sign * baseline.scores
        probability = statistics.bootstrap_estimate(statistics.compute_improvement_probability, *samples)
        improvements.append(Improvement(group, baseline, probability))
    return Task(name, metric, steps, groups, improvements)
