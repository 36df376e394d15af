import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from harness import (
    ROLLOUT_SMOKE_TEST,
    ROOT,
    TRAIN_COMMAND,
    Run,
    are_state_dicts_equal,
    extract_wandb_history,
    read_wandb_records,
    run_cli,
    run_subprocess,
    train,
)

METRICS = {
    *("env_steps", "elapsed_seconds", "episode/return", "episode/length", "eval/return", "loss/policy", "loss/value"),
    *("train/entropy", "train/approx_kl", "train/clip_fraction", "train/explained_variance", "train/grad_norm"),
}


def get_resolved_config(*overrides):
    return yaml.safe_load(run_cli("train", "--cfg", "job", *overrides).assert_success().stdout)


def test_a_run_writes_its_files_prints_no_warnings_and_is_reproducible():
    result = run_subprocess(*TRAIN_COMMAND, "total_steps=1e3").assert_success()
    assert result.stderr == ""
    assert len(result.stdout.splitlines()) <= 10
    (run,) = map(Run, Path("runs").iterdir())
    files = {str(path.relative_to(run.directory)) for path in run.directory.rglob("[!.]*.*")}
    assert files == {
        "config.yaml",
        "metrics.csv",
        "summary.json",
        "curve.png",
        *(f"checkpoints/{name}.ckpt" for name in ("last", "best")),
    }
    assert run.rows[-1].keys() >= METRICS
    assert run.read_column("env_steps") == [512, 1024]
    summary = run.summary
    assert (summary["status"], summary["env_steps"], summary["eval_episodes"]) == ("finished", 1024, 10)
    assert summary["updates"] == 2 * 2 * run.config["algo"]["epochs"]
    assert summary["eval_return_mean"] == run.rows[-1]["eval/return"]
    assert run.read_checkpoint("best")["fulmen"]["score"] == max(run.read_column("eval/return"))
    assert are_state_dicts_equal(run.weights, train("total_steps=1_000").weights)
    assert not are_state_dicts_equal(run.weights, train("total_steps=1000", "seed=1", run_directory="other").weights)
    assert {path.name for path in Path().iterdir()} == {"home", "runs", "run", "other"}


def test_a_terminal_gets_a_progress_bar():
    reader, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120", "PYTHONUTF8": "1"}
    child = subprocess.Popen([*TRAIN_COMMAND, *ROLLOUT_SMOKE_TEST], stdout=terminal, stderr=terminal, env=environment)
    assert child.wait(120) == 0
    os.set_blocking(reader, False)
    text = os.read(reader, 100_000).decode()
    assert "━" in text and "512/512 steps" in text


def test_overrides_take_precedence_over_presets_and_defaults():
    assert get_resolved_config("preset=none")["algo"]["gamma"] == 0.99
    config = get_resolved_config("algo.lr=1e-2", "buffer=returns")
    assert (config["preset"], config["algo"]["gamma"], config["algo"]["lr"]) == ("ppo/CartPole-v1", 0.995, 0.01)
    assert config["buffer"] == {"_target_": "fulmen.ReturnsBuffer", "rollout_length": 64}
    assert get_resolved_config("env=cartpole", "env.id=MountainCarContinuous-v0")["preset"] == "none"
    assert get_resolved_config("env.num_envs=1")["algo"]["batch_size"] == 64


def test_overrides_accept_any_case_and_special_characters():
    config = get_resolved_config(
        "algo=A2C", "env=acrobot", "model.activation=ReLU", "compile=OFF", "+seed=2", "total_steps=2e3"
    )
    assert (config["env"]["id"], config["model"]["activation"]) == ("Acrobot-v1", "relu")
    assert (config["compile"], config["seed"], config["total_steps"]) == (False, 2, 2000)
    assert train(*ROLLOUT_SMOKE_TEST, run_directory="my runs (é), a=b/it's").summary["status"] == "finished"


