"""Count the seeds on which each CartPole preset reaches a return of 475, and append every run to a CSV file.

Each rank is a worker process that imports PyTorch once and then runs the `fulmen` command for one seed after another.
Runs that the CSV file already has for this commit are not repeated.
"""

import argparse
import contextlib
import csv
import io
import itertools
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import unittest.mock
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from measure import BENCHMARK_DIRECTORY

from fulmen.cli.launch.imports import import_module_without_gc
from fulmen.cli.main import main as fulmen_main
from fulmen.runtime.processes import call_in_background_after, wait_for_process_exit

RETURN_THRESHOLD = 475
EVAL_EPISODES = 100

COMMANDS = {
    "ppo": "algo=ppo buffer=gae",
    "a2c": "algo=a2c",
    "dqn": "algo=dqn",
    "rainbow": "algo=rainbow",
    "ppo-lstm": "algo=ppo model.memory=lstm",
    "a2c-lstm": "algo=a2c model.memory=lstm",
    "impala": "algo=impala",
    "apex": "algo=apex",
}


class RunResult(NamedTuple):
    commit: str
    overrides: str
    rank_count: int
    seed: int
    final_return: float
    """The mean return of the run's own final evaluation."""
    eval_return: float
    """The mean return of `fulmen eval` over `EVAL_EPISODES` episodes."""


def run_cli(arguments: Sequence[str], environment: dict[str, str]) -> str:
    """Run `fulmen` in this process, and return its standard output."""
    with contextlib.redirect_stdout(io.StringIO()) as output, unittest.mock.patch.dict(os.environ, environment):
        try:
            fulmen_main(arguments)
        except SystemExit as exit:
            if exit.code:
                raise RuntimeError(f"fulmen {' '.join(arguments)} exited with status {exit.code}") from None
    return output.getvalue()


def start_workers(worker_count: int) -> Executor:
    """Return a pool of forked processes, which exit if this process is killed."""
    return ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork"), _exit_with_process, (os.getpid(),))


def _exit_with_process(pid: int) -> None:
    call_in_background_after(lambda: wait_for_process_exit(pid), lambda: os._exit(1))


def make_rank_environments(rank_count: int) -> list[dict[str, str]]:
    """Return the variables that torchrun gives to each rank on one node."""
    if rank_count == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    shared = {"TORCHELASTIC_RUN_ID": "reliability", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port}
    shared |= {"WORLD_SIZE": rank_count, "LOCAL_WORLD_SIZE": rank_count, "GROUP_RANK": 0}
    shared |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environments = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(rank_count)]
    return [{name: str(value) for name, value in environment.items()} for environment in environments]


def train_and_evaluate(workers: Executor, overrides: str, rank_count: int, seed: int) -> tuple[float, float]:
    """Return `final_return` and `eval_return`. Periodic evaluations, which do not affect the weights, are skipped."""
    with tempfile.TemporaryDirectory() as run_directory:
        arguments = ["train", *overrides.split(), "trainer=cpu", f"trainer.devices={rank_count}"]
        arguments += [f"seed={seed}", "eval.every_steps=0", f"run_dir={run_directory}"]
        list(workers.map(run_cli, itertools.repeat(arguments), make_rank_environments(rank_count)))
        summary = json.loads(Path(run_directory, "summary.json").read_text())
        output = workers.submit(run_cli, ["eval", run_directory, f"--episodes={EVAL_EPISODES}", "--json"], {}).result()
    return round(summary["eval_return_mean"], 2), round(json.loads(output.splitlines()[-1])["return_mean"], 2)


def read_results(path: Path) -> list[RunResult]:
    if not path.exists():
        return []
    with path.open(newline="") as file:
        _, *rows = csv.reader(file)
    field_types = RunResult.__annotations__.values()
    return [RunResult(*(convert(cell) for convert, cell in zip(field_types, row, strict=True))) for row in rows]


def append_result(path: Path, result: RunResult) -> None:
    with path.open("a", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        if file.tell() == 0:
            writer.writerow(RunResult._fields)
        writer.writerow(result)


def print_table(results: Sequence[RunResult]) -> None:
    """A seed passes if both of its returns reach `RETURN_THRESHOLD`."""
    print("| overrides | ranks | seeds | passed | failed seeds (return) | commit |\n|---|--:|---|--:|---|---|")
    ordered = sorted(results, key=lambda result: (result.overrides, result.rank_count, result.commit))
    for (commit, overrides, rank_count), group in itertools.groupby(ordered, lambda result: result[:3]):
        returns = {result.seed: min(result.final_return, result.eval_return) for result in group}
        failures = [f"{seed} ({value:.0f})" for seed, value in returns.items() if value < RETURN_THRESHOLD]
        cells = [f"`{overrides}`", str(rank_count), f"{min(returns)}-{max(returns)}"]
        cells += [f"{len(returns) - len(failures)} of {len(returns)}", ", ".join(failures), commit]
        print(f"| {' | '.join(cells)} |")


def get_commit() -> str:
    """Return the abbreviated hash of HEAD, with the suffix `-dirty` if `src` or `conf` differs from it."""
    commit = subprocess.check_output(
        ["git", "rev-parse", "--short", "HEAD"], cwd=BENCHMARK_DIRECTORY, text=True
    ).strip()
    changes = subprocess.check_output(["git", "status", "--porcelain", "src", "conf"], cwd=BENCHMARK_DIRECTORY.parent)
    return f"{commit}-dirty" if changes else commit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=list(COMMANDS), metavar="PRESET", help=", ".join(COMMANDS))
    parser.add_argument("--devices", type=int, nargs="+", default=[1, 2], help="values of trainer.devices")
    parser.add_argument("--first-seed", type=int, default=1001, help="presets are tuned on seeds below 100")
    parser.add_argument("--seed-count", type=int, default=20)
    parser.add_argument("--extra", default="", help="further overrides, such as compile=true")
    parser.add_argument("--output", type=Path, default=BENCHMARK_DIRECTORY / "results" / "reliability.csv")
    arguments = parser.parse_args()

    commit = get_commit()
    completed = {result[:4] for result in read_results(arguments.output)}
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seed_count)
    import_module_without_gc("fulmen.cli.train")
    for preset, rank_count in itertools.product(arguments.presets, arguments.devices):
        overrides = f"{COMMANDS[preset]} {arguments.extra}".strip()
        with start_workers(rank_count) as workers:
            for seed in seeds:
                if (run_key := (commit, overrides, rank_count, seed)) not in completed:
                    result = RunResult(*run_key, *train_and_evaluate(workers, overrides, rank_count, seed))
                    append_result(arguments.output, result)
                    print(*result, file=sys.stderr, flush=True)
    print_table(read_results(arguments.output))


if __name__ == "__main__":
    main()
