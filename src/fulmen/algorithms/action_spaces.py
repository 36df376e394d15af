"""Which algorithms can produce which actions."""

from gymnasium.spaces import Discrete

from fulmen.errors import UsageError
from fulmen.spaces import Spaces


def _is_discrete(spaces: Spaces) -> bool:
    return isinstance(spaces.action, Discrete)


def _is_bounded_box(spaces: Spaces) -> bool:
    return all(part.is_box and part.is_bounded.all() for part in spaces.action_parts)


def check_discrete_actions(algorithm: object, spaces: Spaces) -> None:
    if not _is_discrete(spaces):
        raise _make_mismatch_error(algorithm, "Discrete actions", spaces)


def check_bounded_box_actions(algorithm: object, spaces: Spaces) -> None:
    if _is_bounded_box(spaces):
        return
    error = _make_mismatch_error(algorithm, "Box actions with finite bounds", spaces)
    if not all(part.is_box for part in spaces.action_parts):
        raise error
    raise UsageError(
        f"{error} To keep {type(algorithm).__name__}, whose tanh maps onto the bounds, give the env's action_space "
        "finite ones, in the env or in a wrapper (env.wrappers)."
    )


def _make_mismatch_error(algorithm: object, requirement: str, spaces: Spaces) -> UsageError:
    alternatives = ["ppo", "a2c", "impala"]
    if _is_discrete(spaces):
        alternatives += ["dqn", "rainbow", "apex", "r2d2"]
    elif _is_bounded_box(spaces):
        alternatives += ["sac", "td3"]
    return UsageError(
        f"{type(algorithm).__name__} needs {requirement}, but the env's action space is {spaces.action}. "
        f"Algorithms that fit it: {', '.join(alternatives)}."
    )
