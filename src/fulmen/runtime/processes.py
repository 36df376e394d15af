"""Ending a process when its owner exits. Helper processes import this module, so it must not import torch.

Every child that Fulmen starts calls `call_in_background_after`. It waits with `wait_for_stdin_eof` if its stdin is a
pipe from the owner, who can then also end it by closing the pipe, and otherwise with `wait_for_process_exit`.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable

import psutil

_POLL_SECONDS = 0.25


def is_process_running(process: psutil.Process | int) -> bool:
    """Return False for a zombie too. Given a `psutil.Process`, this also detects that its pid was reused."""
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for_process_exit(pid: int) -> None:
    """Block until the process `pid`, which need not be a child or the parent, has exited."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while is_process_running(process):
            time.sleep(_POLL_SECONDS)


def wait_for_stdin_eof() -> None:
    """Block until the process that holds the other end of this one's stdin pipe closes it, or exits."""
    while os.read(0, 1):
        pass


def call_in_background_after(wait: Callable[[], object], action: Callable[[], object]) -> None:
    """Call `wait` and then `action` in a daemon thread. To end this process from there, call `os._exit`."""

    def wait_and_act() -> None:
        wait()
        action()

    threading.Thread(target=wait_and_act, name="fulmen-parent-monitor", daemon=True).start()


def list_descendants(process: psutil.Process) -> list[psutil.Process]:
    """Return an empty list if `process` has exited."""
    try:
        return process.children(recursive=True)
    except psutil.Error:
        return []


def kill_processes(processes: Iterable[psutil.Process]) -> None:
    """Skip those that have exited, also if their pids were reused."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def kill_descendants(pid: int | None = None) -> None:
    """Kill all descendants of the process `pid`, by default this one, in whatever process group they are."""
    with contextlib.suppress(psutil.Error):
        kill_processes(list_descendants(psutil.Process(pid)))
