"""Print a workload's upper bound in steps per second, from its env's time and its arithmetic at the peak rate."""

import functools
import sys
import timeit

import torch
from workloads import WORKLOADS

import fulmen
from fulmen.envs.make import make_envs


def measure_flop_per_second(size: int = 1024) -> float:
    """Return the better rate of MKL and oneDNN, on all cores."""
    left, right = torch.rand(2, size, size)
    products = [functools.partial(torch.mm, left, right)]
    if torch.backends.mkldnn.is_available():
        products.append(functools.partial(torch.ops.mkldnn._linear_pointwise, left, right, None, "none", [], ""))
    return 2 * size**3 / min(min(timeit.repeat(product, number=1, repeat=20)) for product in products)


def measure_env_seconds_per_step(env: str, num_envs: int, steps: int = 500) -> float:
    experience = fulmen.Experience(env, fulmen.GAEBuffer(), num_envs=num_envs)
    envs = make_envs(experience.env_config, experience.spaces)
    envs.reset(list(range(num_envs)))
    return min(timeit.repeat(envs.step, number=steps, repeat=2)) / steps / num_envs


if __name__ == "__main__":
    workload = WORKLOADS[sys.argv[1]]
    env_seconds = measure_env_seconds_per_step(workload.env, workload.num_envs)
    arithmetic_seconds = 1e6 * workload.megaflop / measure_flop_per_second()
    print(1 / (env_seconds + arithmetic_seconds))
