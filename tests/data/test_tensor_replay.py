"""Off-policy runs on tensor envs."""

import pytest
import torch
from harness import Run, are_state_dicts_equal, run_cli, train
from replay_envs import MASKED, OVERRIDES_BY_ALGO, SETTINGS
from toy_envs import format_signal_override

from fulmen.buffers.device_table import DeviceTable
from fulmen.buffers.replay import ReplayBuffer
from fulmen.buffers.steps import Steps
from fulmen.data.source import LocalSource


@pytest.fixture
def device_code(monkeypatch):
    """Run the code for steps and replays on a GPU, with the CPU as the device."""
    start_collection = LocalSource.start_collection

    def start_on_device(source, state):
        if isinstance(buffer := source.replay, ReplayBuffer):
            gamma, num_envs = source.context.request.gamma, source.envs.num_envs
            source.item_builder = buffer.make_item_builder(gamma, num_envs, has_device_steps=True, may_skip=False)
            buffer.move_to_device(torch.device("cpu"), has_device_steps=True)
            assert isinstance(buffer.table, DeviceTable)
            source.dataset.sampler._to_tensor = torch.as_tensor
        start_collection(source, state)

    monkeypatch.setattr(Steps, "is_on_host", False)
    monkeypatch.setattr(LocalSource, "start_collection", start_on_device)


def assert_resume_is_exact(overrides, signal_override):
    """Return the checkpoint's clock at the stop."""
    assert run_cli("train", "run_dir=run", *overrides, signal_override).exit_code == 130
    clock = Run().read_checkpoint()["fulmen"]["clock"]
    assert run_cli("train", "resume=run").assert_success().stderr == ""
    reference = train(*overrides, run_directory="reference")
    assert 0 < clock["updates"] < Run().summary["updates"] == reference.summary["updates"]
    assert are_state_dicts_equal(Run().weights, reference.weights)
    return clock


@pytest.mark.usefixtures("device_code")
@pytest.mark.parametrize("algo", OVERRIDES_BY_ALGO)
def test_a_run_on_the_device_code_resumes_exactly(algo):
    assert_resume_is_exact(
        (f"algo={algo}", *SETTINGS, "compile=false", *OVERRIDES_BY_ALGO[algo]), format_signal_override(500)
    )


def test_a_stop_interrupts_the_updates_of_one_step_and_the_resume_makes_the_rest():
    overrides = ("algo=dqn", *SETTINGS, "compile=false", MASKED, "buffer=prioritized", "algo.lr_schedule=linear")
    overrides += ("env.num_envs=1200", "buffer.capacity=2000", "total_steps=3600", "algo.train_every_steps=4")
    clock = assert_resume_is_exact(overrides, "callbacks.signal={_target_:replay_envs.SignalAtUpdate,update_count:9}")
    assert (clock["env_steps"], clock["updates"], Run().summary["updates"]) == (2400, 1 + 256, 1 + 2 * 300)
