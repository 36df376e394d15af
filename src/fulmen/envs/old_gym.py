"""Refusing an env that has old Gym's API, whichever wrapper raises because of it."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym

from fulmen.errors import UsageError

_REQUIRED_API = (
    "Gymnasium's API needs a subclass of gymnasium.Env with `def reset(self, *, seed=None, options=None)` returning "
    "(observation, info), and `step` returning (observation, reward, terminated, truncated, info)."
)
_CAUSE_BY_ERROR_PATTERN = {
    r"\breset\(\) got an unexpected keyword argument '(seed|options)'": "The env's reset takes no seed or options.",
    r"values to unpack \(expected 5\b": "The env's step does not return five values.",
    r"must inherit from the gymnasium\.Env class|^Gym is incompatible": "The env is not a gymnasium.Env.",
}


def make_old_gym_error(cause: str) -> UsageError:
    return UsageError(f"{cause} {_REQUIRED_API}")


def refuse_old_gym_error(error: Exception) -> None:
    """Raise a `UsageError` if `error` is what old Gym's API causes."""
    for pattern, cause in _CAUSE_BY_ERROR_PATTERN.items():
        if not isinstance(error, UsageError) and re.search(pattern, str(error)):
            raise make_old_gym_error(cause) from None


@contextlib.contextmanager
def refuse_old_gym_errors() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        refuse_old_gym_error(error)
        raise


def reset_and_check_api(env: gym.Env[Any, Any], seed: int) -> tuple[Any, Mapping[str, Any]]:
    """Reset an env, with its innermost `reset` replaced for this call by one that checks the result.

    A wrapper would unpack an old env's observation of two elements as (observation, info), and fail elsewhere.
    """
    reset_unwrapped = env.unwrapped.reset

    @functools.wraps(reset_unwrapped)  # Gymnasium's env checker reads the signature
    def reset_and_check_result(*args: Any, **kwargs: Any) -> Any:
        return _check_reset_result(reset_unwrapped(*args, **kwargs))

    env.unwrapped.reset = reset_and_check_result  # type: ignore[method-assign]
    try:
        with refuse_old_gym_errors():
            obs, info = _check_reset_result(env.reset(seed=seed))
    finally:
        del env.unwrapped.reset
    return obs, info or {}


def _check_reset_result(result: Any) -> Any:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping | None)):
        raise make_old_gym_error("The env's reset must return (observation, info).")
    return result
