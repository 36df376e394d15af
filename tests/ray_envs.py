"""An env that records the home directory and signal handling of its process, for the tests of Ray's actors."""

import json
import multiprocessing
import os
import subprocess
import time
from pathlib import Path

import gymnasium as gym
from toy_envs import Counter

HOME_AT_IMPORT = str(Path.home())


class ProcessRecorder(Counter):
    """`close` writes `process-PID.json` into the working directory."""

    def __init__(self):
        super().__init__()
        with subprocess.Popen(["sleep", "20"]) as child:
            child.terminate()
        context = multiprocessing.get_context("fork")
        started = context.Event()
        forked_child = context.Process(target=lambda: (started.set(), time.sleep(20)))
        forked_child.start()
        started.wait()
        forked_child.terminate()
        forked_child.join()
        self.record = {
            "homes": [HOME_AT_IMPORT, str(Path.home())],
            "child_exit_codes": [child.returncode, forked_child.exitcode],
        }

    def close(self):
        Path(f"process-{os.getpid()}.json").write_text(json.dumps(self.record))


class RecordingWrapper(gym.Wrapper):
    """Unpickling this class imports the module, as early as an actor can import any of the user's code."""


gym.register("ProcessRecorder-v0", ProcessRecorder)
