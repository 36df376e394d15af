"""gymnax's envs. `make test-simulators` runs these tests in an environment that has gymnax."""

import pytest
import torch
from env_harness import make_config
from harness import get_smoke_test_overrides, run_cli, train

import fulmen
from fulmen.data.tensor_collector import TensorCollector
from fulmen.envs.call_log import CallLog
from fulmen.envs.gymnax_envs import GymnaxEnv
from fulmen.envs.simulator import Simulator

gymnax = pytest.importorskip("gymnax")


@pytest.mark.parametrize("name", [name for name in gymnax.registered_envs if "MNIST" not in name])  # that downloads
def test_every_env_steps_within_its_declared_shapes(name):
    config = make_config(f"gymnax/{name}", 3)
    simulator = Simulator(config)
    envs = simulator.make_envs(config, simulator.spaces, CallLog(config))
    collector = TensorCollector(envs, fulmen.PPO(simulator.spaces, fulmen.Model([4])).policy, 4)
    collector.reset([0])
    assert collector.collect().reward.shape == (4, 3)


def test_a_time_limit_truncates_with_the_true_last_observation():
    env = GymnaxEnv("Pendulum-v1", 2, max_steps_in_episode=2)
    reference = GymnaxEnv("Pendulum-v1", 2)
    for vector_env in (env, reference):
        vector_env.reset(seed=1)
        vector_env.step(torch.ones(2, 1))
    obs, _, terminated, truncated, info = env.step(torch.ones(2, 1))
    assert truncated.all() and not terminated.any()
    torch.testing.assert_close(info["final_obs"], reference.step(torch.ones(2, 1))[0])
    assert not torch.allclose(obs, info["final_obs"])


def test_random_ages_spread_the_time_limits():
    env = GymnaxEnv("Pendulum-v1", 256, max_steps_in_episode=8)
    env.reset(seed=0)
    env.randomize_episode_ages()
    counts = [int(env.step(torch.zeros(256, 1))[3].sum()) for _ in range(8)]
    assert sum(counts) == 256 and min(counts) > 10


def test_the_preset_trains_and_its_run_is_scored_and_exported():
    run = train(
        "algo=ppo", "env=gymnax/breakout-minatar", "total_steps=1e5", "compile=false", "env.log_info=[discount]"
    )
    assert (run.config["preset"], run.config["env"]["id"]) == ("ppo/gymnax/Breakout-MinAtar", "gymnax/Breakout-MinAtar")
    returns = run.read_column("episode/return")
    assert returns[0] < 1 < returns[-1]
    assert set(run.read_column("episode/info/discount")) == {0}
    run_cli("eval", "run").assert_success()
    run_cli("export", "run", "--out", "policy.onnx").assert_success()
    run_cli("eval", "run", "--video", "episode.gif").assert_usage_error()
    env = fulmen.load_env("run")
    assert env.observation_space.contains(env.reset(seed=0)[0])


def test_an_off_policy_algorithm_trains():
    run = train(*get_smoke_test_overrides("sac"), "env=gymnax/Pendulum-v1", "env.num_envs=4", "compile=false")
    assert run.read_column("eval/length") == [200]


def test_an_unknown_id_or_argument_is_refused():
    run_cli("train", "env=gymnax/Brekout-MinAtar").assert_usage_error("Did you mean gymnax/Breakout-MinAtar?")
    run_cli("train", "env=gymnax/CartPole-v1", "env.kwargs.gravty=1").assert_usage_error("Did you mean gravity?")
