"""Measure the overheads of a run: start-up, compilation, logging and checkpoints."""

import argparse
import collections
import math
import signal
import sys
import tempfile
import time
from types import FrameType

from measure import FIXED_OVERRIDES, run_command
from workloads import WORKLOADS

from fulmen.cli.launch.imports import import_module_without_gc

_PPO_COMMAND = f"train {FIXED_OVERRIDES} {WORKLOADS['ppo_cartpole'].settings.overrides}"
_TOTAL_STEPS = 400_000
_SAMPLE_SECONDS = 0.002
# Names of functions on the stack
_BOOKKEEPING_FUNCTIONS = {"publish_metrics", "flush_updates", "on_train_batch_end", "on_train_end"}
_START_UP_FUNCTIONS = {"_call_new_signature", "on_train_start", "setup"}

pytorch_lightning = import_module_without_gc("pytorch_lightning")
_IMPORT_END_TIME = time.perf_counter()


class TimestampRecorder(pytorch_lightning.Callback):
    timestamps: list[tuple[int, float]]
    """The env steps and the time at the start of each iteration of the latest run."""
    read_clock = time.perf_counter

    def on_train_start(self, *_: object) -> None:
        TimestampRecorder.timestamps = []

    def on_train_batch_start(self, trainer: pytorch_lightning.Trainer, *_: object) -> None:
        self.timestamps.append((trainer.lightning_module.clock.env_steps, self.read_clock()))

    @classmethod
    def compute_steady_rate(cls, warmup_steps: int = 0) -> float:
        """Exclude the warm-up, and the first 20% of the iterations after it."""
        timestamps = [timestamp for timestamp in cls.timestamps if timestamp[0] >= warmup_steps]
        first_steps, first_time = timestamps[math.ceil(len(timestamps) / 5)]
        last_steps, last_time = timestamps[-1]
        return (last_steps - first_steps) / (last_time - first_time)


def train_by_command_line(total_steps: int) -> None:
    from fulmen.cli.main import main as fulmen_main

    with tempfile.TemporaryDirectory() as run_directory:
        overrides = f"total_steps={total_steps} callbacks.timestamps._target_=__main__.TimestampRecorder"
        try:
            fulmen_main(f"{_PPO_COMMAND} {overrides} run_dir={run_directory}".split())
        except SystemExit as exit:
            assert not exit.code


def train_with_stock_trainer() -> None:
    import fulmen

    evaluation = fulmen.Evaluation(episodes=0)
    experience = fulmen.Experience("CartPole-v1", fulmen.GAEBuffer(), total_steps=_TOTAL_STEPS, evaluation=evaluation)
    model = fulmen.Model(normalize_obs=False)
    ppo = fulmen.PPO(experience.spaces, model, batch_size=256, epochs=4, normalize_rewards=False)
    with tempfile.TemporaryDirectory() as directory:
        trainer = pytorch_lightning.Trainer(max_epochs=-1, default_root_dir=directory, callbacks=[TimestampRecorder()])
        trainer.fit(ppo, experience)


def profile_bookkeeping() -> collections.Counter[bool]:
    """Sample the stack during a run. Return the sample counts, keyed by whether a sample is in bookkeeping."""
    sample_counts: collections.Counter[bool] = collections.Counter()

    def sample_stack(_: int, frame: FrameType | None) -> None:
        function_names = set()
        while frame:
            function_names.add(frame.f_code.co_name)
            frame = frame.f_back
        if "fit" in function_names and not function_names & _START_UP_FUNCTIONS:
            sample_counts[bool(function_names & _BOOKKEEPING_FUNCTIONS)] += 1

    signal.signal(signal.SIGALRM, sample_stack)
    signal.setitimer(signal.ITIMER_REAL, _SAMPLE_SECONDS, _SAMPLE_SECONDS)
    train_by_command_line(_TOTAL_STEPS)
    signal.setitimer(signal.ITIMER_REAL, 0)
    return sample_counts


def print_run_overheads() -> None:
    train_by_command_line(total_steps=1)
    first_rollout_seconds = TimestampRecorder.timestamps[0][1] - _IMPORT_END_TIME
    sample_counts = profile_bookkeeping()
    command_rate = TimestampRecorder.compute_steady_rate()
    train_with_stock_trainer()
    trainer_rate = TimestampRecorder.compute_steady_rate()

    sample_count = sample_counts.total()
    print(f"\n* The first rollout is collected {first_rollout_seconds:.2f} s after Lightning has been imported.")
    print(f"* Logging, progress and checkpoints: {sample_counts[True] / sample_count:.1%} of {sample_count:,} samples.")
    print(f"* {command_rate:,.0f} steps/s by the command line (sampled), {trainer_rate:,.0f} under a stock Trainer.")


def time_process(total_steps: int, compile: str, cache_directory: str) -> tuple[float, bool]:
    """Return the seconds of a whole run, and whether it compiled."""
    with tempfile.TemporaryDirectory() as run_directory:
        arguments = f"{_PPO_COMMAND} total_steps={total_steps} compile={compile} run_dir={run_directory}".split()
        result = run_command([sys.executable, "-m", "fulmen", *arguments], TORCHINDUCTOR_CACHE_DIR=cache_directory)
    return result.seconds, "Compiling" in result.output


def print_compilation_table() -> None:
    print("| steps | `auto` is | `false`, s | `true`, empty cache, s | `true`, filled cache, s |")
    print("|--:|---|--:|--:|--:|")
    for total_steps in (10_000, 100_000, 250_000, 300_000, 1_000_000):
        with tempfile.TemporaryDirectory() as cache:
            auto_seconds, does_auto_compile = time_process(total_steps, "auto", cache)
            cold_seconds = auto_seconds if does_auto_compile else time_process(total_steps, "true", cache)[0]
            warm_seconds = time_process(total_steps, "true", cache)[0]
            eager_seconds = time_process(total_steps, "false", cache)[0] if does_auto_compile else auto_seconds
        cells = [f"{total_steps:,}", f"`{str(does_auto_compile).lower()}`"]
        cells += [f"{seconds:.1f}" for seconds in (eager_seconds, cold_seconds, warm_seconds)]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    if parser.parse_args().child:
        print_run_overheads()
        return
    output = run_command([sys.executable, __file__, "--child"]).output
    print("\n".join(line for line in output.splitlines() if line.startswith("*")))
    print_compilation_table()


if __name__ == "__main__":
    main()
