"""What `trainer=auto` chooses on a machine with GPUs. No run here starts CUDA."""

import pytest
import torch
from harness import ROLLOUT_SMOKE_TEST, run_cli, train

from fulmen.cli.launch.runner import JobRunner
from fulmen.data.experience import Experience
from fulmen.errors import UsageError
from fulmen.runtime.checkpoint import KEY


@pytest.fixture
def describe_hardware(monkeypatch):
    """Return a function that plans a run on a machine with two GPUs, and returns its line about devices."""

    def report_hardware(runner):
        raise UsageError(str(runner._job.hardware))

    def plan_run(*overrides):
        with monkeypatch.context() as patch:
            patch.setattr("fulmen.cli.composition.hardware._count_usable_gpus", lambda: (2, "CUDA has 2 devices"))
            patch.setattr(JobRunner, "run_job", report_hardware)
            return run_cli("train", *overrides).stderr

    return plan_run


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("algo=ppo env=CartPole-v1", "1 CPU (networks and batches this small"),
        ("algo=ppo env=CartPole-v1 model.memory=lstm", "1 CPU"),
        ("algo=dqn env=CartPole-v1", "1 CPU"),
        ("algo=ppo env=fulmen/CartPole-v1 preset=none env.num_envs=8", "1 CPU"),
        ("algo=ppo env=fulmen/CartPole-v1 preset=none env.num_envs=4096 algo.batch_size=32768", "1 GPU (networks"),
        ("algo=sac env=Pendulum-v1 preset=none", "1 GPU (networks"),
        ("algo=sac env=Pendulum-v1 preset=none compile=false", "1 CPU"),
        ("algo=sac env=Pendulum-v1 preset=none algo.optimizer=SGD", "1 CPU"),
        ("algo=dqn env=toy_envs:Quadrant-v0 buffer.capacity=1000", "1 GPU (convolutions"),
        ("trainer=gpu", "1 GPU"),
        ("trainer.devices=[1]", "1 GPU"),
        ("trainer.devices=2", "2 GPUs"),
        ("trainer.devices=3", "3 CPU ranks (CUDA has 2 devices)"),
        ("algo=sac env=Pendulum-v1 preset=none trainer=cpu", "1 CPU"),
    ],
)
def test_the_settings_determine_the_device(overrides, expected, describe_hardware):
    assert expected in describe_hardware(*overrides.split())


def test_a_simulator_on_a_gpu_takes_it_for_small_networks_too(describe_hardware, monkeypatch):
    monkeypatch.setattr(Experience, "env_device", torch.device("cuda", 0))
    assert "1 GPU (the simulator" in describe_hardware("algo=ppo", "env=CartPole-v1")


def test_a_resumed_run_stays_on_its_kind_of_device(describe_hardware):
    run = train(*ROLLOUT_SMOKE_TEST, "env=toy_envs:Quadrant-v0", "total_steps=32", "env.num_envs=1", "algo.epochs=1")
    assert "1 CPU (as before the resume)" in describe_hardware("resume=run")
    assert "1 GPU" in describe_hardware("resume=run", "trainer=gpu")

    checkpoint = run.read_checkpoint()
    checkpoint[KEY]["ranks"][0]["generators"]["cuda"] = torch.zeros(16, dtype=torch.uint8)
    torch.save(checkpoint, "gpu.ckpt")
    assert "1 GPU (as before the resume)" in describe_hardware("resume=gpu.ckpt", "trust=true")
