"""The rates that limit collection on Ray."""

import sys
import time
from typing import Any

import gymnasium as gym
import numpy as np
from measure import time_fulmen

import fulmen
from fulmen.distributed.cluster import connect_to_cluster

SPACES = fulmen.Spaces(gym.spaces.Box(-1, 1, (4,)), gym.spaces.Discrete(2))
ROWS_PER_INSERT = 128


def measure_replay_rates(replay: Any, insert_count: int) -> tuple[float, float]:
    """Return the rows inserted and the batches of 512 sampled per second, with one batch for every two inserts."""
    ray = sys.modules["ray"]
    ones = np.ones(ROWS_PER_INSERT, np.float32)
    obs = SPACES.allocate_arrays(ROWS_PER_INSERT)
    rows, pending = fulmen.Transitions(obs, ones[:, None], ones, obs, ones), []
    start_time = time.perf_counter()
    for insert_index in range(insert_count):
        pending.append(replay.server.add.remote(rows, ones))
        if len(pending) > 16:
            ray.get(pending.pop(0))
        if insert_index % 2:
            replay.update_priorities(replay.sample(512, 0.0).handles, np.ones(512))
    ray.get(pending)
    seconds = time.perf_counter() - start_time
    return insert_count * ROWS_PER_INSERT / seconds, insert_count / 2 / seconds


def main() -> None:
    with connect_to_cluster(None):
        from fulmen.distributed.replay import RemoteReplay

        replay = RemoteReplay(fulmen.PrioritizedBuffer(2_000_000), SPACES, 0, prefetch=8)
        measure_replay_rates(replay, 100)
        for _ in range(4):
            stored_count, (rows, batches) = len(replay), measure_replay_rates(replay, 3000)
            print(
                f"Replay holding {stored_count:,}: {rows:,.0f} rows in and {batches:,.0f} batches out per second",
                flush=True,
            )

    slow_env_overrides = "algo=apex env=slow_envs:Sleeping-v0 env.num_envs=1 compile=false"
    one_actor = time_fulmen(f"{slow_env_overrides} collector.actors=1 total_steps=1280")
    eight_actors = time_fulmen(f"{slow_env_overrides} collector.actors=8 total_steps=15000")
    print(
        f"10 ms a step: {one_actor.steps_per_second:,.0f} steps/s with 1 actor, "
        f"{eight_actors.steps_per_second:,.0f} with 8",
        flush=True,
    )

    no_update_overrides = "algo=apex algo.train_every_steps=1e9 compile=false"
    idle_timing = time_fulmen(f"{no_update_overrides} env.num_envs=1 collector.send_every_steps=1 total_steps=4000")
    print(f"Deliveries of one step, with no learning: {idle_timing.steps_per_second:,.0f} per second")


if __name__ == "__main__":
    main()
