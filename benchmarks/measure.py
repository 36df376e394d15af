"""Timing a whole process, and reading the steady-state rate from a Fulmen run."""

import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
FIXED_OVERRIDES = "preset=none eval.episodes=0 model.normalize_obs=false algo.normalize_rewards=false"
"""The peers neither evaluate nor normalise."""


class Timing(NamedTuple):
    steps_per_second: float
    overhead_seconds: float
    """The process's time beyond its steps at the steady rate: imports, set-up, compilation and exit."""
    peak_megabytes: float


class CommandResult(NamedTuple):
    output: str
    seconds: float
    peak_megabytes: float


def run_command(command: list[str], **environment: str) -> CommandResult:
    """Run `command` in the benchmark directory, and exit if it fails."""
    start_time = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, cwd=BENCHMARK_DIRECTORY, env=os.environ | environment
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        text = output.read()
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{text}")
    return CommandResult(text, time.perf_counter() - start_time, usage.ru_maxrss / 1024)


def run_fulmen(overrides: str, run_directory: str, **environment: str) -> CommandResult:
    fixed_overrides = [*FIXED_OVERRIDES.split(), "trainer=cpu", f"run_dir={run_directory}"]
    return run_command([sys.executable, "-m", "fulmen", "train", *fixed_overrides, *overrides.split()], **environment)


def time_fulmen(overrides: str, warmup_steps: int = 0, **environment: str) -> Timing:
    """Time `fulmen train` with its default logging and checkpoints. The rate excludes the first 20% of the steps."""
    with tempfile.TemporaryDirectory() as directory:
        _, seconds, megabytes = run_fulmen(overrides, directory, **environment)
        with Path(directory, "metrics.csv").open() as file:
            rows = [(int(row["env_steps"]), float(row["elapsed_seconds"])) for row in csv.DictReader(file)]
    last_steps, last_time = rows[-1]
    first_steps, first_time = next(row for row in rows if row[0] >= warmup_steps + 0.2 * (last_steps - warmup_steps))
    rate = (last_steps - first_steps) / (last_time - first_time)
    return Timing(rate, seconds - (last_steps - warmup_steps) / rate, megabytes)


def time_peer_workload(python: str, peer: str, workload: str, threads: int) -> tuple[float, float, float]:
    """Return a peer's steps per second, its total seconds, and its peak memory in MB."""
    output, seconds, megabytes = run_command([python, "peer.py", peer, workload, str(threads)])
    return float(output.split()[-1]), seconds, megabytes
