"""Keeping OpenMP's threads from spinning at barriers while other processes need the cores.

Prevents a fault: on a busy machine, training was up to 16 times slower than on one thread. GNU OpenMP spins for
milliseconds before it sleeps, so each barrier waited for a preempted thread. Fewer threads would change the last bits
of the results. The spin count cannot be set at run time, but the library lowers it to 100 while it manages more
threads than there are cores, so `SpinLimiter` keeps that many idle threads for as long as the machine is busy.
"""

import ctypes
import os
import sys
import threading
import time

import psutil

_SAMPLE_SECONDS = 0.25
_TOLERATED_CORES = 0.25  # of other processes' load on the cores that training needs


class SpinLimiter:
    def __init__(self, thread_count: int) -> None:
        self._thread_count, self._is_closed = thread_count, threading.Event()
        self._release: threading.Event | None = None
        if thread_count > 1 and sys.platform == "linux" and hasattr(ctypes.CDLL(None), "GOMP_parallel"):
            self._cores = os.sched_getaffinity(0)
            threading.Thread(target=self._monitor_load, name="fulmen-load", daemon=True).start()

    @property
    def is_limiting(self) -> bool:
        return self._release is not None

    def close(self) -> None:
        self._is_closed.set()

    def _monitor_load(self) -> None:
        previous_time, previous_seconds = time.monotonic(), self._measure_external_seconds()
        while not self._is_closed.wait(_SAMPLE_SECONDS):
            now, seconds = time.monotonic(), self._measure_external_seconds()
            free_cores = len(self._cores) - (seconds - previous_seconds) / (now - previous_time)
            self._set_spin_limit(free_cores < self._thread_count - _TOLERATED_CORES)
            previous_time, previous_seconds = now, seconds
        self._set_spin_limit(False)

    def _measure_external_seconds(self) -> float:
        """The CPU time that other processes have used on this one's cores."""
        times = [core for index, core in enumerate(psutil.cpu_times(percpu=True)) if index in self._cores]
        return sum(core.user + core.nice + core.system for core in times) - time.process_time()

    def _set_spin_limit(self, should_limit: bool) -> None:
        if should_limit and self._release is None:
            self._release = threading.Event()
            threading.Thread(target=self._hold_idle_team, args=(self._release,), daemon=True).start()
        elif not should_limit and self._release is not None:
            self._release.set()
            self._release = None

    def _hold_idle_team(self, release: threading.Event) -> None:
        """A team's threads sleep after its parallel region, and exit with the thread that started it."""
        library = ctypes.CDLL(None)
        library.GOMP_parallel(library.getpid, None, len(self._cores) + 1, 0)
        release.wait()
