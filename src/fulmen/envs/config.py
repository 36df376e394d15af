"""The settings that specify an env."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

import gymnasium as gym

from fulmen.envs.tensor_env import TensorEnv
from fulmen.envs.wrapper_kinds import find_interface_wrappers
from fulmen.errors import UsageError, format_name_suggestion
from fulmen.settings import (
    AnyCase,
    Fraction,
    Names,
    OneOrMore,
    PositiveCount,
    SettingError,
    Switch,
    validate_arguments,
    validate_fields,
)

type EnvSource = str | Callable[..., Any] | gym.Env[Any, Any] | gym.vector.VectorEnv[Any, Any, Any] | TensorEnv
"""An id, a class or function that makes an env, an env, a vector env, or a `TensorEnv`."""

DEFAULT_MASK_METHOD = "action_masks"  # as in sb3-contrib


@validate_fields
@dataclass(frozen=True)
class EnvConfig:
    """The `env.*` settings. `resolve_env_config` replaces None by the env's default, which differs for ALE games."""

    id: Any
    num_envs: PositiveCount | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: Annotated[tuple[Callable[..., Any], ...], OneOrMore] = ()
    vectorization: Annotated[Literal["sync", "async", "native"], AnyCase] | None = None
    obs_keys: Names = ()
    log_info: Names = ()
    frame_stack: PositiveCount | None = None
    clip_rewards: bool | None = None
    life_loss: bool | None = None
    sticky_actions: Fraction | None = None
    restore: bool = True
    mask_method: str | None = DEFAULT_MASK_METHOD
    reset_options: dict[str, Any] = field(default_factory=dict)
    log_info_sum: Names = ()
    randomize_episode_ages: Switch = False

    def list_interface_wrappers(self) -> list[str]:
        """Return the names of the wrappers that may change observations or actions, which an export leaves out."""
        return find_interface_wrappers(self.wrappers)


def check_env_setting_names(settings: Mapping[str, Any], function: Callable[..., Any]) -> None:
    """Refuse a key of `settings`, the `**kwargs` of `function`, that is not a field of `EnvConfig`."""
    setting_names = {item.name for item in fields(EnvConfig)} - {"id"}
    if unknown_names := settings.keys() - setting_names:
        name, parameters = min(unknown_names), inspect.signature(function).parameters
        parameter_names = [key for key, item in parameters.items() if item.kind is not item.VAR_KEYWORD]
        suggestion = format_name_suggestion(name, [*parameter_names, *setting_names])
        raise UsageError(f"{function.__name__} takes no argument {name}. {suggestion}")


def check_argument_names(
    env_name: str, kwargs: Mapping[str, Any], parameters: Mapping[str, inspect.Parameter], other_names: Iterable[str]
) -> None:
    """Refuse a key of `kwargs` that is neither among a constructor's `parameters` nor in `other_names`."""
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
        known_keys = {*parameters, *other_names}
        if unknown_keys := kwargs.keys() - known_keys:
            key = min(unknown_keys)
            raise UsageError(f"{env_name} takes no argument {key}. {format_name_suggestion(key, known_keys)}")


def parse_time_limit(value: Any) -> int | None:
    """Convert a `max_episode_steps` such as `1e3` to an `int`. -1 stands for no time limit."""
    try:
        return _validate_time_limit(value)
    except SettingError as error:
        raise UsageError(f"The env argument {error}") from None


@validate_arguments
def _validate_time_limit(max_episode_steps: Literal[-1] | PositiveCount | None) -> int | None:
    return max_episode_steps
