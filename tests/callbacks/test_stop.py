import os
import shlex
import signal
from pathlib import Path

import pytest
from harness import ROLLOUT_SMOKE_TEST, ROOT, Run, find_leaked_processes, run_cli, start_training_process, train
from toy_envs import format_signal_override

ASYNC = (
    *ROLLOUT_SMOKE_TEST,
    "env.vectorization=async",
    "env.num_envs=4",
    "total_steps=1e8",
    "log_every_steps=128",
    "run_dir=run",
)


@pytest.mark.parametrize(("signal_number", "devices"), [(signal.SIGINT, 2), (signal.SIGTERM, 1)])
def test_a_signal_to_the_process_group_saves_and_leaks_no_process(signal_number, devices):
    child = start_training_process(*ASYNC, f"trainer.devices={devices}")
    os.killpg(child.pid, signal_number)
    assert child.wait(20) != 0 and not find_leaked_processes(child.pid)
    output, clock = Path("log").read_text(), Run().read_checkpoint()["fulmen"]["clock"]
    assert shlex.join([str(ROOT / "train.py"), "resume=run"]) in output and "Traceback" not in output
    assert (
        clock["updates"] == 10 * clock["env_steps"] / (128 * devices)
        and clock["env_steps"] == Run().summary["env_steps"]
    )


@pytest.mark.parametrize(
    ("overrides", "ready_path"),
    [(["trainer.devices=2"], "run/metrics.csv"), (["-m", "seed=1,2", "hydra/launcher=joblib"], "run/1/metrics.csv")],
)
def test_no_process_outlives_sigkill_of_the_main_process(overrides, ready_path):
    child = start_training_process(*ASYNC, *overrides, ready_path=ready_path)
    assert child.poll() is None, Path("log").read_text()
    child.kill()
    child.wait()
    assert not find_leaked_processes(child.pid, 15)


@pytest.mark.parametrize(
    ("overrides", "phrase"),
    [
        ([], "simulated env failure"),
        (["env.kwargs.fault=crash"], "died with exit code 3"),
        (["trainer.devices=2", "env.kwargs.fault_rank=1"], "simulated env failure"),
    ],
)
def test_a_failing_env_ends_the_whole_run_with_its_own_error(overrides, phrase):
    child = start_training_process(*ASYNC, "env=toy_envs:Faulty-v0", "checkpoint.every_steps=1", *overrides)
    assert child.wait(20) == 1 and not find_leaked_processes(child.pid)
    assert phrase in Path("log").read_text() and "gloo" not in Path("log").read_text()
    assert Run().summary["status"] == "failed" and Run().read_checkpoint()["fulmen"]["clock"]["updates"] == 10


def test_the_signal_handlers_are_restored():
    handler = signal.getsignal(signal.SIGINT)
    assert (
        run_cli(
            "train", *ROLLOUT_SMOKE_TEST, "total_steps=1e6", "run_dir=run", format_signal_override(256, "SIGINT")
        ).exit_code
        == 130
    )
    assert signal.getsignal(signal.SIGINT) is handler and signal.set_wakeup_fd(-1) == -1


def test_training_stops_at_the_eval_return_threshold():
    run = train("total_steps=1e6", "compile=false", "eval.every_steps=512", "stop.eval_return=60")
    *earlier, last = run.read_column("eval/return")
    assert run.summary["status"] == "finished" and last >= 60 and all(score < 60 for score in earlier)
    steps = run.summary["env_steps"]
    run_cli("train", "resume=run").assert_success()
    assert run.summary["env_steps"] == steps
    run_cli("train", "stop.eval_return=1", "eval.episodes=0").assert_usage_error("needs periodic evaluation")


def test_the_wall_clock_budget_ends_with_an_evaluation():
    summary = train(*ROLLOUT_SMOKE_TEST, "total_steps=1e9", "compile=false", "stop.minutes=0.01").summary
    assert summary["status"] == "finished" and summary["wall_seconds"] >= 0.6 and summary["eval_episodes"] == 2
    run_cli("train", "resume=run").assert_success()
    assert Run().summary["env_steps"] == summary["env_steps"]
