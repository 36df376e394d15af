"""A run that is assembled in Python can be evaluated, reported, resumed and fine-tuned like any other."""

import functools
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from fault_injection import RequireKey
from gymnasium.envs.classic_control import CartPoleEnv
from harness import NO_EVALUATION, IterationCallback, Run, are_state_dicts_equal, fit, run_cli, train

import fulmen

SHORT_EVALUATION = fulmen.Evaluation(episodes=1, every_steps=0, max_episode_steps=50)


def fit_run(env="CartPole-v1", *callbacks, checkpoints="run/checkpoints", metrics="run/metrics.csv", **settings):
    settings = {"total_steps": 32, "num_envs": 2, "evaluation": SHORT_EVALUATION} | settings
    experience = fulmen.Experience(env, fulmen.GAEBuffer(8), **settings)
    callbacks = (*callbacks, fulmen.Checkpoints(checkpoints)) if checkpoints else callbacks
    logger = fulmen.MetricsFile(metrics) if metrics else False
    algorithm = fulmen.A2C(experience.spaces, lr=0.01, seed=3, compile=False)
    fit(algorithm, experience, *callbacks, logger=logger, enable_checkpointing=bool(checkpoints))
    return Run()


def get_saved_config():
    return Run().read_checkpoint()["fulmen"]["config"]


def test_the_config_and_a_resume_equal_those_of_the_command_line():
    model = fulmen.Model(hidden_sizes=(8,))
    buffer = fulmen.PrioritizedBuffer(500, n_step=2)
    experience = fulmen.Experience("CartPole-v1", buffer, total_steps=200, evaluation=SHORT_EVALUATION, frame_stack=2)
    algorithm = fulmen.DQN(experience.spaces, model, optimizer=functools.partial(torch.optim.SGD, momentum=0.9), seed=3)
    interrupt = IterationCallback(lambda *_: algorithm.clock.env_steps == 148 and signal.raise_signal(signal.SIGINT))
    callbacks = (interrupt, fulmen.Stop(), fulmen.Checkpoints("run/checkpoints"))
    fit(algorithm, experience, *callbacks, logger=fulmen.MetricsFile("run/metrics.csv"), enable_checkpointing=True)
    assert Run().summary["status"] == "interrupted" and Run().config == get_saved_config()

    expected = train(
        *("algo=dqn", "preset=none", "seed=3", "total_steps=200", "log_every_steps=2", "trainer=cpu"),
        *("buffer=prioritized", "buffer.capacity=500", "buffer.n_step=2", "model.hidden_sizes=[8]"),
        *("algo.optimizer={_target_:torch.optim.SGD,momentum:0.9}", "env.frame_stack=2"),
        *("eval.episodes=1", "eval.every_steps=0", "eval.max_episode_steps=50"),
        run_directory="expected",
    )
    assert Run().config == expected.config | {"run_dir": None}
    run_cli("train", "resume=run").assert_success()
    assert are_state_dicts_equal(Run().weights, expected.weights)
    assert Run().read_column("env_steps") == expected.read_column("env_steps")


@pytest.mark.parametrize(
    ("checkpoints", "metrics", "run_directory"),
    [
        ("run/checkpoints", "run/metrics.csv", "run"),
        ("run", "run/metrics.csv", "run"),
        ("run/saved", "run/metrics.csv", "run"),
        ("checkpoints", "metrics.csv", "."),
        ("run/checkpoints", None, "run"),
    ],
)
def test_the_commands_open_each_layout(checkpoints, metrics, run_directory):
    fit_run(checkpoints=checkpoints, metrics=metrics)
    assert "CartPole-v1" in run_cli("eval", run_directory, "--episodes=1").assert_success().stdout
    assert fulmen.load_env(run_directory).spec.id == "CartPole-v1"
    if metrics:
        assert "Left out" not in run_cli("report", run_directory).assert_success().stdout
    run_cli("train", f"resume={run_directory}", "total_steps=64").assert_success()
    assert Run(run_directory).read_column("env_steps")[-1] == 64 and not Path("runs").exists()
    assert torch.load(Path(checkpoints, "last.ckpt"))["fulmen"]["clock"]["env_steps"] == 64


def test_a_metrics_file_alone_can_be_reported():
    assert fit_run(checkpoints=None).summary["status"] == "finished"
    assert "Left out" not in run_cli("report", "run").assert_success().stdout


def test_a_users_own_config_file_is_not_overwritten():
    Path("config.yaml").write_text("mine: 1")
    fit_run(checkpoints="checkpoints", metrics="metrics.csv")
    assert Path("config.yaml").read_text() == "mine: 1" and not Path("summary.json").exists()
    run_cli("train", "resume=checkpoints", "total_steps=64").assert_success()
    assert Path("config.yaml").read_text() == "mine: 1"


