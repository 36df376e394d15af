"""Measure the end-to-end speed-up of each low-level optimisation, by running a workload with and without it.

Each run is a forked process on one thread. A single rank is timed by its CPU time, which other load affects little.
Two ranks are timed by the wall clock, and need an idle machine.
"""

import argparse
import contextlib
import itertools
import statistics
import sys
import tempfile
import time
from typing import NamedTuple

import torch
from measure import FIXED_OVERRIDES
from overheads import TimestampRecorder
from reliability import make_rank_environments, run_cli, start_workers
from tensor_workloads import TENSOR_WORKLOADS
from workloads import WORKLOADS, Workload

from fulmen.algorithms import execution
from fulmen.algorithms.base import Algorithm
from fulmen.cli.launch.imports import import_module_without_gc
from fulmen.compilation import products, tracing, versions
from fulmen.compilation.tape import Tape
from fulmen.runtime import allocator, lightning, ranks


class Ablation(NamedTuple):
    """Setting `owner.attribute` to `replacement` disables an optimisation."""

    owner: object
    attribute: str
    replacement: object
    workload: str
    overrides: str
    rank_count: int = 1


def _do_nothing(*_: object) -> None:
    pass


_COMPILED_PPO, _COMPILED_SAC = "compile=true total_steps=60000", "compile=true total_steps=1000"
_COMPILED_A2C, _COMPILED_TENSOR_PPO = "compile=true total_steps=100000", "compile=true total_steps=500000"
_MANY_ENVS = "compile=true env.num_envs=16384 algo.batch_size=131072 total_steps=2500000"
_WORKLOADS = WORKLOADS | TENSOR_WORKLOADS["cpu"]
ABLATIONS = {
    "tracing": Ablation(versions, "TESTED_TORCH_VERSIONS", (), "ppo_cartpole", _COMPILED_PPO),
    "activations": Ablation(tracing, "get_activation_decompositions", dict, "cartpole_256", _COMPILED_TENSOR_PPO),
    "reductions": Ablation(tracing, "get_loop_decompositions", dict, "cartpole_256", _COMPILED_TENSOR_PPO),
    "allocator": Ablation(allocator, "retain_freed_memory", contextlib.nullcontext, "cartpole_256", _MANY_ENVS),
    "loops": Ablation(tracing, "get_product_decompositions", dict, "ppo_cartpole", _COMPILED_PPO),
    "onednn": Ablation(products, "_should_use_onednn", _do_nothing, "sac_pendulum", _COMPILED_SAC),
    "recurrent": Ablation(Algorithm, "can_trace_memory", False, "ppo_lstm", "compile=true total_steps=15000"),
    "tape": Ablation(Tape, "__call__", lambda tape: tape.function(), "ppo_cartpole", "compile=false total_steps=30000"),
    "gloo": Ablation(execution, "lower_gloo_thread_priority", _do_nothing, "a2c_cartpole", _COMPILED_A2C, 2),
    "sigterm": Ablation(lightning, "drop_sigterm_broadcast", _do_nothing, "a2c_cartpole", _COMPILED_A2C, 2),
    "exchange": Ablation(ranks, "_sum_by_exchange", torch.distributed.all_reduce, "a2c_cartpole", _COMPILED_A2C, 2),
}


def run_rank(name: str, is_disabled: bool, run_directory: str, environment: dict[str, str]) -> float:
    """Return the steady rate in env steps per second."""
    ablation = ABLATIONS[name]
    if is_disabled:
        assert hasattr(ablation.owner, ablation.attribute)
        setattr(ablation.owner, ablation.attribute, ablation.replacement)
    if ablation.rank_count == 1:
        TimestampRecorder.read_clock = time.process_time
    workload = _WORKLOADS[ablation.workload]
    command = f"train {FIXED_OVERRIDES} {workload.command} {ablation.overrides} threads=1 run_dir={run_directory}"
    command += f" trainer=cpu trainer.devices={ablation.rank_count}"
    run_cli([*command.split(), "callbacks.timestamps._target_=overheads.TimestampRecorder"], environment)
    return TimestampRecorder.compute_steady_rate(
        workload.settings.warmup_steps if isinstance(workload, Workload) else 0
    )


def measure_rate(name: str, is_disabled: bool) -> float:
    environments = make_rank_environments(ABLATIONS[name].rank_count)
    with tempfile.TemporaryDirectory() as run_directory, start_workers(len(environments)) as workers:
        shared_arguments = map(itertools.repeat, (name, is_disabled, run_directory))
        return statistics.mean(workers.map(run_rank, *shared_arguments, environments))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ablations", nargs="*", default=list(ABLATIONS), metavar="NAME", help=", ".join(ABLATIONS))
    parser.add_argument("--pairs", type=int, default=3)
    arguments = parser.parse_args()

    import_module_without_gc("fulmen.cli.train")
    print("| optimisation | workload | speed-up, median | speed-up, each pair |\n|---|---|--:|---|", flush=True)
    for name in arguments.ablations:
        speed_ups = []
        for _ in range(arguments.pairs):
            rate, ablated_rate = measure_rate(name, is_disabled=False), measure_rate(name, is_disabled=True)
            print(f"{name}: {rate:,.0f} against {ablated_rate:,.0f} steps/s", file=sys.stderr, flush=True)
            speed_ups.append(rate / ablated_rate)
        each_pair = ", ".join(f"{speed_up:.2f}" for speed_up in speed_ups)
        print(f"| {name} | {ABLATIONS[name].workload} | {statistics.median(speed_ups):.2f} | {each_pair} |", flush=True)


if __name__ == "__main__":
    main()
