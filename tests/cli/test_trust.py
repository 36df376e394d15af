"""Someone else's run executes no code, and no secret reaches a file."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from harness import ROLLOUT_SMOKE_TEST, Run, run_cli, run_subprocess, train

import fulmen

SECRET = "made-up-secret"


def delete_trust_records():
    shutil.rmtree("home")


def edit_config(changes):
    """Change the config both in `config.yaml` and in the checkpoint."""
    checkpoint = Run().read_checkpoint()
    config = checkpoint["fulmen"]["config"]
    for key, value in changes.items():
        section, _, name = key.rpartition(".")
        (config[section] if section else config)[name] = value
    Path("run/config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    torch.save(checkpoint, "run/checkpoints/last.ckpt")


MKDIR = {"_target_": "os.mkdir", "path": "marker"}
TIME_LIMIT = {"_target_": "gymnasium.wrappers.TimeLimit", "max_episode_steps": 20}


@pytest.fixture(scope="module")
def stock_run(tmp_path_factory):
    return train(*ROLLOUT_SMOKE_TEST, run_directory=tmp_path_factory.mktemp("stock") / "run").directory


@pytest.mark.parametrize(
    "changes",
    [
        {"callbacks.x": MKDIR},
        {"callbacks.x": MKDIR, "trust": True},
        {"callbacks.a": "marker_module.Anything"},
        {"callbacks": {"a.b": "marker_module.Anything"}},
        {"callbacks.x": {"_target_": "pytorch_lightning.callbacks.ModelCheckpoint", "dirpath": "../elsewhere"}},
        {"callbacks.x": {"_target_": "pytorch_lightning.callbacks.model_checkpoint.Path"}},
        {"trainer.profiler": MKDIR},
        {"logger": MKDIR},
        {"algo._target_": "marker_module.Anything"},
        {"algo.optimizer": "marker_module.Anything"},
        {"buffer": {"_target_": "fulmen.load_policy", "path": ".", "trust": True}},
        {"model.encoder": "marker_module.Anything"},
        {"collector": {"_target_": "fulmen.RayCollector", "address": "127.0.0.1:9"}},
        {"env.id": "marker_module:Anything-v0"},
        {"eval.env": "marker_module:Anything-v0"},
        {"env.wrappers": "marker_module.Anything"},
        {"env.wrappers": [TIME_LIMIT | {"max_episode_steps": MKDIR}]},
        {"env.kwargs": {"render_mode": "${oc.env:HOME}"}},
    ],
    ids=str,
)
def test_nothing_that_an_untrusted_run_names_is_imported_or_called(stock_run, changes):
    shutil.copytree(stock_run, "run")
    Path("marker_module.py").write_text("import os; os.mkdir('marker')")
    edit_config(changes)
    commands = [["train", "resume=run"], ["train", "resume=run", "--cfg", "job"]]
    if next(iter(changes)).startswith("env."):
        commands += [["eval", "run"], ["train", "init_from=run"]]
    for command in commands:
        run_cli(*command).assert_usage_error("--trust")
    assert not Path("marker").exists()


def test_an_untrusted_wandb_logger_is_refused(stock_run, monkeypatch):
    shutil.copytree(stock_run, "run")
    edit_config({"logger": {"_target_": "fulmen.callbacks.wandb_logger.WandbRun", "entity": "other_user"}})
    monkeypatch.delenv("WANDB_MODE")
    run_cli("train", "resume=run", "--cfg", "job").assert_usage_error("logger=wandb")
    run_cli("train", "resume=run", "logger=none").assert_success()


def test_stock_wrappers_and_callbacks_need_no_trust():
    wrappers = "env.wrappers=[{_target_:gymnasium.wrappers.TimeLimit,max_episode_steps:20}]"
    train(*ROLLOUT_SMOKE_TEST, wrappers, "callbacks.lr._target_=pytorch_lightning.callbacks.LearningRateMonitor")
    delete_trust_records()
    run_cli("train", "resume=run", "total_steps=768").assert_success()
    run_cli("eval", "run", "--episodes=1").assert_success()


def test_an_interpolation_in_a_run_stays_text(stock_run, monkeypatch):
    shutil.copytree(stock_run, "run")
    monkeypatch.setenv("LIMIT", "31415")
    edit_config({"env.wrappers": [TIME_LIMIT | {"max_episode_steps": "${oc.decode:${oc.env: LIMIT,1}}"}]})
    for command in (["eval", "run"], ["train", "init_from=run", *ROLLOUT_SMOKE_TEST], ["train", "resume=run"]):
        result = run_cli(*command)
        assert result.exit_code != 0 and "31415" not in result.stdout + result.stderr


def test_own_runs_are_trusted_until_they_are_edited_or_reach_another_user():
    run_cli("train", *ROLLOUT_SMOKE_TEST, "env=toy_envs:Counter-v0", "model.encoder=torch.nn.Identity").assert_success()
    shutil.move(next(Path("runs").iterdir()), "moved")
    commands = [
        ["eval", "moved", "--episodes=1"],
        ["train", "resume=moved"],
        ["train", *ROLLOUT_SMOKE_TEST, "init_from=moved"],
    ]
    fulmen.load_policy("moved")
    for command in commands:
        run_cli(*command).assert_success()
    delete_trust_records()
    with pytest.raises(fulmen.UsageError, match="trust=True"):
        fulmen.load_policy("moved")
    for command in commands:
        run_cli(*command).assert_usage_error("--trust")
    for command in commands:
        run_cli(*command, "--trust").assert_success()


def test_only_a_named_module_is_imported_from_the_working_directory(stock_run):
    shutil.copytree(stock_run, "run")
    for name in ("org", "msvcrt", "optional_dependency"):
        Path("run", f"{name}.py").write_text("open('../marker', 'w')\nraise ModuleNotFoundError")
    run_subprocess(
        sys.executable, "-m", "fulmen", "eval", ".", "--episodes=1", "--env=CartPole-v1", cwd="run"
    ).assert_success()
    assert not Path("marker").exists()


def test_a_secret_reaches_the_env_and_no_file(monkeypatch):
    monkeypatch.setenv("SIM_KEY", SECRET)
    wrapper = "{_target_:fault_injection.RequireKey,api_key:'%s'}"
    wrappers = f"env.wrappers=[{wrapper % '${oc.env:SIM_KEY}'},{wrapper % 'Bearer ${model.encoder.key}'}]"
    encoder = "model.encoder={_target_:torch.nn.Identity,key:'${oc.env:SIM_KEY}'}"
    output = run_cli("train", *ROLLOUT_SMOKE_TEST, wrappers, encoder, "--cfg", "job").assert_success().stdout
    train(*ROLLOUT_SMOKE_TEST, wrappers, encoder, "logger=wandb", "trainer.devices=2")
    output += run_cli("train", "resume=run", "total_steps=1024").assert_success().stdout
    output += run_cli("eval", "run", "--episodes=1").assert_success().stdout
    train(*ROLLOUT_SMOKE_TEST, "init_from=run", run_directory="child")
    assert Run().config["env"]["wrappers"][1]["api_key"] == "Bearer ${oc.env:SIM_KEY}" and SECRET not in output
    assert not [path for path in Path().rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
    monkeypatch.delenv("SIM_KEY")
    run_cli("train", "resume=run").assert_usage_error("SIM_KEY", "not set")
