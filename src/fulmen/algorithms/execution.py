"""Choosing a run's thread count and what to compile.

The choices depend on the settings alone, and never on a timer or a cache, so that runs repeat exactly.
"""

import contextlib
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch

from fulmen.runtime.spin_limiter import SpinLimiter
from fulmen.runtime.threads import lower_gloo_thread_priority, use_threads

# Compiling a graph takes some seconds. It pays after this many small updates, or this many forward passes.
_MIN_UPDATES_TO_COMPILE = 4_000
MIN_CALLS_TO_COMPILE = 20_000
_SMALL_UPDATE_COST = 2e7
_MAX_COST_FACTOR = 8.0


class Workload(NamedTuple):
    """One rank's work over a whole run."""

    update_count: float
    update_cost: float
    """The batch size times the number of trained weights."""


def should_compile(setting: Literal["auto", True, False], workload: Workload, device: torch.device) -> bool:
    if setting != "auto":
        return setting
    if device.type == "cuda":  # capturing a CUDA graph takes about as long as three eager calls
        return True
    cost_factor = min(max(workload.update_cost / _SMALL_UPDATE_COST, 1.0), _MAX_COST_FACTOR)
    return device.type == "cpu" and workload.update_count * cost_factor >= _MIN_UPDATES_TO_COMPILE


@contextlib.contextmanager
def tune_process(thread_count: int) -> Iterator[None]:
    """Set up the threads for training. The thread count is restored on exit."""
    lower_gloo_thread_priority()
    with use_threads(thread_count), contextlib.closing(SpinLimiter(thread_count)):
        yield
