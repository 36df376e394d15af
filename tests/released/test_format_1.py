"""Runs saved by Fulmen 0.1.0 in checkpoint format 1, which every later version must open.

`format-1/` is never regenerated. Each run's `actions.json` has the actions that 0.1.0 gave on consecutive observations.
"""

import ast
import copy
import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from harness import Run, run_cli
from pytorch_lightning import Callback

import fulmen

RELEASED_DIRECTORY = Path(__file__).parent / "format-1"
RUN_NAMES = ["a2c-lstm", "dqn", "ppo", "r2d2", "rainbow", "sac", "td3-two-ranks"]
parametrize_released_runs = pytest.mark.parametrize("name", RUN_NAMES)


def copy_run(name):
    return Run(shutil.copytree(RELEASED_DIRECTORY / name, name))


def read_expected_actions(name):
    steps = json.loads((RELEASED_DIRECTORY / name / "actions.json").read_text())
    return [(np.array(step["obs"], np.float32), step["action"]) for step in steps]


def read_replay_observations(path):
    """Parse a format 1 replay file without Fulmen: a JSON header line, then one structured array."""
    header_line, _, payload = path.read_bytes().partition(b"\n")
    header = json.loads(header_line)
    _, capacity, layout = header["layout"]
    rows = np.frombuffer(payload, np.dtype(ast.literal_eval(layout)[0]), min(header["added"], capacity))
    return rows["obs/obs"]


class SaveRestoredState(Callback):
    """Saves each rank's weights, optimizer states and a large replay sample, before the first resumed update."""

    def on_train_batch_start(self, trainer, algorithm, *_):
        path = Path(f"restored-{trainer.global_rank}.pt")
        if path.exists():
            return
        state = {
            "weights": algorithm.state_dict(),
            "optimizers": [copy.deepcopy(optimizer.state_dict()["state"]) for optimizer in trainer.optimizers],
        }
        if (replay := algorithm.trainer.datamodule.source.replay) is not None:
            sample = replay.sample(4096, 1.0)
            state["obs"] = torch.as_tensor(sample[0].obs["obs"])
            state["importance_weights"] = None if sample[1] is None else torch.as_tensor(sample[1])
        torch.save(state, path)


@parametrize_released_runs
def test_the_loaded_policy_gives_the_released_actions(name):
    policy, state = fulmen.load_policy(RELEASED_DIRECTORY / name), None
    for obs, expected_action in read_expected_actions(name):
        action, state = policy.act(obs, state)
        np.testing.assert_allclose(action, expected_action, atol=1e-5, rtol=0)


@parametrize_released_runs
def test_the_exported_policy_gives_the_released_actions(name):
    run_cli("export", RELEASED_DIRECTORY / name, "--out", "policy.onnx").assert_success()
    session = onnxruntime.InferenceSession("policy.onnx")
    shapes = {value.name: value.shape for value in session.get_inputs()}
    state = {"state": np.zeros((1, shapes["state"][1]), np.float32)} if "state" in shapes else {}
    for obs, expected_action in read_expected_actions(name):
        action, *next_state = session.run(None, {"obs": obs[None]} | state)
        state = dict(zip(state, next_state, strict=True))
        np.testing.assert_allclose(action[0], expected_action, atol=1e-5, rtol=0)


@parametrize_released_runs
@pytest.mark.parametrize("checkpoint", ["last", "best"])
def test_evaluation_runs_complete_episodes(name, checkpoint):
    result = run_cli(
        "eval", RELEASED_DIRECTORY / name, "--checkpoint", checkpoint, "--episodes", 2, "--json"
    ).assert_success()
    scores = json.loads(result.stdout)
    assert len(scores["returns"]) == 2
    if Run(RELEASED_DIRECTORY / name).config["env"]["id"] == "CartPole-v1":
        assert scores["return_mean"] == scores["length"] >= 8
    else:
        assert scores["length"] == 200 and scores["return_mean"] < 0


def test_the_report_has_the_released_scores():
    run_cli("report", RELEASED_DIRECTORY).assert_success()
    with Path("report/scores.csv").open() as file:
        reported_scores = sorted(float(row["mean"]) for row in csv.DictReader(file))
    expected_scores = sorted(Run(RELEASED_DIRECTORY / name).summary["eval_return_mean"] for name in RUN_NAMES)
    assert reported_scores == pytest.approx(expected_scores, rel=1e-4)


@parametrize_released_runs
def test_a_resume_restores_the_weights_optimizers_and_replay(name, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    released, resumed = Run(RELEASED_DIRECTORY / name), copy_run(name)
    callback = "callbacks.restored._target_=test_format_1.SaveRestoredState"
    run_cli("train", f"resume={name}", "total_steps=640", callback).assert_success()

    saved = released.read_checkpoint()
    for rank in range(released.config["trainer"]["devices"]):
        restored = torch.load(f"restored-{rank}.pt")
        for key, expected in saved["state_dict"].items():
            assert torch.equal(restored["weights"][key], expected), key
        expected_states = [optimizer["state"] for optimizer in saved["optimizer_states"]]
        torch.testing.assert_close(restored["optimizers"], expected_states, atol=0, rtol=0)
        if saved["fulmen"]["replay_files"]:
            stored = read_replay_observations(
                released.directory / "checkpoints" / saved["fulmen"]["replay_files"][rank]
            )
            stored_rows = {row.tobytes() for row in stored}
            sampled = restored["obs"].numpy().reshape(-1, *stored.shape[1:])
            sampled_rows = {row.tobytes() for row in sampled if row.any()}  # sequences are padded with zeros
            assert sampled_rows <= stored_rows and len(sampled_rows) > 0.9 * len(stored_rows)
            if "alpha" in released.config["buffer"]:
                assert len(restored["importance_weights"].unique()) > 10

    assert resumed.summary["status"] == "finished" and resumed.summary["updates"] > released.summary["updates"]
    assert resumed.read_column("env_steps")[: len(released.rows)] == released.read_column("env_steps")
    for section in ("algo", "buffer", "model", "env"):
        assert resumed.config[section] | released.config[section] == resumed.config[section]
