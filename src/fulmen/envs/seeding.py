"""Seeding what `reset(seed=...)` leaves unseeded: an env's constructor and its spaces."""

import contextlib
import copy
import inspect
import weakref
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import seeding

from fulmen.envs.wrappers import iterate_layers
from fulmen.spaces.parts import iterate_leaves

_owned_spaces: weakref.WeakValueDictionary[int, gym.Space[Any]] = weakref.WeakValueDictionary()
"""The spaces that belong to an env of this process, by `id`."""


@contextlib.contextmanager
def seed_construction(creator: Any, seed: int) -> Iterator[None]:
    """In this context, the `np_random` of a new env or space derives from `seed`, and not from the system's entropy.

    Gymnasium has no argument for that. Without the patch, a map that a constructor draws would differ on resume.
    """
    make_generator, seed_generator = seeding.np_random, np.random.default_rng(seed)

    def make_seeded_generator(seed: int | None = None) -> tuple[np.random.Generator, int]:
        return make_generator(int(seed_generator.integers(2**31)) if seed is None else seed)

    seeding.np_random = make_seeded_generator
    try:
        for space in _get_space_attributes(creator).values() if inspect.isclass(creator) else ():
            space.seed(int(seed_generator.integers(2**31)))
        yield
    finally:
        seeding.np_random = make_generator


def unshare_spaces(env: gym.Env[Any, Any]) -> None:
    """Replace each space that `env` shares with another env, as a class attribute is shared, by a copy."""
    copies: dict[int, Any] = {}
    attributes = [(layer, *item) for layer in iterate_layers(env) for item in _get_space_attributes(layer).items()]
    for layer, name, space in attributes:
        is_shared = name not in vars(layer) or any(id(leaf) in _owned_spaces for _, leaf in iterate_leaves(space))
        if is_shared:
            setattr(layer, name, copy.deepcopy(space, copies))
    _owned_spaces.update({id(leaf): leaf for _, _, space in attributes for _, leaf in iterate_leaves(space)})


def find_spaces(env: gym.Env[Any, Any]) -> list[gym.Space[Any]]:
    """Return the distinct leaf spaces that `env` and its wrappers hold, the action space's first."""
    held_spaces = [space for layer in iterate_layers(env) for space in _get_space_attributes(layer).values()]
    return list(
        {id(leaf): leaf for space in (env.action_space, *held_spaces) for _, leaf in iterate_leaves(space)}.values()
    )


def _get_space_attributes(owner: Any) -> dict[str, gym.Space[Any]]:
    classes = reversed(inspect.getmro(owner if inspect.isclass(owner) else type(owner)))
    attributes = {name: value for scope in (*classes, owner) for name, value in vars(scope).items()}
    return {name: value for name, value in attributes.items() if isinstance(value, gym.Space)}
