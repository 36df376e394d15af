import shutil
from pathlib import Path

import pytest
import torch
from harness import (
    NO_EVALUATION,
    ROLLOUT_SMOKE_TEST,
    TRAIN_COMMAND,
    Run,
    are_state_dicts_equal,
    extract_wandb_history,
    fit,
    get_smoke_test_overrides,
    read_wandb_records,
    run_cli,
    run_subprocess,
    train,
)
from pytorch_lightning.callbacks import ModelCheckpoint
from toy_envs import SAVE_EACH_RANK, format_signal_override, load_saved_ranks

import fulmen
from fulmen.nn.target import TargetNetwork

STATEFUL_SETTINGS = ("model.normalize_obs=true", "algo.lr_schedule=linear", "eval.every_steps=700")
PPO = (*ROLLOUT_SMOKE_TEST, *STATEFUL_SETTINGS, "total_steps=2048", "algo.epochs=2", "algo.normalize_rewards=true")
REPLAY = (
    *STATEFUL_SETTINGS,
    "total_steps=1400",
    "buffer.capacity=300",
    "buffer.n_step=3",
    "env.num_envs=3",
    "log_every_steps=200",
)


def train_until_signal(steps, *overrides):
    result = run_cli("train", *overrides, "run_dir=run", format_signal_override(steps))
    assert result.exit_code == 130, result.stderr
    assert "resume=run" in result.stdout and Run().summary["status"] == "interrupted"
    return Run()


def get_rows_without_time(run):
    return [{key: value for key, value in row.items() if key != "elapsed_seconds"} for row in run.rows]


def assert_resume_is_exact(*overrides):
    assert run_cli("train", "resume=run").assert_success().stderr == ""
    reference = train(*overrides, run_directory="reference")
    assert are_state_dicts_equal(Run().weights, reference.weights)
    assert get_rows_without_time(Run()) == get_rows_without_time(reference)
    assert Run().summary | {"wall_seconds": 0} == reference.summary | {"wall_seconds": 0}
    assert are_state_dicts_equal(
        Run().read_checkpoint("best")["state_dict"], reference.read_checkpoint("best")["state_dict"]
    )


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param((*PPO, "env=Hopper-v5", "compile=true", "env.num_envs=4"), id="ppo-mujoco-compiled"),
        pytest.param((*PPO, "model.memory=lstm", "env.vectorization=async"), id="ppo-lstm-async"),
        pytest.param(
            (*ROLLOUT_SMOKE_TEST, *STATEFUL_SETTINGS, "algo=a2c", "buffer=returns", "env=Taxi-v4", "total_steps=2048"),
            id="a2c-masks",
        ),
        pytest.param((*PPO, "env=toy_envs:Curriculum-v0"), id="ppo-env-state"),
        pytest.param((*get_smoke_test_overrides("rainbow"), *REPLAY), id="rainbow"),
        pytest.param(
            (*get_smoke_test_overrides("dqn"), *REPLAY, "env=toy_envs:Quadrant-v0", "env.frame_stack=3"),
            id="dqn-frames",
        ),
        pytest.param(
            (*get_smoke_test_overrides("r2d2"), *REPLAY, "buffer.block_length=10", "buffer.sequence_length=4"),
            id="r2d2",
        ),
        pytest.param((*get_smoke_test_overrides("td3"), *REPLAY, "buffer.eviction=random"), id="td3-random-eviction"),
    ],
)
def test_sigterm_and_resume_is_exact(overrides):
    assert train_until_signal(600, *overrides).summary["env_steps"] < 1200
    assert_resume_is_exact(*overrides)


@pytest.mark.parametrize(
    ("overrides", "signal_name"),
    [
        pytest.param(
            (*get_smoke_test_overrides("sac"), *REPLAY, "env=Hopper-v5", "trainer.devices=2"),
            "SIGKILL",
            id="sac-mujoco",
        ),
        pytest.param((*PPO, "model.memory=gru", "trainer.devices=2"), "SIGTERM", id="ppo-gru"),
    ],
)
def test_a_signal_to_the_second_rank_and_resume_is_exact(overrides, signal_name):
    overrides = (*overrides, "checkpoint.every_steps=500")
    result = run_cli("train", *overrides, "run_dir=run", format_signal_override(800, signal_name, rank=1))
    assert (result.exit_code, "Rank 1 died of signal 9" in result.stderr) == (
        (1, True) if signal_name == "SIGKILL" else (130, False)
    )
    assert_resume_is_exact(*overrides)


