"""The base class of envs that are written as pure tensor code, and their view as one Gymnasium env."""

import abc
import contextlib
import random
from collections.abc import Iterator
from typing import Any, TypeGuard, override

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from fulmen.errors import UsageError
from fulmen.functional.tree import map_leaves
from fulmen.runtime.randomness import fork_rng
from fulmen.spaces import nest_values
from fulmen.spaces.parts import iterate_leaves


class TensorEnv(abc.ABC):
    """A batch of envs whose step is pure tensor code. Fulmen adds resets, time limits, seeding and checkpoints.

    A state is a tensor or a dict of tensors, with a leading env axis, and holds all that changes during an episode.
    Random numbers come from PyTorch's default generator. Attributes that are tensors or modules are moved to `device`
    after the constructor has run.

    Attributes:
        observation_space: The space of one env's observations. A Dict may hold a mask under the key `action_mask`.
        action_space: The space of one env's actions.
        max_episode_steps: The length at which episodes are truncated, or None for no limit.
        device: The device of all states and actions. Fulmen sets it to the learner's.
    """

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    max_episode_steps: int | None = None
    device = torch.device("cpu")
    render_fps = 30

    @abc.abstractmethod
    def sample_initial_state(self, num_envs: int) -> Any:
        """Return the first state of `num_envs` new episodes."""

    @abc.abstractmethod
    def compute_observation(self, state: Any) -> Any:
        """Return the observations, nested as `observation_space` is."""

    @abc.abstractmethod
    def compute_transition(self, state: Any, action: Any) -> tuple[Any, ...]:
        """Return `(next_state, reward, terminated)`, and optionally a dict of further [envs] tensors as the `info`."""

    def render_frame(self, state: Any) -> np.ndarray:
        """Return a uint8 image [height, width, 3] of a `state` of one env. Only videos need it."""
        raise NotImplementedError

    @classmethod
    def make_gymnasium_env(cls, render_mode: str | None = None, **kwargs: Any) -> gym.Env[Any, Any]:
        """Return one env of this class, constructed with `kwargs`, as a Gymnasium env with its time limit."""
        with use_construction_seed():
            return make_gymnasium_view(cls(**kwargs), render_mode)


def is_tensor_env_class(candidate: object) -> TypeGuard[type[TensorEnv]]:
    return isinstance(candidate, type) and issubclass(candidate, TensorEnv)


@contextlib.contextmanager
def use_construction_seed() -> Iterator[None]:
    """Seed the global generators alike for each constructor, so that random constants give the same task every time."""
    with fork_rng():
        torch.default_generator.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        yield


@contextlib.contextmanager
def _use_torch_seed(seed: int) -> Iterator[None]:
    """Seed PyTorch's CPU generator, and restore its state on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def call_transition(env: TensorEnv, state: Any, action: Any) -> tuple[Any, Any, Any, dict[str, Any]]:
    """Return the next state, the reward, `terminated` and the info."""
    result = env.compute_transition(state, action)
    match result:
        case (next_state, reward, terminated):
            return next_state, reward, terminated, {}
        case (next_state, reward, terminated, dict() as info):
            return next_state, reward, terminated, info
    found = f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"
    raise UsageError(
        f"{type(env).__name__}.compute_transition returned {found}. It must return (next_state, reward, terminated), "
        "and may add a dict as a fourth value. For truncation, set max_episode_steps."
    )


def make_gymnasium_view(env: TensorEnv, render_mode: str | None = None) -> gym.Env[Any, Any]:
    view = GymnasiumView(env, render_mode)
    return gym.wrappers.TimeLimit(view, env.max_episode_steps) if env.max_episode_steps else view


class GymnasiumView(gym.Env[Any, Any]):
    """One env of `tensor_env` on the CPU, with NumPy arrays. Its random numbers derive from `np_random`."""

    def __init__(self, tensor_env: TensorEnv, render_mode: str | None = None) -> None:
        can_render = type(tensor_env).render_frame is not TensorEnv.render_frame
        self.metadata = {"render_modes": ["rgb_array"] if can_render else [], "render_fps": tensor_env.render_fps}
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise UsageError(
                f"{type(tensor_env).__name__} has no render_mode={render_mode}. A TensorEnv has the mode rgb_array if "
                "it defines render_frame(state)."
            )
        self.tensor_env, self.render_mode = tensor_env, render_mode
        self.observation_space, self.action_space = tensor_env.observation_space, tensor_env.action_space
        self.state: Any = None

    def __getattr__(self, name: str) -> Any:
        """The methods of `tensor_env` are those of this env, for `call_env_method`."""
        if name == "tensor_env" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.tensor_env, name)

    @override
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        with self._use_own_generator(), torch.no_grad():
            self.state = self.tensor_env.sample_initial_state(1)
            return self._compute_observation(), {}

    @override
    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self.state is None:
            raise gym.error.ResetNeeded("Call reset before step.")
        with self._use_own_generator(), torch.no_grad():
            self.state, reward, terminated, info = call_transition(self.tensor_env, self.state, self._batch(action))
            return self._compute_observation(), float(reward), bool(terminated), False, map_leaves(_unbatch, info)

    @override
    def render(self) -> Any:
        return self.tensor_env.render_frame(self.state) if self.render_mode else None

    def _use_own_generator(self) -> contextlib.AbstractContextManager[None]:
        return _use_torch_seed(int(self.np_random.integers(2**63)))

    def _batch(self, action: Any) -> Any:
        leaves = {}
        for path, space in iterate_leaves(self.action_space):
            dtype = space.dtype if isinstance(space, gym.spaces.Box) else np.int64
            values = np.array(_select_leaf(action, path), dtype).reshape(space.shape or ())
            leaves[path] = torch.from_numpy(values[None])
        return nest_values(self.action_space, leaves)

    def _compute_observation(self) -> Any:
        obs, leaves = self.tensor_env.compute_observation(self.state), {}
        for path, space in iterate_leaves(self.observation_space):
            values = np.array(_select_leaf(obs, path).numpy(), space.dtype).reshape(space.shape or ())
            leaves[path] = values[()] if isinstance(space, gym.spaces.Discrete) else values
        return nest_values(self.observation_space, leaves)


def _select_leaf(value: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        value = value[key]
    return value


def _unbatch(value: Any) -> Any:
    return value[0].numpy().copy()[()] if isinstance(value, Tensor) else value
