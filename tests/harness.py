"""Running Fulmen from a test, and reading the files of a run."""

import contextlib
import csv
import dataclasses
import io
import json
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import psutil
import torch
import yaml
from pytorch_lightning import Callback, Trainer

import fulmen
from fulmen.cli.main import main

ROOT = Path(__file__).resolve().parents[1]
TRAIN_COMMAND = [sys.executable, str(ROOT / "train.py")]
ROLLOUT_SMOKE_TEST = (
    "preset=none",
    "total_steps=512",
    "buffer.rollout_length=32",
    "eval.episodes=2",
    "eval.every_steps=0",
)
REPLAY_SMOKE_TEST = (
    *("preset=none", "total_steps=200", "algo.warmup_steps=50", "algo.batch_size=16", "algo.train_every_steps=4"),
    *("model.hidden_sizes=[16]", "buffer.capacity=1000", "eval.episodes=2", "eval.every_steps=0"),
)
NO_EVALUATION = fulmen.Evaluation(episodes=0)


@dataclasses.dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str

    def assert_success(self):
        assert self.exit_code == 0, self.stdout + self.stderr
        return self

    def assert_usage_error(self, *phrases):
        assert self.exit_code == 2, self.stdout + self.stderr
        assert "Traceback" not in self.stderr
        assert len(self.stderr.splitlines()) <= 5
        for phrase in phrases:
            assert phrase in self.stderr, self.stderr


class Run:
    def __init__(self, run_directory="run"):
        self.directory = Path(run_directory)

    @property
    def summary(self):
        return json.loads((self.directory / "summary.json").read_text())

    @property
    def config(self):
        return yaml.safe_load((self.directory / "config.yaml").read_text())

    @property
    def rows(self):
        with (self.directory / "metrics.csv").open() as file:
            return [{key: float(value) for key, value in row.items() if value} for row in csv.DictReader(file)]

    def read_column(self, name):
        return [row[name] for row in self.rows if name in row]

    def read_checkpoint(self, name="last"):
        return torch.load(self.directory / "checkpoints" / f"{name}.ckpt", weights_only=True)

    @property
    def weights(self):
        return self.read_checkpoint()["state_dict"]


def run_cli(*arguments):
    """Run the `fulmen` command in this process, which saves the seconds that importing PyTorch takes."""
    stdout, stderr, argv, path = io.StringIO(), io.StringIO(), sys.argv, list(sys.path)
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr), warnings.catch_warnings():
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as exit:
            exit_code = exit.code
        finally:
            sys.argv, sys.path[:] = argv, path
    return CommandResult(exit_code, stdout.getvalue(), stderr.getvalue())


def train(*overrides, run_directory="run"):
    run_cli("train", f"run_dir={run_directory}", *overrides).assert_success()
    return Run(run_directory)


def get_smoke_test_overrides(algo):
    """Return the overrides for a run of a few hundred steps."""
    return f"algo={algo}", *(ROLLOUT_SMOKE_TEST if algo in ("ppo", "a2c", "impala") else REPLAY_SMOKE_TEST)


def run_subprocess(*command, timeout=240, **options):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options)
    return CommandResult(process.returncode, process.stdout, process.stderr)


def find_leaked_processes(session_id, timeout_seconds=10):
    """Return the processes of a session that are still running after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        running = []
        for process in psutil.process_iter(["status"]):
            with contextlib.suppress(ProcessLookupError):
                if os.getsid(process.pid) == session_id and process.info["status"] != "zombie":
                    running.append(process)
        if not running or time.monotonic() > deadline:
            return running
        time.sleep(0.1)


def start_training_process(*overrides, ready_path="run/metrics.csv"):
    """Start `train.py` in a session of its own, and return once the file `ready_path` exists."""
    with Path("log").open("w") as log:
        child = subprocess.Popen([*TRAIN_COMMAND, *overrides], stdout=log, stderr=log, start_new_session=True)
    while not Path(ready_path).exists() and child.poll() is None:
        time.sleep(0.05)
    return child


def fit(algorithm, experience, *callbacks, ckpt_path=None, **arguments):
    defaults = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    arguments = defaults | {"enable_checkpointing": False, "max_epochs": -1} | arguments
    trainer = Trainer(callbacks=list(callbacks), **arguments)
    trainer.fit(algorithm, experience, ckpt_path=ckpt_path)
    return trainer


class IterationCallback(Callback):
    """Calls `function(algorithm, batch)` after each iteration."""

    def __init__(self, function):
        self.function = function

    def on_train_batch_end(self, trainer, algorithm, outputs, batch, batch_idx):
        self.function(algorithm, batch)


def flatten_weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def are_state_dicts_equal(first, second):
    assert first.keys() == second.keys()
    return all(torch.equal(first[name], second[name]) for name in first)


def compute_max_abs_difference(first, second):
    return max(
        float((first[name].double() - second[name].double()).abs().max()) for name in first if first[name].numel()
    )


def read_wandb_records(run_directory):
    """The records of the offline W&B files in a run directory: a 7-byte header, then LevelDB's log format."""
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.teardown()  # as the end of a process does: W&B's service may still be writing
    records = []
    for path in sorted(Path(run_directory).glob("wandb/offline-run-*/*.wandb")):
        data, offset, fragments = path.read_bytes(), 7, b""
        while offset + 7 <= len(data):
            if (block_remainder := 32768 - offset % 32768) < 7:
                offset += block_remainder
                continue
            length, kind = int.from_bytes(data[offset + 4 : offset + 6], "little"), data[offset + 6]
            fragments, offset = fragments + data[offset + 7 : offset + 7 + length], offset + 7 + length
            if kind in (1, 4):  # a whole record, or its last fragment
                records.append(Record.FromString(fragments))
                fragments = b""
    return records


def extract_wandb_history(records):
    rows = (record.history.item for record in records if record.HasField("history"))
    return [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows]


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_weights_close(first, second, tolerance):
    """The tolerance is absolute, except for the moments of returns, whose variance is in the thousands."""
    first, second, key = dict(first), dict(second), "return_moments.packed"
    torch.testing.assert_close(first.pop(key, None), second.pop(key, None), rtol=1e-6, atol=0)
    assert compute_max_abs_difference(first, second) < tolerance
