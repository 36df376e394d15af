"""Kill a run at random moments, and time saving and restoring a large replay buffer."""

import contextlib
import os
import random
import resource
import shutil
import signal
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

import fulmen
import fulmen.cli.train
from fulmen.cli.main import main as fulmen_main
from fulmen.runtime.files import open_atomic

KILL_COUNT = 50
OVERRIDES = "algo=rainbow preset=none total_steps=40000 checkpoint.every_steps=16 buffer.capacity=3000 compile=false"
OVERRIDES += " model.hidden_sizes=[32] model.normalize_obs=true algo.warmup_steps=200 algo.train_every_steps=8"


def run_training(arguments: str, kill_after_seconds: float | None = None) -> int:
    """Train in a forked process, which has no imports to repeat. Return its exit code."""
    if not (child_pid := os.fork()):
        with Path(os.devnull).open("w") as null_file, contextlib.redirect_stdout(null_file):
            try:
                fulmen_main(["train", *arguments.split()])
            except SystemExit as exit:
                os._exit(int(exit.code or 0))
    if kill_after_seconds is not None:
        time.sleep(kill_after_seconds)
        os.kill(child_pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])


def check_resume_after_kills(directory: Path) -> None:
    assert run_training(f"{OVERRIDES} run_dir={directory}/reference") == 0
    rng, checkpoint_steps, last_checkpoint = random.Random(0), set(), directory / "killed/checkpoints/last.ckpt"
    for _ in range(KILL_COUNT):
        has_started = (directory / "killed/config.yaml").exists()
        code = run_training(
            f"resume={directory}/killed" if has_started else f"{OVERRIDES} run_dir={directory}/killed",
            rng.uniform(0.3, 0.9),
        )
        assert code == -signal.SIGKILL, f"the run ended by itself, with {code}"
        checkpoint_steps.add(
            torch.load(last_checkpoint)["fulmen"]["clock"]["env_steps"] if last_checkpoint.exists() else 0
        )
    assert run_training(f"resume={directory}/killed") == 0
    killed, reference = (
        torch.load(directory / name / "checkpoints/last.ckpt")["state_dict"] for name in ("killed", "reference")
    )
    are_identical = all(torch.equal(killed[name], reference[name]) for name in reference)
    print(f"{KILL_COUNT} kills, at {len(checkpoint_steps)} different checkpoints.")
    print(f"The weights are {'identical' if are_identical else 'DIFFERENT'}.")


def make_atari_buffer() -> fulmen.PrioritizedBuffer:
    buffer = fulmen.PrioritizedBuffer(100_000)
    buffer.allocate(fulmen.Spaces(gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(6), frame_stack=4))
    return buffer


def measure_min_seconds(action: Callable[[], object]) -> float:
    """Return the minimum of five timings: on a virtual machine, the first access to a page is several times slower."""
    return min(timeit.repeat(action, number=1, repeat=5))


def time_replay_files(directory: Path) -> None:
    buffer, rng, ones = make_atari_buffer(), np.random.default_rng(0), np.ones(500, np.float32)
    for _ in range(200):
        frames = rng.integers(256, size=(504, 84, 84), dtype=np.uint8)
        stacks = np.stack([frames[offset : offset + 501] for offset in range(4)], axis=1)
        buffer.add(fulmen.Transitions({"obs": stacks[:-1]}, ones[:, None], ones, {"obs": stacks[1:]}, ones))
    initial_peak_memory, path = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, directory / "replay.bin"

    def save_buffer() -> None:
        with open_atomic(path) as file:
            buffer.save(file)

    def restore_buffer() -> None:
        with path.open("rb") as file:
            make_atari_buffer().load(file)

    save_seconds, copy_seconds = (
        measure_min_seconds(save_buffer),
        measure_min_seconds(lambda: shutil.copyfile(path, directory / "copy.bin")),
    )
    buffer = make_atari_buffer()  # frees the full one
    restore_seconds, size = measure_min_seconds(restore_buffer), path.stat().st_size
    memory_increase = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_peak_memory) / size
    print(f"{size / 1e6:.0f} MB: save {save_seconds:.2f} s, restore {restore_seconds:.2f} s.")
    print(f"The peak memory grows by {memory_increase:.0%} of that size.")
    print(f"A plain copy takes {copy_seconds:.2f} s.")


if __name__ == "__main__":
    for experiment in (check_resume_after_kills, time_replay_files):
        with tempfile.TemporaryDirectory() as output_directory:
            experiment(Path(output_directory))