def test_a_killed_and_moved_run_resumes_without_repeated_or_lost_rows():
    overrides = (
        *get_smoke_test_overrides("dqn"),
        "total_steps=1000",
        "log_every_steps=100",
        "checkpoint.every_steps=500",
    )
    assert (
        run_subprocess(
            *TRAIN_COMMAND, *overrides, "run_dir=first", "logger=wandb", format_signal_override(700, "SIGKILL")
        ).exit_code
        == -9
    )
    assert Run("first").read_column("env_steps")[-1] == 700
    shutil.move("first", "run")
    assert_resume_is_exact(*overrides)
    assert Run().read_column("env_steps") == list(range(100, 1001, 100))
    records = read_wandb_records("run")
    history = extract_wandb_history(records)
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    assert {row["env_steps"] for row in history} >= set(range(100, 1001, 100))
    assert [row["_step"] for row in history] == sorted({row["_step"] for row in history})


def test_a_run_killed_before_its_first_checkpoint_restarts():
    assert run_subprocess(*TRAIN_COMMAND, *PPO, "run_dir=run", format_signal_override(1000, "SIGKILL")).exit_code == -9
    assert_resume_is_exact(*PPO)


def test_schedules_and_update_counts_continue_after_a_resume():
    schedules = ("algo.lr=1e-3", "algo.lr_schedule=linear", "algo.epsilon_end=0", "algo.exploration_fraction=1")
    run = train_until_signal(
        400, *get_smoke_test_overrides("dqn"), *schedules, "total_steps=1000", "log_every_steps=100"
    )
    saved = run.read_checkpoint()
    assert saved["fulmen"]["clock"]["env_steps"] == 500
    assert float(saved["optimizer_states"][0]["param_groups"][0]["lr"]) == pytest.approx(5e-4)
    run_cli("train", "resume=run").assert_success()
    assert run.read_column("train/epsilon") == pytest.approx([1 - step / 10 for step in range(1, 11)])
    assert (run.summary["env_steps"], run.summary["updates"]) == (1000, 238)


def test_the_target_period_does_not_drift_over_a_resume(monkeypatch):
    update_results, polyak_update = [], TargetNetwork.polyak_update
    monkeypatch.setattr(
        TargetNetwork, "polyak_update", lambda *arguments: update_results.append(polyak_update(*arguments))
    )
    periods = ("algo.target_every_steps=101", "algo.train_every_steps=10", "algo.warmup_steps=0", "total_steps=1e4")
    train_until_signal(4000, *get_smoke_test_overrides("dqn"), *periods)
    run_cli("train", "resume=run").assert_success()
    assert len(update_results) == 99


def test_normalizer_statistics_cover_all_ranks_after_a_resume():
    env = ("env=toy_envs:Constant-v0", "env.kwargs.value=[0,10]", "model.normalize_obs=true", "trainer.devices=2")
    train(*ROLLOUT_SMOKE_TEST, *env)
    run_cli("train", "resume=run", "total_steps=1024", SAVE_EACH_RANK).assert_success()
    assert [rank["weights"]["policy.normalizer.packed"].tolist() for rank in load_saved_ranks()] == [[1024, 5, 25]] * 2


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["env=toy_envs:Counter-v0", "env.restore=false"], "env.restore is false"),
        (["env=toy_envs:Unrepeatable-v0"], "non-deterministic"),
    ],
)
def test_an_unrestorable_env_is_reset_and_no_transition_spans_the_resume(overrides, reason):
    train_until_signal(
        50,
        *get_smoke_test_overrides("dqn"),
        *overrides,
        "env.kwargs.length=1000",
        "buffer.n_step=3",
        "log_every_steps=50",
        "algo.gamma=0.5",
    )
    (line,) = run_cli("train", "resume=run").assert_success().stderr.splitlines()
    assert reason in line
    buffer = fulmen.ReplayBuffer(1000, n_step=3)
    buffer.allocate(fulmen.load_policy("run").spaces)
    with next(Path("run/checkpoints").glob("replay-*")).open("rb") as file:
        buffer.load(file)
    rows = buffer.table.rows[: len(buffer)]
    spans = (rows["next_obs/obs"] - rows["obs/obs"]).ravel()
    assert len(rows) == 198 and sorted(spans)[:3] == [1, 2, 3] and (rows["discount"] == 0.5**spans).all()


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["env=toy_envs:Drift-v0", "env.kwargs.drift=1"], "first observation"),
        (["env=toy_envs:Counter-v0", "env.kwargs.length=1e9"], "longer than"),
        (["env=ALE/Pong-v5"], "ALE"),
    ],
)
def test_a_resume_logs_why_an_env_cannot_be_restored(overrides, reason, monkeypatch):
    monkeypatch.setattr("fulmen.envs.history.MAX_LOGGED_STEPS", 12)
    train("algo=a2c", *overrides, "env.num_envs=1", "total_steps=15", "eval.episodes=0")
    (line,) = run_cli("train", "resume=run", "total_steps=20").assert_success().stderr.splitlines()
    assert reason in line


