"""Drawing a run's learning curve, `curve.png`."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from fulmen.analysis.runs import CURVE_FILE, EVALUATION_RETURN, METRICS_FILE, TRAINING_RETURN, extract_series, read_rows
from fulmen.runtime.files import open_atomic


def style_axes(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}" if abs(x) < 1000 else EngFormatter(sep="").format_eng(x))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.92")
    axes.set_axisbelow(True)


def draw_curve(run_directory: Path, title: str) -> None:
    rows = read_rows(run_directory / METRICS_FILE)
    figure = Figure(figsize=(7, 4))
    axes = figure.subplots(gridspec_kw={"left": 0.12, "right": 0.97, "bottom": 0.13, "top": 0.91})
    axes.plot(*extract_series(rows, "env_steps", TRAINING_RETURN), color="#0072b2", label="training")
    steps, scores = extract_series(rows, "env_steps", EVALUATION_RETURN)
    if len(steps):
        axes.plot(steps, scores, "o-", color="#d55e00", markersize=4, label="evaluation")
    style_axes(axes, "env steps", "return")
    axes.set_title(title, parse_math=False)
    axes.legend(frameon=False, loc="lower right")
    with open_atomic(run_directory / CURVE_FILE) as file:
        figure.savefig(file, format="png", dpi=110)
