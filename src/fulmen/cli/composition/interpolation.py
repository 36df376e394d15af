"""Resolving the `${...}` in the user's own config, which never applies to a saved one."""

import os
import re
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fulmen.config.tree import Config
from fulmen.env_references import MIN_SECRET_LENGTH, mark_variables
from fulmen.errors import UsageError

_VARIABLE_NAME = re.compile(r"oc\.env:[\s'\"\\]*(\w+)")


def resolve_interpolations(config: Config) -> Config:
    """Return `config` resolved. Within sections, a string from an environment variable keeps its reference."""
    try:
        resolved = cast(Config, OmegaConf.to_container(OmegaConf.create(config), resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        raise convert_omegaconf_error(error) from None
    # A variable may also reach a key through another key's interpolation, which shows only in the resolved value.
    names = _VARIABLE_NAME.findall(str(config))
    indirect_names = [name for name in names if len(os.environ.get(name, "")) >= MIN_SECRET_LENGTH]
    return {
        key: _mark_references(config[key], value, indirect_names) if isinstance(value, dict) else value
        for key, value in resolved.items()
    }


def convert_omegaconf_error(error: OmegaConfBaseException) -> UsageError:
    return UsageError(f"{getattr(error, 'full_key', '')}: {str(error).splitlines()[0]}")


def _mark_references(raw: object, resolved: Any, indirect_names: list[str]) -> object:
    if isinstance(raw, dict):
        return {key: _mark_references(raw[key], value, indirect_names) for key, value in resolved.items()}
    if isinstance(raw, list):
        return [_mark_references(*pair, indirect_names) for pair in zip(raw, resolved, strict=True)]
    if isinstance(raw, str) and "${" in raw:
        return mark_variables(resolved, [*indirect_names, *_VARIABLE_NAME.findall(raw)])
    return resolved
