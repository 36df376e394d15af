"""Train Stable-Baselines3 on one recipe, in the peers' own environment. The last line printed is the result.

The classic-control recipes have the RL Baselines3 Zoo's values. The MuJoCo ones have those of Fulmen's presets.
"""

import json
import sys
from typing import Any, NamedTuple

import numpy as np
import sb3_contrib
import stable_baselines3
import torch
from partial_envs import NoVelocities
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize


class Recipe(NamedTuple):
    algorithm: str
    env: str
    steps: int
    settings: dict[str, Any]
    num_envs: int = 1
    normalize: bool = False
    wrapper: Any = None


def _make_dqn_settings(
    lr: float,
    batch_size: int,
    capacity: int,
    train_interval: int,
    update_count: int,
    target_interval: int,
    **extra_settings: Any,
) -> dict[str, Any]:
    settings = {
        "learning_rate": lr,
        "batch_size": batch_size,
        "buffer_size": capacity,
        "target_update_interval": target_interval,
    }
    return settings | {
        "train_freq": train_interval,
        "gradient_steps": update_count,
        "policy_kwargs": {"net_arch": [256, 256]},
        **extra_settings,
    }


def _make_exploration_settings(fraction: float, final_epsilon: float, warmup_steps: int) -> dict[str, Any]:
    return {"exploration_fraction": fraction, "exploration_final_eps": final_epsilon, "learning_starts": warmup_steps}


def _make_action_noise(size: int) -> NormalActionNoise:
    return NormalActionNoise(np.zeros(size), np.full(size, 0.1))


_CARTPOLE = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gae_lambda": 0.8, "gamma": 0.98}
_CARTPOLE |= {"learning_rate": LinearSchedule(1e-3, 0, 1), "clip_range": LinearSchedule(0.2, 0, 1)}
_LSTM = {"lstm_hidden_size": 64, "net_arch": [64], "activation_fn": torch.nn.ReLU, "ortho_init": False}
_PENDULUM = {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}
_TD3 = {"gamma": 0.98, "buffer_size": 200_000, "learning_starts": 10_000, "action_noise": _make_action_noise(1)}
_MUJOCO = {"learning_rate": 3e-4, "learning_starts": 10_000, "policy_kwargs": {"net_arch": [256, 256]}}

RECIPES = {
    "ppo-cartpole": Recipe("PPO", "CartPole-v1", 100_000, _CARTPOLE, 8),
    "a2c-cartpole": Recipe("A2C", "CartPole-v1", 500_000, {}, 8),
    "dqn-cartpole": Recipe(
        "DQN",
        "CartPole-v1",
        50_000,
        _make_dqn_settings(2.3e-3, 64, 100_000, 256, 128, 10, **_make_exploration_settings(0.16, 0.04, 1000)),
    ),
    "ppo-acrobot": Recipe("PPO", "Acrobot-v1", 10**6, {"n_steps": 256, "n_epochs": 4, "gae_lambda": 0.94}, 16, True),
    "a2c-acrobot": Recipe("A2C", "Acrobot-v1", 500_000, {}, 16, True),
    "dqn-acrobot": Recipe(
        "DQN",
        "Acrobot-v1",
        100_000,
        _make_dqn_settings(6.3e-4, 128, 50_000, 4, 4, 250, **_make_exploration_settings(0.12, 0.1, 0)),
    ),
    "dqn-mountaincar": Recipe(
        "DQN",
        "MountainCar-v0",
        120_000,
        _make_dqn_settings(4e-3, 128, 10_000, 16, 8, 600, gamma=0.98, **_make_exploration_settings(0.2, 0.07, 1000)),
    ),
    "sac-pendulum": Recipe("SAC", "Pendulum-v1", 20_000, {"learning_rate": 1e-3}),
    "td3-pendulum": Recipe("TD3", "Pendulum-v1", 20_000, _TD3),
    "ppo-pendulum": Recipe("PPO", "Pendulum-v1", 100_000, _PENDULUM, 4),
    "ppo-blind-cartpole": Recipe(
        "RecurrentPPO", "CartPole-v1", 100_000, _CARTPOLE | {"policy_kwargs": _LSTM}, 8, True, NoVelocities
    ),
    "sac-halfcheetah": Recipe("SAC", "HalfCheetah-v4", 100_000, _MUJOCO),
    "td3-halfcheetah": Recipe("TD3", "HalfCheetah-v4", 100_000, _MUJOCO | {"action_noise": _make_action_noise(6)}),
}


def main(name: str, seed: int, episodes: int) -> None:
    recipe = RECIPES[name]
    env = make_vec_env(recipe.env, recipe.num_envs, seed, wrapper_class=recipe.wrapper)
    env = VecNormalize(env, gamma=recipe.settings.get("gamma", 0.99)) if recipe.normalize else env
    is_recurrent = recipe.algorithm == "RecurrentPPO"
    algorithm = getattr(sb3_contrib if is_recurrent else stable_baselines3, recipe.algorithm)
    model = algorithm("MlpLstmPolicy" if is_recurrent else "MlpPolicy", env, seed=seed, device="cpu", **recipe.settings)
    model.learn(recipe.steps)
    result: dict[str, float] = {"env_steps": model.num_timesteps}
    if episodes:
        env.training = False
        result["score"] = round(float(evaluate_policy(model, env, episodes)[0]), 1)
    print(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
