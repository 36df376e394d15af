"""Starting under the variables that schedulers and launchers set, and on devices that cannot train."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import NO_EVALUATION, ROLLOUT_SMOKE_TEST, TRAIN_COMMAND, Run, fit, run_cli, run_subprocess, train
from pytorch_lightning.strategies import SingleDeviceStrategy

import fulmen
from fulmen.cli.composition.hardware import choose_hardware


def run_two_ranks(get_variables, get_overrides):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = str(listener.getsockname()[1])
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    children = [
        subprocess.Popen(
            [*TRAIN_COMMAND, *ROLLOUT_SMOKE_TEST, "run_dir=run", *get_overrides(rank)],
            env=shared | get_variables(str(rank)),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    outputs = [child.communicate(timeout=200)[0] for child in children]
    return [child.returncode for child in children], outputs


def test_one_process_with_a_rank_variable_writes_its_logs():
    variables = dict.fromkeys(("RANK", "LOCAL_RANK", "SLURM_PROCID"), "1")
    run_subprocess(
        *TRAIN_COMMAND, *ROLLOUT_SMOKE_TEST, "run_dir=run", "logger=tensorboard", env=os.environ | variables
    ).assert_success()
    assert Run().rows and Path("run/curve.png").exists() and list(Path("run/tensorboard").glob("events.*"))


def test_a_batch_script_with_several_tasks_trains_as_one_process(monkeypatch):
    for name, value in {"NTASKS": "4", "PROCID": "0", "LOCALID": "0", "JOB_ID": "7", "JOB_NAME": "job"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert train(*ROLLOUT_SMOKE_TEST).summary["status"] == "finished"


def test_srun_starts_the_ranks():
    def get_variables(rank):
        values = {"NTASKS": "2", "STEP_ID": "0", "JOB_ID": "7", "NODEID": "0", "PROCID": rank, "LOCALID": rank}
        return {f"SLURM_{name}": value for name, value in values.items()}

    exit_codes, outputs = run_two_ranks(get_variables, lambda rank: ["trainer.devices=2"])
    assert exit_codes == [0, 0], outputs
    assert len(Run().read_checkpoint()["fulmen"]["ranks"]) == 2


def test_ranks_with_different_settings_are_refused_by_key():
    def get_variables(rank):
        shared = {"TORCHELASTIC_RUN_ID": "test", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "WORLD_SIZE": "2"}
        return shared | {"RANK": rank, "GROUP_RANK": rank}

    exit_codes, outputs = run_two_ranks(get_variables, lambda rank: ["trainer.num_nodes=2", f"algo.lr={rank + 1}e-3"])
    assert exit_codes == [2, 2] and all("differ in algo.lr" in output for output in outputs)
    assert not Path("run").exists()


def test_collectives_wait_longer_than_any_evaluation(monkeypatch):
    timeouts, initialize = [], torch.distributed.init_process_group

    def record_timeout(backend, address, timeout, *arguments):
        timeouts.append(timeout)
        initialize(backend, address, timeout, *arguments)

    monkeypatch.setattr(torch.distributed, "init_process_group", record_timeout)
    train(*ROLLOUT_SMOKE_TEST, "trainer.devices=2")
    assert timeouts[0].days >= 1


def test_several_ranks_are_refused_on_windows(monkeypatch):
    monkeypatch.setattr("fulmen.cli.launch.ranks.sys", type(sys.implementation)(platform="win32"))
    run_cli("train", *ROLLOUT_SMOKE_TEST, "trainer.devices=2").assert_usage_error("Windows", "trainer.devices=1")


def test_a_gpu_with_an_old_driver_is_not_used(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    hardware = choose_hardware({"accelerator": "auto"})
    assert hardware.gpu_indices == [] and "driver" in str(hardware)
    run_cli("train", "trainer=gpu").assert_usage_error("driver", "trainer=cpu")


@pytest.mark.parametrize("device", ["mps", "cuda:0"])
def test_a_stock_trainer_on_an_unusable_device_is_refused(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    experience = fulmen.Experience("CartPole-v1", fulmen.GAEBuffer(8), total_steps=64, evaluation=NO_EVALUATION)
    with pytest.raises(fulmen.UsageError, match='accelerator="cpu"'):
        fit(fulmen.A2C(experience.spaces), experience, strategy=SingleDeviceStrategy(device))


def test_the_values_of_stock_monitors_are_in_the_rows():
    monitors = [
        f"callbacks.{name}={{_target_:pytorch_lightning.callbacks.{name}{arguments}}}"
        for name, arguments in {"LearningRateMonitor": "", "DeviceStatsMonitor": ",cpu_stats:true"}.items()
    ]
    run = train(*ROLLOUT_SMOKE_TEST, *monitors, "algo.lr=1e-3", "algo.lr_schedule=linear")
    assert run.read_column("lr-Adam") == pytest.approx([1e-3, 5e-4]) and run.read_column("env_steps") == [256, 512]
    assert any(key.startswith("DeviceStatsMonitor") for key in run.rows[-1])
