import ctypes.util
import json
import shutil
import sys
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
import pytest
from harness import ROLLOUT_SMOKE_TEST, extract_wandb_history, read_wandb_records, run_cli, run_subprocess, train

import fulmen


def run_eval_json(*arguments):
    return json.loads(run_cli("eval", "run", "--json", *arguments).assert_success().stdout)


def test_eval_reproduces_the_scores_of_training_and_applies_its_options():
    run = train(*ROLLOUT_SMOKE_TEST, "total_steps=1024", "eval.episodes=6", "eval.every_steps=256")
    result = run_eval_json("--episodes", "6", "--seed", "0")
    assert (result["return_mean"], result["return_std"]) == (
        run.summary["eval_return_mean"],
        run.summary["eval_return_std"],
    )
    assert run_eval_json("--episodes", "6", "--seed", "0", "--checkpoint", "best")["return_mean"] == max(
        run.read_column("eval/return")
    )
    larger_result = run_eval_json("--episodes", "3e1")
    assert (
        larger_result["episodes"] == 30
        and larger_result["return_low"] < larger_result["return_mean"] < larger_result["return_high"]
    )
    assert larger_result["returns"] != run_eval_json("--episodes", "30", "--sample")["returns"]
    assert run_eval_json("--episodes", "1", "--env-kwargs", "max_episode_steps=3") == {
        "return_mean": 3,
        "return_std": 0,
        "episodes": 1,
        "return_low": None,
        "return_high": None,
        "length": 3,
        "returns": [3],
    }
    assert "95% interval" in run_cli("eval", "run/checkpoints/best.ckpt").assert_success().stdout
    run_cli("eval", "run", "--env", "Acrobot-v1").assert_usage_error("other spaces")
    run_cli("eval", "run", "--video", "video.avi").assert_usage_error(".mp4 or .gif")


@pytest.mark.parametrize("override", ["env=toy_envs:Counter-v0", "env.wrappers={_target_:toy_envs.Scale,factor:2}"])
def test_code_that_the_run_names_needs_trust(override, monkeypatch):
    train(*ROLLOUT_SMOKE_TEST, override)
    shutil.rmtree("home")  # the record of this user's own runs
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "toy_envs")
        run_cli("eval", "run").assert_usage_error("toy_envs", "--trust")
        assert "toy_envs" not in sys.modules
    assert run_eval_json("--trust", "--episodes", "2")["episodes"] == 2


def test_the_output_names_the_kwargs_of_the_evaluation_env():
    train(*ROLLOUT_SMOKE_TEST, "env=Pendulum-v1", "+eval.env_kwargs.g=2.5")
    assert "g=2.5" in run_cli("eval", "run", "--episodes=1").assert_success().stdout
    assert run_eval_json("--episodes=1")["env_kwargs"] == {"g": 2.5}


def test_the_working_directory_is_not_on_the_import_path():
    train(*ROLLOUT_SMOKE_TEST, "eval.env=CartPole-v0")
    for name in ("opt_einsum", "pynvml"):  # PyTorch tries to import these
        Path("run", f"{name}.py").write_text("raise SystemExit('imported')")
    assert (
        "CartPole-v0"
        in run_subprocess(Path(sys.executable).with_name("fulmen"), "eval", ".", cwd="run").assert_success().stdout
    )


NEEDS_EGL = pytest.mark.skipif(not ctypes.util.find_library("EGL"), reason="needs EGL")


@pytest.mark.parametrize(
    ("env", "name", "shape"),
    [
        ("CartPole-v1", "my video.gif", (400, 600, 3)),
        ("ALE/Pong-v5", "video.mp4", (420, 320, 3)),
        pytest.param("Hopper-v5", "video.MP4", (480, 480, 3), marks=NEEDS_EGL),
    ],
)
def test_videos_need_no_display(env, name, shape, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    train("algo=a2c", f"env={env}", "preset=none", "env.num_envs=1", "total_steps=5", "eval.episodes=0")
    limit = "max_num_frames_per_episode=200" if "ALE" in env else "max_episode_steps=9"
    result = run_subprocess(
        sys.executable, "-m", "fulmen", "eval", "run", "--episodes=1", "--video", name, "--env-kwargs", limit
    )
    assert result.assert_success().stderr == ""
    frames = list(imageio.imiter(name))
    assert frames[0].shape == shape and not np.array_equal(frames[0], frames[-1])


def test_videos_during_training_reach_wandb_and_change_nothing():
    run_with_videos = train(*ROLLOUT_SMOKE_TEST, "eval.video=true", "eval.every_steps=256", "logger=wandb")
    assert sorted(path.name for path in Path("run/videos").iterdir()) == ["step-256.mp4", "step-512.mp4"]
    rows = extract_wandb_history(read_wandb_records("run"))
    assert [row["env_steps"] for row in rows if "eval/video.path" in row or "eval/video" in row] == [256, 512]
    assert run_with_videos.read_column("loss/value") == train(*ROLLOUT_SMOKE_TEST, run_directory="plain").read_column(
        "loss/value"
    )
    run_cli("train", "env=toy_envs:Counter-v0", "eval.video=true").assert_usage_error("render")
    assert fulmen.load_policy("run").act([0, 0, 0, 0])[0] in (0, 1)
