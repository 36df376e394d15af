"""PyTorch's thread count, and the scheduling of gloo's thread."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

_AVAILABLE_THREAD_COUNT = torch.get_num_threads()  # read once, before any run changes it; it honours OMP_NUM_THREADS

# Weights times batch size, per thread. With less, waking a thread costs more than it saves.
_WORK_PER_THREAD = 6e6


def choose_thread_count(work: float, local_rank_count: int) -> int:
    return max(1, min(int(work / _WORK_PER_THREAD), _AVAILABLE_THREAD_COUNT // local_rank_count))


def lower_gloo_thread_priority() -> None:
    """Stop gloo's network thread from preempting a rank that holds its lock, and spinning for a whole time slice.

    With `SCHED_BATCH`, an exchange takes 0.15 ms instead of 1.4 ms. An iteration of a2c_cartpole on two ranks has at
    least one exchange and takes 1.3 ms (80 steps at 60,738 steps/s), so this saves about half of that run's time.
    """
    for comm_path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # a thread may have just ended
            if comm_path.read_bytes().startswith(b"gloo_tcp_loop"):
                os.sched_setscheduler(int(comm_path.parent.name), os.SCHED_BATCH, os.sched_param(0))


@contextlib.contextmanager
def use_threads(count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