def test_resuming_a_finished_run_changes_nothing_unless_the_budget_grows():
    before = train(*ROLLOUT_SMOKE_TEST, "algo.lr=1e-3", "algo.lr_schedule=linear")
    weights, summary = before.weights, before.summary
    run_cli("train", "resume=run", "algo.lr=0.001", "env=cartpole", "algo=ppo").assert_success()
    assert (
        are_state_dicts_equal(weights, Run().weights)
        and summary["eval_return_mean"] == Run().summary["eval_return_mean"]
    )
    assert "schedules stretch" in run_cli("train", "resume=run", "total_steps=1024").assert_success().stdout
    assert Run().read_column("env_steps") == [256, 512, 768, 1024]
    assert float(Run().read_checkpoint()["optimizer_states"][0]["param_groups"][0]["lr"]) == pytest.approx(2.5e-4)


def test_an_earlier_checkpoint_resumes_in_a_new_directory():
    run = train(*PPO, "checkpoint.every_steps=512", "checkpoint.keep=2")
    assert sorted(path.name for path in Path("run/checkpoints").glob("step-*")) == ["step-1024.ckpt", "step-1536.ckpt"]
    run_cli("train", "resume=run/checkpoints/step-1024.ckpt", "run_dir=run").assert_usage_error("would overwrite")
    run_cli("train", "resume=run/checkpoints/step-1024.ckpt").assert_success()
    (resumed,) = map(Run, Path("runs").iterdir())
    assert are_state_dicts_equal(run.weights, resumed.weights)
    assert get_rows_without_time(run) == get_rows_without_time(resumed)


def test_contradictions_are_refused_by_name_and_change_nothing():
    files = {path: path.read_bytes() for path in train(*ROLLOUT_SMOKE_TEST).directory.rglob("*.*")}
    for override in (
        "algo.gamma=0.5",
        "seed=1",
        "algo=dqn",
        "env=Acrobot-v1",
        "buffer=returns",
        "model.hidden_sizes=[8]",
    ):
        run_cli("train", "resume=run", override).assert_usage_error(override.partition("=")[0], "contradicts")
    run_cli("train", "resume=run", "+env.kwargs.sutton_barto_reward=true").assert_usage_error(
        "env.kwargs.sutton_barto_reward"
    )
    run_cli("train", "resume=run", "trainer.devices=2").assert_usage_error("trainer.devices=2", "init_from")
    run_cli("train", "resume=run", "total_steps=10").assert_usage_error("already taken")
    run_cli("train", "resume=run", "algo.gama=0.5").assert_usage_error("Did you mean algo.gamma?")
    run_cli("train", "resume=run", "eval.episodes=100").assert_usage_error("fulmen eval")
    run_cli("train", "resume=nowhere").assert_usage_error("does not exist")
    assert files == {path: path.read_bytes() for path in files}


def test_a_directory_that_cannot_be_resumed_is_not_modified():
    rows = train(*ROLLOUT_SMOKE_TEST).rows
    Path("run/checkpoints/last.ckpt").unlink()
    run_cli("train", "resume=run", "total_steps=1024").assert_usage_error("last.ckpt is missing")
    assert Run().rows == rows
    Path("other").mkdir()
    for text, phrase in {"a: 1": "not the config", "": "not the config", "a: [": "not valid YAML"}.items():
        Path("other/config.yaml").write_text(text)
        run_cli("train", "resume=other").assert_usage_error(phrase)


