"""Run one workload on a peer, in the peers' own environment. The last line printed is its steady rate."""

import sys
import tempfile
import time
from typing import Any

import gymnasium as gym
import torch
from corner_cases import CORNERS
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecFrameStack
from workloads import GPU_WORKLOADS, WORKLOADS, Workload


class TimestampRecorder(BaseCallback):
    """Records the step count and the time at the start of each rollout, when the preceding updates are complete."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds
        self.timestamps: list[tuple[int, float]] = []

    def _on_rollout_start(self) -> None:
        self.timestamps.append((self.model.num_timesteps, time.perf_counter()))

    def _on_training_end(self) -> None:
        self._on_rollout_start()

    def _on_step(self) -> bool:
        return len(self.timestamps) < 4 or self.timestamps[-1][1] - self.timestamps[0][1] < self.seconds


class TaxiMasks(gym.Wrapper[Any, Any, Any, Any]):
    def action_masks(self) -> Any:
        return self.unwrapped.action_mask(self.unwrapped.s)


def get_algorithm_class(peer: str, name: str) -> Any:
    if peer == "sbx":
        import sbx as library
    elif name in ("RecurrentPPO", "MaskablePPO"):
        import sb3_contrib as library
    else:
        import stable_baselines3 as library
    return getattr(library, name)


def make_envs(workload: Workload, subprocesses: bool) -> VecEnv:
    if workload.env.startswith("ALE/"):
        return VecFrameStack(
            make_atari_env(f"ale_py:{workload.env}", workload.num_envs, env_kwargs={"frameskip": 1}), 4
        )
    wrapper = TaxiMasks if workload.settings.algorithm == "MaskablePPO" else None
    vec_env_class = SubprocVecEnv if subprocesses else DummyVecEnv
    options = {"start_method": "fork"} if subprocesses else {}
    return make_vec_env(
        lambda: gym.make(workload.env),
        workload.num_envs,
        wrapper_class=wrapper,
        vec_env_cls=vec_env_class,
        vec_env_kwargs=options,
    )


def choose_policy_name(algorithm: str, observation_space: gym.Space[Any]) -> str:
    if algorithm == "RecurrentPPO":
        return "MlpLstmPolicy"
    if isinstance(observation_space, gym.spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if is_image_space(observation_space) else "MlpPolicy"


def measure_steady_rate(peer: str, workload: Workload, directory: str) -> float:
    _, algorithm, peer_arguments, warmup_steps = workload.settings
    settings = {"device": "cpu"} | peer_arguments
    env = make_envs(workload, settings.pop("subprocesses", False))
    recorder = TimestampRecorder(workload.seconds)
    callbacks: list[BaseCallback] = [recorder]
    if interval := settings.pop("evaluate", 0):
        eval_env = make_vec_env(workload.env, 10)
        callbacks.append(EvalCallback(eval_env, n_eval_episodes=10, eval_freq=interval // workload.num_envs, verbose=0))
    if interval := settings.pop("save", 0):
        callbacks.append(CheckpointCallback(interval // workload.num_envs, directory, save_replay_buffer=True))
    if "tensorboard_log" in settings:
        settings["tensorboard_log"] = directory

    policy = choose_policy_name(algorithm, env.observation_space)
    model = get_algorithm_class(peer, algorithm)(policy, env, seed=0, **settings)
    model.learn(workload.peer_steps, callback=callbacks)

    first_steady_step = warmup_steps + 0.2 * (model.num_timesteps - warmup_steps)
    (first_steps, first_time), *_, (last_steps, last_time) = (
        stamp for stamp in recorder.timestamps if stamp[0] >= first_steady_step
    )
    return (last_steps - first_steps) / (last_time - first_time)


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[3]))
    with tempfile.TemporaryDirectory() as output_directory:
        print(measure_steady_rate(sys.argv[1], (WORKLOADS | GPU_WORKLOADS | CORNERS)[sys.argv[2]], output_directory))
