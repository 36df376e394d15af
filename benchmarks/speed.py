"""Compare Fulmen with its peers, in env steps per second. The machine must be otherwise idle."""

import argparse
import os
import statistics
import sys
import tempfile

from measure import Timing, run_command, time_fulmen, time_peer_workload
from workloads import WORKLOADS

_HEADER = (
    "| workload | Fulmen | SB3 | ratio | SBX | ratio | limit, share | start-up: cold, warm, SB3 | MB: Fulmen, SB3 |"
)


def time_peer(python: str, peer: str, name: str, threads: int) -> Timing:
    workload = WORKLOADS[name]
    rate, seconds, megabytes = time_peer_workload(python, peer, name, threads)
    return Timing(rate, seconds - (workload.peer_steps - workload.settings.warmup_steps) / rate, megabytes)


def compute_median_rate(timings: list[Timing]) -> float:
    return statistics.median(timing.steps_per_second for timing in timings)


def format_ratios(timings: list[Timing], peer_timings: list[Timing]) -> str:
    """Return the median and the range of the pairs' ratios."""
    pairs = zip(timings, peer_timings, strict=True)
    ratios = [timing.steps_per_second / peer_timing.steps_per_second for timing, peer_timing in pairs]
    return f"**{statistics.median(ratios):.1f}x** ({min(ratios):.1f}-{max(ratios):.1f})"


def compare_runs(name: str, python: str, pair_count: int, extra_overrides: str) -> str:
    workload = WORKLOADS[name]
    sb3_timings_by_threads = {count: time_peer(python, "sb3", name, count) for count in {1, os.cpu_count() or 1}}
    threads = max(sb3_timings_by_threads, key=lambda count: sb3_timings_by_threads[count].steps_per_second)

    fulmen_timings: list[Timing] = []
    peer_timings: dict[str, list[Timing]] = {peer: [] for peer in workload.peers}
    with tempfile.TemporaryDirectory() as cache:  # empty at first, so the first run compiles
        for pair_index in range(pair_count):
            command = f"{workload.command} {extra_overrides}"
            fulmen_timings.append(time_fulmen(command, workload.settings.warmup_steps, TORCHINDUCTOR_CACHE_DIR=cache))
            for peer, timings in peer_timings.items():
                timings.append(
                    sb3_timings_by_threads[threads]
                    if (peer, pair_index) == ("sb3", 0)
                    else time_peer(python, peer, name, threads)
                )

    cells = [name, f"{compute_median_rate(fulmen_timings):,.0f}"]
    for peer in ("sb3", "sbx"):
        if peer not in peer_timings:
            cells += ["", ""]
            continue
        cells.append(f"{compute_median_rate(peer_timings[peer]):,.0f}")
        cells.append(format_ratios(fulmen_timings, peer_timings[peer]))
    limit, sb3 = float(run_command([sys.executable, "limits.py", name]).output.split()[-1]), peer_timings["sb3"][-1]
    cells.append(f"{limit:,.0f}, {compute_median_rate(fulmen_timings) / limit:.0%}")
    cells.append(", ".join(f"{timing.overhead_seconds:.0f}" for timing in (fulmen_timings[0], fulmen_timings[-1], sb3)))
    cells.append(f"{fulmen_timings[-1].peak_megabytes:.0f}, {sb3.peak_megabytes:.0f}")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), metavar="WORKLOAD")
    parser.add_argument("--peers", required=True, help="the Python of the environment that holds the peers")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--extra", default="", help="further overrides for Fulmen, such as compile=false")
    arguments = parser.parse_args()
    print(f"{_HEADER}\n|---{'|--:' * 8}|")
    for name in arguments.workloads:
        print(compare_runs(name, arguments.peers, arguments.pairs, arguments.extra), flush=True)


if __name__ == "__main__":
    main()