def test_a_refused_second_run_leaves_the_first_runs_files():
    run = fit_run()
    config, summary = run.config, run.summary
    with pytest.raises(fulmen.UsageError, match="another run's checkpoints"):
        fit_run("Acrobot-v1")
    assert (run.config, run.summary) == (config, summary)


RESCALE = functools.partial(gym.wrappers.RescaleAction, min_action=np.float32([0]), max_action=np.float32([1]))


@pytest.mark.parametrize(
    ("make_source", "settings"),
    [
        (lambda: "Pendulum-v1", {"kwargs": {"g": 5.0, "max_episode_steps": 7}, "wrappers": [RESCALE]}),
        (lambda: RESCALE(gym.make("Pendulum-v1", g=5.0, max_episode_steps=7)), {}),
        (lambda: functools.partial(gym.make, "Pendulum-v1", g=5.0, max_episode_steps=7), {"wrappers": [RESCALE]}),
    ],
    ids=["id", "object", "function"],
)
def test_an_env_is_rebuilt_with_its_kwargs_and_wrappers(make_source, settings):
    fit_run(make_source(), **settings)
    run_cli("train", "resume=run", "total_steps=64").assert_success()
    train("init_from=run", "total_steps=16", "buffer.rollout_length=2", "eval.episodes=0", run_directory="child")
    for run_directory in ("run", "child"):
        env = fulmen.load_env(run_directory)
        assert (env.unwrapped.g, env.spec.max_episode_steps, env.action_space.low[0]) == (5.0, 7, 0)


def make_modified_env():
    env = gym.make("CartPole-v1")
    env.unwrapped.gravity = 20.0
    return env


@pytest.mark.parametrize(
    ("make_source", "phrase"),
    [
        (lambda: lambda: gym.make("CartPole-v1"), "a lambda"),
        (CartPoleEnv, "no spec"),
        (make_modified_env, "gravity was changed"),
    ],
)
def test_an_env_that_cannot_be_named_is_reported_as_such(make_source, phrase):
    fit_run(make_source())
    for command in (["eval", "run"], ["train", "resume=run"], ["train", "init_from=run"]):
        run_cli(*command).assert_usage_error("made from Python", "env.id", phrase)
    with pytest.raises(fulmen.UsageError, match=phrase):
        fulmen.load_env("run")
    run_cli("eval", "run", "--env=CartPole-v1", "--episodes=1").assert_success()


def test_a_secret_from_the_environment_is_saved_as_a_reference(monkeypatch):
    monkeypatch.setenv("SIM_KEY", "made-up-secret")
    fit_run(wrappers=[functools.partial(RequireKey, api_key="made-up-secret")], evaluation=NO_EVALUATION)
    assert not [path for path in Path().rglob("*") if path.is_file() and b"made-up-secret" in path.read_bytes()]
    run_cli("train", "resume=run", "total_steps=64").assert_success()


class TransformsArguments(fulmen.SAC):
    def __init__(self, spaces, model=None, *, horizon=64, **settings):
        super().__init__(spaces, model, **settings)
        self.horizon = horizon // 2
        self.lr, self.seed = self.lr / 2, self.seed + 1


def test_a_subclass_is_saved_with_its_arguments_and_the_resolved_defaults(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    overrides = ("algo=sac", "preset=none", "algo._target_=test_python_runs.TransformsArguments", "algo.lr=0.01")
    config = train(*overrides, "total_steps=2", "buffer.capacity=10", "eval.episodes=0").config
    assert (config["algo"]["horizon"], config["algo"]["lr"], config["seed"]) == (64, 0.01, 0)
    assert (config["algo"]["target_entropy"], config["model"]["hidden_sizes"]) == (-1.0, [256, 256])
    run_cli("train", "resume=run", "total_steps=4").assert_success()

    experience = fulmen.Experience("Pendulum-v1", fulmen.ReplayBuffer(10), total_steps=2, evaluation=NO_EVALUATION)
    fit(TransformsArguments(experience.spaces, lr=0.01), experience, logger=fulmen.MetricsFile("python/metrics.csv"))
    assert Run("python").config["algo"] | {"_target_": None} == config["algo"] | {"_target_": None}


class DoublesRolloutLength(fulmen.GAEBuffer):
    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)
        self.rollout_length *= 2


def test_a_buffer_subclass_is_saved_with_its_arguments():
    experience = fulmen.Experience("CartPole-v1", DoublesRolloutLength(2), total_steps=1, evaluation=NO_EVALUATION)
    fit(fulmen.A2C(experience.spaces, compile=False), experience, logger=fulmen.MetricsFile("run/metrics.csv"))
    assert (experience.buffer.rollout_length, Run().config["buffer"]["rollout_length"]) == (4, 2)
