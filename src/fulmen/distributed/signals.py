"""Keeping a private cluster alive through a stop signal, so that the learner can finish its iteration and save.

Terminals, systemd and SLURM signal every process of a job. Ray's processes install handlers that exit, which would
replace an inherited `SIG_IGN`. A signal mask is inherited too, and they leave it as it is.
"""

import contextlib
import signal
from collections.abc import Iterator

from fulmen.envs.worker import ignore_job_signals


def _get_stop_signals() -> set[signal.Signals]:
    """Not a constant, since this module is imported on Windows, which has no SIGHUP."""
    return {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}


@contextlib.contextmanager
def block_stop_signals() -> Iterator[None]:
    """Block the stop signals in this thread. Processes started in the block, and their descendants, never get them."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _get_stop_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def replace_mask_with_handlers() -> None:
    """In an actor, discard the stop signals as an env worker does. An env's children must not inherit the mask."""
    if signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, ()):  # not so on a cluster of the user's
        ignore_job_signals()
