"""Sweeps whose jobs run in other processes: joblib's workers and submitit's jobs."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import pytest
from harness import (
    ROLLOUT_SMOKE_TEST,
    TRAIN_COMMAND,
    Run,
    are_state_dicts_equal,
    find_leaked_processes,
    run_cli,
    train,
    wait_until,
)
from toy_envs import format_signal_override

SMALL = (*ROLLOUT_SMOKE_TEST, "env.num_envs=2", "algo.epochs=1", "compile=false", "threads=1")
SECRET = "made-up-secret"


@contextlib.contextmanager
def start_sweep(*overrides):
    with Path("log").open("w") as log:
        command = [*TRAIN_COMMAND, "-m", *SMALL, "run_dir=sweep", *overrides]
        controller = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    try:
        yield controller
    finally:
        for process in find_leaked_processes(controller.pid, timeout_seconds=0):
            process.kill()
        controller.wait()


def find_files_with_secret():
    return [path for path in Path().rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("signal_number", "target", "seeds", "worker_count"),
    [
        (signal.SIGINT, "group", "1,2", 3),
        (signal.SIGTERM, "controller", "1,2,3", 2),
    ],
    ids=["Ctrl-C with an idle worker", "SIGTERM with a pending job"],
)
def test_a_signal_to_a_joblib_sweep_saves_every_running_job(signal_number, target, seeds, worker_count):
    launcher = ("hydra/launcher=joblib", f"hydra.launcher.n_jobs={worker_count}")
    slow_save = "callbacks.slow._target_=sweep_callbacks.DelaysSecondJobSave"
    with start_sweep(*launcher, f"seed={seeds}", "total_steps=1e8", "log_every_steps=64", slow_save) as controller:
        wait_until(lambda: all(Path(f"sweep/{index}/metrics.csv").exists() for index in range(2)), 240)
        (os.killpg if target == "group" else os.kill)(controller.pid, signal_number)
        assert controller.wait(120) == 130, Path("log").read_text()
        assert find_leaked_processes(controller.pid) == []
    for run in (Run("sweep/0"), Run("sweep/1")):
        assert run.summary["status"] == "interrupted"
        assert run.read_checkpoint()["fulmen"]["clock"]["env_steps"] == run.summary["env_steps"] > 0
    assert not Path("sweep/2").exists()
    assert "Traceback" not in Path("log").read_text() and "Warning" not in Path("log").read_text()


def test_sighup_saves_a_job_that_joblib_runs_in_the_controller():
    launcher = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=1")
    result = run_cli(
        "train",
        "-m",
        *SMALL,
        *launcher,
        "total_steps=1e5",
        "seed=1,2",
        "run_dir=sweep",
        format_signal_override(128, "SIGHUP"),
    )
    assert result.exit_code == 130 and Run("sweep/0").summary["status"] == "interrupted"
    assert (
        Run("sweep/0").read_checkpoint()["fulmen"]["clock"]["env_steps"] == Run("sweep/0").summary["env_steps"] >= 128
    )
    assert not Path("sweep/1").exists()


def test_a_submitit_job_outlives_the_submitter_and_resumes_when_requeued(monkeypatch):
    monkeypatch.setenv("API_KEY", SECRET)
    callback = "callbacks.preempt={_target_:sweep_callbacks.PreemptsOnce,api_key:${oc.env:API_KEY}}"
    with start_sweep("hydra/launcher=submitit_local", "seed=1", callback) as controller:
        wait_until(lambda: any(Path("sweep").glob(".submitit/*/*_submitted.pkl")), 240)
        controller.kill()
        controller.wait()
        wait_until(lambda: any(Path("sweep").glob(".submitit/*/*_result.pkl")), 240)
    assert Run("sweep/0").summary["status"] == "finished"
    assert Path("steps").read_text().split() == [str(steps) for steps in range(64, 513, 64)]  # none was repeated
    assert "Resuming at step" in next(Path("sweep").glob(".submitit/*/*.out")).read_text()
    assert find_files_with_secret() == []
    assert are_state_dicts_equal(Run("sweep/0").weights, train(*SMALL, "seed=1").weights)


def test_a_search_writes_and_prints_references_to_secrets(monkeypatch):
    monkeypatch.setenv("API_KEY", SECRET)
    callback = ("callbacks.key._target_=sweep_callbacks.RequiresApiKey", "callbacks.key.api_key=${oc.env:API_KEY}")
    search = ("hparams_search=ppo", "hydra.sweeper.n_trials=1", "hydra.sweeper.storage=sqlite:///search.db")
    result = run_cli("train", *SMALL, *search, *callback).assert_success()
    assert SECRET not in result.stdout + result.stderr and "${oc.env:API_KEY}" in result.stdout.splitlines()[-1]
    assert find_files_with_secret() == []
