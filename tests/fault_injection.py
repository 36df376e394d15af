"""Wrappers and callbacks that hang, fail or change the run directory at a given step."""

import ctypes
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
from pytorch_lightning import Callback
from toy_envs import get_rank


class FailAtStep(gym.Wrapper):
    """Performs `action` at step `step_index`, counted from 1, on `target_rank`, unless the file `failed` exists."""

    def __init__(self, env, action, step_index=0, target_rank=0):
        super().__init__(env)
        self.action, self.step_index, self.target_rank, self.step_count = action, step_index, target_rank, 0

    def step(self, action):
        self.step_count += 1
        if self.step_count == self.step_index and get_rank() == self.target_rank and not Path("failed").exists():
            Path("failed").touch()
            perform_action(self.action)
        return self.env.step(action)

    def close(self):
        if self.action == "close" and self.step_count:
            raise ConnectionError("the simulator is already gone")


def perform_action(action):
    if action == "raise":
        raise RuntimeError("the simulator has crashed")
    if action == "exit":
        sys.exit("the licence has expired")
    if action == "sleep":
        time.sleep(1e6)
    if action == "block":  # `system` restarts its wait after a signal, so no Python handler runs
        ctypes.CDLL(None).system(b"while kill -0 $PPID 2>/dev/null; do sleep 0.1; done")
    if action == "signal":
        signal.raise_signal(signal.SIGTERM)
    if action == "leave_running":
        subprocess.Popen(["sleep", "600"])
        threading.Thread(target=time.sleep, args=(600,)).start()
    if action == "terminate_child":
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,), daemon=True)
        child.start()
        time.sleep(0.3)
        child.terminate()
        child.join(10)
        assert child.exitcode == -signal.SIGTERM


def format_step_failure_override(action, step_index=0, target_rank=0):
    arguments = f"action:{action},step_index:{step_index},target_rank:{target_rank}"
    return f"env.wrappers=[{{_target_:fault_injection.FailAtStep,{arguments}}}]"


class FailInEvaluation(gym.Wrapper):
    """CartPole, for `eval.env`. Its first step on `target_rank` fails, until the file `failed` exists."""

    def __init__(self, action, target_rank=0):
        super().__init__(FailAtStep(gym.make("CartPole-v1"), action, 1, target_rank))


gym.register("FailInEvaluation-v0", lambda action, target_rank=0: FailInEvaluation(action, target_rank))


def format_evaluation_failure_overrides(action, target_rank=0):
    return (
        "eval.env=fault_injection:FailInEvaluation-v0",
        f"+eval.env_kwargs={{action:{action},target_rank:{target_rank}}}",
    )


class ChangeDirectory(Callback):
    """Renames, retargets or deletes the directory `run` after the first iteration."""

    def __init__(self, action):
        self.action = action

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_index):
        if batch_index == 0 and self.action == "rename":
            Path("run").rename("renamed")
        if batch_index == 0 and self.action == "retarget":
            Path("run").unlink()
            Path("run").symlink_to("other")
        if batch_index == 0 and self.action == "delete":
            shutil.rmtree("run")


def format_directory_change_override(action):
    return f"callbacks.change={{_target_:fault_injection.ChangeDirectory,action:{action}}}"


class PrintEachStep(gym.Wrapper):
    def step(self, action):
        print("step", flush=True)
        return self.env.step(action)


class RequireKey(gym.Wrapper):
    def __init__(self, env, api_key):
        super().__init__(env)
        assert type(api_key) is str and api_key.endswith(os.environ["SIM_KEY"])
