"""`fulmen report`."""

import argparse

from fulmen.analysis import report
from fulmen.analysis.comparison import Metric, compare_runs
from fulmen.analysis.records import find_runs
from fulmen.errors import UsageError
from fulmen.runtime.outputs import check_writable, explain_write_errors


def main(arguments: argparse.Namespace) -> int:
    runs = find_runs(arguments.directories)
    tasks = compare_runs(runs, Metric(arguments.metric, arguments.lower_is_better))
    for task in tasks:
        print(f"{report.format_task(task, tasks)}\n")
    excluded_table = report.make_excluded_run_table(runs)
    if excluded_table.rows:
        print(f"Left out:\n{excluded_table.format_text()}\n")
    if not tasks:
        raise UsageError("None of these runs has finished with a score, so there is nothing to compare.")
    check_writable(arguments.out, is_directory=True)
    with explain_write_errors(arguments.out):
        page = report.write_report(runs, tasks, arguments.out)
    print(f"Wrote {page}, with figures and tables beside it.")
    return 0
