"""A run saves its weights before it exits on a signal or an error."""

import errno
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from fault_injection import (
    format_directory_change_override,
    format_evaluation_failure_overrides,
    format_step_failure_override,
)
from harness import (
    ROLLOUT_SMOKE_TEST,
    TRAIN_COMMAND,
    Run,
    are_state_dicts_equal,
    find_leaked_processes,
    get_smoke_test_overrides,
    run_cli,
    start_training_process,
    train,
    wait_until,
)
from toy_envs import format_signal_override

import fulmen

LONG = (*ROLLOUT_SMOKE_TEST, "compile=false", "total_steps=1e8", "log_every_steps=256", "run_dir=run")
EVALUATING = (*ROLLOUT_SMOKE_TEST, "total_steps=1024", "eval.every_steps=512")


def get_saved_steps(run=None, name="last"):
    return (run or Run()).read_checkpoint(name)["fulmen"]["clock"]["env_steps"]


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_training_continues_without_an_output_and_sigint_saves():
    command = [*TRAIN_COMMAND, *LONG, "env.wrappers=[fault_injection.PrintEachStep]"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
        while child.stdout.readline() not in (b"step\n", b""):
            pass
        child.stdout.close()
        wait_until(lambda: child.poll() or (Path("run/metrics.csv").exists() and len(Run().rows) > 3))
        child.send_signal(signal.SIGINT)
    assert child.returncode == 130 and get_saved_steps() == Run().summary["env_steps"] > 768


@pytest.mark.parametrize("name", ["SIGHUP", "SIGQUIT", "SIGUSR1", "SIGXCPU"])
def test_other_terminating_signals_save(name):
    signal_number = getattr(signal, name)
    previous = signal.signal(signal_number, signal.SIG_DFL)
    result = run_cli("train", *LONG, format_signal_override(256, name))
    assert signal.signal(signal_number, previous) == signal.SIG_DFL
    assert result.exit_code == 130 and get_saved_steps() == 512


def test_an_ignored_sighup_stays_ignored():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert (
            train(*ROLLOUT_SMOKE_TEST, "total_steps=1024", format_signal_override(256, "SIGHUP")).summary["status"]
            == "finished"
        )
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_a_forwarded_copy_of_a_signal_does_not_abort():
    assert run_cli("train", *LONG, format_signal_override(256, "SIGINT", count=2)).exit_code == 130
    assert get_saved_steps() == 512 and Run().read_checkpoint()["fulmen"]["ranks"][0]["experience"]["collector"]


@pytest.mark.parametrize("action", ["sleep", "block"])
def test_a_hung_env_logs_a_message_at_the_first_signal_and_is_saved_at_the_second(action):
    child = start_training_process(*LONG, format_step_failure_override(action, step_index=70), ready_path="failed")
    time.sleep(0.3)
    child.terminate()
    wait_until(lambda: "stopping and saving" in Path("log").read_text(), 10)
    time.sleep(0.7)
    assert child.poll() is None
    child.terminate()
    assert child.wait(30) == 130 and not find_leaked_processes(child.pid)
    assert get_saved_steps() == 512 and Run().summary["status"] == "interrupted"
    run_cli("train", "resume=run", "total_steps=1024").assert_success()


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_an_env_can_terminate_a_process_that_it_forks():
    assert (
        train(*ROLLOUT_SMOKE_TEST, format_step_failure_override("terminate_child", step_index=3)).summary["status"]
        == "finished"
    )


@pytest.mark.parametrize(("action", "phrase"), [("raise", "simulator has crashed"), ("exit", "licence has expired")])
def test_a_failing_env_saves_the_weights_and_the_replay(action, phrase):
    overrides = (
        *get_smoke_test_overrides("dqn"),
        "checkpoint.every_steps=100",
        "total_steps=300",
        format_step_failure_override(action, step_index=150),
    )
    result = run_cli("train", *overrides, "run_dir=run")
    assert result.exit_code == 1 and phrase in result.stderr and Run().summary["status"] == "failed"
    assert get_saved_steps() == 148 and get_saved_steps(name="step-100") == 100
    assert {path.name for path in Path("run").glob("*/replay-*")} == {"replay-100-rank0.bin", "replay-148-rank0.bin"}
    assert "refills" not in run_cli("train", "resume=run").assert_success().stderr
    assert Run().summary["env_steps"] == 300


def test_rank_zero_saves_when_another_rank_fails():
    result = run_cli(
        "train", *LONG, "trainer.devices=2", format_step_failure_override("raise", step_index=70, target_rank=1)
    )
    assert result.exit_code == 1 and get_saved_steps() == 1024
    run_cli("train", "resume=run", "total_steps=2048").assert_success()


@pytest.mark.parametrize(
    ("action", "devices", "code"), [("raise", 1, 1), ("signal", 1, 130), ("raise", 2, 1), ("signal", 2, 130)]
)
def test_a_failed_or_cancelled_evaluation_is_saved_and_repeated_exactly(action, devices, code):
    overrides = (
        *EVALUATING,
        f"trainer.devices={devices}",
        *format_evaluation_failure_overrides(action, target_rank=devices - 1),
    )
    result = run_cli("train", *overrides, "run_dir=run")
    assert result.exit_code == code and get_saved_steps() == 512 and not Path("run/checkpoints/best.ckpt").exists()
    assert ("simulator has crashed" in result.stderr) == (action == "raise")
    run_cli("train", "resume=run").assert_success()
    reference = train(*overrides, run_directory="reference")
    assert are_state_dicts_equal(Run().weights, reference.weights)
    assert (
        Run().read_column("eval/return") == reference.read_column("eval/return")
        and len(Run().read_column("eval/return")) == 2
    )


def test_the_final_weights_are_on_disk_before_the_final_evaluation_starts():
    child = start_training_process(
        *ROLLOUT_SMOKE_TEST, *format_evaluation_failure_overrides("sleep"), "run_dir=run", ready_path="failed"
    )
    child.kill()
    child.wait()
    assert get_saved_steps() == 512
    run_cli("train", "resume=run", "eval.episodes=3").assert_success()
    assert Run().summary["eval_episodes"] == 3 and Run().read_checkpoint()["fulmen"]["score"] is not None


def test_the_threads_and_processes_of_an_env_end_with_the_run():
    child = start_training_process(
        *ROLLOUT_SMOKE_TEST,
        format_step_failure_override("leave_running", step_index=1),
        "run_dir=run",
        ready_path="run/summary.json",
    )
    assert child.wait(30) == 0 and not find_leaked_processes(child.pid)


def test_an_error_from_close_is_shown_and_the_run_is_finished():
    result = run_cli(
        "train", *ROLLOUT_SMOKE_TEST, format_step_failure_override("close"), "run_dir=run"
    ).assert_success()
    assert "already gone" in result.stderr and Run().summary["status"] == "finished"


def test_a_renamed_run_directory_gets_all_files():
    assert (
        "renamed"
        in run_cli("train", *EVALUATING, format_directory_change_override("rename"), "run_dir=run")
        .assert_success()
        .stdout
    )
    run = Run("renamed")
    assert not Path("run").exists() and get_saved_steps(run) == run.rows[-1]["env_steps"] == 1024


def test_a_retargeted_symlink_does_not_modify_the_other_run():
    files = read_files(train(*ROLLOUT_SMOKE_TEST, run_directory="other").directory)
    Path("current").mkdir()
    Path("run").symlink_to("current")
    train(*EVALUATING, format_directory_change_override("retarget"))
    assert read_files("other") == files and get_saved_steps(Run("current")) == 1024


def test_the_weights_of_a_deleted_run_directory_are_saved_elsewhere():
    result = run_cli("train", *EVALUATING, format_directory_change_override("delete"), "run_dir=run")
    (path,) = Path("home").rglob("last.ckpt")
    assert result.exit_code == 1 and str(path) in result.stderr
    run_cli("train", f"resume={path}", "callbacks.change=null").assert_success()


def test_the_weights_are_saved_when_the_replay_cannot_be_written(monkeypatch):
    def raise_file_too_large(self, file):
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))

    monkeypatch.setattr(fulmen.ReplayBuffer, "save", raise_file_too_large)
    result = run_cli("train", *get_smoke_test_overrides("dqn"), "run_dir=run")
    assert result.exit_code == 1 and "checkpoint.replay=false" in result.stderr and get_saved_steps() == 200
    run_cli("train", "resume=run", "checkpoint.replay=false", "total_steps=300").assert_success()


