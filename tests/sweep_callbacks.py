"""Callbacks that the jobs of a sweep import by name, in other processes."""

import signal
import time
from pathlib import Path

from pytorch_lightning import Callback


class DelaysSecondJobSave(Callback):
    """The first job exits while the second is still saving."""

    def on_save_checkpoint(self, trainer, algorithm, checkpoint):
        if algorithm.seed == 2:
            time.sleep(1)


class RequiresApiKey(Callback):
    def __init__(self, api_key):
        assert api_key and "oc.env" not in api_key


class PreemptsOnce(RequiresApiKey):
    """Records each iteration's step count, and sends submitit's preemption signal at step 128."""

    def on_train_batch_end(self, trainer, algorithm, *_):
        with Path("steps").open("a") as file:
            print(algorithm.clock.env_steps, file=file)
        if algorithm.clock.env_steps == 128:
            signal.raise_signal(signal.SIGUSR2)
            time.sleep(1)


class InterruptsTrialOneOnce(Callback):
    def on_train_batch_end(self, trainer, algorithm, *_):
        if Path(trainer.default_root_dir).resolve().name == "1" and algorithm.clock.env_steps == 128:
            Path("interrupt_count").write_text(Path("interrupt_count").read_text() + ".")
            if Path("interrupt_count").read_text() == ".":
                signal.raise_signal(signal.SIGINT)
