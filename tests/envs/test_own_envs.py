import shutil
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from harness import (
    NO_EVALUATION,
    ROLLOUT_SMOKE_TEST,
    Run,
    are_state_dicts_equal,
    fit,
    get_smoke_test_overrides,
    run_cli,
    run_subprocess,
    train,
)
from torch import nn
from toy_envs import SAVE_EACH_RANK, load_saved_ranks

import fulmen

ENV_MODULE_SOURCE = """
import gymnasium as gym
from toy_envs import Counter

gym.register("Mine-v0", Counter)
"""
STOCK_ENV_IDS = sorted(
    name for name, spec in gym.registry.items() if "gymnasium.envs" in f"{spec.entry_point}" or "-v2" in name
)


def test_a_file_in_the_working_directory_with_kwargs_and_wrappers_on_async_envs_and_two_ranks():
    Path("mine.py").write_text(ENV_MODULE_SOURCE)
    env = ("env=mine:mine", "+env.kwargs.length=4", "env.wrappers=[{_target_:toy_envs.Scale,factor:10}]")
    hardware = ("env.vectorization=async", "env.num_envs=3", "trainer.devices=2")
    run_subprocess(
        Path(sys.executable).with_name("fulmen"), "train", *ROLLOUT_SMOKE_TEST, *env, *hardware, "run_dir=run"
    ).assert_success()
    assert Run().config["env"]["id"] == "mine:Mine-v0"
    assert set(Run().read_column("episode/return")) == set(Run().read_column("eval/return")) == {40}


def test_async_envs_give_the_weights_of_sync_ones():
    settings = (*ROLLOUT_SMOKE_TEST, "env=Taxi-v4", "env.num_envs=19")
    assert are_state_dicts_equal(
        train(*settings).weights, train(*settings, "env.vectorization=async", run_directory="async").weights
    )


def test_a_native_vector_env_gives_consecutive_transitions():
    experience = fulmen.Experience(
        gym.make_vec("CartPole-v1", 4), fulmen.ReplayBuffer(), total_steps=400, evaluation=NO_EVALUATION
    )
    fit(fulmen.DQN(experience.spaces), experience)
    rows = experience.buffer.sample(2000).rows
    obs, next_obs = rows.obs["obs"], rows.next_obs["obs"]
    assert len(experience.buffer) == experience.context.clock.env_steps
    assert next_obs[:, 0] == pytest.approx(obs[:, 0] + 0.02 * obs[:, 1], abs=1e-6)


@pytest.mark.parametrize(
    "name", [name for name in STOCK_ENV_IDS if not name.startswith(("ALE/", "MiniGrid", "BabyAI"))]
)
def test_every_env_of_gymnasium_trains_or_is_refused_clearly(name):
    budget = ("preset=none", "total_steps=8", "env.num_envs=1", "buffer.rollout_length=8", "algo.epochs=1")
    result = run_cli("train", f"env={name}", *budget, "eval.episodes=0", "run_dir=run")
    if result.exit_code:
        result.assert_usage_error(f"{name} cannot be made here")
        assert name.startswith(("phys2d", "tabular", "GymV2")) or name.endswith(("-v2", "-v3", "Pusher-v4"))
    else:
        assert Run().summary["updates"] == 1


class Encoder(nn.Module):
    modes = set()
    """The pairs of inference mode and `training` with which `forward` has run."""

    def __init__(self, observation_space, width=8):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(observation_space.shape[0], width), nn.BatchNorm1d(width), nn.Dropout())

    def forward(self, obs):
        if not torch.compiler.is_compiling():
            self.modes.add((torch.is_inference_mode_enabled(), self.training))
        return self.layers(obs)


@pytest.fixture
def encoder_overrides(monkeypatch, request):
    monkeypatch.syspath_prepend(request.path.parent)
    return "model.encoder._target_=test_own_envs.Encoder", "+model.encoder.width=6"


@pytest.mark.parametrize("algo", ["ppo", "dqn", "sac"])
def test_own_encoders_use_training_mode_only_in_off_policy_updates_and_need_trust(algo, encoder_overrides):
    from test_own_envs import Encoder

    Encoder.modes.clear()
    weights = train(
        *get_smoke_test_overrides(algo),
        *encoder_overrides,
        "algo.target_every_steps=200" if algo == "dqn" else "seed=0",
    ).weights
    assert (True, False) in Encoder.modes and (True, True) not in Encoder.modes
    assert ((False, True) in Encoder.modes) == (algo != "ppo")
    means = [tensor for name, tensor in weights.items() if name.endswith("running_mean")]
    assert all(mean.shape == (6,) and mean.any() for mean in means), "target networks copy the statistics too"
    shutil.rmtree("home")  # the record of this user's own runs
    with pytest.raises(fulmen.UsageError, match=r"test_own_envs\.Encoder.*trust=True"):
        fulmen.load_policy("run")
    assert not fulmen.load_policy("run", trust=True).training


def test_own_encoders_compile_and_keep_two_ranks_identical(encoder_overrides, capfd):
    result = run_cli(
        "train", *ROLLOUT_SMOKE_TEST, *encoder_overrides, "trainer.devices=2", "compile=true", SAVE_EACH_RANK
    )
    assert result.assert_success().stderr == "Dropout has no effect in PPO, whose updates run in evaluation mode.\n"
    assert are_state_dicts_equal(*(rank["weights"] for rank in load_saved_ranks()))
