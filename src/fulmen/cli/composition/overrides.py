"""Command-line overrides: normalising them for Hydra, and reading and changing those that Hydra has recorded."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

from hydra.conf import HydraConf
from omegaconf import DictConfig, OmegaConf, read_write

from fulmen.config.groups import list_options
from fulmen.config.keys import SCALAR_KEYS, SECTIONS

GROUPS = ("algo", "buffer", "collector", "trainer", "logger", "hparams_search")
MULTIRUN_FLAGS = frozenset({"-m", "--multirun"})
CONFIG_DIRECTORY_FLAGS = ("--config-dir", "-cd")

_PATH_KEYS = ("run_dir", "resume", "init_from", "hydra.sweep.dir")
_CLEAR_RUN_DIR = "++run_dir=null"


class CommandLine(NamedTuple):
    flags: list[str]
    """Hydra's flags, each followed by its value if it has one."""
    overrides: list[str]


def normalize_arguments(arguments: Sequence[str]) -> CommandLine:
    """Convert arguments to the form that Hydra parses, with paths quoted and group options in lower case."""
    flags: list[str] = []
    overrides: list[str] = []
    for argument in map(_convert_flag_to_override, arguments):
        if flags and flags[-1] in CONFIG_DIRECTORY_FLAGS:
            flags.append(str(Path(argument).expanduser()))
        elif argument.startswith("--config-dir="):
            flags += ["--config-dir", str(Path(argument.partition("=")[2]).expanduser())]
        elif re.match(r"[+~]*[\w.@/-]+=|~", argument) and not argument.startswith("-"):
            overrides.append(argument)
        else:
            flags.append(argument)
    is_search = any(re.match(r"\+*hparams_search=(?!null$)", override) for override in overrides)
    if is_search and MULTIRUN_FLAGS.isdisjoint(flags) and "hydra.mode=RUN" not in overrides:
        flags.insert(0, "-m")
    is_sweep = not MULTIRUN_FLAGS.isdisjoint(flags)
    return CommandLine(flags, [_normalize_override(override, is_sweep) for override in overrides])


def _convert_flag_to_override(argument: str) -> str:
    if argument == "--trust":
        return "trust=true"
    match = re.match(r"--(\w+)[\w.]*=", argument)  # `wandb agent` passes --algo.lr=0.001
    return argument.removeprefix("--") if match and match[1] in (*SECTIONS, *SCALAR_KEYS) else argument


def _normalize_override(override: str, is_sweep: bool) -> str:
    key, _, value = override.partition("=")
    name = key.lstrip("+")
    if name == "logger" and value.lower() in ("null", "false"):
        return "logger=none"
    if name in GROUPS:
        options = list_options(name)
        return f"{name}=" + ",".join(item.lower() if item.lower() in options else item for item in value.split(","))
    if name == "env":
        return f"env={value}"
    if name in _PATH_KEYS and value not in ("", "null") and value[0] not in "'\"":
        paths = value.split(",") if is_sweep and name in ("resume", "init_from") else [value]
        return f"{name}=" + ",".join(map(_quote_string, paths))
    return override


def get_override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def get_task_overrides(hydra_config: HydraConf) -> list[str]:
    """Return the overrides as typed. Iterating over Hydra's list would resolve `${oc.env:...}`, secrets included."""
    overrides = cast(list[str], OmegaConf.to_container(hydra_config.overrides.task))
    return [override for override in overrides if override != _CLEAR_RUN_DIR]


def clear_run_dir(config: DictConfig) -> None:
    """In a sweep's controller: keep `run_dir` from the jobs, whether the command line or a file gives it."""
    with read_write(config.hydra):
        overrides = get_task_overrides(config.hydra)
        config.hydra.overrides.task = [override for override in overrides if get_override_key(override) != "run_dir"]
        config.hydra.overrides.hydra.append(_CLEAR_RUN_DIR)


def set_hydra_value(config: DictConfig, key: str, value: str | int) -> None:
    """Set `hydra.KEY` in a sweep's controller, and for the jobs, whose configs Hydra composes again."""
    with read_write(config.hydra):
        OmegaConf.update(config.hydra, key, value, force_add=True)
        literal = _quote_string(value) if isinstance(value, str) else value
        config.hydra.overrides.hydra.append(f"++hydra.{key}={literal}")


def _quote_string(text: str) -> str:
    """Quote `text` for Hydra's override grammar, in which backslashes are escapes only before a quote."""
    return "'" + re.sub(r"(\\*)('|$)", lambda match: 2 * match[1] + ("\\'" if match[2] else ""), text) + "'"