def test_a_symlink_in_a_run_directory_is_replaced_and_not_followed():
    train(*ROLLOUT_SMOKE_TEST)
    Path("link_target").write_text("kept")
    for name in ("curve.png", "summary.json.partial", "checkpoints/last.ckpt.partial"):
        Path("run", name).unlink(missing_ok=True)
        Path("run", name).symlink_to(Path("link_target").absolute())
    run_cli("train", "resume=run", "total_steps=768").assert_success()
    assert Path("link_target").read_text() == "kept"


def test_a_missing_checkpoint_or_replay_is_refused_and_nothing_changes():
    assert (
        run_cli(
            "train",
            *get_smoke_test_overrides("dqn"),
            "log_every_steps=50",
            format_signal_override(50),
            "run_dir=complete",
        ).exit_code
        == 130
    )
    for pattern, phrase in [
        ("*/replay-*", "checkpoint.replay=false"),
        ("*/last.ckpt", "last.ckpt is missing"),
        ("*/*", "last.ckpt is missing"),
    ]:
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("complete", "run")
        for path in [*Path("run").glob(pattern), Path("run/summary.json")]:  # as after SIGKILL
            path.unlink()
        files = read_files("run")
        run_cli("train", "resume=run").assert_usage_error(phrase)
        assert read_files("run") == files