def test_a_resume_without_a_replay_file_refills_the_buffer():
    train_until_signal(50, *get_smoke_test_overrides("dqn"), "checkpoint.replay=false", "log_every_steps=50")
    assert not list(Path("run/checkpoints").glob("replay-*"))
    assert "refills" in run_cli("train", "resume=run").assert_success().stderr
    assert Run().summary["updates"] == 13 + 13


def test_init_from_loads_weights_normalizers_and_model_settings():
    source = train(*ROLLOUT_SMOKE_TEST, "model.normalize_obs=true", "model.hidden_sizes=[7]", run_directory="source")
    run = train(*ROLLOUT_SMOKE_TEST, "init_from=source", "algo=a2c", "algo.lr=0", "env=CartPole-v0", "seed=5")
    assert torch.equal(run.weights["policy.actor.layers.0.weight"], source.weights["policy.actor.layers.0.weight"])
    assert torch.equal(*(item.weights["policy.normalizer.parts.0.scale"] for item in (run, source)))
    assert run.summary["env_steps"] == 512
    run_cli("train", "init_from=source", "env=Acrobot-v1").assert_usage_error("other spaces")
    run_cli("train", "init_from=source", "algo=dqn").assert_usage_error("PPO policy")
    run_cli("train", "init_from=source", "model.hidden_sizes=[8]").assert_usage_error("does not fit")


def test_init_from_alone_takes_the_env_of_that_run():
    train(*ROLLOUT_SMOKE_TEST, "env=Pendulum-v1", "env.kwargs.g=5.0", "env.frame_stack=2", run_directory="source")
    env = train(*ROLLOUT_SMOKE_TEST, "init_from=source", "+env.kwargs.max_episode_steps=9").config["env"]
    assert (env["id"], env["frame_stack"], env["kwargs"]) == ("Pendulum-v1", 2, {"g": 5.0, "max_episode_steps": 9})


def test_init_from_imports_a_named_encoder_only_with_trust():
    train(*ROLLOUT_SMOKE_TEST, "model.encoder=torch.nn.Identity", run_directory="source")
    shutil.rmtree("home")  # the record of this user's own runs
    run_cli("train", *ROLLOUT_SMOKE_TEST, "init_from=source").assert_usage_error("Identity", "--trust")
    run_cli("train", *ROLLOUT_SMOKE_TEST, "init_from=source", "--trust").assert_success()


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")  # the resumed run saves nothing
def test_a_stock_trainer_resumes_exactly_from_a_stock_checkpoint():
    def run_fit(*callbacks, **arguments):
        experience = fulmen.Experience("CartPole-v1", fulmen.GAEBuffer(8), total_steps=512, evaluation=NO_EVALUATION)
        fit(ppo := fulmen.PPO(experience.spaces, epochs=2), experience, *callbacks, **arguments)
        return ppo.state_dict()

    expected = run_fit(
        ModelCheckpoint("saved", "{step}", every_n_train_steps=3, save_top_k=-1), enable_checkpointing=True
    )
    assert are_state_dicts_equal(expected, run_fit(ckpt_path="saved/step=3.ckpt"))


def test_a_resume_from_python_keeps_the_earlier_rows_and_the_frame_stack():
    def run_fit(steps, **arguments):
        experience = fulmen.Experience(
            "CartPole-v1", fulmen.GAEBuffer(8), total_steps=steps, frame_stack=2, evaluation=NO_EVALUATION
        )
        arguments |= {"logger": fulmen.MetricsFile("metrics.csv"), "enable_checkpointing": True}
        fit(fulmen.A2C(experience.spaces), experience, fulmen.Checkpoints("checkpoints"), **arguments)

    run_fit(128)
    run_fit(256, ckpt_path="checkpoints/last.ckpt")
    assert Run(".").read_column("env_steps") == [64, 128, 192, 256]
    run_cli("eval", "checkpoints/last.ckpt", "--env=CartPole-v1", "--episodes=1").assert_success()


def test_the_best_checkpoint_follows_a_changed_evaluation():
    train(*ROLLOUT_SMOKE_TEST, "env=toy_envs:Counter-v0", "env.kwargs.length=9")
    run_cli("train", "resume=run", "total_steps=1024", "eval.env_kwargs.length=2").assert_success()
    assert Run().read_checkpoint("best")["fulmen"]["score"] == 2
