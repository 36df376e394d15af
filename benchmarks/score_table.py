"""Write the table and the curves of docs/scores.md from the result files."""

import json
import math
import re
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from measure import BENCHMARK_DIRECTORY
from tasks import TASKS

from fulmen.analysis.curve import style_axes

DOCS_DIRECTORY = BENCHMARK_DIRECTORY.parent / "docs"
_HEADER = "| task | steps | median | each seed | threshold | published |\n|---|--:|--:|---|--:|---|\n"


def get_result_path(name: str, seed: int, is_peer: bool = False) -> Path:
    return BENCHMARK_DIRECTORY / "results" / name / (f"sb3-seed-{seed}.json" if is_peer else f"seed-{seed}.json")


def _read_results(name: str, is_peer: bool = False) -> list[dict[str, Any]]:
    paths = [get_result_path(name, seed, is_peer) for seed in TASKS[name].seeds]
    return [json.loads(path.read_text()) for path in paths if path.exists()]


def _format_scores(results: list[dict[str, Any]]) -> str:
    return ", ".join(f"{result['score']:.0f}" for result in results)


def _format_row(name: str) -> str:
    task, results = TASKS[name], _read_results(name)
    if len(results) < len(task.seeds):
        return f"| {task.title} | | not finished | {_format_scores(results)} | | {task.published} |\n"
    median, threshold = statistics.median(result["score"] for result in results), task.threshold
    if peer_results := _read_results(name, is_peer=True):
        threshold = statistics.median(result["score"] for result in peer_results)
    cells = [task.title, f"{max(result['env_steps'] for result in results) / 1000:,.0f}k"]
    cells.append(
        f"**{median:.0f}**" + (" (below the threshold)" if threshold is not None and median < threshold else "")
    )
    cells += [_format_scores(results), "" if threshold is None else f"{threshold:.0f}"]
    cells.append(f"SB3 here: {_format_scores(peer_results)}" if peer_results else task.published)
    return f"| {' | '.join(cells)} |\n"


def _plot_curves(column_count: int = 4) -> Figure:
    row_count = math.ceil(len(TASKS) / column_count)
    figure = Figure(figsize=(3.2 * column_count, 2.2 * row_count), layout="constrained")
    for axes, (name, task) in zip(figure.subplots(row_count, column_count).flat, TASKS.items(), strict=False):
        for result in _read_results(name):
            axes.plot(*zip(*result["curve"], strict=True), color="#0072b2", alpha=0.7, linewidth=1.2)
        if task.threshold is not None:
            axes.axhline(task.threshold, color="#d55e00", linestyle=":", linewidth=1.2)
        style_axes(axes, "", "")
        axes.set_title(task.title, fontsize=9)
        axes.tick_params(labelsize=8)
    figure.supxlabel("env steps")
    figure.supylabel("training return")
    return figure


def write_score_page() -> None:
    page = DOCS_DIRECTORY / "scores.md"
    table = _HEADER + "".join(map(_format_row, TASKS))
    page.write_text(re.sub(r"(?m)^\| task \| steps .*\n(\|.*\n)*", table, page.read_text()))
    (DOCS_DIRECTORY / "images").mkdir(exist_ok=True)
    _plot_curves().savefig(DOCS_DIRECTORY / "images" / "scores.png", dpi=80)
