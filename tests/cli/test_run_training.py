"""`fulmen.run_training` is the command line as a function, and restores the process-wide state."""

import gc
import logging
import os
import random
import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hydra
import pytest
import torch
from harness import ROLLOUT_SMOKE_TEST, Run, are_state_dicts_equal, run_subprocess, train
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from pytorch_lightning.utilities import rank_zero_only
from toy_envs import format_signal_override

import fulmen

SMALL = (*ROLLOUT_SMOKE_TEST, "total_steps=64", "env.num_envs=2", "algo.epochs=1", "eval.episodes=1", "compile=false")


def capture_process_state():
    loggers = [logging.getLogger(name) for name in ("", "fulmen", "pytorch_lightning.utilities.rank_zero")]
    return {
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "threads": torch.get_num_threads(),
        "logging": [(list(logger.handlers), logger.level, logger.propagate) for logger in loggers],
        "warnings": list(warnings.filters),
        "sys": (list(sys.path), list(sys.argv), sys.stdout, sys.stderr, sys.excepthook),
        "os": (Path.cwd(), dict(os.environ)),
        "logging rank": rank_zero_only.rank,
        "gc": (gc.get_freeze_count() > 0, gc.isenabled()),
        "random": (random.getstate(), torch.get_rng_state().tolist()),
        "hydra": (GlobalHydra.instance().hydra, HydraConfig.instance().cfg, dict(SourcesRegistry.instance().types)),
    }


def test_the_run_equals_that_of_the_command_line_with_its_preset():
    overrides = ("algo=A2C", "env=cartpole", "total_steps=80", "eval.episodes=1", "eval.every_steps=0")
    run, expected = Run(fulmen.run_training(*overrides)), train(*overrides)
    assert run.directory.parent == Path("runs").resolve() and run.config["preset"] == "a2c/CartPole-v1"
    assert run.config | {"run_dir": "run"} == expected.config
    assert are_state_dicts_equal(run.weights, expected.weights)


def test_the_process_state_is_restored_after_success_failure_and_interrupt(capsys, monkeypatch):
    monkeypatch.setattr(rank_zero_only, "rank", 1)  # as in the caller's own distributed job
    Path("local_wrappers.py").write_text("import gymnasium\nclass Same(gymnasium.Wrapper): pass")
    overrides = (*SMALL, "threads=3", "env.wrappers=[local_wrappers.Same]")
    expected = capture_process_state()

    fulmen.run_training(*overrides)
    assert capture_process_state() == expected

    with pytest.raises(RuntimeError, match="simulated env failure"):
        fulmen.run_training(*overrides, "env=toy_envs:Faulty-v0", "total_steps=512")
    assert capture_process_state() == expected

    with pytest.raises(KeyboardInterrupt):
        fulmen.run_training(*overrides, "total_steps=1e6", "run_dir=run", format_signal_override(64, "SIGINT"))
    assert capture_process_state() == expected
    assert Run().summary["status"] == "interrupted"
    assert Run().read_checkpoint()["fulmen"]["clock"]["env_steps"] == Run().summary["env_steps"] > 0
    assert "fulmen.run_training('resume=run')" in capsys.readouterr().out


def test_it_runs_inside_the_callers_hydra_session_with_a_config_directory():
    Path("my/experiment").mkdir(parents=True)
    Path("my/experiment/x.yaml").write_text("# @package _global_\nseed: 3\nrun_dir: ${hydra:runtime.choices.algo}")
    with hydra.initialize_config_dir(str(Path("my").absolute())):
        expected = GlobalHydra.instance().hydra
        run = Run(fulmen.run_training("--config-dir=my", "+experiment=x", *SMALL))
        assert GlobalHydra.instance().hydra is expected
    assert (run.directory.name, run.config["seed"]) == ("ppo", 3)


def test_calls_from_two_threads_give_the_same_weights():
    with ThreadPoolExecutor(2) as executor:
        first, second = map(Run, executor.map(lambda _: fulmen.run_training(*SMALL), range(2)))
    assert are_state_dicts_equal(first.weights, second.weights)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["algo.gama=0.9"], "Did you mean algo.gamma"),
        (["totl_steps=5"], "Did you mean total_steps"),
        (["algo=pp0"], "Did you mean ppo"),
        (["algo.lr=-1"], "algo.lr=-1"),
        (["algo.lr=[1"], "Cannot read the argument"),
        (["seed=1,2"], "in a loop"),
        (["-m", "seed=1"], "in a loop"),
        (["hparams_search=ppo"], "in a loop"),
        (["--help"], "KEY=VALUE"),
        (["--config-dir", "missing"], "not a directory"),
        ([["algo=sac"]], "one string per override"),
    ],
)
def test_invalid_arguments_raise_a_usage_error(arguments, pattern):
    with pytest.raises(fulmen.UsageError, match=pattern):
        fulmen.run_training(*arguments)
    assert not Path("runs").exists()


SCRIPT = """
import sys
sys.ps1 = ">>> "  # as in a notebook, where Lightning refuses its own DDP launcher
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv
import fulmen

class Pole(CartPoleEnv):
    pass

class Mine(fulmen.PPO):
    pass

print("script started")
gym.register("Pole-v0", Pole, max_episode_steps=20)
excepthook = sys.excepthook
fulmen.run_training(*{overrides!r})
assert sys.excepthook is excepthook
"""


def test_an_interactive_script_without_a_main_guard_trains_its_own_classes_on_two_ranks():
    own_classes = ("env=Pole-v0", "algo._target_=__main__.Mine")
    overrides = (*SMALL, *own_classes, "trainer.devices=2", "env.vectorization=async", "run_dir=run")
    Path("script.py").write_text(SCRIPT.format(overrides=overrides))
    result = run_subprocess(sys.executable, "script.py").assert_success()
    assert result.stdout.count("script started") == 1 and result.stderr == ""
    assert len(Run().read_checkpoint()["fulmen"]["ranks"]) == 2
