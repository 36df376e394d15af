"""The result files of a run: its `summary.json` and its `curve.png`."""

import contextlib
import dataclasses
import enum
import importlib.metadata
import json
import platform
from pathlib import Path

from fulmen import __version__
from fulmen.algorithms.base import Algorithm
from fulmen.analysis.runs import METRICS_FILE, SUMMARY_FILE
from fulmen.config.factories import get_env_name
from fulmen.config.tree import Config
from fulmen.data.experience import Experience
from fulmen.errors import UsageError
from fulmen.runtime.files import write_text

_LIBRARIES = ("torch", "pytorch-lightning", "gymnasium", "numpy", "numba", "hydra-core")


class RunStatus(enum.StrEnum):
    FINISHED = "finished"
    INTERRUPTED = "interrupted"
    FAILED = "failed"


@dataclasses.dataclass(frozen=True)
class RunSummary:
    """The fields are the keys of `summary.json`."""

    status: RunStatus
    env_steps: int
    updates: int
    wall_seconds: float
    eval_return_mean: float | None
    eval_return_std: float | None
    eval_episodes: int

    def to_dict(self) -> dict[str, object]:
        return dataclasses.asdict(self) | {"status": self.status.value}


def create_summary(status: RunStatus, algorithm: Algorithm, experience: Experience) -> RunSummary:
    clock, reporter = algorithm.clock, algorithm.reporter
    is_evaluated = reporter.score is not None
    return RunSummary(
        status=status,
        env_steps=clock.env_steps,
        updates=clock.updates,
        wall_seconds=round(clock.elapsed_seconds, 3),
        eval_return_mean=reporter.score,
        eval_return_std=reporter.latest["eval/return_std"] if is_evaluated else None,
        eval_episodes=experience.evaluation.episodes if is_evaluated else 0,
    )


def format_run_title(algorithm: Algorithm, config: Config) -> str:
    return f"{type(algorithm).__name__} on {get_env_name(config['env']['id'])}"


def write_summary(run_directory: Path, summary: RunSummary) -> None:
    versions = {"fulmen": __version__, "python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in _LIBRARIES}
    write_text(run_directory / SUMMARY_FILE, json.dumps(summary.to_dict() | {"versions": versions}, indent=2) + "\n")


def write_results(run_directory: Path, summary: RunSummary, title: str) -> None:
    """Write the summary and the curve. After a failure, such as a full disk, an error here must not hide that one."""
    from fulmen.analysis.curve import draw_curve  # Matplotlib is slow to import, and child ranks never need it

    suppressed_errors = (OSError, UsageError) if summary.status is RunStatus.FAILED else ()
    with contextlib.suppress(*suppressed_errors):
        write_summary(run_directory, summary)
        if (run_directory / METRICS_FILE).exists():
            draw_curve(run_directory, title)
