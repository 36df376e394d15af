"""With `init_from=`, the loaded policy acts from the first step and keeps the meaning of its inputs."""

from pathlib import Path

import numpy as np
import pytest
import torch
from harness import get_smoke_test_overrides, train

import fulmen

SIGN = ("env=units_envs:Sign-v0", "compile=false", "eval.episodes=0", "algo.lr=0.01", "total_steps=400")


@pytest.mark.parametrize("algo", ["dqn", "rainbow", "td3"])
def test_the_loaded_policy_acts_during_the_warmup(algo):
    overrides = (*get_smoke_test_overrides(algo), *SIGN, f"env.kwargs.continuous={algo == 'td3'}")
    train(*overrides, "algo.lr=0.005", "algo.train_every_steps=2", run_directory="source")
    run = train(*overrides, "init_from=source", "total_steps=104", "algo.warmup_steps=100", "log_every_steps=100")
    assert run.read_column("episode/return")[0] > 0.85


@pytest.mark.parametrize("algo", ["ppo", "sac", "rainbow"])
def test_at_zero_learning_rate_a_changed_env_does_not_change_the_policy(algo):
    overrides = (*get_smoke_test_overrides(algo), *SIGN, f"env.kwargs.continuous={algo != 'rainbow'}")
    train(*overrides, "total_steps=200", run_directory="source")
    changes = ("env.kwargs.obs_offset=0.5", "env.kwargs.constant=7", "env.kwargs.reward_scale=100")
    train(*overrides, "init_from=source", "algo.lr=0", *changes)
    source, tuned = fulmen.load_policy("source"), fulmen.load_policy("run")
    for value in np.linspace(-2, 2, 21):
        assert tuned.act([value, 7])[0] == source.act([value, 300_000])[0]


def test_an_input_with_another_constant_value_stays_ignored():
    overrides = (*get_smoke_test_overrides("td3"), *SIGN, "env.kwargs.continuous=true", "total_steps=100")
    train(*overrides, run_directory="source")
    train(*overrides, "init_from=source", "env.kwargs.constant=7")
    policy = fulmen.load_policy("run")
    assert policy.act([1, 7])[0] == policy.act([1, 300_000])[0]


def test_the_loaded_critics_keep_their_reward_units():
    train(*get_smoke_test_overrides("dqn"), "algo.normalize_rewards=false", run_directory="source")
    assert train(*get_smoke_test_overrides("dqn"), "init_from=source").config["algo"]["normalize_rewards"] is False


def test_an_interpolated_source_checkpoint_is_read_once(monkeypatch):
    overrides = (*get_smoke_test_overrides("a2c"), "total_steps=16", "buffer.rollout_length=2", "eval.episodes=0")
    train(*overrides, run_directory="source-4")
    loaded_paths, load = [], torch.load

    def record_path(path, **options):
        loaded_paths.append(Path(path).resolve())
        return load(path, **options)

    monkeypatch.setattr(torch, "load", record_path)
    train(*overrides, "seed=4", "init_from=source-${seed}")
    assert loaded_paths == [Path("source-4/checkpoints/last.ckpt").resolve()]
