"""Compare Fulmen with rejax and rsl_rl on tensor envs, in env steps per second. The machine must be otherwise idle."""

import argparse
import contextlib
import os
import statistics
import tempfile
from collections.abc import Iterator

from measure import Timing, run_command, time_fulmen
from speed import compute_median_rate, format_ratios
from tensor_workloads import TENSOR_WORKLOADS

_PEER_SECONDS = 5


@contextlib.contextmanager
def limit_cores(core_count: int) -> Iterator[None]:
    """Child processes inherit the affinity. XLA has no other setting for its thread count."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:core_count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def time_peer(python: str, device: str, name: str, core_count: int) -> Timing:
    script = f"peer_{TENSOR_WORKLOADS[device][name].peer}.py"
    with limit_cores(core_count):
        output, seconds, megabytes = run_command([python, script, device, name, str(_PEER_SECONDS)])
    return Timing(float(output.split()[-1]), seconds - _PEER_SECONDS, megabytes)


def choose_peer_core_count(python: str, device: str, name: str) -> int:
    available_count = len(os.sched_getaffinity(0))
    if device == "gpu":
        return available_count
    return max({1, available_count}, key=lambda count: time_peer(python, device, name, count).steps_per_second)


def compare_runs(python: str, device: str, name: str, pair_count: int, extra_overrides: str) -> str:
    workload, core_count = TENSOR_WORKLOADS[device][name], choose_peer_core_count(python, device, name)
    timings, peer_timings = [], []
    with tempfile.TemporaryDirectory() as cache:  # empty at first, so the first run compiles
        for _ in range(pair_count):
            command = f"{workload.command} trainer.accelerator={device} {extra_overrides}"
            timings.append(time_fulmen(command, TORCHINDUCTOR_CACHE_DIR=cache))
            peer_timings.append(time_peer(python, device, name, core_count))
    start_up_seconds = (
        timings[0].overhead_seconds,
        timings[-1].overhead_seconds,
        statistics.median(timing.overhead_seconds for timing in peer_timings),
    )
    cells = [name, f"{compute_median_rate(timings):,.0f}", workload.peer, str(core_count)]
    cells += [f"{compute_median_rate(peer_timings):,.0f}", format_ratios(timings, peer_timings)]
    cells += [f"{seconds:.0f}" for seconds in start_up_seconds]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help="by default, all of the device's")
    parser.add_argument("--peers", required=True, help="the Python of the environment that holds rejax and rsl_rl")
    parser.add_argument("--device", choices=list(TENSOR_WORKLOADS), default="cpu")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--extra", default="", help="further overrides for Fulmen, such as compile=false")
    arguments = parser.parse_args()
    print(
        "| workload | Fulmen | peer | its cores | its rate | ratio | cold start, s | warm start, s | peer's start, s |"
    )
    print(f"|---|--:|---{'|--:' * 6}|")
    for name in arguments.workloads or TENSOR_WORKLOADS[arguments.device]:
        print(compare_runs(arguments.peers, arguments.device, name, arguments.pairs, arguments.extra), flush=True)


if __name__ == "__main__":
    main()
