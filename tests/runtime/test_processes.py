import functools
import subprocess
import threading

import psutil
from harness import wait_until

from fulmen.runtime.processes import (
    call_in_background_after,
    is_process_running,
    kill_descendants,
    list_descendants,
    wait_for_process_exit,
)


def test_the_action_runs_once_the_process_is_a_zombie():
    has_acted = threading.Event()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        call_in_background_after(functools.partial(wait_for_process_exit, child.pid), has_acted.set)
        assert not has_acted.wait(0.1)
        child.kill()
        assert has_acted.wait(30)
    wait_for_process_exit(child.pid)  # the pid no longer exists


def test_kill_descendants_spares_the_process_itself():
    with subprocess.Popen(["sh", "-c", "sleep 60 & read line"], stdin=subprocess.PIPE) as shell:
        wait_until(lambda: list_descendants(psutil.Process(shell.pid)))
        (descendant,) = list_descendants(psutil.Process(shell.pid))
        kill_descendants(shell.pid)
        wait_until(lambda: not is_process_running(descendant))
        assert is_process_running(shell.pid)
