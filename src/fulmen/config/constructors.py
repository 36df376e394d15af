"""The settings of a class, which are the parameters of its constructor."""

import dataclasses
import inspect
from collections.abc import Collection

from fulmen.algorithms.signature import get_merged_signature, iterate_constructors
from fulmen.config.describing import describe_data, describe_function
from fulmen.config.tree import Config
from fulmen.env_references import EnvText
from fulmen.import_paths import is_fulmen_class
from fulmen.settings import parse_switch

_INJECTED_PARAMETERS = ("spaces", "model", "folder", "run_directory", "config")  # Fulmen passes these


def get_default_settings(cls: type, excluded_names: Collection[str] = ()) -> Config:
    """Return the settings of `cls` with their defaults, including those that it passes on through `**settings`."""
    signature, excluded = get_merged_signature(cls), {*_INJECTED_PARAMETERS, *excluded_names}
    defaults = {name: _describe_default(item) for name, item in signature.parameters.items() if name not in excluded}
    if dataclasses.is_dataclass(cls):
        for field in dataclasses.fields(cls):
            if callable(field.default_factory):
                defaults[field.name] = field.default_factory()
    return defaults


def resolve_settings(arguments: Config, instance: object) -> Config:
    """Return the `arguments` that `instance` was built from, as they are to be saved.

    Fulmen's constructors store each argument in its validated form, with None replaced by what it stands for. A user's
    constructor may transform an argument, and would transform a saved attribute again on each rank and each resume.
    So an instance of a user's class only fills in the inherited settings that are None.
    """
    cls = type(instance)
    user_names = _find_user_parameter_names(cls)
    resolved = dict(arguments)
    for name, argument in arguments.items():
        attribute = getattr(instance, name, None)
        if name == "wrappers" or not isinstance(attribute, bool | int | float | str | tuple):
            continue
        if isinstance(argument, dict) or (isinstance(argument, EnvText) and isinstance(attribute, str)):
            continue  # files get the reference to an environment variable, and not its value
        value = describe_data(attribute)
        is_default_filled_in = argument is None and name not in user_names
        if is_fulmen_class(cls) or is_default_filled_in or value == argument:
            resolved[name] = value
    return resolved


def _describe_default(parameter: inspect.Parameter) -> object:
    if parameter.default is parameter.empty:
        return None
    return describe_function(parameter.default) if callable(parameter.default) else describe_data(parameter.default)


def _find_user_parameter_names(cls: type) -> set[str]:
    """Return the names of the parameters that constructors outside Fulmen declare."""
    constructors = (parameters for owner, parameters in iterate_constructors(cls) if not is_fulmen_class(owner))
    return {parameter.name for parameters in constructors for parameter in parameters}


def resolve_algorithm_settings(config: Config, algorithm: object, given_model: object, policy_model: object) -> Config:
    """Return the entries of `config` that `algorithm` was built from, as they are to be saved."""
    # The attribute `compile` is the method of `nn.Module`, so that setting is normalised here.
    top_level = resolve_settings({"seed": config["seed"]}, algorithm) | {"compile": parse_switch(config["compile"])}
    model = resolve_settings(config["model"], given_model)
    unset_model_settings = {name: value for name, value in model.items() if value is None}
    model |= resolve_settings(unset_model_settings, policy_model)
    return top_level | {"algo": resolve_settings(config["algo"], algorithm), "model": model}
