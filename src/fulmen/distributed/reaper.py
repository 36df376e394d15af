"""A process that cleans up a private Ray cluster after its owner exits, since some Ray processes would keep running."""

import contextlib
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from fulmen.runtime.processes import call_in_background_after, kill_processes, list_descendants, wait_for_stdin_eof

_SCAN_PERIOD_SECONDS = 1.0


@contextlib.contextmanager
def run_reaper(processes: set[psutil.Process], directory: Path) -> Iterator[None]:
    """Kill `processes` and their descendants, and delete `directory`, when the block ends or this process is killed."""
    command = [sys.executable, "-P", "-m", __name__, str(directory), *(str(process.pid) for process in processes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


def _reap_cluster(directory: Path, pids: list[int]) -> None:
    roots = [process for process in psutil.process_iter() if process.pid in pids]
    has_owner_exited = threading.Event()
    call_in_background_after(wait_for_stdin_eof, has_owner_exited.set)
    # Descendants are recorded periodically, since they cannot be found once their parent has exited.
    cluster_processes = set(roots)
    while not has_owner_exited.is_set():
        for root in roots:
            cluster_processes.update(list_descendants(root))
        has_owner_exited.wait(_SCAN_PERIOD_SECONDS)
    kill_processes(cluster_processes)
    shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    _reap_cluster(Path(sys.argv[1]), [int(pid) for pid in sys.argv[2:]])
