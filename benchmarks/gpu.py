"""Env steps per second on one GPU, beside each goal's peer and the CPU. The machine must be otherwise idle."""

import argparse
import os
import statistics
from collections.abc import Callable
from typing import NamedTuple

from measure import time_fulmen, time_peer_workload
from tensor_speed import time_peer
from tensor_workloads import TENSOR_WORKLOADS
from workloads import GPU_WORKLOADS

_SB3_THREADS = 1


class Variant(NamedTuple):
    overrides: str
    use_tf32: bool = False


class Goal(NamedTuple):
    command: str
    warmup_steps: int
    time_peer: Callable[[str], float]
    """From the Python of the peers' environment to the peer's rate."""
    ratio: float | None


VARIANTS = {
    "default": Variant("trainer.accelerator=gpu compile=auto"),
    "auto": Variant("trainer.accelerator=auto compile=auto stop.minutes=1"),
    "cpu": Variant("trainer.accelerator=cpu compile=auto stop.minutes=1"),
    "eager": Variant("trainer.accelerator=gpu compile=false"),
    "tf32": Variant("trainer.accelerator=gpu compile=auto", use_tf32=True),
    "fused": Variant("trainer.accelerator=gpu compile=true stop.minutes=1", use_tf32=True),
}
"""Those that may compile kernels get more than a workload's own time limit."""


def make_host_goal(name: str, ratio: float | None) -> Goal:
    workload = GPU_WORKLOADS[f"{name}_gpu"]
    return Goal(
        workload.command,
        workload.settings.warmup_steps,
        lambda python: time_peer_workload(python, "sb3", f"{name}_gpu", _SB3_THREADS)[0],
        ratio,
    )


def make_tensor_goal(name: str, ratio: float) -> Goal:
    core_count = len(os.sched_getaffinity(0))
    command = TENSOR_WORKLOADS["gpu"][name].command
    return Goal(command, 0, lambda python: time_peer(python, "gpu", name, core_count).steps_per_second, ratio)


GOALS = {
    "robot_4096": make_tensor_goal("robot_4096", 4),
    "cartpole_4096": make_tensor_goal("cartpole_4096", 2),
    "sac_pendulum": make_host_goal("sac_pendulum", 10),
    "ppo_pong": make_host_goal("ppo_pong", 7),
    "dqn_pong": make_host_goal("dqn_pong", 5),
    "ppo_cartpole": make_host_goal("ppo_cartpole", None),
}


def measure_goal(goal: Goal, variant_names: list[str], python: str | None, repeat_count: int) -> list[str]:
    """Return the cells of one row: the median rate of each variant, and of the peer with the first variant's ratio."""
    rates: dict[str, list[float]] = {}
    for _ in range(repeat_count):
        for name in variant_names:
            overrides, use_tf32 = VARIANTS[name]
            environment = {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"} if use_tf32 else {}
            timing = time_fulmen(f"{goal.command} {overrides}", goal.warmup_steps, **environment)
            rates.setdefault(name, []).append(timing.steps_per_second)
        if python:
            rates.setdefault("peer", []).append(goal.time_peer(python))
    medians = [statistics.median(values) for values in rates.values()]
    cells = [f"{rate:,.0f}" for rate in medians]
    return [*cells, f"{medians[0] / medians[-1]:.1f}x", f"{goal.ratio}x" if goal.ratio else ""] if python else cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"by default, all: {', '.join(GOALS)}")
    parser.add_argument("--peers", help="the Python of the environment that holds Stable-Baselines3, rejax and rsl_rl")
    parser.add_argument("--variants", nargs="+", choices=list(VARIANTS), default=["default", "auto", "cpu"])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    headings = [*arguments.variants, *(["peer", "ratio", "goal"] if arguments.peers else [])]
    print(f"| workload | {' | '.join(headings)} |\n|---|{'--:|' * len(headings)}")
    for name in arguments.workloads or GOALS:
        cells = measure_goal(GOALS[name], arguments.variants, arguments.peers, arguments.repeats)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
