"""Whole-process time of each classic-control preset, and of Stable-Baselines3 on the RL Baselines3 Zoo's recipe."""

import argparse
import subprocess
import sys
import tempfile
import time

from measure import BENCHMARK_DIRECTORY, run_command
from tasks import TASKS

_CLASSIC_CONTROL = ("cartpole", "acrobot", "mountaincar", "pendulum")
_TIMED_TASKS = [
    name for name in TASKS if name.endswith(_CLASSIC_CONTROL) and "rainbow" not in name
]  # the Zoo has no Rainbow


def time_peer_recipe(python: str, name: str, timeout_seconds: float) -> float | None:
    start_time = time.perf_counter()
    try:
        subprocess.run(
            [python, "peer_recipes.py", name, "101", "0"],
            cwd=BENCHMARK_DIRECTORY,
            timeout=timeout_seconds,
            check=True,
            stdout=subprocess.DEVNULL,
        )
    except subprocess.TimeoutExpired:
        return None
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=_TIMED_TASKS, metavar="TASK")
    parser.add_argument("--peers", required=True, help="the Python of the environment that holds the peers")
    parser.add_argument("--timeout-factor", type=float, default=2.2, help="the peer's timeout over Fulmen's time")
    arguments = parser.parse_args()
    print("| task | Fulmen, s | SB3, s | share |\n|---|--:|--:|--:|")
    for name in arguments.tasks:
        with tempfile.TemporaryDirectory() as directory:
            command = [
                sys.executable,
                "-m",
                "fulmen",
                "train",
                *TASKS[name].make_overrides(101),
                f"run_dir={directory}/run",
            ]
            seconds = run_command(command, TORCHINDUCTOR_CACHE_DIR=f"{directory}/empty").seconds
        timeout_seconds = arguments.timeout_factor * seconds
        peer_seconds = time_peer_recipe(arguments.peers, name, timeout_seconds)
        if peer_seconds is None:
            cells = f"over {timeout_seconds:.0f} | under {seconds / timeout_seconds:.0%}"
        else:
            cells = f"{peer_seconds:.0f} | {seconds / peer_seconds:.0%}"
        print(f"| {TASKS[name].title} | {seconds:.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
