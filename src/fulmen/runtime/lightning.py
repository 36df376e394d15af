"""Fitting RL into Lightning's loop. Every use of Lightning's internals is in this file.

A run is one endless epoch, in which a batch is one iteration of collecting and learning.
"""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any, override

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy, ParallelStrategy, SingleDeviceStrategy
from pytorch_lightning.utilities import rank_zero_only
from pytorch_lightning.utilities.model_helpers import is_overridden

from fulmen.errors import UsageError

ENDLESS = sys.maxsize
"""The length of a training dataset. With no length, Lightning would collect each rollout one update early."""

UNUSABLE_CUDA = f"CUDA cannot start: the driver may be too old for torch {torch.__version__}"


def check_trainer(trainer: Trainer) -> None:
    """Refuse the settings that Fulmen's own gradient step would otherwise ignore."""
    if trainer.precision not in ("32-true", "bf16-mixed"):
        raise UsageError(f"trainer.precision={trainer.precision} is not supported. Use 32-true or bf16-mixed.")
    if trainer.gradient_clip_val or trainer.accumulate_grad_batches != 1:
        raise UsageError("Set algo.max_grad_norm and algo.batch_size, not the Trainer's clipping and accumulation.")
    if not isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy) or hasattr(trainer.strategy, "config"):
        raise UsageError(f"{type(trainer.strategy).__name__} is not supported. Use one device, or DDP.")


def check_device(trainer: Trainer) -> None:
    """Refuse a device that a stock Trainer picks by itself, and that cannot train."""
    device_type = trainer.strategy.root_device.type
    if device_type not in ("cpu", "cuda"):
        raise UsageError(f'Fulmen does not support the {device_type} device. Pass Trainer(accelerator="cpu").')
    if device_type == "cuda" and not torch.cuda.is_available():
        raise UsageError(f'{UNUSABLE_CUDA}. Update the driver, or pass Trainer(accelerator="cpu").')


def list_skipped_hooks(trainer: Trainer) -> list[str]:
    """Return the overridden hooks that Lightning calls only around its own backward pass and optimizer step."""
    owners = [(trainer.lightning_module, LightningModule), *((callback, Callback) for callback in trainer.callbacks)]  # type: ignore[attr-defined]
    return [
        f"{type(owner).__name__}.{hook}"
        for owner, parent in owners
        for hook in ("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad")
        if is_overridden(hook, owner, parent)
    ]


def count_local_ranks(trainer: Trainer) -> int:
    return trainer.num_devices if isinstance(trainer.strategy, ParallelStrategy) else 1


@contextlib.contextmanager
def configure_validation(trainer: Trainer, is_enabled: bool) -> Iterator[None]:
    """Enter before the callbacks' `setup`, or `EarlyStopping` and `ModelCheckpoint` wait for the epoch's end.

    On exit, undo this and `stop_without_validating`, so that the Trainer's next `fit` evaluates.
    """
    limit_val_batches = trainer.limit_val_batches
    if is_enabled:
        trainer.val_check_interval = ENDLESS
    else:
        trainer.limit_val_batches = 0
    try:
        yield
    finally:
        trainer.limit_val_batches = limit_val_batches


@contextlib.contextmanager
def ignore_eval_mode_warning() -> Iterator[None]:
    """Lightning warns about modules in evaluation mode, which target networks always are."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")
        yield


def hide_dataset_length(trainer: Trainer) -> None:
    """Keep the dataset's length out of stock progress bars."""
    if trainer.fit_loop.max_batches == ENDLESS:
        trainer.fit_loop.max_batches = float("inf")


def schedule_validation(trainer: Trainer, should_validate: bool) -> None:
    trainer.val_check_batch = 1 if should_validate else ENDLESS


def is_validation_scheduled(trainer: Trainer) -> bool:
    return (trainer.val_check_batch == 1 or trainer.should_stop) and trainer.enable_validation


def stop_without_validating(trainer: Trainer) -> None:
    """Lightning would run the validation loop when it stops."""
    trainer.limit_val_batches = 0
    trainer.should_stop = True


def run_validation(trainer: Trainer) -> None:
    """Run the validation loop, with its callbacks, from `on_train_start`."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    loop.restarting = False
    trainer.validating = True
    loop.run()
    trainer.training = True


def set_logging_rank(rank: int) -> None:
    """Lightning takes this from variables such as RANK, which a job array may set for a single process."""
    rank_zero_only.rank = rank  # type: ignore[attr-defined]


def advance_global_step(trainer: Trainer) -> None:
    """Stock callbacks do nothing unless `global_step` changes. Here it counts iterations."""
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    progress.increment_ready()
    progress.increment_completed()


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """Return what `save_checkpoint` would write. That method may leave a partial file, and hides permission errors."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def drop_sigterm_broadcast(trainer: Trainer) -> None:
    """For a callback that handles SIGTERM itself. It makes a2c_cartpole on two ranks 1.18 times as fast."""
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


class FlatDDPStrategy(DDPStrategy):
    """DDP's processes without its module wrapper, which has no work here: `FlatOptimizer` averages gradients."""

    @property
    @override
    def launcher(self) -> Any:
        """None for ranks that Fulmen has started. Lightning would refuse its unused launcher in a notebook."""
        cluster = self.cluster_environment
        are_ranks_started = isinstance(cluster, LightningEnvironment) and cluster.creates_processes_externally
        return None if are_ranks_started else super().launcher

    @override
    def configure_ddp(self) -> None:
        pass
