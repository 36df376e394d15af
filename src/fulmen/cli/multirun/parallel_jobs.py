"""Ending a joblib sweep so that every running job saves.

joblib kills all workers as soon as the controller raises, or one worker exits. So a process that receives a stop
signal creates a stop file in a shared control directory, and raises only after all running jobs have saved.
"""

import contextlib
import functools
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

from fulmen.cli.launch.console import INTERRUPT_EXIT_CODE
from fulmen.cli.multirun.job_signals import (
    POLL_SECONDS,
    get_stop_signals,
    handle_signals,
    install_handler,
    stop_training_when,
)
from fulmen.runtime.processes import call_in_background_after, is_process_running, wait_for_process_exit
from fulmen.runtime.signals import DUPLICATE_WINDOW_SECONDS

_DIRECTORY_VARIABLE = "FULMEN_SWEEP_CONTROL_DIRECTORY"
_CONTROLLER_VARIABLE = "FULMEN_SWEEP_PID"
_ORPHAN_SAVE_TIMEOUT_SECONDS = 300


@contextlib.contextmanager
def supervise_workers() -> Iterator[None]:
    """In the controller: on a stop signal, wait for the jobs to save and exit with 130. A second one does not wait."""
    # joblib would give its workers fewer threads, and floating-point rounding depends on the thread count.
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # since the jobs' threads now share the cores
    first_signal_time: float | None = None

    def handle_stop_signal(signal_number: int, frame: FrameType | None) -> None:
        nonlocal first_signal_time
        if first_signal_time is None:
            first_signal_time = time.monotonic()
            _stop_all_jobs(Path(directory))
        elif time.monotonic() - first_signal_time < DUPLICATE_WINDOW_SECONDS:
            return
        sys.exit(INTERRUPT_EXIT_CODE)

    with (
        tempfile.TemporaryDirectory(prefix="fulmen-sweep-", ignore_cleanup_errors=True) as directory,
        handle_signals(get_stop_signals(), handle_stop_signal),
        _block_signals_in_children(),
    ):
        os.environ.update({_DIRECTORY_VARIABLE: directory, _CONTROLLER_VARIABLE: str(os.getpid())})
        try:
            yield
        finally:
            del os.environ[_DIRECTORY_VARIABLE], os.environ[_CONTROLLER_VARIABLE]


@contextlib.contextmanager
def _block_signals_in_children() -> Iterator[None]:
    """Workers inherit this thread's signal mask, so a signal to the process group cannot kill one that has no job."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    has_exited = threading.Event()
    # This thread keeps the old mask and receives the signals. Python still runs their handler in the main thread.
    threading.Thread(target=has_exited.wait, name="fulmen-signal-receiver", daemon=True).start()
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, get_stop_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        has_exited.set()


@contextlib.contextmanager
def supervise_job() -> Iterator[None]:
    """In a worker: stop the job when the sweep stops, and delay its SystemExit until the other jobs have saved."""
    if _DIRECTORY_VARIABLE not in os.environ:
        yield
        return
    directory, controller_pid = Path(os.environ[_DIRECTORY_VARIABLE]), int(os.environ[_CONTROLLER_VARIABLE])
    if controller_pid != os.getpid():  # joblib runs the jobs in the controller if n_jobs=1
        _prepare_worker(directory, controller_pid)
    try:
        with _mark_job_running(directory), handle_signals(get_stop_signals(), lambda *_: _request_stop(directory)):
            if hasattr(signal, "pthread_sigmask"):
                signal.pthread_sigmask(signal.SIG_UNBLOCK, get_stop_signals())
            if _is_stop_requested(directory):
                sys.exit(INTERRUPT_EXIT_CODE)
            with stop_training_when(lambda: _is_stop_requested(directory)):
                yield
    except (KeyboardInterrupt, SystemExit):
        _stop_all_jobs(directory)
        raise


@functools.cache
def _prepare_worker(directory: Path, controller_pid: int) -> None:
    """Keep signals from killing the worker between jobs, and end the worker when the controller has exited."""
    install_handler(get_stop_signals(), lambda *_: _request_stop(directory))

    def stop_jobs_and_exit() -> None:
        _stop_all_jobs(directory, _ORPHAN_SAVE_TIMEOUT_SECONDS)
        os._exit(1)

    call_in_background_after(lambda: wait_for_process_exit(controller_pid), stop_jobs_and_exit)


@contextlib.contextmanager
def _mark_job_running(directory: Path) -> Iterator[None]:
    directory.mkdir(exist_ok=True)  # a cleaner of temporary files may have removed it during a long sweep
    marker = directory / f"running-{os.getpid()}"
    marker.touch()
    try:
        yield
    finally:
        marker.unlink(missing_ok=True)


def _is_stop_requested(directory: Path) -> bool:
    return (directory / "stop").exists()


def _request_stop(directory: Path) -> None:
    directory.mkdir(exist_ok=True)
    (directory / "stop").touch()


def _stop_all_jobs(directory: Path, timeout_seconds: float = float("inf")) -> None:
    _request_stop(directory)
    deadline = time.monotonic() + timeout_seconds
    while any(map(_is_job_running, directory.glob("running-*"))) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


def _is_job_running(marker: Path) -> bool:
    return is_process_running(int(marker.name.removeprefix("running-")))
