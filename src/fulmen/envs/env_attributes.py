"""The attributes of a `TensorEnv`: moving them to its device, and describing those that a graph treats as constant."""

import collections
import contextlib
import inspect
import logging
import types
from collections.abc import Hashable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from fulmen.envs.tensor_env import TensorEnv
from fulmen.functional.tree import map_leaves

_SCALAR_TYPES = (int, float, str, bytes, np.generic, type(None))
# A graph reads a tensor's current values. The others hold nothing that a step computes with.
_TYPES_COMPARED_BY_IDENTITY = (Tensor, gym.Space, gym.Env, logging.Logger, type, types.ModuleType)


def _iterate_attributes(env: TensorEnv) -> Iterator[tuple[str, Any]]:
    """Yield the data attributes of the user's classes and then those of the instance, which override them."""
    for owner in (*reversed(type(env).__mro__[:-1]), env):
        for name, value in vars(owner).items():
            if not name.startswith(("__", "_abc_")) and not hasattr(type(value), "__get__"):
                yield name, value


def move_attributes(env: TensorEnv, device: torch.device) -> None:
    """Move the tensors and modules among the attributes, also within dicts, lists, tuples and dataclasses."""

    def move_leaf(leaf: Any) -> Any:
        if isinstance(leaf, list):
            return [map_leaves(move_leaf, item) for item in leaf]
        return leaf.to(device) if isinstance(leaf, Tensor | nn.Module) else leaf

    env.device = device
    if device.type != "cpu":
        for name, value in dict(_iterate_attributes(env)).items():
            setattr(env, name, map_leaves(move_leaf, value))


def describe_attributes(env: TensorEnv) -> tuple[tuple[str, Hashable], ...]:
    """Return each attribute's name, with a value that changes whenever a Python value within the attribute does."""
    visited_ids = {id(env)}
    return tuple((name, _describe_value(value, visited_ids)) for name, value in _iterate_attributes(env))


def _describe_value(value: Any, visited_ids: set[int]) -> Hashable:
    if isinstance(value, _SCALAR_TYPES):
        return value
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, _TYPES_COMPARED_BY_IDENTITY) or id(value) in visited_ids:
        return id(value)
    visited_ids.add(id(value))
    if isinstance(value, list | tuple | set | collections.deque):
        return tuple(_describe_value(item, visited_ids) for item in value)
    members = value if isinstance(value, dict) else _get_members(value)
    if not members:
        return id(value)
    return tuple((key, _describe_value(item, visited_ids)) for key, item in members.items())


def _get_members(value: Any) -> dict[str, Any]:
    """Return the contents of an object's `__dict__` and `__slots__`."""
    members = dict(getattr(value, "__dict__", {}))
    for owner in type(value).__mro__:
        for name, descriptor in vars(owner).items() if "__slots__" in vars(owner) else ():
            if inspect.ismemberdescriptor(descriptor):
                with contextlib.suppress(AttributeError):  # an empty slot
                    members[name] = descriptor.__get__(value)
    return members
