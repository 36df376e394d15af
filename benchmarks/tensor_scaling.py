"""Measure how the time and the peak memory of PPO on a tensor env grow with the number of envs."""

import argparse
import tempfile

from measure import run_fulmen, time_fulmen
from tensor_workloads import TENSOR_WORKLOADS

_ENV_COUNTS = (256, 1024, 4096, 16_384)
_MIN_ROLLOUT_COUNT = 5


def main() -> None:
    workloads = {name: workload for by_name in TENSOR_WORKLOADS.values() for name, workload in by_name.items()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="cartpole_256", choices=list(workloads))
    parser.add_argument("--device", choices=list(TENSOR_WORKLOADS), default="cpu")
    parser.add_argument("--envs", type=int, nargs="+", default=_ENV_COUNTS)
    arguments = parser.parse_args()

    base = workloads[arguments.workload]
    print("| envs | steps per second | ms per rollout | peak host memory, MB |\n|--:|--:|--:|--:|")
    for num_envs in arguments.envs:
        rollout_count = max(base.rollout_count * base.num_envs // num_envs, _MIN_ROLLOUT_COUNT)
        workload = base._replace(num_envs=num_envs, rollout_count=rollout_count)
        command = f"{workload.command} compile=true trainer.accelerator={arguments.device}"
        with tempfile.TemporaryDirectory() as directory:  # compile first, since that would set the peak memory
            run_fulmen(f"{command} stop.minutes=1e-6", directory)
        rate, _, megabytes = time_fulmen(command)
        print(
            f"| {num_envs:,} | {rate:,.0f} | {1000 * workload.rollout_size / rate:,.0f} | {megabytes:,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
