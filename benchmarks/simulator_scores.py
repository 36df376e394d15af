"""Train PPO's presets on mjlab or gymnax, in that simulator's environment, and append each score to a CSV file.

On mjlab, rsl_rl runs after each seed, with the task's own recipe. A run that has a row is not repeated.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import BENCHMARK_DIRECTORY, run_command

RESULTS_PATH = BENCHMARK_DIRECTORY / "results" / "simulators.csv"
COLUMNS = ("env", "library", "seed", "env_steps", "score", "seconds", "commit")
ENV_IDS = {"mjlab": "mjlab/Mjlab-Cartpole-Balance", "gymnax": "gymnax/Breakout-MinAtar"}
EPISODE_COUNTS = {"mjlab": 20, "gymnax": 200}
RSL_RL_ENV_COUNT = 256
RSL_RL_STEPS = 327_680  # 40 iterations
FULMEN_COMMAND = [sys.executable, "-m", "fulmen"]

type Row = dict[str, object]


def run_fulmen(simulator: str, seed: int) -> Row:
    """`seconds` is the whole training process, which evaluates no more than rsl_rl's does."""
    with tempfile.TemporaryDirectory() as directory:
        overrides = ["algo=ppo", f"env={ENV_IDS[simulator]}", f"seed={seed}", "trainer=cpu", "eval.episodes=0"]
        overrides.append(f"eval.num_envs={EPISODE_COUNTS[simulator]}")  # for `fulmen eval`
        training = run_command([*FULMEN_COMMAND, "train", *overrides, f"run_dir={directory}"], OMP_NUM_THREADS="1")
        env_steps = json.loads(Path(directory, "summary.json").read_text())["env_steps"]
        arguments = [directory, f"--episodes={EPISODE_COUNTS[simulator]}", "--json"]
        output = run_command([*FULMEN_COMMAND, "eval", *arguments], OMP_NUM_THREADS="1").output
    return {"env_steps": env_steps, "score": read_json_line(output)["return_mean"], "seconds": training.seconds}


def run_rsl_rl(simulator: str, seed: int) -> Row:
    task = ENV_IDS[simulator].removeprefix("mjlab/")
    command = [sys.executable, "simulator_rsl_rl.py", task, f"--seed={seed}"]
    command += [f"--num-envs={RSL_RL_ENV_COUNT}", f"--total-steps={RSL_RL_STEPS}"]
    output = run_command([*command, f"--episodes={EPISODE_COUNTS[simulator]}"], OMP_NUM_THREADS="1").output
    return {"env_steps": RSL_RL_STEPS, **read_json_line(output)}


def read_json_line(output: str) -> dict[str, float]:
    return json.loads(next(line for line in reversed(output.splitlines()) if line.startswith("{")))


def read_rows() -> list[dict[str, str]]:
    return list(csv.DictReader(RESULTS_PATH.read_text().splitlines())) if RESULTS_PATH.exists() else []


def append_row(row: Row) -> None:
    is_new_file = not RESULTS_PATH.exists()
    with RESULTS_PATH.open("a", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        if is_new_file:
            writer.writeheader()
        writer.writerow({key: round(value, 2) if isinstance(value, float) else value for key, value in row.items()})


def main() -> None:
    runners = {"fulmen": run_fulmen, "rsl_rl": run_rsl_rl}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("simulator", choices=ENV_IDS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[301, 302, 303])
    parser.add_argument("--libraries", choices=runners, nargs="+", default=list(runners))
    arguments = parser.parse_args()
    env_id = ENV_IDS[arguments.simulator]
    libraries = [name for name in arguments.libraries if name == "fulmen" or arguments.simulator == "mjlab"]
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=BENCHMARK_DIRECTORY, text=True)
    for seed in arguments.seeds:
        for library in libraries:
            key = {"env": env_id, "library": library, "seed": str(seed)}
            if not any(key.items() <= row.items() for row in read_rows()):
                append_row({**key, **runners[library](arguments.simulator, seed), "commit": commit.strip()})
    for row in read_rows():
        print(*row.values(), sep="\t")


if __name__ == "__main__":
    main()
