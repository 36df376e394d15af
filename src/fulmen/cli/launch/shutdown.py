"""Ending the process together with the threads and child processes that an env has left running."""

import atexit
import contextlib
import os
import sys
import threading
import time
from typing import NoReturn

_SHUTDOWN_TIMEOUT_SECONDS = 3.0


def kill_descendants_at_exit() -> None:
    """Call before any library is imported, so that each has stopped its own processes when this handler runs."""
    atexit.register(kill_descendants)


def limit_shutdown_time(exit_code: int) -> None:
    """Python would wait indefinitely for non-daemon threads and `multiprocessing` children that never end."""
    threading.Thread(target=_watch_shutdown, args=(exit_code,), daemon=True).start()


def _watch_shutdown(exit_code: int) -> None:
    threading.main_thread().join()
    time.sleep(_SHUTDOWN_TIMEOUT_SECONDS)
    has_threads = any(thread.is_alive() and not thread.daemon for thread in threading.enumerate())
    multiprocessing = sys.modules.get("multiprocessing")
    if has_threads or (multiprocessing and multiprocessing.active_children()):
        sys.stdout.flush()
        exit_process(exit_code)


def exit_process(exit_code: int) -> NoReturn:
    kill_descendants()
    os._exit(exit_code)


def kill_descendants() -> None:
    import psutil  # `fulmen --help` does not wait for it

    from fulmen.runtime.processes import list_descendants

    for process in list_descendants(psutil.Process()):
        with contextlib.suppress(psutil.Error):
            if "resource_tracker" not in " ".join(process.cmdline()):  # it frees shared memory once this process ends
                process.kill()
