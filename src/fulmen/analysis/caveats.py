"""The notes under a task's scores. Each names the runs or groups that it concerns."""

import re
from collections.abc import Iterator, Sequence

from fulmen.analysis.comparison import Task
from fulmen.analysis.grouping import partition_items, read_parent_settings
from fulmen.analysis.records import STEP_TOLERANCE, Run

_MIN_SEEDS_FOR_INTERVAL = 10
_MAX_NAMES = 5


def list_caveats(task: Task, all_tasks: Sequence[Task]) -> list[str]:
    caveats = [*_find_group_caveats(task, all_tasks), *_find_run_caveats(task)]
    return [f"{text}: {_format_names(names)}" for text, names in caveats if names]


def _find_group_caveats(task: Task, all_tasks: Sequence[Task]) -> Iterator[tuple[str, list[str]]]:
    groups = task.groups
    yield (
        f"Trained for longer, and scored at {task.steps:,} steps, part of the way through any schedule",
        [group.label for group in groups if any(run.budget_steps > task.steps * STEP_TOLERANCE for run in group.runs)],
    )
    has_longer_task = any(
        (other.name, other.is_evaluated) == (task.name, task.is_evaluated) and other.steps > task.steps
        for other in all_tasks
    )
    if has_longer_task:
        yield "Set apart from longer runs, which have no score this early", [group.label for group in groups]
    yield (
        f"With fewer than {_MIN_SEEDS_FOR_INTERVAL} seeds, the interval is too narrow",
        [group.label for group in groups if 1 < len(group.runs) < _MIN_SEEDS_FOR_INTERVAL],
    )
    yield "One seed, so no interval", [group.label for group in groups if len(group.runs) == 1]
    yield (
        "Pooled although the settings of a parent (init_from) cannot be read",
        [
            group.label
            for group in groups
            if len({run.settings.get("init_from", "None") for run in group.runs}) > 1
            and not all(map(read_parent_settings, group.runs))
        ],
    )


def _find_run_caveats(task: Task) -> Iterator[tuple[str, list[str]]]:
    runs, is_scored_by_training_return = task.runs, not (task.is_evaluated or task.metric.column)
    runs_by_caveat = {
        "No evaluation, so scored apart by the training return": runs if is_scored_by_training_return else [],
        "Ended early by stop.eval_return, and credited with the final score from then on": [
            run for run in runs if run.steps != run.budget_steps
        ],
        "Scored through a Gymnasium wrapper whose running statistics were not kept": [
            run for run in runs if _has_normalizing_wrapper(run)
        ],
    }
    if task.is_evaluated:
        common_runs = max(partition_items(runs, _get_evaluation_episodes), key=len)
        runs_by_caveat |= {
            "Evaluation episodes were cut at eval.max_episode_steps": [run for run in runs if _has_cut_episodes(run)],
            "Evaluated on other episodes than the rest (eval.seed, eval.episodes), which adds noise": [
                run for run in runs if run not in common_runs
            ],
        }
    for text, members in runs_by_caveat.items():
        yield text, [str(run.directory) for run in members]


def _has_cut_episodes(run: Run) -> bool:
    """Format 1 has no `eval/cut_fraction`, but a mean length that equals the limit shows the same."""
    if len(cut_fractions := run.get_values("eval/cut_fraction")):
        return bool(cut_fractions.any())
    return run.settings.get("eval.max_episode_steps") in {f"{length:.10g}" for length in run.get_values("eval/length")}


def _has_normalizing_wrapper(run: Run) -> bool:
    wrappers = " ".join(value for key, value in run.settings.items() if key.startswith("env.wrappers"))
    return bool(re.search(r"\bNormalize(Observation|Reward)\b", wrappers))


def _get_evaluation_episodes(run: Run) -> tuple[str | None, ...]:
    return run.settings.get("eval.seed"), run.settings.get("eval.episodes")


def _format_names(names: list[str]) -> str:
    remainder = f"; and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return "; ".join(names[:_MAX_NAMES]) + remainder
