"""Replay on CUDA. Each run is a subprocess, so that the pytest process never initialises CUDA."""

import sys

import pytest
from harness import ROOT, TRAIN_COMMAND, Run, are_state_dicts_equal, run_subprocess
from replay_envs import OVERRIDES_BY_ALGO, SETTINGS
from toy_envs import format_signal_override

pytestmark = pytest.mark.gpus(1)

COMPARE_WITH_HOST = f"""
import sys
sys.path.insert(0, {str(ROOT / "tests" / "buffers")!r})
import torch
from test_device_replay import assert_device_replay_matches_host

for eviction in ("fifo", "random"):
    for has_device_steps in (False, True):
        for capacity in (1, 5, 12):
            assert_device_replay_matches_host(torch.device("cuda"), eviction, capacity, has_device_steps, capacity)
"""


def test_a_replay_on_the_gpu_samples_what_a_host_replay_does():
    run_subprocess(sys.executable, "-c", COMPARE_WITH_HOST).assert_success()


@pytest.mark.parametrize("algo", ["sac", "rainbow", "r2d2"])
def test_a_run_on_a_tensor_env_resumes_exactly(algo):
    command = (*TRAIN_COMMAND, "trainer=gpu", f"algo={algo}", *SETTINGS, *OVERRIDES_BY_ALGO[algo])
    assert run_subprocess(*command, "run_dir=run", format_signal_override(500)).exit_code == 130
    assert run_subprocess(*TRAIN_COMMAND, "resume=run").assert_success().stderr == ""
    assert "stays in host memory" not in run_subprocess(*command, "run_dir=reference").assert_success().stdout
    assert are_state_dicts_equal(Run().weights, Run("reference").weights)
