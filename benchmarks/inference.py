"""`Policy.act` and `act_batch` beside Stable-Baselines3's `predict`, for PPO's default 64x64 networks on one thread.

The two sides run in their own environments, in alternating rounds. Each figure is the median CPU time of a call.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable

import gymnasium as gym
import numpy as np
import torch

ENV_IDS = ("CartPole-v1", "Pendulum-v1")
BATCH_SIZES = (None, 1, 1024)  # None is one observation without a batch axis


def make_action_function(side: str, env: gym.Env, is_batched: bool) -> Callable[[np.ndarray], object]:
    """Fulmen's policy also normalises and validates the observations, and the peer's does not."""
    if side == "fulmen":
        import fulmen

        policy = fulmen.PPO(fulmen.Spaces(env.observation_space, env.action_space)).policy.eval()
        return policy.act_batch if is_batched else policy.act
    from stable_baselines3 import PPO

    return functools.partial(PPO("MlpPolicy", env, device="cpu").predict, deterministic=True)


def measure_microseconds(call: Callable[[], object], call_count: int) -> float:
    seconds = timeit.repeat(call, timer=time.process_time, repeat=15, number=call_count)
    return 1e6 * statistics.median(seconds) / call_count


def measure_side(side: str) -> dict[str, float]:
    torch.set_num_threads(1)
    results = {}
    for env in map(gym.make, ENV_IDS):
        for batch_size in BATCH_SIZES:
            batch = np.random.default_rng(0).standard_normal((batch_size or 1, *env.observation_space.shape), "f4")
            act = make_action_function(side, env, is_batched=batch_size is not None)
            call = functools.partial(act, batch if batch_size else batch[0])
            method = f"`act_batch`, batch of {batch_size:,}" if batch_size else "`act`"
            results[f"{env.spec.id} | {method}"] = measure_microseconds(call, 20 if len(batch) > 1 else 200)
    return results


def run_side(python: str, side: str) -> dict[str, float]:
    output = subprocess.run([python, __file__, "--side", side], stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=sys.executable, help="the Python of the environment that holds the peers")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", choices=["fulmen", "peers"], help="time one side only, and print JSON")
    arguments = parser.parse_args()
    if arguments.side:
        print(json.dumps(measure_side(arguments.side)))
        return
    fulmen_rounds, peer_rounds = [], []
    for _ in range(arguments.rounds):
        fulmen_rounds.append(run_side(sys.executable, "fulmen"))
        peer_rounds.append(run_side(arguments.peers, "peers"))
    print("| env | call | Fulmen, µs | Stable-Baselines3, µs | speed-up |\n|---|---|--:|--:|--:|")
    for case in fulmen_rounds[0]:
        fulmen_time = statistics.median(results[case] for results in fulmen_rounds)
        peer_time = statistics.median(results[case] for results in peer_rounds)
        print(f"| {case} | {fulmen_time:,.1f} | {peer_time:,.1f} | {peer_time / fulmen_time:.1f}x |")


if __name__ == "__main__":
    main()
