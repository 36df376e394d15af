"""Tuned values for an algorithm, kept beside the config groups.

`presets/ALGO/ENV.yaml` applies to its env by default. `named_presets/ALGO/NAME.yaml` applies to any env, with
`preset=NAME` or through the line `extends: NAME` in another preset.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from omegaconf import OmegaConf

from fulmen.cli.composition.yaml_files import read_yaml_file
from fulmen.config.factories import get_env_name
from fulmen.config.tree import Config, merge_configs
from fulmen.envs.registry import get_env_family
from fulmen.errors import UsageError, format_name_suggestion
from fulmen.import_paths import is_fulmen_class


def has_memory(config: Config) -> bool:
    return str(config["model"].get("memory")).lower() in ("lstm", "gru")


def find_preset(config: Config, algorithm_class: type, config_directories: Sequence[Path]) -> tuple[str, Config]:
    """Return the preset's name and values. A user's subclass gets the presets of the algorithm that it extends."""
    requested_preset = str(config.get("preset", "auto")).lower()
    if requested_preset in ("none", "false", "off"):
        return "none", {}
    algorithm_name = next(filter(is_fulmen_class, algorithm_class.__mro__)).__name__.lower()
    paths = _find_preset_files(config, algorithm_name, config_directories)
    named_paths = _find_named_preset_files(algorithm_name, config_directories)
    is_automatic = requested_preset in ("auto", "true")
    if not is_automatic:
        for stem, path in named_paths.items():
            paths.setdefault(f"{algorithm_name}/{stem}", path)
    for name, path in paths.items():
        if is_automatic or requested_preset in (name.lower(), name.lower().partition("/")[2]):
            return name, _read_preset(path, named_paths)
    if is_automatic:
        return "none", {}
    raise UsageError(
        f"preset={config['preset']} does not exist for {algorithm_name} on {get_env_name(config['env']['id'])}. "
        f"Choose from: {', '.join(['auto', 'none', *paths])}."
    )


def clear_replaced_settings(config: Config, overriding: Config) -> None:
    """`algo.batch_size` and `algo.minibatches` exclude each other. If `overriding` has only one, clear the other."""
    settings, overriding_settings = config.get("algo", {}), overriding.get("algo", {})
    if not (isinstance(settings, dict) and isinstance(overriding_settings, dict)):
        return  # `check_keys` reports it
    for key, alternative in (("batch_size", "minibatches"), ("minibatches", "batch_size")):
        if overriding_settings.get(key) and alternative in settings.keys() - overriding_settings.keys():
            settings[alternative] = None


def _read_preset(path: Path, named_paths: dict[str, Path], extending_paths: tuple[Path, ...] = ()) -> Config:
    """Return the values in `path`, merged over those of the named preset that it extends."""
    if path in extending_paths:
        raise UsageError(f"The preset {path} extends itself.")
    values = cast(Config, OmegaConf.to_container(read_yaml_file(path, is_global=True)[0]))
    if (base_name := values.pop("extends", None)) is None:
        return values
    if (base_path := named_paths.get(str(base_name))) is None:
        suggestion = format_name_suggestion(str(base_name), named_paths)
        raise UsageError(f"{path} extends {base_name}, which is not a named preset of its algorithm. {suggestion}")
    base_values = _read_preset(base_path, named_paths, (*extending_paths, path))
    clear_replaced_settings(base_values, values)
    return merge_configs(base_values, values)


def _find_named_preset_files(algorithm_name: str, config_directories: Sequence[Path]) -> dict[str, Path]:
    """Return the presets that belong to no env, by file stem. Earlier directories take precedence."""
    paths: dict[str, Path] = {}
    for directory in config_directories:
        for path in sorted((directory / "named_presets" / algorithm_name).glob("*.yaml")):
            paths.setdefault(path.stem, path)
    return paths


def _find_preset_files(config: Config, algorithm_name: str, config_directories: Sequence[Path]) -> dict[str, Path]:
    """Return the applicable presets by name, the most specific first. Earlier directories take precedence."""
    env_name, family = get_env_name(config["env"]["id"]), get_env_family(config["env"]["id"])
    task_names = [env_name, env_name.removeprefix("fulmen/")]  # those envs are Gymnasium's tasks
    memory_stems = [f"{name}-memory" for name in task_names] if has_memory(config) else []
    stems = [*memory_stems, *task_names, family]
    paths: dict[str, Path] = {}
    for stem in filter(None, stems):
        for directory in config_directories:
            if (path := directory / "presets" / algorithm_name / f"{stem}.yaml").is_file():
                paths.setdefault(f"{algorithm_name}/{stem}", path)
    return paths