@pytest.mark.parametrize("prefix", ["\ufeff", "---\n", "# Mine.\n"])
def test_a_config_file_may_have_crlf_and_text_before_its_header(prefix):
    Path("conf/experiment").mkdir(parents=True)
    text = f"{prefix}# @package _global_\ndefaults:\n  - override /env: Acrobot-v1\n"
    text += "total_steps: 1e6\nmodel: {memory: off}\n"
    Path("conf/experiment/mine.yaml").write_bytes(
        (text + "algo: {gamma: '${buffer.gae_lambda}'}").replace("\n", "\r\n").encode()
    )
    config = get_resolved_config("--config-dir", "conf", "+experiment=mine", "preset=none")
    assert (config["env"]["id"], config["total_steps"], config["algo"]["gamma"]) == ("Acrobot-v1", 10**6, 0.95)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["algo.optimizer=sgd"], {"momentum": 0, "nesterov": False}),
        (["algo.optimizer._target_=torch.optim.SGD", "+algo.optimizer.momentum=0.9"], {"momentum": 0.9}),
        (["algo.optimizer.weight_decay=0.1"], {"weight_decay": 0.1, "eps": 1e-5}),
    ],
)
def test_the_optimizer_and_its_arguments_are_configurable(overrides, expected):
    group = train(*ROLLOUT_SMOKE_TEST, *overrides).read_checkpoint()["optimizer_states"][0]["param_groups"][0]
    assert {key: group[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("overrides", "phrases"),
    [
        ("algo.gama=0.9", ["algo.gama", "Did you mean algo.gamma?"]),
        ("+algo.gama=0.9", ["Did you mean algo.gamma?"]),
        ("totl_steps=5", ["Did you mean total_steps?"]),
        ("+totl_steps=5", ["Did you mean total_steps?"]),
        ("lr=0.1", ["Did you mean algo.lr?"]),
        ("trainer.device=2", ["Did you mean trainer.devices?"]),
        ("buffer=returns buffer.gae_lambda=0.9", ["buffer.gae_lambda for ReturnsBuffer"]),
        ("algo=pp0", ["Did you mean ppo?"]),
        ("env=CartPol-v1", ["Did you mean CartPole-v1?"]),
        ("env=no_such_module:Env-v0", ["no module no_such_module"]),
        ("env.kwargs.gravity=3", ["takes no argument gravity"]),
        ("preset=Acrobot-v1", ["ppo/CartPole-v1"]),
        ("algo.gamma=1.5", ["algo.gamma=1.5", "less than or equal to 1"]),
        ("algo.lr=nan", ["algo.lr=nan", "finite"]),
        ("total_steps=1.5", ["total_steps=1.5"]),
        ("seed=-1", ["Error: seed=-1"]),
        ("env.num_envs=0", ["env.num_envs=0"]),
        ("eval.episodes=-1", ["eval.episodes=-1"]),
        ("model.activation=rleu", ["model.activation", "'relu'"]),
        ("algo.optimizer=adamm", ["Did you mean Adam?"]),
        ("algo.optimizer.bets=1", ["Did you mean betas?"]),
        ("algo.batch_size=100000", ["more than a rollout holds"]),
        ("trainer=gpu", ["CUDA has no devices"]),
        ("trainer.profiler=simpel", ["trainer:", "simple"]),
        ("trainer.devices=0", ["trainer.devices=0"]),
        ("trainer.max_epochs=3", ["Use total_steps"]),
        ("+trainer.gradient_clip_val=1", ["algo.max_grad_norm"]),
        ("trainer.precision=16-mixed", ["bf16-mixed"]),
        ("callbacks.x._target_=pytorch_lightning.callbacks.EarlyStopping callbacks.x.monitr=a", ["monitor"]),
        ("seed=1,2", ["--multirun"]),
        ("algo.lr=[1", ["algo.lr=[1"]),
    ],
)
def test_invalid_overrides_are_refused_before_any_file_is_written(overrides, phrases):
    run_cli("train", *overrides.split()).assert_usage_error(*phrases)
    assert not Path("runs").exists()


def test_a_typo_in_a_file_is_refused():
    Path("conf/algo").mkdir(parents=True)
    Path("conf/algo/mine.yaml").write_text("# @package _global_\ndefaults: [ppo]\nalgo: {clip_rnage: 0.1}\n")
    run_cli("train", "--config-dir", "conf", "algo=mine").assert_usage_error("Did you mean algo.clip_range?")


@pytest.mark.parametrize(
    ("module", "override", "extra"),
    [
        ("mujoco", "env=Hopper-v5", "mujoco"),
        ("ale_py", "env=ALE/Pong-v5", "atari"),
        ("tensorboard", "logger=tensorboard", "tensorboard"),
    ],
)
def test_a_missing_extra_gives_its_install_command(module, override, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    run_cli("train", override).assert_usage_error(f'pip install ".[{extra}]"')


def test_an_existing_run_directory_is_not_overwritten():
    before = train(*ROLLOUT_SMOKE_TEST).weights
    run_cli("train", *ROLLOUT_SMOKE_TEST, "run_dir=run", "seed=1").assert_usage_error(
        "already holds a run", "resume=run"
    )
    assert are_state_dicts_equal(before, Run().weights)


@pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")
@pytest.mark.parametrize(("fault", "phrase"), [("observation", "observation 'obs'"), ("huge", "loss/value is inf")])
def test_non_finite_values_stop_the_run_and_reach_no_checkpoint(fault, phrase):
    settings = ("env=toy_envs:Faulty-v0", f"env.kwargs.fault={fault}", "checkpoint.every_steps=1", "run_dir=run")
    result = run_cli(
        "train", *ROLLOUT_SMOKE_TEST, *settings, "algo.normalize_rewards=false"
    )  # which would absorb a huge reward
    assert result.exit_code == 1 and phrase in result.stderr and "Traceback" not in result.stderr
    assert Run().summary["status"] == "failed"
    assert Run().read_checkpoint()["fulmen"]["clock"]["env_steps"] == 256


def test_an_error_in_the_users_code_keeps_its_traceback():
    result = run_cli("train", *ROLLOUT_SMOKE_TEST, "env=toy_envs:Faulty-v0")
    assert result.exit_code == 1 and "toy_envs.py" in result.stderr and "simulated env failure" in result.stderr


def test_wandb_without_credentials_logs_offline(monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    result = run_subprocess(
        *TRAIN_COMMAND, *ROLLOUT_SMOKE_TEST, "run_dir=run", "logger=wandb", "logger.tags=[a]", stdin=subprocess.DEVNULL
    ).assert_success()
    assert "W&B is offline" in result.stdout and result.stderr == ""
    records = read_wandb_records("run")
    assert [row["episode/return"] for row in extract_wandb_history(records)] == Run().read_column("episode/return")
    assert "algo" in {item.key for record in records for item in [*record.config.update, *record.run.config.update]}
    assert any(record.metric.step_metric == "env_steps" for record in records)


def test_tensorboard_counts_env_steps():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(*ROLLOUT_SMOKE_TEST, "logger=tensorboard")
    assert [event.step for event in EventAccumulator("run/tensorboard").Reload().Scalars("loss/value")] == [256, 512]


def test_the_built_wheel_trains_from_any_directory(monkeypatch):
    run_subprocess(
        sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path("dist").resolve(), cwd=ROOT
    ).assert_success()
    run_subprocess(sys.executable, "-m", "zipfile", "-e", next(Path("dist").iterdir()), "site").assert_success()
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()))
    script = "from fulmen.cli import main; from fulmen.config import groups; print(groups.CONF_DIRECTORY); main.main()"
    out = run_subprocess(sys.executable, "-c", script, "train", "total_steps=256").assert_success().stdout
    assert str(Path("site/fulmen/conf").resolve()) in out and "ppo/CartPole-v1" in out


# The presets of mjlab and gymnax are tested with their envs.
PRESET_PATHS = [
    path
    for path in (ROOT / "conf/presets").rglob("*.yaml")
    if not re.search("mjlab|gymnax", path.parent.name + path.stem)
]


@pytest.mark.parametrize("path", sorted(PRESET_PATHS), ids=lambda path: "/".join(path.parts[-2:]))
def test_every_value_of_a_preset_applies(path):
    algo, _, name = path.relative_to(ROOT / "conf/presets").with_suffix("").as_posix().partition("/")
    env = {"atari": "ALE/Pong-v5", "mujoco": "Hopper-v5"}.get(name, name.removesuffix("-memory"))
    memory = ["model.memory=lstm"] * name.endswith("-memory")
    capacity_override = ["buffer.capacity=1000"] * (name == "atari" and algo in ("dqn", "rainbow", "r2d2"))
    config = get_resolved_config(f"algo={algo}", f"env={env}", *memory, *capacity_override)
    assert config["preset"] == f"{algo}/{name}"
    for key, value in yaml.safe_load(path.read_text()).items():
        assert config[key] == (config[key] | value if isinstance(value, dict) else value)
