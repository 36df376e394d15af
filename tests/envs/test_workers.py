import concurrent.futures
import contextlib
import multiprocessing
import os
import signal
import sys
import time
import types
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from env_harness import make_config
from harness import IterationCallback, fit
from isolation_envs import Simulator, start_sleeping_child
from toy_envs import Counter

import fulmen
from fulmen.envs.make import make_envs, probe_spaces
from fulmen.envs.worker import EnvWorkerError, ForkSafety
from fulmen.runtime.processes import is_process_running

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")  # from the envs' own forks


def start_envs(source, num_envs=1, vectorization="async"):
    config = make_config(source, num_envs, vectorization=vectorization)
    envs = make_envs(config, probe_spaces(config))
    envs.reset(range(num_envs))
    return envs


def wait_for_exit(pids, timeout_seconds=20):
    """Return the pids that are still running after the timeout."""
    deadline = time.monotonic() + timeout_seconds
    while (running := list(filter(is_process_running, pids))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return running


def read_pids():
    return [int(path.stem) for path in Path().glob("*.pid")]


def test_workers_are_forked_without_a_warning():
    class ModuleReportingEnv(Counter):
        def get_observation(self):
            return np.array([__name__ in sys.modules], np.float32)  # a new interpreter would not import this file

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with contextlib.closing(start_envs(ModuleReportingEnv)) as envs:
            assert envs.step_buffers.obs["obs"].item() == 1
    assert not caught


@pytest.mark.parametrize("ending", ["close", "worker_crash"])
def test_an_envs_children_end_with_its_worker(ending):
    with contextlib.closing(start_envs(Simulator)) as envs:
        envs.step()
        processes = [psutil.Process(pid) for pid in read_pids()]
        detached = next(process for process in processes if os.getsid(process.pid) == process.pid)
        if ending == "worker_crash":
            detached.kill()  # nothing links it to the run once its parent is gone
            envs.step_buffers.action["action"][:] = 1
            with pytest.raises(EnvWorkerError, match="died with exit code 3"):
                envs.step()
    assert len(processes) == 4 and not wait_for_exit(read_pids())


def test_workers_and_their_children_end_when_the_parent_is_killed():
    def step_and_kill_self():
        envs = start_envs(Simulator, 2)
        envs.step()
        os.kill(os.getpid(), signal.SIGKILL)

    multiprocessing.get_context("fork").Process(target=step_and_kill_self).start()
    deadline = time.monotonic() + 20
    while len(read_pids()) < 8 and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(read_pids()) == 8 and not wait_for_exit(read_pids())


def test_workers_ignore_job_signals_but_their_children_do_not():
    class ChildTerminatingEnv(Counter):
        def step(self, action):
            forked, executed = start_sleeping_child("fork"), start_sleeping_child("exec")
            forked.terminate()
            executed.terminate()
            forked.join(20)
            assert forked.exitcode == executed.wait(20) == -signal.SIGTERM
            assert signal.set_wakeup_fd(-1) == -1
            return super().step(action)

    read_fd, write_fd = os.pipe2(os.O_NONBLOCK)
    previous_fd = signal.set_wakeup_fd(write_fd)
    try:
        with contextlib.closing(start_envs(ChildTerminatingEnv)) as envs:
            for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "XCPU"):
                os.kill(envs.workers[0].process.pid, getattr(signal, f"SIG{name}"))
            envs.step()
            assert envs.step_buffers.obs["obs"].item() == 1
    finally:
        signal.set_wakeup_fd(previous_fd)
        os.close(read_fd)
        os.close(write_fd)


def test_an_env_may_use_torchs_threads_after_the_parent_has():
    class MultithreadedEnv(Counter):
        def step(self, action):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)  # kills the worker if it hangs
            torch.set_num_threads(2)
            return super().step(action)[0], float(torch.ones(2**20).sum()), False, False, {}

    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.ones(2**20).sum()
    torch.set_num_threads(thread_count)
    with contextlib.closing(start_envs(MultithreadedEnv)) as envs:
        envs.step()
        assert envs.step_buffers.reward.item() == 2**20


def test_workers_are_spawned_while_an_envs_thread_runs_and_know_the_scripts_ids(monkeypatch):
    script = types.ModuleType("__main__")
    script.__file__, script.__spec__, script.Counter = str(Path("script.py").absolute()), None, Counter
    Path(script.__file__).write_text("raise SystemExit('a script with no guard was run again')")
    monkeypatch.setitem(sys.modules, "__main__", script)
    spec = gym.envs.registration.EnvSpec("InScript-v0", "__main__:Counter", kwargs={"length": 1})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        probe_spaces(make_config(lambda: pool.submit(Counter).result()))
        assert ForkSafety.choose_start_method() == "spawn"
        with contextlib.closing(start_envs(spec.id)) as envs:
            assert envs.step()[0].terminated
    assert ForkSafety.choose_start_method() == "fork"


def test_the_text_of_sys_exit_reaches_the_parent():
    class ExitingEnv(Counter):
        def step(self, action):
            sys.exit("the licence has expired")

    with (
        contextlib.closing(start_envs(ExitingEnv, 2)) as envs,
        pytest.raises(EnvWorkerError, match="licence has expired"),
    ):
        envs.step()


class FailingCloseEnv(Counter):
    def close(self):
        with Path("closed").open("a") as file:
            file.write(".")
        raise ConnectionError("the simulator is gone")

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(("vectorization", "error_type"), [("sync", ConnectionError), ("async", EnvWorkerError)])
def test_close_reaches_every_env_before_it_raises(vectorization, error_type):
    envs = start_envs(FailingCloseEnv, 3, vectorization)
    with pytest.raises(error_type, match="the simulator is gone"):
        envs.close()
    assert Path("closed").read_text() == "." * (1 + 3)  # the first is the probe


def test_a_failing_close_does_not_fail_an_evaluation():
    evaluation = fulmen.Evaluation(2, every_steps=4, env=FailingCloseEnv)
    experience = fulmen.Experience(Counter, fulmen.GAEBuffer(4), total_steps=8, num_envs=1, evaluation=evaluation)
    fit(algorithm := fulmen.PPO(experience.spaces), experience)
    assert algorithm.reporter.latest["eval/return"] == 3 and Path("closed").read_text() == "." * (1 + 2 * 2)


def test_evaluation_workers_start_before_the_replay_fills_and_are_never_forked_again():
    pids = []

    def record_pid(algorithm, _):
        pids.append(algorithm.trainer.datamodule.evaluator.envs.workers[0].process.pid)

    settings = {"total_steps": 12, "num_envs": 1, "vectorization": "async"}
    evaluation = fulmen.Evaluation(1, every_steps=8)  # which discards these stateful envs after each use
    experience = fulmen.Experience("toy_envs:Curriculum-v0", fulmen.GAEBuffer(4), evaluation=evaluation, **settings)
    fit(fulmen.PPO(experience.spaces), experience, IterationCallback(record_pid))
    assert len(pids) == 3 and len(set(pids)) == 1
