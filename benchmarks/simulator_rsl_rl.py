"""Train rsl_rl on an mjlab task with the task's own recipe, and print the result as one line of JSON."""

import argparse
import dataclasses
import json
import time

import mjlab.tasks  # noqa: F401  # registers the tasks
import psutil
import torch
import warp
from mjlab.envs import ManagerBasedRlEnv
from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg


def make_env(task: str, num_envs: int, seed: int) -> RslRlVecEnvWrapper:
    config = load_env_cfg(task)
    config.scene.num_envs, config.seed = num_envs, seed
    return RslRlVecEnvWrapper(ManagerBasedRlEnv(config, device="cpu"), load_rl_cfg(task).clip_actions)


@torch.no_grad()
def compute_mean_return(policy: torch.nn.Module, env: RslRlVecEnvWrapper) -> float:
    """Return the mean return of the deterministic policy over the first episode of each env."""
    obs, _ = env.reset()
    returns, is_running = torch.zeros(env.num_envs), torch.ones(env.num_envs, dtype=torch.bool)
    while is_running.any():
        obs, reward, done, _ = env.step(policy(obs))
        returns += reward * is_running
        is_running &= done == 0
    return float(returns.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    for name in ("--num-envs", "--total-steps", "--seed", "--episodes"):
        parser.add_argument(name, type=int, required=True)
    arguments = parser.parse_args()
    warp.config.log_level = warp.LOG_WARNING
    recipe = load_rl_cfg(arguments.task)
    iteration_count = arguments.total_steps // (arguments.num_envs * recipe.num_steps_per_env)
    env = make_env(arguments.task, arguments.num_envs, arguments.seed)
    # With no log directory, rsl_rl starts no logger. mjlab's default one uploads to W&B.
    runner = MjlabOnPolicyRunner(env, dataclasses.asdict(recipe), log_dir=None)
    runner.learn(iteration_count, init_at_random_ep_len=True)
    seconds = time.time() - psutil.Process().create_time()
    evaluation_env = make_env(arguments.task, arguments.episodes, seed=10_000)
    score = compute_mean_return(runner.get_inference_policy(), evaluation_env)
    print(json.dumps({"score": score, "seconds": seconds}))


if __name__ == "__main__":
    main()
