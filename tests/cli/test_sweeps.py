import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from harness import (
    ROLLOUT_SMOKE_TEST,
    ROOT,
    TRAIN_COMMAND,
    Run,
    are_state_dicts_equal,
    read_wandb_records,
    run_cli,
    run_subprocess,
    train,
)
from toy_envs import SAVE_EACH_RANK, format_signal_override, load_saved_ranks

import fulmen


class FailsOnSeedThree(fulmen.PPO):
    def update_from_rollout(self, rollout):
        if self.seed == 3:
            raise RuntimeError("injected failure for seed 3")
        super().update_from_rollout(rollout)


def test_each_sweep_job_runs_once_and_equals_a_single_run():
    run_cli("train", *ROLLOUT_SMOKE_TEST, "algo=ppo,a2c", "env=cartpole,Pendulum-v1", "-m").assert_success()
    (sweep_directory,) = Path("runs").iterdir()
    runs = [Run(sweep_directory / str(job)) for job in range(4)]
    assert [(run.config["algo"]["_target_"][7:], run.config["env"]["id"][0]) for run in runs] == [
        *[("PPO", "C"), ("PPO", "P"), ("A2C", "C"), ("A2C", "P")]
    ]
    assert are_state_dicts_equal(runs[3].weights, train(*ROLLOUT_SMOKE_TEST, "algo=a2c", "env=Pendulum-v1").weights)


def test_a_failing_two_rank_job_does_not_stop_the_sweep_or_merge_wandb_runs(monkeypatch, request):
    monkeypatch.syspath_prepend(request.path.parent)
    failing = "algo._target_=test_sweeps.FailsOnSeedThree"
    result = run_cli(
        "train", "-m", *ROLLOUT_SMOKE_TEST, failing, "seed=1,3,2", "trainer.devices=2", "logger=wandb", "run_dir=sweep"
    )
    assert result.exit_code == 1 and "Job 1 failed" in result.stderr
    assert [Run(f"sweep/{job}").summary["status"] for job in range(3)] == ["finished", "failed", "finished"]
    wandb_runs = []
    for job in range(3):
        records = read_wandb_records(f"sweep/{job}")
        run = next(record.run for record in records if record.HasField("run"))
        (seed,) = {item.value_json for record in records for item in record.config.update if item.key == "seed"}
        wandb_runs.append(
            (run.run_id, run.run_group, seed, next(r.exit.exit_code for r in records if r.HasField("exit")))
        )
    assert [item[1:] for item in wandb_runs] == [("sweep", "1", 0), ("sweep", "3", 1), ("sweep", "2", 0)]
    assert len({item[0] for item in wandb_runs}) == 3


def test_an_interrupt_ends_the_sweep():
    assert (
        run_cli(
            "train",
            "-m",
            *ROLLOUT_SMOKE_TEST,
            "total_steps=1024",
            "seed=1,2",
            "run_dir=sweep",
            format_signal_override(256),
        ).exit_code
        == 130
    )
    assert not Path("sweep/1").exists()


def test_parallel_jobs_give_the_same_weights():
    result = run_subprocess(
        *TRAIN_COMMAND,
        "-m",
        *ROLLOUT_SMOKE_TEST,
        "seed=1,2",
        "hydra/launcher=joblib",
        "hydra.launcher.n_jobs=2",
        "run_dir=sweep",
    )
    assert result.assert_success().stderr == ""
    assert are_state_dicts_equal(Run("sweep/1").weights, train(*ROLLOUT_SMOKE_TEST, "seed=2").weights)


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
def test_a_search_prints_a_command_that_repeats_its_best_trial(name):
    overrides = ("total_steps=200", "eval.every_steps=0", "eval.episodes=2", "env.num_envs=1", "model.hidden_sizes=[8]")
    result = run_cli(
        "train", "-m", f"hparams_search={name}", *overrides, "hydra.sweeper.n_trials=3", "run_dir=search"
    ).assert_success()
    best_return = max(Run(f"search/{trial}").summary["eval_return_mean"] for trial in range(3))
    assert train(*shlex.split(result.stdout.splitlines()[-1])[2:]).summary["eval_return_mean"] == best_return


def test_a_search_continues_after_a_diverged_trial():
    diverging = ("algo.optimizer=sgd", "algo.lr=choice(1e30,1e-3)", "hydra.sweeper.n_trials=4")
    result = run_cli(
        "train", "-m", "hparams_search=ppo", *ROLLOUT_SMOKE_TEST, *diverging, "run_dir=search"
    ).assert_success()
    assert {Run(f"search/{trial}").summary["status"] for trial in range(4)} == {"finished", "failed"}
    assert "algo.lr=0.001" in result.stdout.splitlines()[-1]
    assert "Error executing job" not in result.stderr and "Failed experiment" not in result.stderr


def test_two_nodes_under_torchrun_train_one_run_and_resume_it(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def run_on_two_nodes(*overrides):
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            port = listener.getsockname()[1]
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
        command = [f"--master-port={port}", str(ROOT / "train.py"), *overrides]
        nodes = [subprocess.Popen([*launcher, f"--node-rank={node}", *command]) for node in range(2)]
        assert [node.wait(120) for node in nodes] == [0, 0]

    run_on_two_nodes(*ROLLOUT_SMOKE_TEST, "trainer.num_nodes=2", SAVE_EACH_RANK)
    (run_directory,) = Path("runs").iterdir()
    run_on_two_nodes(f"resume={run_directory}", "total_steps=1024")
    first, second = load_saved_ranks()
    assert are_state_dicts_equal(first["weights"], second["weights"]) and not are_state_dicts_equal(
        first["obs"], second["obs"]
    )
    assert Run(run_directory).read_column("env_steps") == [512, 1024]
    run_cli("train", "trainer.num_nodes=2").assert_usage_error("torchrun")
