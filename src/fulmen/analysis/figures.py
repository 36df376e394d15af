"""Drawing a report's figure for one task."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fulmen.analysis.comparison import Group, Improvement, Task
from fulmen.analysis.curve import style_axes
from fulmen.analysis.runs import TRAINING_RETURN
from fulmen.analysis.statistics import Estimate
from fulmen.analysis.table import replace_unprintable

# The colour-blind-safe palette of Okabe and Ito, with grey in place of their yellow.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
MAX_GROUPS = len(_COLORS)
_MAX_LEGEND_ENTRIES = 4  # a longer legend would cover the curves, and the score panel names the groups too
_CURVE_PANEL_INCHES = 3.15

type _ColorsByLabel = dict[str, str]


class _IntervalRow(NamedTuple):
    label: str
    estimate: Estimate
    color: str


def draw_task(task: Task) -> Figure:
    """Draw the best groups' curves against steps and time, their scores, and their probabilities of improvement."""
    groups = task.groups[:MAX_GROUPS]
    colors = {group.label: color for group, color in zip(groups, _COLORS, strict=False)}
    improvements = [improvement for improvement in task.improvements if improvement.baseline.label in colors]
    figure = _create_figure(task.name, interval_row_count=max(len(groups), len(improvements), 2))
    step_axes, time_axes, score_axes, improvement_axes = figure.axes

    y_column = task.metric.column or TRAINING_RETURN
    y_label = _shorten_text(task.metric.column or "training return", 40)
    for axes, x_column, x_label in ((step_axes, "env_steps", "env steps"), (time_axes, "elapsed_seconds", "seconds")):
        style_axes(axes, x_label, y_label)
        axes.yaxis.label.set_parse_math(False)
        for group in groups:
            if curve := group.compute_curve(x_column, y_column):
                _draw_band(axes, *curve, colors[group.label])
    if task.has_unequal_budgets:
        step_axes.axvline(task.steps, color="0.6", linestyle=":", linewidth=1)
    if len(groups) <= _MAX_LEGEND_ENTRIES:
        _draw_legend(step_axes, colors)
    _draw_scores(score_axes, task, groups, colors)
    _draw_improvements(improvement_axes, improvements, colors)
    return figure


def _create_figure(title: str, interval_row_count: int) -> Figure:
    """Return a figure of 2x2 axes. The lower row's height depends on `interval_row_count`, and the margins do not."""
    interval_panel_inches = 0.45 * interval_row_count + 0.2
    height = _CURVE_PANEL_INCHES + interval_panel_inches + 2.2
    figure = Figure(figsize=(10, height))
    grid = {"left": 0.075, "right": 0.975, "top": 1 - 0.6 / height, "bottom": 0.75 / height, "wspace": 0.18}
    grid["hspace"] = 2 * 0.85 / (_CURVE_PANEL_INCHES + interval_panel_inches)
    figure.subplots(2, 2, height_ratios=[_CURVE_PANEL_INCHES, interval_panel_inches], gridspec_kw=grid)
    figure.suptitle(_shorten_text(title, 100), x=0.075, y=1 - 0.2 / height, ha="left", weight="bold", parse_math=False)
    return figure


def _draw_band(axes: Axes, x: np.ndarray, estimate: Estimate, color: str) -> None:
    is_single_point = x[0] == x[-1]  # as for a run that is evaluated only at its end
    axes.plot(x, estimate.value, color=color, linewidth=1.6, marker="o" if is_single_point else "")
    if estimate.low is not None:
        axes.fill_between(x, estimate.low, estimate.high, color=color, alpha=0.18, linewidth=0)


def _draw_legend(axes: Axes, colors: _ColorsByLabel) -> None:
    handles = [Line2D([], [], color=color) for color in colors.values()]
    labels = [_shorten_text(label, 40) for label in colors]
    for text in axes.legend(handles, labels, loc="lower right", fontsize=9, frameon=False).get_texts():
        text.set_parse_math(False)


def _draw_scores(axes: Axes, task: Task, groups: Sequence[Group], colors: _ColorsByLabel) -> None:
    rows = [
        _IntervalRow(f"{_shorten_text(group.label, 58)}  (n={len(group.runs)})", group.score, colors[group.label])
        for group in groups
    ]
    heading = f"{_shorten_text(task.score_label, 60)} at {task.steps:,} steps"
    _draw_intervals(axes, rows, f"{heading}\ninterquartile mean, 95% interval, seeds")
    for index, group in enumerate(groups):
        axes.plot(group.scores, np.full(len(group.runs), index + 0.27), "|", color=colors[group.label], markersize=5)


def _draw_improvements(axes: Axes, improvements: Sequence[Improvement], colors: _ColorsByLabel) -> None:
    rows = []
    for group, baseline, probability in improvements:
        label = f"{_shorten_text(group.label, 30)}  over  {_shorten_text(baseline.label, 30)}"
        rows.append(_IntervalRow(label, probability, colors[group.label]))
    _draw_intervals(axes, rows, "probability of improvement, 95% interval")
    axes.set(xlim=(-0.02, 1.02), visible=bool(improvements))
    axes.axvline(0.5, color="0.6", linestyle=":", linewidth=1)


def _draw_intervals(axes: Axes, rows: Sequence[_IntervalRow], x_label: str) -> None:
    for index, (label, (value, low, high), color) in enumerate(rows):
        if low is not None:
            axes.plot([low, high], [index, index], color=color, alpha=0.35, linewidth=8, solid_capstyle="butt")
        axes.plot(value, index, "o", color=color)
        axes.text(0.005, index - 0.2, label, transform=axes.get_yaxis_transform(), fontsize=9, parse_math=False)
    axes.set_xlabel(x_label, parse_math=False)
    axes.set(yticks=[], ylim=(max(len(rows), 1) - 0.45, -0.6))
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.grid(axis="x", color="0.92")
    axes.set_axisbelow(True)


def _shorten_text(text: str, width: int) -> str:
    return replace_unprintable(text if len(text) <= width else text[: width - 1] + "…")
