"""Run one tensor workload on rsl_rl, in the peers' environment. The last line printed is its steady rate.

Usage: peer_rsl_rl.py DEVICE WORKLOAD SECONDS. The process's CPU affinity sets PyTorch's thread count.
"""

import sys
import time
from typing import Any

import robot_dynamics
import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensor_workloads import CLIP_RANGE, ENTROPY_COEF, MINIBATCH_COUNT, TENSOR_WORKLOADS, TensorWorkload
from tensordict import TensorDict
from torch import Tensor


class RobotVecEnv(VecEnv):
    num_actions = robot_dynamics.ACTION_SIZE
    max_episode_length = robot_dynamics.MAX_EPISODE_STEPS

    def __init__(self, num_envs: int, device: str) -> None:
        self.num_envs, self.device, self.cfg = num_envs, device, {}
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self.state = robot_dynamics.sample_initial_state(num_envs, device)

    def get_observations(self) -> TensorDict:
        return TensorDict({"policy": self.state}, batch_size=[self.num_envs])

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Tensor]]:
        state, reward, terminated = robot_dynamics.compute_transition(self.state, actions)
        episode_length = self.episode_length_buf + 1
        truncated = episode_length >= self.max_episode_length
        done = terminated | truncated
        self.state = torch.where(done[:, None], robot_dynamics.sample_initial_state(self.num_envs, self.device), state)
        self.episode_length_buf = episode_length.masked_fill(done, 0)
        return self.get_observations(), reward, done, {"time_outs": truncated}


def make_runner_config(workload: TensorWorkload) -> dict[str, Any]:
    """The other settings keep rsl_rl's defaults, which Fulmen's overrides repeat."""
    model = {"class_name": "MLPModel", "hidden_dims": workload.hidden_sizes, "activation": workload.activation}
    return {
        "num_steps_per_env": workload.rollout_length,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": model,
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": workload.epochs,
            "num_mini_batches": MINIBATCH_COUNT,
            "clip_param": CLIP_RANGE,
            "entropy_coef": ENTROPY_COEF,
        },
    }


def measure_steady_rate(workload: TensorWorkload, device: str, seconds: float) -> float:
    """Without a `log_dir`, the runner starts no logger. Each iteration ends with a read from the device."""
    runner = OnPolicyRunner(RobotVecEnv(workload.num_envs, device), make_runner_config(workload), None, device)
    runner.learn(2, init_at_random_ep_len=True)
    start_time, rollout_count = time.perf_counter(), 0
    while (elapsed_seconds := time.perf_counter() - start_time) < seconds:
        runner.learn(1)
        rollout_count += 1
    return rollout_count * workload.rollout_size / elapsed_seconds


if __name__ == "__main__":
    device, name, seconds = sys.argv[1:]
    print(measure_steady_rate(TENSOR_WORKLOADS[device][name], "cuda" if device == "gpu" else "cpu", float(seconds)))
