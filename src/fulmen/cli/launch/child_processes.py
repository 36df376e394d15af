"""The processes of the child ranks on this machine, which end together with rank 0.

Lightning's launcher would run the command line again, which is a whole sweep or the user's script. Here each child
rank runs `fulmen.cli.launch.child_rank` on the resolved config in the run directory.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from fulmen.errors import FulmenError
from fulmen.runtime.ranks import is_shared_error

_EXIT_TIMEOUT_SECONDS = 20
_POLL_SECONDS = 0.02


class RankFailedError(FulmenError):
    pass


class ChildRanks:
    def __init__(
        self, rank_count: int, rendezvous_directory: Path, on_unresponsive: Callable[[RankFailedError], None]
    ) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        # A child exits when its stdin closes, which it does however this process ends.
        self._processes = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", "fulmen.cli.launch.child_rank", str(rank), str(rendezvous_directory)],
                stdin=subprocess.PIPE,
                env=environment,
            )
            for rank in range(1, rank_count)
        ]
        self._on_unresponsive = on_unresponsive
        self._is_closing = threading.Event()
        for process in self._processes:
            threading.Thread(target=self._watch_process, args=(process,), daemon=True).start()

    def _watch_process(self, process: subprocess.Popen[bytes]) -> None:
        # Usually the main thread's next collective fails, and it closes the children within the timeout.
        if process.wait() == 0 or self._is_closing.wait(_EXIT_TIMEOUT_SECONDS):
            return
        if failure := self.wait_for_failure(0):
            self._on_unresponsive(failure)

    def wait_for_failure(self, timeout_seconds: float = _POLL_SECONDS) -> RankFailedError | None:
        deadline = time.monotonic() + timeout_seconds
        while True:
            for rank, process in enumerate(self._processes, start=1):
                if exit_code := process.returncode:
                    cause = "failed, as shown above." if exit_code > 0 else f"died of signal {-exit_code}."
                    return RankFailedError(f"Rank {rank} {cause}")
            if time.monotonic() >= deadline:
                return None
            time.sleep(_POLL_SECONDS)

    def was_rank_killed(self) -> bool:
        self.wait_for_failure(0.5)
        return any(process.returncode == -signal.SIGKILL for process in self._processes)

    def abort_ranks(self, error: BaseException) -> None:
        """Kill the children. If the death of one has caused `error`, raise a `RankFailedError` instead."""
        is_from_collective = isinstance(error, RuntimeError) and not is_shared_error(error)
        failure = self.wait_for_failure(1) if is_from_collective else None
        self._kill_processes()
        if failure:
            raise failure from None

    def wait_for_exit(self) -> None:
        self._is_closing.set()
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_TIMEOUT_SECONDS)

    def _kill_processes(self) -> None:
        self._is_closing.set()
        for process in self._processes:
            process.kill()
            process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._kill_processes()
        for process in self._processes:
            assert process.stdin is not None
            process.stdin.close()
