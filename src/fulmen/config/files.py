"""Reading and writing a run's `config.yaml`."""

import re
from pathlib import Path
from typing import override

import yaml

from fulmen.config.keys import SECTIONS
from fulmen.config.tree import Config
from fulmen.config.trust import record_trusted_config
from fulmen.env_references import conceal_references
from fulmen.errors import UsageError
from fulmen.runtime.files import write_text


def read_config(path: Path) -> Config:
    """Return the config as it was saved: not yet trusted, migrated or resolved."""
    try:
        config = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict) or "algo" not in config:
        raise UsageError(f"{path} is not the config of a Fulmen run, or is truncated.")
    for section in SECTIONS:
        if not isinstance(config.get(section), dict):
            raise UsageError(
                f"{path} is truncated or was edited: it has no section {section}. Restore it, or remove it to use the "
                "checkpoint's copy."
            )
    return config


def is_run_config(path: Path) -> bool:
    """Return whether `path` is a complete config that Fulmen has written, as opposed to a user's file of that name."""
    try:
        read_config(path)
    except UsageError:
        return False
    return True


def write_config(path: Path, config: Config) -> None:
    write_text(path, format_config(config))
    record_trusted_config(config)


def format_config(config: Config) -> str:
    return yaml.dump(conceal_references(config), Dumper=_ConfigDumper, sort_keys=False, allow_unicode=True)


class _ConfigDumper(yaml.SafeDumper):
    """Writes what both PyYAML and Hydra read back unchanged: no aliases, and strings such as `1e6` in quotes."""

    @override
    def ignore_aliases(self, data: object) -> bool:
        return True


_ConfigDumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?[\d_.]+[eE][-+]?\d+$"), None)
