"""Finding the wrappers that transform an env's observations or actions."""

import functools
from collections.abc import Iterable
from typing import Any

import gymnasium as gym

# The `step` and `reset` of these classes pass observations and actions through unchanged.
_PASSTHROUGH_CLASSES = (
    gym.Wrapper,
    gym.RewardWrapper,
    gym.wrappers.NormalizeReward,
    gym.wrappers.TimeLimit,
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
    gym.wrappers.RecordEpisodeStatistics,
    gym.wrappers.RecordVideo,
    gym.wrappers.RenderCollection,
    gym.wrappers.HumanRendering,
)


def find_interface_wrappers(wrappers: Iterable[Any]) -> list[str]:
    """Return the names of the wrappers that may change observations or actions.

    A wrapper is a callable or a dotted name. Names are never imported, so only Gymnasium's can be ruled out.
    """
    names = []
    for wrapper in wrappers:
        while isinstance(wrapper, functools.partial):
            wrapper = wrapper.func
        if isinstance(wrapper, str):
            name = wrapper.rpartition(".")[2]
            wrapper = vars(gym.wrappers).get(name) if wrapper.startswith("gymnasium.wrappers.") else None
        else:
            name = getattr(wrapper, "__name__", type(wrapper).__name__)
        if not _is_passthrough_wrapper(wrapper):
            names.append(name)
    return names


def _is_passthrough_wrapper(wrapper: Any) -> bool:
    return isinstance(wrapper, type) and all(
        any(getattr(wrapper, method, None) is getattr(known_class, method) for known_class in _PASSTHROUGH_CLASSES)
        for method in ("step", "reset")
    )
