"""Writing a report: one self-contained page, its figures as PNG and PDF, and its tables as CSV."""

import base64
import html
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import matplotlib

from fulmen.analysis.caveats import list_caveats
from fulmen.analysis.comparison import Task
from fulmen.analysis.figures import MAX_GROUPS, draw_task
from fulmen.analysis.records import Run
from fulmen.analysis.table import Table, replace_unprintable
from fulmen.runtime.files import open_atomic, write_text

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; max-width: 1000px; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 2em } img { width: 100% } p { color: #555 }
table { border-collapse: collapse; width: 100%; margin: 1em 0 }
th, td { padding: .35em .7em; text-align: left; border-bottom: 1px solid #e4e4e4; overflow-wrap: anywhere }
th { border-bottom: 2px solid #bbb }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }
"""
_METHOD = (
    "Curves and scores are interquartile means over seeds, with 95% percentile-bootstrap intervals (Agarwal et al. "
    "2021)."
)
_SCORE_COLUMNS = ("group", "seeds", "iqm", "low", "high", "mean", "steps", "final_steps", "final_iqm")
_IMPROVEMENT_COLUMNS = ("group", "over", "probability", "low", "high", "steps")


def make_score_table(task: Task, *, all_columns: bool = False) -> Table:
    """Unless `all_columns` is set, the final steps and scores appear only where they differ from those compared."""
    rows = [
        (
            group.label,
            len(group.runs),
            *_convert_to_floats([*group.score, group.scores.mean()]),
            task.steps,
            group.final_steps,
            group.final_score,
        )
        for group in task.groups
    ]
    column_count = None if all_columns or task.has_unequal_budgets else _SCORE_COLUMNS.index("final_steps")
    return Table(_SCORE_COLUMNS[:column_count], [row[:column_count] for row in rows])


def make_improvement_table(task: Task) -> Table:
    rows = [
        (group.label, baseline.label, *_convert_to_floats(probability), task.steps)
        for group, baseline, probability in task.improvements
    ]
    return Table(_IMPROVEMENT_COLUMNS, rows)


def make_excluded_run_table(runs: Sequence[Run]) -> Table:
    return Table(("run", "why"), [(str(run.directory), run.problem) for run in runs if run.problem])


def format_task(task: Task, all_tasks: Sequence[Task]) -> str:
    """Return a task's heading, tables and caveats for a terminal."""
    heading = replace_unprintable(f"{task.name}: {task.score_label}")
    blocks = [f"{heading}\n{make_score_table(task).format_text()}"]
    if task.improvements:
        blocks.append(make_improvement_table(task).format_text())
    if caveats := list_caveats(task, all_tasks):
        blocks.append("\n".join(f"  {replace_unprintable(caveat)}" for caveat in caveats))
    return "\n\n".join(blocks)


def _convert_to_floats(numbers: Sequence[float | None]) -> list[float | None]:
    return [None if number is None else float(number) for number in numbers]


def write_report(runs: Sequence[Run], tasks: Sequence[Task], output_directory: Path) -> Path:
    """Write all files of the report, and return the path of `report.html`."""
    excluded_table = make_excluded_run_table(runs)
    body = ["<h1>Fulmen report</h1>", f"<p>{len(runs) - len(excluded_table.rows)} of {len(runs)} runs. {_METHOD}</p>"]
    if excluded_table.rows:
        body += ["<h2>Runs left out</h2>", excluded_table.format_html()]
    file_stems: list[str] = []
    for task in tasks:
        file_stem = re.sub(r"[^\w.-]+", "_", task.name)[:60].lstrip(".-") or "task"
        while file_stem.lower() in map(str.lower, file_stems):
            file_stem = f"{file_stem}_{len(file_stems)}"
        file_stems.append(file_stem)
        body += _write_task_section(task, list_caveats(task, tasks), output_directory, file_stem)
    _write_tables(runs, tasks, output_directory)

    head = f'<meta charset=utf-8><meta name=viewport content="width=device-width"><style>{_STYLE}</style>'
    page = output_directory / "report.html"
    write_text(page, "\n".join(["<!doctype html><html lang=en><title>Fulmen report</title>", head, *body, "</html>\n"]))
    return page


def _write_tables(runs: Sequence[Run], tasks: Sequence[Task], directory: Path) -> None:
    for name, columns, tables in (
        ("scores", _SCORE_COLUMNS, [make_score_table(task, all_columns=True) for task in tasks]),
        ("improvement", _IMPROVEMENT_COLUMNS, [make_improvement_table(task) for task in tasks]),
    ):
        rows = [
            (task.name, task.score_label, *row) for task, table in zip(tasks, tables, strict=True) for row in table.rows
        ]
        Table(("env", "metric", *columns), rows).write_csv(directory / f"{name}.csv")
    run_rows = [
        (str(run.directory), run.task, run.group, run.settings.get("seed"), run.score, run.problem, run.steps)
        for run in runs
    ]
    run_columns = ("run", "env", "group", "seed", "score", "left_out", "final_steps")
    Table(run_columns, run_rows).write_csv(directory / "runs.csv")


def _write_task_section(task: Task, caveats: list[str], output_directory: Path, file_stem: str) -> list[str]:
    """Write the figure of `task` as PNG and PDF, and return its section of the page as lines of HTML."""
    figure = draw_task(task)
    # Publishers refuse the default font type, 3.
    with matplotlib.rc_context({"pdf.fonttype": 42}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the tables have the full names
        for file_format in ("png", "pdf"):
            with open_atomic(output_directory / f"{file_stem}.{file_format}") as file:
                figure.savefig(file, format=file_format, dpi=130)
    encoded_png = base64.b64encode((output_directory / f"{file_stem}.png").read_bytes()).decode()
    name, score_label = _escape_html(task.name), _escape_html(task.score_label)
    figure_note = f" The figure shows the best {MAX_GROUPS} groups." if len(task.groups) > MAX_GROUPS else ""
    return [
        f"<h2>{name}</h2><p>The score is the {score_label}, at {task.steps:,} env steps.{figure_note}</p>",
        make_score_table(task).format_html(),
        *(f"<p>{_escape_html(caveat)}</p>" for caveat in caveats),
        f'<img alt="Learning curves and scores on {name}" src="data:image/png;base64,{encoded_png}">',
        make_improvement_table(task).format_html() if task.improvements else "",
    ]


def _escape_html(text: str) -> str:
    return html.escape(replace_unprintable(text))
