import os
import subprocess
import sys

import psutil
import pytest
from harness import wait_until

from fulmen.runtime.spin_limiter import SpinLimiter


@pytest.mark.skipif(sys.platform != "linux" or not 2 <= os.cpu_count() <= 16, reason="needs 2 to 16 cores on Linux")
def test_openmp_manages_more_threads_than_cores_only_while_the_machine_is_busy():
    import torch  # noqa: F401  (it loads OpenMP)

    count_threads = psutil.Process().num_threads
    core_count, initial_count = len(os.sched_getaffinity(0)), count_threads()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as load:
        limiter = SpinLimiter(core_count)
        try:
            wait_until(lambda: limiter.is_limiting and count_threads() > initial_count + core_count)
        finally:
            load.kill()
            limiter.close()
    wait_until(lambda: count_threads() <= initial_count)
