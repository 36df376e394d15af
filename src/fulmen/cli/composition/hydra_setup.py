"""Registering Fulmen's config sources with Hydra, and composing a config without running a Hydra application."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import override

import hydra
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import setup_globals
from hydra.initialize import initialize_config_search_path
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import MISSING, DictConfig, OmegaConf, open_dict
from omegaconf.basecontainer import BaseContainer

from fulmen.cli.composition.yaml_files import read_yaml_file
from fulmen.config.groups import CONF_DIRECTORY
from fulmen.config.keys import SCALAR_KEYS, SECTIONS

PRIMARY_CONFIG = "train"
_SKELETON_FILE = "open_sections.yaml"


class EnvIdSource(ConfigSource):
    """Provides each `env=ID` that no file provides, so that every Gymnasium id is an option of the group."""

    @staticmethod
    @override
    def scheme() -> str:
        return "gymnasium"

    @override
    def available(self) -> bool:
        return True

    @override
    def is_group(self, config_path: str) -> bool:
        return config_path.rstrip("/") == "env"

    @override
    def is_config(self, config_path: str) -> bool:
        return config_path.startswith("env/")

    @override
    def load_config(self, config_path: str) -> ConfigResult:
        env_id = config_path.removeprefix("env/").removesuffix(".yaml")
        node = OmegaConf.create({"id": env_id})
        return ConfigResult(self.provider, f"{self.scheme()}://", node, {"package": "env"})

    @override
    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return []


class FileConfigSource(file_config_source.FileConfigSource):
    """Replaces Hydra's source for `file://`, which it allows only for a class of the same name.

    Fault prevented: Hydra misses a `# @package` line after a byte-order mark, a comment or `---`, and then merges the
    file's keys into the wrong section.
    """

    @override
    def load_config(self, config_path: str) -> ConfigResult:
        config, package = read_yaml_file(Path(self.path, self._normalize_file_name(config_path)))
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", config, {"package": package})


def register_config_sources() -> None:
    # Sections accept any key, with or without a `+`. `schema.check_keys` checks them against the constructors.
    skeleton = OmegaConf.create(dict.fromkeys(SCALAR_KEYS, MISSING) | {section: {} for section in SECTIONS})
    for section in SECTIONS:
        OmegaConf.set_struct(skeleton[section], False)
    ConfigStore.instance().store(_SKELETON_FILE, skeleton, replace=True)
    Plugins.instance().register(EnvIdSource)
    SourcesRegistry.instance().types["file"] = FileConfigSource


@contextlib.contextmanager
def compose_isolated_config(overrides: Sequence[str], config_directory: Path | None) -> Iterator[DictConfig]:
    """Yield the composed config. `HydraConfig.get()` and Hydra's resolvers work within the block."""
    directories = [CONF_DIRECTORY, *([config_directory.absolute()] if config_directory else [])]
    with _isolate_hydra_globals():
        register_config_sources()
        initialize_config_search_path([f"file://{directory}" for directory in directories], PRIMARY_CONFIG)
        composed = hydra.compose(PRIMARY_CONFIG, list(overrides), return_hydra_config=True)
        HydraConfig.instance().set_config(composed)
        with open_dict(composed):
            del composed["hydra"]
        yield composed


@contextlib.contextmanager
def _isolate_hydra_globals() -> Iterator[None]:
    """Give Hydra fresh singletons within the block. It has no public API that puts the same objects back.

    Fault prevented: inside a caller's own Hydra application, `initialize` raises "GlobalHydra is already initialized",
    and afterwards the caller's files would be read by `FileConfigSource`, and its resolver `now` would be Hydra's.
    """
    store, instances = ConfigStore.instance(), Singleton._instances
    store_entries, resolvers = dict(store.repo), dict(BaseContainer._resolvers)
    Singleton._instances = {ConfigStore: store}  # type: ignore[dict-item]  # modules fill it only when they are imported
    setup_globals()
    hydra_resolver_names = [
        name for name, value in BaseContainer._resolvers.items() if value is not resolvers.get(name)
    ]
    try:
        yield
    finally:
        Singleton._instances = instances
        if _SKELETON_FILE not in store_entries:
            store.repo.pop(_SKELETON_FILE, None)
        for name in hydra_resolver_names:
            OmegaConf.clear_resolver(name)
        BaseContainer._resolvers.update({name: resolvers[name] for name in hydra_resolver_names if name in resolvers})
