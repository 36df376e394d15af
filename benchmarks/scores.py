"""Run the score table's tasks, and rewrite the table and its curves. A run that has a result file is not repeated."""

import argparse
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from measure import BENCHMARK_DIRECTORY, run_command
from score_table import get_result_path, write_score_page
from tasks import TASKS

from fulmen.analysis.runs import CONFIG_FILE, METRICS_FILE, SUMMARY_FILE, extract_series, read_rows

FULMEN_COMMAND = [sys.executable, "-m", "fulmen"]
RUNS_DIRECTORY = BENCHMARK_DIRECTORY.parent / "runs" / "scores"


def train_and_score(name: str, seed: int) -> dict[str, object]:
    task, directory = TASKS[name], RUNS_DIRECTORY / name / str(seed)
    arguments = (
        [f"resume={directory}"]
        if (directory / CONFIG_FILE).exists()
        else [*task.make_overrides(seed), f"run_dir={directory}"]
    )
    run_command([*FULMEN_COMMAND, "train", *arguments], OMP_NUM_THREADS="1")
    output = run_command(
        [*FULMEN_COMMAND, "eval", str(directory), f"--episodes={task.episodes}", "--json", "--trust"]
    ).output
    result = {
        "score": round(json.loads(output.splitlines()[-1])["return_mean"], 1),
        "env_steps": json.loads((directory / SUMMARY_FILE).read_text())["env_steps"],
        "curve": compute_training_curve(directory),
        "commit": run_command(["git", "rev-parse", "--short", "HEAD"]).output.strip(),
    }
    shutil.rmtree(directory)
    return result


def compute_training_curve(directory: Path) -> list[tuple[int, float]]:
    """Return the mean training return over each 5% of the run."""
    steps, returns = extract_series(read_rows(directory / METRICS_FILE), "env_steps", "episode/return")
    index_groups = np.array_split(np.arange(len(steps)), min(len(steps), 20))
    return [(int(steps[indices[-1]]), round(float(returns[indices].mean()), 1)) for indices in index_groups]


def train_and_score_peer(python: str, name: str, seed: int) -> dict[str, object]:
    output = run_command(
        [python, "peer_recipes.py", name, str(seed), str(TASKS[name].episodes)], OMP_NUM_THREADS="1"
    ).output
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), metavar="TASK")
    parser.add_argument("--peers", help="the Python of the environment that holds the peers; needed to run them")
    parser.add_argument("--jobs", type=int, default=2, help="concurrent runs, on one core each")
    arguments = parser.parse_args()

    def ensure_result(name: str, seed: int, is_peer: bool) -> None:
        if not (path := get_result_path(name, seed, is_peer)).exists():
            result = train_and_score_peer(arguments.peers, name, seed) if is_peer else train_and_score(name, seed)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(result) + "\n")
            print(f"{name}, {path.stem}: {result['score']}", flush=True)

    runs = [(name, seed, False) for name in arguments.tasks for seed in TASKS[name].seeds]
    runs += [(name, seed, True) for name, seed, _ in runs if TASKS[name].is_compared_with_sb3 and arguments.peers]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(ensure_result, *zip(*runs, strict=True)))
    write_score_page()


if __name__ == "__main__":
    main()