@pytest.mark.parametrize(
    ("name", "damage", "phrase"),
    [
        ("config.yaml", lambda text: text[: text.index(b"trainer:")], "truncated"),
        ("metrics.csv", lambda text: text.replace(b"episode", "épisode".encode("cp1252")), "not UTF-8"),
        ("metrics.csv", lambda text: text.replace(b",", b";"), "comma-separated"),
        ("metrics.csv", lambda text: text.replace(b"\n256,", b"\n256,x"), "could not convert"),
    ],
)
def test_a_damaged_text_file_is_named_and_nothing_changes(name, damage, phrase):
    path = train(*ROLLOUT_SMOKE_TEST).directory / name
    path.write_bytes(damage(path.read_bytes()))
    files = read_files("run")
    run_cli("train", "resume=run", "total_steps=768").assert_usage_error(name, phrase)
    assert read_files("run") == files
    path.unlink()
    run_cli("train", "resume=run", "total_steps=768").assert_success()
    assert get_saved_steps() == 768


def test_metrics_that_a_spreadsheet_saved_again_are_continued():
    path = train(*ROLLOUT_SMOKE_TEST).directory / "metrics.csv"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n256,", b"\n2.56E+02,"))
    run_cli("train", "resume=run", "total_steps=768").assert_success()
    assert Run().read_column("env_steps") == [256, 512, 768]


def test_a_run_directory_called_checkpoints_resumes():
    run = train(*ROLLOUT_SMOKE_TEST, run_directory="checkpoints")
    run_cli("train", "resume=checkpoints", "total_steps=768").assert_success()
    assert get_saved_steps(run) == 768


def test_extending_keeps_the_final_checkpoint_and_prints_the_new_learning_rate():
    weights = train(*ROLLOUT_SMOKE_TEST, "algo.lr=1e-3", "algo.lr_schedule=linear").weights
    result = run_cli(
        "train", "resume=run", "total_steps=2048", "checkpoint.every_steps=256", "checkpoint.keep=1"
    ).assert_success()
    assert "from 0.0005 to 0.00075" in result.stdout
    assert are_state_dicts_equal(Run().read_checkpoint("final-512")["state_dict"], weights)


@pytest.mark.parametrize("change", ["eval.episodes=3", "+eval.env_kwargs.length=2", "eval.max_episode_steps=500"])
def test_scores_from_other_evaluation_settings_are_not_compared(change):
    train(*ROLLOUT_SMOKE_TEST, "env=toy_envs:Counter-v0", "env.kwargs.length=9")
    assert "best-512.ckpt" in run_cli("train", "resume=run", "total_steps=768", change).assert_success().stdout
    assert (get_saved_steps(name="best"), get_saved_steps(name="best-512")) == (768, 512)


def test_resuming_a_finished_run_sends_no_action():
    train(*ROLLOUT_SMOKE_TEST, "env.wrappers=[fault_injection.PrintEachStep]")
    assert "step\n" not in run_cli("train", "resume=run").assert_success().stdout
