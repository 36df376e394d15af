"""Presets that belong to no env, or to another one."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from harness import run_cli, train

import fulmen
from fulmen.analysis.export import export_onnx


def get_resolved_config(*overrides):
    return yaml.safe_load(run_cli("train", *overrides, "--cfg", "job").assert_success().stdout)


def test_the_rsl_rl_preset_learns_unbounded_actions_from_the_actor_group():
    overrides = ("env=robot_envs:UnboundedRobot-v0", "model.hidden_sizes=[16]", "algo.desired_kl=0.2")
    run = train("preset=rsl_rl", *overrides, "total_steps=3840", "eval.episodes=0", "compile=false")
    assert run.config["preset"] == "ppo/rsl_rl" and run.summary["updates"] == 3840 // (8 * 24) * 5 * 4
    policy, obs = fulmen.load_policy("run"), np.zeros(2, np.float32)
    action, _ = policy.act({"policy": obs})
    assert action == pytest.approx([3, 8, -8], abs=0.75)
    (onnx_actions,) = export_onnx(policy, Path("policy.onnx")).run(None, {"obs.policy": obs[None]})
    assert onnx_actions[0] == pytest.approx(action, abs=1e-4)


def test_a_named_preset_replaces_that_of_the_env_and_yields_to_overrides():
    config = get_resolved_config("preset=rsl_rl", "env=CartPole-v1")
    assert (config["algo"]["gamma"], config["algo"]["minibatches"], config["algo"]["batch_size"]) == (0.99, 4, None)
    config = get_resolved_config("preset=rsl_rl", "algo.batch_size=32")
    assert (config["algo"]["minibatches"], config["algo"]["batch_size"]) == (None, 32)
    run_cli("train", "preset=rslrl").assert_usage_error("ppo/CartPole-v1", "ppo/rsl_rl")
    run_cli("train", "algo=sac", "preset=rsl_rl").assert_usage_error("does not exist for sac")


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ("CartPole-v1", False),
        ("fulmen/CartPole-v1", True),
        ("simulator_envs:Counters-v0", False),
        ("simulator_envs:ArrayCounters-v0", False),
        ("simulator_envs:IsaacPoint-v0", True),
    ],
)
def test_the_rsl_rl_preset_randomizes_episode_ages_where_the_env_supports_it(env, expected):
    assert get_resolved_config("preset=rsl_rl", f"env={env}")["env"]["randomize_episode_ages"] is expected


def test_a_fulmen_env_falls_back_to_the_presets_of_its_gymnasium_task():
    assert get_resolved_config("algo=impala", "env=fulmen/CartPole-v1")["preset"] == "impala/CartPole-v1"
    assert get_resolved_config("env=fulmen/CartPole-v1", "model.memory=gru")["preset"].endswith("CartPole-v1-memory")


def test_a_preset_extends_a_named_one():
    path = Path("my_conf/presets/ppo/Pendulum-v1.yaml")
    path.parent.mkdir(parents=True)
    path.write_text("extends: rsl_rl\nalgo: {epochs: 2, batch_size: 48}")
    arguments = ("--config-dir", "my_conf", "env=Pendulum-v1")
    config = get_resolved_config(*arguments)
    assert config["preset"] == "ppo/Pendulum-v1"
    assert [config["algo"][key] for key in ("epochs", "lr_schedule", "minibatches")] == [2, "adaptive", None]

    path.write_text("extends: rsl")
    run_cli("train", *arguments).assert_usage_error("extends", "Did you mean rsl_rl?")
    named_path = Path("my_conf/named_presets/ppo/rsl.yaml")
    named_path.parent.mkdir(parents=True)
    named_path.write_text("extends: rsl")
    run_cli("train", *arguments).assert_usage_error("extends itself")
