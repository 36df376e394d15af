"""Test envs whose true values are known, and test callbacks. On a command line the envs are `toy_envs:NAME-v0`."""

import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from pytorch_lightning import Callback


def get_rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


class Counter(gym.Env):
    """Observes [t], gives reward 1 per step, and ends at step `length`, which may be a list by rank."""

    observation_space = spaces.Box(0, np.inf, (1,))

    def __init__(self, length=3, ending="terminated", continuous=False, rewards=None):
        self.length = length[get_rank()] if isinstance(length, list) else length
        self.ending, self.rewards = ending, rewards
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def get_observation(self):
        return np.array([self.t], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.get_observation(), {}

    def step(self, action):
        assert self.t < self.length, "stepped past the end"
        self.t += 1
        is_last_step = self.t == self.length
        reward = self.rewards[self.t - 1] if self.rewards else 1.0
        info = {"is_success": self.length == 3} if is_last_step else {}
        return (
            self.get_observation(),
            reward,
            is_last_step and self.ending != "truncated",
            is_last_step and self.ending != "terminated",
            info,
        )


class Constant(Counter):
    """Always observes `value`, which may be a list by rank, and is truncated at step `length`."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, value=1.0, length=4, continuous=False):
        super().__init__(length, "truncated", continuous)
        self.value = value[get_rank()] if isinstance(value, list) else value

    def get_observation(self):
        return np.array([self.value], np.float32)


class Drift(Counter):
    """Noisy observations near `offset`, which increases by `drift` per step, across episodes too."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, offset=0.0, drift=0.0):
        super().__init__(10, continuous=True)
        self.offset, self.drift = offset, drift

    def get_observation(self):
        self.offset += self.drift
        return (self.offset + self.np_random.normal(size=2)).astype(np.float32)


class Strict(Counter):
    """Asserts that each action is in its action space, and has the type that the space samples."""

    def __init__(self, action_space=None, low=(0, -10), high=(1, 30)):
        super().__init__(5)
        self.action_space = action_space or spaces.Box(np.array(low, np.float32), np.array(high, np.float32))

    def step(self, action):
        assert self.action_space.contains(action), action
        assert type(action) is type(self.action_space.sample())
        return super().step(action)


class Faulty(Counter):
    """Injects `fault` at its step `fault_step`, on the rank `fault_rank`."""

    def __init__(self, fault="raise", fault_step=50, fault_rank=0, continuous=False):
        super().__init__(7, continuous=continuous)
        self.fault, self.fault_step, self.step_count = fault, fault_step if get_rank() == fault_rank else -1, 0

    def step(self, action):
        assert self.action_space.contains(action)
        obs, reward, *rest = super().step(action)
        self.step_count += 1
        if self.step_count == self.fault_step:
            if self.fault == "raise":
                raise RuntimeError("simulated env failure")
            if self.fault == "crash":
                os._exit(3)
            obs = obs * np.nan if self.fault == "observation" else obs
            reward = {"reward": np.inf, "huge": 1e30}.get(self.fault, reward)
        return obs, reward, *rest


class FrameCounter(Counter):
    """A Counter whose observation is an image filled with t."""

    observation_space = spaces.Box(0, 255, (32, 32), np.uint8)

    def get_observation(self):
        return np.full((32, 32), self.t, np.uint8)


class Lives(Counter):
    """Has 3 lives of 2 steps each, and gives reward 5 per step."""

    def __init__(self):
        super().__init__(6, rewards=[5] * 6)

    def reset(self, **options):
        return super().reset(**options)[0], {"lives": 3}

    def step(self, action):
        return *super().step(action)[:4], {"lives": 3 - self.t // 2}


class Quadrant(gym.Env):
    """One-step episodes. The reward is 1 if the action is the index of the image's bright quadrant."""

    action_space = spaces.Discrete(4)

    def __init__(self, shape=(12, 12, 3)):
        self.observation_space = spaces.Box(0, 255, tuple(shape), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bright_quadrant = int(self.np_random.integers(4))
        self.image = self.np_random.integers(40, size=self.observation_space.shape, dtype=np.uint8)
        rows, columns = (slice(6 * half, 6 * half + 6) for half in divmod(self.bright_quadrant, 2))
        self.image[(rows, columns) if self.image.shape[0] == 12 else (..., rows, columns)] = 255
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.bright_quadrant), True, False, {}


class Recall(gym.Env):
    """An image shows a cue once. On the last step the first action must equal it, for reward 1.

    The second action earns 0.1 per step if it matches the one-hot vector, and the mask forbids one wrong value.
    A time limit of 3 ends the episode, so the best return is 1.3, and without memory 0.8.
    """

    observation_space = spaces.Dict(image=spaces.Box(0, 255, (6, 6, 1), np.uint8), vector=spaces.Box(0, 1, (3,)))
    action_space = spaces.MultiDiscrete([2, 3])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return self.get_observation()

    def get_observation(self):
        self.expected_action = int(self.np_random.integers(3))
        self.forbidden_action = (self.expected_action + 1) % 3
        image = np.zeros((6, 6, 1), np.uint8)
        image[3 * self.cue : 3 * self.cue + 3] = 255 * (self.t == 0)
        mask = (np.ones(2, np.int8), (np.arange(3) != self.forbidden_action).astype(np.int8))
        return {"image": image, "vector": np.eye(3, dtype=np.float32)[self.expected_action]}, {"action_mask": mask}

    def step(self, action):
        assert action[1] != self.forbidden_action, "the action is masked"
        self.t += 1
        reward = 0.1 * (action[1] == self.expected_action) + (self.t == 3 and action[0] == self.cue)
        obs, info = self.get_observation()
        return obs, reward, False, False, info


class Masked(Counter):
    """Allows two random actions of five, and none at an episode's end or at `empty_mask_step`."""

    def __init__(self, mask_location="info", empty_mask_step=None, ending="truncated"):
        super().__init__(4, ending)
        self.mask_location, self.empty_mask_step, self.action_space = (
            mask_location,
            empty_mask_step,
            spaces.Discrete(5, start=-2),
        )
        if mask_location == "obs":
            self.observation_space = spaces.Dict(t=Counter.observation_space, action_mask=spaces.MultiBinary(5))

    def add_mask(self, obs):
        self.mask = (self.np_random.permutation(5) < 2 * (self.t not in (4, self.empty_mask_step))).astype(np.int8)
        return (
            ({"t": obs, "action_mask": self.mask}, {})
            if self.mask_location == "obs"
            else (obs, {"action_mask": self.mask})
        )

    def reset(self, **options):
        return self.add_mask(super().reset(**options)[0])

    def step(self, action):
        assert self.mask[action + 2], "the action is masked"
        obs, *rest, _ = super().step(action)
        obs, info = self.add_mask(obs)
        return obs, *rest, info


class AnySpaces(Counter):
    """Observes samples of any space, and asserts that each action is in its action space."""

    def __init__(self, observation_space, action_space):
        super().__init__(3, "truncated")
        self.observation_space, self.action_space = observation_space, action_space

    def get_observation(self):
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample()

    def step(self, action):
        assert self.action_space.contains(action), action
        return super().step(action)


class Scale(gym.RewardWrapper):
    def __init__(self, env, factor):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward


class SaveEachRank(Callback):
    """Saves each rank's weights, update count and last observations in the working directory."""

    def on_train_end(self, trainer, algorithm):
        buffers = getattr(getattr(algorithm.trainer.datamodule.source, "envs", None), "step_buffers", None)
        obs = buffers and {name: torch.tensor(rows) for name, rows in buffers.obs.items()}
        state = {"weights": algorithm.state_dict(), "updates": algorithm.clock.updates, "obs": obs}
        torch.save(state, Path(f"rank-{trainer.global_rank}.pt"))


SAVE_EACH_RANK = "callbacks.ranks._target_=toy_envs.SaveEachRank"


def load_saved_ranks():
    return [torch.load(path) for path in sorted(Path().glob("rank-*.pt"))]


for env_class in (Counter, Constant, Drift, Strict, Faulty, FrameCounter, Lives, Quadrant, Masked):
    gym.register(f"{env_class.__name__}-v0", env_class)
gym.register("Recall-v0", Recall, max_episode_steps=3)


class SignalAt(Callback):
    """Raises the signal `name` `count` times on `rank`, after the first iteration that reaches `steps`."""

    def __init__(self, steps, name="SIGTERM", rank=0, count=1):
        self.steps, self.signal_number, self.rank, self.count = steps, getattr(signal, name), rank, count

    def on_train_batch_end(self, trainer, algorithm, *_):
        if algorithm.clock.env_steps >= self.steps and get_rank() == self.rank and not Path("signalled").exists():
            Path("signalled").touch()
            for _ in range(self.count):
                signal.raise_signal(self.signal_number)


def format_signal_override(steps, name="SIGTERM", rank=0, count=1):
    return f"callbacks.signal={{_target_:toy_envs.SignalAt,steps:{steps},name:{name},rank:{rank},count:{count}}}"


class Curriculum(Counter):
    """Each episode is one step longer than the last, and `state_dict` holds that length."""

    def reset(self, **options):
        self.length += 1
        return super().reset(**options)

    def state_dict(self):
        return {"length": np.int64(self.length)}

    def load_state_dict(self, state):
        self.length = state["length"]


gym.register("Curriculum-v0", Curriculum)
gym.register("Unrepeatable-v0", Counter, nondeterministic=True)


class Cue(gym.Env):
    """Only the first observation holds the cue. The last reward is 1 if the action equals the cue, and otherwise -1."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def __init__(self, length=4):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def step(self, action):
        self.t += 1
        is_last_step = self.t == self.length
        return (
            np.array([0, self.t / self.length], np.float32),
            is_last_step * (2.0 * (action == self.cue) - 1),
            is_last_step,
            False,
            {},
        )


gym.register("Cue-v0", Cue)


class Levels(Counter):
    """The reward is `level`, which is not observed. On even steps, `info["cost"]` is `level` too.

    An episode starts at `options["start"]`.
    """

    def __init__(self, length=5):
        super().__init__(length)
        self.level = 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = options.pop("start") if options else 0
        return self.get_observation(), {"cost": 100}

    def step(self, action):
        obs, _, terminated, truncated, _ = super().step(action)
        return obs, self.level, terminated, truncated, {} if self.t % 2 else {"cost": self.level}

    def raise_level(self, amount=1):
        self.level += amount
        return self.level

    def get_progress(self):
        return self.t / self.length


gym.register("Levels-v0", Levels)
