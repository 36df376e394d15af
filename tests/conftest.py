import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it on import, which test collection triggers

settings.register_profile("fulmen", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("fulmen")


def pytest_configure(config):
    # Tests send these signals. nohup ignores the first, and a shell's background job the second.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "gpus(count): needs that many CUDA devices")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpus"):
        if torch.cuda.device_count() < mark.args[0]:
            pytest.skip(f"needs {mark.args[0]} CUDA device(s)")


@pytest.fixture(autouse=True)
def isolated_environment(request, tmp_path, monkeypatch):
    """Give each test its own working directory and HOME, and keep its libraries offline."""
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("WANDB_", "XDG_", "SLURM_", "PYTHONSAFEPATH"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path.parent / "matplotlib"))
    if not request.node.get_closest_marker("gpus"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
