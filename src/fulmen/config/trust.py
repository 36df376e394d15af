"""Checking a saved config before anything that it names is imported, called or resolved."""

import functools
import importlib
import os
import re
from collections.abc import Iterator
from pathlib import PurePath

import yaml

from fulmen.config.groups import CONF_DIRECTORY
from fulmen.config.placeholders import check_config_importable
from fulmen.config.tree import Config, is_key_within, iterate_leaves
from fulmen.env_references import REFERENCE, conceal_references, resolve_references
from fulmen.runtime import trust

_OWN_OPTIMIZERS = ("fulmen.RMSpropTF", "fulmen.optim.rmsprop.RMSpropTF", "fulmen.runtime.rmsprop.RMSpropTF")
# For each key, the package whose classes need no trust there, and the base class that they must have.
_STOCK_CLASSES = {
    "env.wrappers": ("gymnasium.wrappers", "gymnasium.Wrapper"),
    "callbacks": ("pytorch_lightning.callbacks", "pytorch_lightning.Callback"),
}


def open_config(saved_config: Config, used_config: Config, is_trusted: bool) -> Config:
    """Return `used_config` with its environment references resolved, if its saved settings are safe or trusted.

    `used_config` is the part of `saved_config` that a command needs, plus the user's overrides, which need no trust.
    """
    check_config_importable(used_config)
    saved_requirements = set(find_requirements(saved_config))
    requirements = [item for item in find_requirements(used_config) if item in saved_requirements]
    trust.check_trusted(saved_config, requirements, is_trusted)
    return resolve_references(used_config)


def record_trusted_config(config: Config) -> None:
    if any(find_requirements(config)):
        trust.record_trusted_data(config)


def find_requirements(config: Config) -> Iterator[str]:
    """Yield `key=value` for each setting that imports code, reads an environment variable or sends data."""
    config = conceal_references(config)
    for key, value in iterate_leaves(config):
        if _needs_trust(key, value):
            yield f"{key}={value}"
    logger = config.get("logger")
    is_wandb = isinstance(logger, dict) and str(logger.get("_target_")).endswith("WandbRun")
    if is_wandb and logger.get("offline") is not True and os.environ.get("WANDB_MODE") not in ("offline", "disabled"):
        yield "logger=wandb"


def _needs_trust(key: str, value: object) -> bool:
    if value is None:
        return False
    text = str(value)
    if REFERENCE.search(text) or key == "collector.address":
        return True
    if key in ("env.id", "eval.env"):
        return ":" in text or text.strip().lower().startswith("gymnax/mnist")  # that env downloads its data
    if re.match(r"(env\.kwargs|eval\.env_kwargs)\.sim\.nan_guard\.output_dir", key):  # mjlab writes files there
        return True
    if key in ("algo.optimizer", "algo.optimizer._target_"):
        return "." in text.removeprefix("torch.optim.") and text not in _OWN_OPTIMIZERS
    if re.fullmatch(r"(algo|buffer|collector|logger)\._target_", key):
        return text not in _get_stock_targets(key.partition(".")[0])
    # A wrapper, callback or encoder may be given by its name alone.
    if key.endswith("._target_") or re.fullmatch(r"model\.encoder|env\.wrappers(\.[^.]*)?|callbacks\.[^.]*", key):
        return not _is_stock_class(key, text)
    if key.startswith(("env.wrappers.", "callbacks.")):  # such as a directory for `RecordVideo` or `ModelCheckpoint`
        return PurePath(text).is_absolute() or ".." in PurePath(text).parts or bool(re.match(r"~|.*:[/:]", text))
    return False


def _is_stock_class(key: str, name: str) -> bool:
    for prefix, (package, base_name) in _STOCK_CLASSES.items():
        match = re.fullmatch(rf"{re.escape(package)}\.(?:[a-z_]+\.)?([A-Z]\w*)", name)
        if match and is_key_within(key, [prefix]):
            base_module, _, base_class = base_name.partition(".")
            base = getattr(importlib.import_module(base_module), base_class)
            candidate = getattr(importlib.import_module(package), match[1], None)
            return isinstance(candidate, type) and issubclass(candidate, base)
    return False


@functools.cache
def _get_stock_targets(group: str) -> set[str]:
    """Return the classes that Fulmen's own files of a config group name."""
    files = [yaml.safe_load(path.read_bytes()) for path in (CONF_DIRECTORY / group).glob("*.yaml")]
    return {str(value) for file in files for key, value in iterate_leaves(file) if key.endswith("_target_")}
