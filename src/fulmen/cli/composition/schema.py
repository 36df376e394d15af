"""The valid config keys and their defaults, read from the constructors' signatures."""

import inspect
import re
from collections.abc import Iterator, Mapping

from pytorch_lightning import Trainer

from fulmen.algorithms.base import Algorithm
from fulmen.callbacks.checkpoints import Checkpoints
from fulmen.callbacks.stop import Stop
from fulmen.config.constructors import get_default_settings
from fulmen.config.keys import ALGORITHM_KEYS, EXPERIENCE_KEYS, RUN_KEYS, SECTIONS, TARGET_SECTIONS
from fulmen.config.tree import Config
from fulmen.data.evaluation import Evaluation
from fulmen.data.experience import Experience
from fulmen.envs.config import EnvConfig
from fulmen.errors import UsageError, format_name_suggestion
from fulmen.import_paths import import_object
from fulmen.nn.model import Model

_SECTION_CLASSES: dict[str, type] = {
    "env": EnvConfig,
    "model": Model,
    "eval": Evaluation,
    "checkpoint": Checkpoints,
    "stop": Stop,
}

# Arguments of Lightning's Trainer that would be ignored or would break the run, each with what to use instead.
_TRAINER_KEY_REPLACEMENTS = {
    **dict.fromkeys(("max_epochs", "min_epochs", "max_steps", "min_steps"), "total_steps"),
    **dict.fromkeys(("limit_train_batches", "fast_dev_run", "overfit_batches"), "total_steps"),
    **dict.fromkeys(
        (
            *("val_check_interval", "check_val_every_n_epoch", "num_sanity_val_steps"),
            *("limit_val_batches", "limit_test_batches", "limit_predict_batches"),
        ),
        "eval.every_steps and eval.episodes",
    ),
    **dict.fromkeys(("gradient_clip_val", "gradient_clip_algorithm"), "algo.max_grad_norm"),
    **dict.fromkeys(
        ("barebones", "reload_dataloaders_every_n_epochs", "sync_batchnorm", "use_distributed_sampler"), "the defaults"
    ),
    "max_time": "stop.minutes",
    "accumulate_grad_batches": "algo.batch_size",
    "log_every_n_steps": "log_every_steps",
    "logger": "logger=",
    "callbacks": "callbacks.NAME._target_",
    "enable_checkpointing": "checkpoint.*",
    "default_root_dir": "run_dir",
}


def create_default_config(config: Config) -> Config:
    """Return every key that exists, with its default, given the classes that `config` names."""
    algorithm_defaults, experience_defaults = get_default_settings(Algorithm), get_default_settings(Experience)
    defaults = {key: algorithm_defaults[key] for key in ALGORITHM_KEYS}
    defaults |= {key: experience_defaults[key] for key in EXPERIENCE_KEYS}
    defaults |= dict.fromkeys(RUN_KEYS) | {section: {} for section in SECTIONS}
    for section in TARGET_SECTIONS:
        if target := config[section].get("_target_"):
            top_level_names = ALGORITHM_KEYS if section == "algo" else ()
            settings = get_default_settings(import_section_class(section, target), top_level_names)
            defaults[section] = {"_target_": target} | settings
    defaults |= {section: get_default_settings(cls) for section, cls in _SECTION_CLASSES.items()}
    defaults["eval"]["video"] = False
    return defaults


def import_section_class(section: str, target: object) -> type:
    cls = import_object(str(target))
    if not isinstance(cls, type):
        raise UsageError(f"{section}._target_={target} must name a class, but is a {type(cls).__name__}.")
    return cls


def check_composed_sections(composed: Config, choices: Mapping[str, str | None]) -> None:
    """Refuse what Hydra composes from a file that lacks its `# @package` line or its `_target_`."""
    for group, option in choices.items():
        section = composed.get(group)
        if option and isinstance(section, dict) and (group not in SECTIONS or {group, "suggest"} & section.keys()):
            raise create_missing_header_error(f"{group}/{option}")
    for group in ("algo", "buffer"):
        section = composed.get(group) or {}
        if isinstance(section, dict) and not isinstance(section.get("_target_"), str):
            raise UsageError(f"{group}._target_ must name a class, and {group}/{choices.get(group)}.yaml sets none.")
    suggested = composed.get("suggest", {})
    if not isinstance(suggested, dict) or not isinstance(suggested.get("env", {}), dict):
        raise UsageError(f"suggest={suggested} must be laid out like the config, as in `suggest: {{env: {{id: ID}}}}`.")


def check_keys(config: Config, defaults: Config) -> None:
    """Refuse a key of `config`, which may be partial, that `defaults` lacks."""
    schema = defaults | {"trainer": dict.fromkeys(inspect.signature(Trainer).parameters)}
    for key, value in config.items():
        _check_key_not_dotted(key, schema)
        if key not in schema:
            first_name = next(iter(value), None) if isinstance(value, dict) else None
            raise create_unknown_key_error(f"{key}.{first_name}" if first_name else str(key), schema)
        if key in SECTIONS:
            _check_section(key, value, schema)
    for name in config.get("trainer", {}):
        if replacement := _TRAINER_KEY_REPLACEMENTS.get(name):
            raise UsageError(f"trainer.{name} does not apply to an RL run. Use {replacement} instead.")


def _check_section(section: str, settings: object, schema: Config) -> None:
    if not isinstance(settings, dict):
        raise UsageError(
            f"{section}={settings} is not valid: {section} is a section. In a file, choose it under `defaults`."
        )
    if section == "callbacks":  # the user chooses their names
        return
    for name in settings:
        _check_key_not_dotted(name, schema[section])
        if name not in schema[section]:
            raise create_unknown_key_error(f"{section}.{name}", schema, settings.get("_target_"))


def _check_key_not_dotted(key: object, schema: Config) -> None:
    section, dot, name = str(key).partition(".")
    if dot and section in schema:
        raise UsageError(
            f"In a YAML file, `{key}` is a single key: dots nest keys only on the command line. "
            f"Write `{section}:`, and `{name}:` indented on the next line."
        )


def create_missing_header_error(config_path: str) -> UsageError:
    return UsageError(
        f"{config_path}.yaml lacks the first line `# @package _global_`, which puts its keys at the top level."
    )


def create_unknown_key_error(key: str, schema: Config, target: str | None = None) -> UsageError:
    known_keys = list(_iterate_dotted_keys(schema))
    keys_with_same_name = [other for other in known_keys if other.rpartition(".")[2] == key.rpartition(".")[2]]
    if key == "experiment":
        hint = "+experiment=NAME needs --config-dir DIR, with a file DIR/experiment/NAME.yaml."
    elif re.search("[:=]", key):
        hint = "In a YAML file, a setting is `key: value`, with a space after the colon."
    elif keys_with_same_name:
        hint = f"Did you mean {keys_with_same_name[0]}?"
    else:
        hint = format_name_suggestion(key, known_keys)
    scope = f" for {target.rpartition('.')[2]}" if target else ""
    sentences = (f"There is no key {key}{scope}.", hint, "`--cfg job` lists the keys.")
    return UsageError(" ".join(filter(None, sentences)))


def _iterate_dotted_keys(schema: Config) -> Iterator[str]:
    for key, value in schema.items():
        yield key
        if isinstance(value, dict):
            yield from (f"{key}.{name}" for name in value if name != "_target_")
