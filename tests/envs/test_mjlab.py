"""mjlab's tasks. `make test-simulators` runs these tests in an environment that has mjlab."""

import importlib.util
import json
import os

import pytest
import torch
from harness import run_cli, train
from platformdirs import user_cache_path

import fulmen
from fulmen.envs.mjlab_tasks import make_mjlab_env

pytestmark = pytest.mark.skipif(importlib.util.find_spec("mjlab") is None, reason="needs mjlab")

TASK = "Mjlab-Cartpole-Balance"
SMALL_RUN = ("algo=ppo", "compile=false", "env.num_envs=4", "buffer.rollout_length=8", "eval.episodes=2")
WARP_CACHE_PATH = os.environ.get("WARP_CACHE_PATH", str(user_cache_path("warp")))


@pytest.fixture(autouse=True)
def share_kernel_cache(monkeypatch):
    """Each test has its own HOME, and compiling the kernels takes over a minute."""
    monkeypatch.setenv("WARP_CACHE_PATH", WARP_CACHE_PATH)


def step_from_seed(env, step_count):
    env.reset(seed=1)
    return [env.step(torch.ones(2, 1)) for _ in range(step_count)][-1]


def test_a_time_limit_gives_the_true_last_observation_and_resets_in_the_same_step():
    obs, reward, terminated, truncated, extras = step_from_seed(make_mjlab_env(TASK, 2, episode_length_s=0.25), 5)
    continued_obs, continued_reward, *_ = step_from_seed(make_mjlab_env(TASK, 2), 5)
    assert truncated.all() and not terminated.any()
    torch.testing.assert_close((extras["final_obs"], reward), (continued_obs, continued_reward))
    cart_speed_column = 3
    assert obs["actor"][:, cart_speed_column].abs().max() <= 0.01 < continued_obs["actor"][:, cart_speed_column].min()


def test_the_preset_trains_and_its_run_is_resumed_scored_and_exported():
    run = train(*SMALL_RUN, f"env=mjlab/{TASK}", "env.kwargs.episode_length_s=0.5", "total_steps=96")
    assert run.config["preset"] == f"ppo/mjlab/{TASK}"
    assert (run.config["model"]["actor_keys"], run.config["model"]["critic_keys"]) == (["actor"], ["critic"])
    assert set(run.read_column("episode/length")) == set(run.read_column("eval/length")) == {10}
    assert run.read_column("env/Episode_Reward/smooth_reward")
    run_cli("train", "resume=run", "total_steps=128").assert_success()
    assert json.loads(run_cli("eval", "run", "--episodes", "2", "--json").assert_success().stdout)["length"] == 10
    output = run_cli("export", "run", "--out", "policy.onnx").assert_success().stdout
    assert "actor" in output and "critic" not in output
    env = fulmen.load_env("run")
    assert fulmen.evaluate_policy(fulmen.load_policy("run"), env, 1).lengths.tolist() == [10]


def test_a_legged_robot_trains_with_the_family_preset():
    overrides = ("env=mjlab/Mjlab-Velocity-Flat-Unitree-Go1", "env.kwargs.episode_length_s=0.2", "total_steps=64")
    run = train(*SMALL_RUN, *overrides)
    assert run.config["preset"] == "ppo/mjlab"
    assert run.read_column("env/Episode_Reward/track_linear_velocity")


def test_an_unknown_id_or_setting_is_refused():
    run_cli("train", "env=mjlab/Mjlab-Cartpole-Balanse").assert_usage_error(f"Did you mean mjlab/{TASK}?")
    run_cli("train", f"env=mjlab/{TASK}", "env.kwargs.decimaton=1").assert_usage_error("Did you mean decimation?")
    run_cli("train", "env=mjlab/Mjlab-Tracking-Flat-Unitree-G1").assert_usage_error("needs a motion to track")
