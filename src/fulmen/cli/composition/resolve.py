"""From what Hydra composed to the complete config of a new run.

Layers by increasing precedence: the constructors' defaults, the algorithm file's `suggest` section, the preset,
the settings inherited through `init_from`, and the user's files and command line.
"""

import copy
from collections.abc import Sequence
from pathlib import Path

import yaml

from fulmen.algorithms.base import Algorithm
from fulmen.cli.composition import schema
from fulmen.cli.composition.adjustments import adjust_defaults
from fulmen.cli.composition.interpolation import resolve_interpolations
from fulmen.cli.composition.presets import find_preset, has_memory
from fulmen.cli.composition.warm_start import WarmStart
from fulmen.config.factories import get_env_name
from fulmen.config.groups import CONF_DIRECTORY, list_options
from fulmen.config.keys import SECTIONS, TARGET_SECTIONS
from fulmen.config.tree import Config, get_value, merge_configs
from fulmen.envs.registry import resolve_id
from fulmen.errors import UsageError, import_extra
from fulmen.import_paths import import_object


def resolve_config(composed: Config, config_directories: Sequence[Path], warm_start: WarmStart | None) -> Config:
    explicit = copy.deepcopy(composed)
    suggested = explicit.pop("suggest", {})
    explicit |= {section: {} for section in SECTIONS if explicit.get(section) is None}
    algorithm_class = _import_classes(explicit)
    defaults = schema.create_default_config(explicit)
    schema.check_keys(explicit, defaults)
    inherited = warm_start.get_inherited_settings(explicit) if warm_start else {}
    schema.check_keys(inherited, defaults)

    env_source = _choose_env_source([explicit, inherited, suggested])
    explicit["env"]["id"] = env_source
    preset_name, preset = find_preset(explicit, algorithm_class, config_directories)
    recommended = _merge_recommendations(suggested, preset, defaults, has_memory(explicit))

    # What comes from a saved run is merged after the interpolations have been resolved, so that its own stay text.
    config = merge_configs(merge_configs(defaults, recommended), explicit)
    config["env"]["id"] = get_env_name(env_source)
    config = resolve_interpolations(config) | {"preset": preset_name}
    config["env"]["id"] = env_source
    for section, settings in inherited.items():
        explicit_settings = {key: config[section][key] for key in explicit[section]}
        config[section] = merge_configs(config[section] | settings, explicit_settings)
    adjust_defaults(config, explicit, algorithm_class, warm_start)
    return config


def _import_classes(explicit: Config) -> type[Algorithm]:
    """Check the classes that the config names, and return the algorithm's."""
    for section in TARGET_SECTIONS:
        if not isinstance(explicit[section], dict):
            raise UsageError(
                f"In a file, choose {section} under `defaults`: `- override /{section}: {explicit[section]}`."
            )
    algorithm_class = schema.import_section_class("algo", explicit["algo"].get("_target_"))
    if not issubclass(algorithm_class, Algorithm):
        raise UsageError(f"algo._target_={explicit['algo']['_target_']} is not a subclass of fulmen.Algorithm.")
    _check_buffer_class(algorithm_class, schema.import_section_class("buffer", explicit["buffer"]["_target_"]))
    if explicit["logger"].get("_target_", "").endswith("TensorBoardRun"):
        import_extra("tensorboard", extra="tensorboard")
    return algorithm_class


def _check_buffer_class(algorithm_class: type[Algorithm], buffer_class: type) -> None:
    if issubclass(buffer_class, algorithm_class.buffer_types):
        return
    alternatives = []
    for option in list_options("buffer"):
        target = yaml.safe_load((CONF_DIRECTORY / "buffer" / f"{option}.yaml").read_bytes())["_target_"]
        if issubclass(import_object(target), algorithm_class.buffer_types):
            alternatives.append(f"buffer={option}")
    raise UsageError(
        f"{algorithm_class.__name__} cannot learn from a {buffer_class.__name__}. Use {' or '.join(alternatives)}."
    )


def _choose_env_source(layers: Sequence[Config]) -> str | Config:
    """Return the first `env.id` in `layers`: a registered id, or the `_target_` node of a function."""
    for layer in layers:
        if source := get_value(layer, "env.id"):
            return source if isinstance(source, dict) else resolve_id(str(source))
    raise UsageError("No env is chosen. Add env=ID, or `suggest: {env: {id: ID}}` to the algorithm's file.")


def _merge_recommendations(suggested: Config, preset: Config, defaults: Config, uses_memory: bool) -> Config:
    recommended = {key: value for key, value in suggested.items() if key != "with_memory"}
    if uses_memory:
        recommended = merge_configs(recommended, suggested.get("with_memory", {}))
    recommended = merge_configs(recommended, preset)
    for section in ("buffer", "collector"):  # the user may have chosen a class that lacks some of the settings
        settings = recommended.get(section, {})
        recommended[section] = {key: value for key, value in settings.items() if key in defaults[section]}
    schema.check_keys(recommended, defaults)
    return recommended
