"""Envs that use global generators, torch, threads and child processes."""

import multiprocessing
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from toy_envs import Counter


class GlobalNoise(Counter):
    """Observes draws from every source of randomness, among them one that the constructor made."""

    observation_space = spaces.Box(-np.inf, np.inf, (10,))
    goal_space = spaces.Box(0, 1, (1,))

    def __init__(self):
        super().__init__(5)
        self.noise_space = spaces.Box(0, 1, (1,))
        drawn = (self.goal_space.sample()[0], self.noise_space.sample()[0], self.np_random.random())
        self.layout = sum(drawn) + random.random() + np.random.rand() + float(torch.rand(()))

    def get_observation(self):
        from_spaces = (self.goal_space.sample()[0], self.noise_space.sample()[0], self.observation_space.sample()[0])
        return np.array([self.layout, *from_spaces, *draw_from_global_generators()], np.float32)


def draw_from_global_generators():
    """Return six numbers. Each generator caches the second of a pair of normal samples."""
    normal_samples = (random.gauss(), np.random.randn(), float(torch.randn(())))
    return (random.random(), np.random.rand(), float(torch.rand(())), *normal_samples)


def seed_global_generators(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class Reseeding(Counter):
    """Seeds the global generators with a constant in each reset, and observes their draws."""

    observation_space = spaces.Box(-np.inf, np.inf, (6,))

    def reset(self, **options):
        seed_global_generators(42)
        return super().reset(**options)

    def get_observation(self):
        return np.array(draw_from_global_generators(), np.float32)


class Differentiable(Counter):
    """Uses autograd, changes in `reset` a tensor made in `step`, and returns tensors that require gradients."""

    def __init__(self):
        super().__init__()
        self.speed, self.sensor = torch.zeros(1), torch.nn.Linear(1, 1)

    def reset(self, **options):
        self.speed.zero_()
        return super().reset(**options)

    def get_observation(self):
        obs = self.sensor(torch.ones(1))
        assert obs.dtype == torch.float32, "the learner's autocast applies"
        return obs

    def step(self, action):
        obs, _, *rest = super().step(action)
        self.speed = self.speed + torch.autograd.grad(obs.sum(), self.sensor.bias)[0]
        return obs, obs.sum(), *rest


class Simulator(Counter):
    """Starts three children in its first step, lists their pids in `pid_directory`, and never stops them."""

    def __init__(self, pid_directory="."):
        super().__init__(10**9)
        self.pid_directory, self.children = Path(pid_directory), []

    def step(self, action):
        if not self.children:
            self.children = [start_sleeping_child(kind) for kind in ("fork", "exec", "new_session")]
            for pid in (os.getpid(), *(child.pid for child in self.children)):
                (self.pid_directory / f"{pid}.pid").touch()
        if action:
            os._exit(3)
        return super().step(action)


def start_sleeping_child(kind):
    if kind == "fork":
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(120,))
        child.start()
        return child
    command = [sys.executable, "-S", "-c", "import time; time.sleep(120)"]
    return subprocess.Popen(command, start_new_session=kind == "new_session")


gym.register("GlobalNoise-v0", GlobalNoise)
