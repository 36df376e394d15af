"""Compare the automatic thread count with `threads=1`, while as many jobs run as there are cores."""

import argparse
import os
import statistics
from concurrent.futures import ThreadPoolExecutor

from measure import time_fulmen
from workloads import WORKLOADS

WORKLOAD = WORKLOADS["sac_pendulum"]


def measure_mean_rate(overrides: str) -> float:
    """Return the mean steps per second of one concurrent job per core."""
    job_count, command = len(os.sched_getaffinity(0)), f"{WORKLOAD.command} {overrides}"
    with ThreadPoolExecutor(job_count) as executor:
        jobs = [executor.submit(time_fulmen, command, WORKLOAD.settings.warmup_steps) for _ in range(job_count)]
    return statistics.mean(job.result().steps_per_second for job in jobs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", nargs="+", default=["false", "true"], help="values of the key `compile`")
    arguments = parser.parse_args()

    print("| compile | slowdown, median | slowdown, each round |\n|---|--:|---|")
    for value in arguments.compile:
        slowdowns = [
            measure_mean_rate(f"compile={value} threads=1") / measure_mean_rate(f"compile={value}")
            for _ in range(arguments.rounds)
        ]
        each_round = ", ".join(f"{slowdown:.2f}" for slowdown in slowdowns)
        print(f"| {value} | {statistics.median(slowdowns):.2f} | {each_round} |", flush=True)


if __name__ == "__main__":
    main()
