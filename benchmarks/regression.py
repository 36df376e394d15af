"""Time the workloads of this checkout beside those of another checkout. Run nothing else meanwhile.

Each side uses its own Python, `workloads.py` and `measure.py`. Each round times one pair per workload, and
the rounds alternate which side runs first. Compilation precedes the steady state, so it affects only the start-up.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from measure import BENCHMARK_DIRECTORY, Timing
from workloads import WORKLOADS

_TIMING_SCRIPT = """
import sys
from measure import time_fulmen
from workloads import WORKLOADS

workload = WORKLOADS[sys.argv[1]]
print(*time_fulmen(workload.command, workload.settings.warmup_steps))
"""


class Checkout(NamedTuple):
    directory: Path
    python: Path

    def time_workload(self, name: str) -> Timing:
        command = [str(self.python), "-c", _TIMING_SCRIPT, name]
        output = subprocess.check_output(command, cwd=self.directory / "benchmarks", text=True)
        return Timing(*map(float, output.split()))


def time_pair(name: str, current: Checkout, baseline: Checkout, round_index: int) -> tuple[Timing, Timing]:
    """Return the timings of `current` and `baseline`."""
    if round_index % 2:
        baseline_timing, current_timing = baseline.time_workload(name), current.time_workload(name)
    else:
        current_timing, baseline_timing = current.time_workload(name), baseline.time_workload(name)
    rates = f"{current_timing.steps_per_second:,.0f} against {baseline_timing.steps_per_second:,.0f} steps/s"
    print(f"{name}, round {round_index + 1}: {rates}", file=sys.stderr, flush=True)
    return current_timing, baseline_timing


def format_row(name: str, pairs: list[tuple[Timing, Timing]]) -> str:
    """Rates and ratios are medians. Start-up is the minimum, which excludes a run with a cold compiler cache."""
    ratios = [current.steps_per_second / baseline.steps_per_second for current, baseline in pairs]
    sides = list(zip(*pairs, strict=True))
    cells = [name, str(len(pairs))]
    cells += [f"{statistics.median(timing.steps_per_second for timing in side):,.0f}" for side in sides]
    cells.append(f"**{statistics.median(ratios):.3f}** ({min(ratios):.3f}-{max(ratios):.3f})")
    cells += [f"{min(timing.overhead_seconds for timing in side):.1f}" for side in sides]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path, help="the other checkout")
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), metavar="WORKLOAD")
    parser.add_argument("--python", type=Path, help="the other checkout's Python; by default its .venv/bin/python")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=12, help="after round 1, skip pairs that would end later")
    arguments = parser.parse_args()

    current = Checkout(BENCHMARK_DIRECTORY.parent, Path(sys.executable))
    baseline = Checkout(arguments.baseline, (arguments.python or arguments.baseline / ".venv/bin/python").absolute())
    deadline = time.monotonic() + 60 * arguments.minutes
    pairs: dict[str, list[tuple[Timing, Timing]]] = {name: [] for name in arguments.workloads}
    last_duration: dict[str, float] = {}
    for round_index in range(arguments.rounds):
        for name in arguments.workloads:
            start_time = time.monotonic()
            if round_index == 0 or start_time + last_duration[name] <= deadline:
                pairs[name].append(time_pair(name, current, baseline, round_index))
                last_duration[name] = time.monotonic() - start_time

    print("| workload | pairs | steps/s | baseline steps/s | ratio | start-up, s | baseline start-up, s |")
    print(f"|---{'|--:' * 6}|")
    for name in arguments.workloads:
        print(format_row(name, pairs[name]))


if __name__ == "__main__":
    main()
