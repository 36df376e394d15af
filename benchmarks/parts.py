"""Microbenchmarks of Fulmen and its peers, in microseconds per call. Each side runs in its own Python environment."""

import argparse
import json
import sys
import timeit
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from measure import run_command

GAE_SHAPES = ((2048, 1), (128, 8), (128, 1024))
OBS_SPACE, ACTION_SPACE = gym.spaces.Box(-1, 1, (17,)), gym.spaces.Discrete(2)
Calls = dict[str, dict[str, Callable[[], object]]]

rng = np.random.default_rng(0)


def make_rollout(shape: tuple[int, int]) -> tuple[np.ndarray, ...]:
    return *rng.standard_normal((3, *shape), np.float32), rng.random(shape) < 0.01


def create_fulmen_gae_calls(shape: tuple[int, int]) -> dict[str, Callable[[], object]]:
    import fulmen

    reward, value, next_value, done = make_rollout(shape)
    buffer = fulmen.GAEBuffer(shape[0])
    buffer.allocate(fulmen.Spaces(OBS_SPACE, ACTION_SPACE), shape[1])
    buffer.store.reward[:], buffer.store.terminated[:] = reward, done
    values = torch.from_numpy(value), torch.from_numpy(next_value)
    return {"Fulmen": lambda: buffer.estimate(buffer.steps, *values, 0.99)}


def create_peer_gae_calls(shape: tuple[int, int]) -> dict[str, Callable[[], object]]:
    from stable_baselines3.common.buffers import RolloutBuffer
    from torchrl.objectives.value import functional

    reward, value, next_value, done = make_rollout(shape)
    buffer = RolloutBuffer(shape[0], OBS_SPACE, ACTION_SPACE, "cpu", gae_lambda=0.95, n_envs=shape[1])
    buffer.rewards[:], buffer.values[:], buffer.episode_starts[:] = reward, value, done
    last_value = torch.from_numpy(next_value[-1])
    tensors = [torch.from_numpy(array.T.copy())[..., None] for array in (value, next_value, reward, done)]
    return {
        "SB3": lambda: buffer.compute_returns_and_advantage(last_value, done[-1]),
        "TorchRL, loop": lambda: functional.generalized_advantage_estimate(0.99, 0.95, *tensors),
        "TorchRL, vectorised": lambda: functional.vec_generalized_advantage_estimate(0.99, 0.95, *tensors),
    }


def make_replay_columns(row_count: int) -> dict[str, np.ndarray]:
    obs, next_obs = rng.standard_normal((2, row_count, 17), np.float32)
    action, reward, discount = rng.random((3, row_count), np.float32)
    return {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, "discount": discount}


def create_fulmen_priority_calls(row_count: int) -> dict[str, Callable[[], object]]:
    import fulmen

    buffer, errors = fulmen.PrioritizedBuffer(row_count), rng.random(256)
    buffer.add(fulmen.Transitions(**make_replay_columns(row_count)), rng.random(row_count))
    return {"Fulmen": lambda: buffer.update_priorities(buffer.sample(256).handles, errors)}


def create_torchrl_priority_calls(columns: dict[str, Any], errors: torch.Tensor) -> dict[str, Callable[[], object]]:
    from torchrl.data import LazyTensorStorage, PrioritizedReplayBuffer

    row_count = len(next(iter(columns.values())))
    buffer = PrioritizedReplayBuffer(alpha=0.6, beta=0.4, storage=LazyTensorStorage(row_count))
    indices = buffer.extend({name: torch.as_tensor(values) for name, values in columns.items()})
    buffer.update_priority(indices, torch.rand(row_count))
    return {"TorchRL": lambda: buffer.update_priority(buffer.sample(256, return_info=True)[1]["index"], errors)}


def create_peer_priority_calls(row_count: int) -> dict[str, Callable[[], object]]:
    columns, errors = make_replay_columns(row_count), rng.random(256)
    try:
        import cpprb
    except ModuleNotFoundError:  # see peers.txt
        return create_torchrl_priority_calls(columns, torch.as_tensor(errors, dtype=torch.float32))

    buffer = cpprb.PrioritizedReplayBuffer(
        row_count, {name: {"shape": values[0].size} for name, values in columns.items()}
    )
    buffer.add(**columns, priorities=rng.random(row_count))
    return {"cpprb": lambda: buffer.update_priorities(buffer.sample(256)["indexes"], errors)}


