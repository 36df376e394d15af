import errno
import os
from pathlib import Path

import filelock
import pytest
import torch
from harness import ROLLOUT_SMOKE_TEST, Run, get_smoke_test_overrides, run_cli, train
from pytorch_lightning import Callback

import fulmen
from fulmen.runtime import files


@pytest.fixture
def saved_names(monkeypatch):
    """The names of the files that have been written."""
    names, replace = [], Path.replace
    monkeypatch.setattr(Path, "replace", lambda path, target: (names.append(target.name), replace(path, target))[1])
    return names


def test_each_period_saves_once_and_old_replay_files_are_deleted(saved_names):
    train(*get_smoke_test_overrides("sac"), "total_steps=1024", "checkpoint.every_steps=256")
    assert saved_names.count("last.ckpt") == 4 + 1  # the final one is written again with its score
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == [
        "best.ckpt",
        "last.ckpt",
        "replay-1024-rank0.bin",
    ]


def test_every_minutes_triggers_saves(saved_names):
    train(*ROLLOUT_SMOKE_TEST, "total_steps=1024", "checkpoint.every_minutes=1e-9")
    assert saved_names.count("last.ckpt") == 4 + 1  # the final one is written again with its score


class ShortensEvaluationEpisodes(Callback):
    def on_validation_end(self, trainer, algorithm):
        for env in algorithm.trainer.datamodule.evaluator.envs.envs:
            env.unwrapped.length -= 1


def test_best_keeps_the_highest_score_when_later_scores_fall(monkeypatch, request):
    monkeypatch.syspath_prepend(request.path.parent)
    env = (
        "env=toy_envs:Counter-v0",
        "env.kwargs.length=9",
        "callbacks.worse._target_=test_checkpoints.ShortensEvaluationEpisodes",
    )
    run = train(*ROLLOUT_SMOKE_TEST, *env, "total_steps=1024", "eval.every_steps=256")
    assert run.read_column("eval/return") == [9, 8, 7, 6]
    assert [run.read_checkpoint(name)["fulmen"]["clock"]["env_steps"] for name in ("last", "best")] == [1024, 256]


@pytest.mark.parametrize("failing_name", ["last.ckpt", "replay-400-rank0.bin"])
def test_a_full_disk_is_reported_and_leaves_the_previous_files_intact(failing_name, monkeypatch):
    train(*get_smoke_test_overrides("dqn"))
    fsync = os.fsync

    def fail_fsync(descriptor):
        if Path("run/checkpoints", failing_name + files.PARTIAL_SUFFIX).exists():
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_fsync)
        result = run_cli("train", "resume=run", "total_steps=400")
    assert result.exit_code == 1 and "No space left" in result.stderr
    complete_name = "last" if failing_name == "last.ckpt" else "final-200"
    assert Run().read_checkpoint(complete_name)["fulmen"]["clock"]["env_steps"] == 200
    assert Path("run/checkpoints/replay-200-rank0.bin").exists()
    newest_path = result.stderr.partition("The weights of step 400 are saved in ")[2].splitlines()[0]
    assert torch.load(newest_path, weights_only=True)["fulmen"]["clock"]["env_steps"] == 400
    assert run_cli("train", "resume=run", "total_steps=600").assert_success().stderr == ""
    assert [path.name for path in Path("run/checkpoints").glob("replay-*")] == ["replay-600-rank0.bin"]


class ExecutesOnUnpickling:
    def __reduce__(self):
        return Path.touch, (Path("executed"),)


def test_damaged_foreign_newer_and_malicious_checkpoints_are_refused():
    checkpoint = train(*ROLLOUT_SMOKE_TEST).read_checkpoint()
    contents = Path("run/checkpoints/last.ckpt").read_bytes()
    Path("cut.ckpt").write_bytes(contents[: len(contents) // 2])
    offset = contents.index(checkpoint["state_dict"]["policy.actor.layers.1.weight"].numpy().tobytes()[:64])
    Path("flipped.ckpt").write_bytes(contents[:offset] + bytes([contents[offset] ^ 1]) + contents[offset + 1 :])
    torch.save({"state_dict": {}}, "foreign.ckpt")
    torch.save(checkpoint | {"fulmen": checkpoint["fulmen"] | {"format": 99}}, "newer.ckpt")
    torch.save(checkpoint | {"extra": ExecutesOnUnpickling()}, "malicious.ckpt")
    phrases = {
        "cut": "damaged",
        "flipped": "damaged",
        "foreign": "not a Fulmen",
        "newer": "Upgrade",
        "malicious": "damaged",
    }
    for name, phrase in phrases.items():
        run_cli("train", f"resume={name}.ckpt").assert_usage_error(phrase)
        with pytest.raises(fulmen.UsageError, match=phrase):
            fulmen.load_policy(f"{name}.ckpt")
    assert not Path("executed").exists()


def test_a_damaged_replay_is_refused_and_the_run_keeps_its_summary():
    summary = train(*get_smoke_test_overrides("dqn")).summary
    os.truncate("run/checkpoints/replay-200-rank0.bin", 500)
    run_cli("train", "resume=run", "total_steps=400").assert_usage_error("replay-200-rank0.bin is damaged")
    assert Run().summary == summary and Run().config["total_steps"] == 200


def test_a_locked_run_directory_is_refused():
    train(*ROLLOUT_SMOKE_TEST)
    with filelock.FileLock("run/.lock"):
        run_cli("train", "resume=run", "total_steps=1024").assert_usage_error("Another process")