def make_cartpole_policy(side: str) -> Any:
    """PPO's two 64x64 networks, with an actor that balances the pole for all 500 steps."""
    if side == "fulmen":
        import fulmen

        spaces = fulmen.Experience("CartPole-v1", fulmen.GAEBuffer()).spaces
        policy = fulmen.PPO(spaces, fulmen.Model(normalize_obs=False)).policy.requires_grad_(False)
        layers = list(policy.actor.layers)
    else:
        from stable_baselines3 import PPO

        policy = PPO("MlpPolicy", "CartPole-v1", device="cpu")
        layers = [*policy.policy.mlp_extractor.policy_net[::2], policy.policy.action_net]
    for layer in layers:
        layer.weight.data.zero_()
    layers[0].weight.data[0] = torch.tensor([0.1, 0.5, 3.0, 1.0])
    layers[1].weight.data[0, 0] = layers[2].weight.data[1, 0] = 1
    return policy


def create_policy_calls(side: str) -> Calls:
    policy, obs = make_cartpole_policy(side), np.zeros(4, np.float32)
    if side == "fulmen":
        import fulmen
        from fulmen.data.evaluation import Evaluator
        from fulmen.runtime.ranks import Ranks

        config = fulmen.Experience("CartPole-v1", fulmen.GAEBuffer()).env_config
        evaluator = Evaluator(fulmen.Evaluation(100), config, policy.spaces, 0, Ranks())
        act, evaluate = {"Fulmen": lambda: policy.act(obs)}, {"Fulmen": lambda: evaluator.run_episodes(policy)}
        default_evaluate = evaluate
    else:
        from stable_baselines3.common.env_util import make_vec_env
        from stable_baselines3.common.evaluation import evaluate_policy

        envs, env = make_vec_env("CartPole-v1", 10), make_vec_env("CartPole-v1")
        act = {"SB3": lambda: policy.predict(obs, deterministic=True)}
        evaluate = {"SB3": lambda: evaluate_policy(policy, envs, 100)}
        default_evaluate = {"SB3": lambda: evaluate_policy(policy, env, 100)}
    return {
        "one action": act,
        "100 CartPole episodes, each library's default": default_evaluate,
        "the same, with 10 envs for SB3 too": evaluate,
    }


def create_calls(side: str) -> Calls:
    create_gae_calls = create_fulmen_gae_calls if side == "fulmen" else create_peer_gae_calls
    create_priority_calls = create_fulmen_priority_calls if side == "fulmen" else create_peer_priority_calls
    calls = {f"GAE, {shape[0]} steps x {shape[1]} envs": create_gae_calls(shape) for shape in GAE_SHAPES}
    calls |= create_policy_calls(side)
    for row_count in (10**5, 10**6):
        calls[f"prioritized sample and update, 256 of {row_count:,}"] = create_priority_calls(row_count)
    return calls


def measure_microseconds(call: Callable[[], object]) -> float:
    timer = timeit.Timer(call)
    if (first_seconds := timer.timeit(1)) > 5:  # long enough that warming up makes no difference
        return 1e6 * first_seconds
    number, _ = timer.autorange()
    return 1e6 * float(np.median(timer.repeat(3, number))) / number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="the Python of the environment that holds the peers")
    parser.add_argument("--side", choices=["fulmen", "peers"], help="time one side only, and print JSON")
    arguments = parser.parse_args()
    if arguments.side:
        torch.set_num_threads(1)
        calls = create_calls(arguments.side)
        print(
            json.dumps(
                {part: {library: measure_microseconds(call) for library, call in calls[part].items()} for part in calls}
            )
        )
        return
    sides = ((sys.executable, "fulmen"), (arguments.peers, "peers"))
    fulmen_times, peer_times = (
        json.loads(run_command([python, "parts.py", "--side", side])[0].splitlines()[-1]) for python, side in sides
    )
    print("| part | Fulmen, µs | fastest peer, µs | ratio |\n|---|--:|--:|--:|")
    for part in fulmen_times:
        fulmen_time, (peer, peer_time) = (
            fulmen_times[part]["Fulmen"],
            min(peer_times[part].items(), key=lambda item: item[1]),
        )
        print(f"| {part} | {fulmen_time:,.1f} | {peer_time:,.1f} ({peer}) | {peer_time / fulmen_time:.1f}x |")


if __name__ == "__main__":
    main()
