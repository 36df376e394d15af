"""Adjusting values from defaults and presets to those that the user has set explicitly.

Invalid values are left for the constructors to report.
"""

import math

from fulmen.algorithms.off_policy import DEFAULT_WARMUP_STEPS, OffPolicy, limit_warmup_steps
from fulmen.cli.composition.hardware import choose_hardware
from fulmen.cli.composition.presets import clear_replaced_settings
from fulmen.cli.composition.warm_start import WarmStart
from fulmen.config.tree import Config
from fulmen.import_paths import import_object


def adjust_defaults(config: Config, explicit: Config, algorithm_class: type, warm_start: WarmStart | None) -> None:
    """Change entries of `config` in place, except those that `explicit` sets."""
    algorithm_settings, explicit_settings = config["algo"], explicit["algo"]
    clear_replaced_settings(config, explicit)
    if "batch_size" not in explicit_settings:
        _limit_batch_size_to_rollout(config)
    has_warmup = issubclass(algorithm_class, OffPolicy) and "warmup_steps" in algorithm_settings
    if has_warmup and explicit_settings.get("warmup_steps") is None:
        _limit_warmup_to_budget(config)
    if warm_start and "normalize_rewards" in algorithm_settings and "normalize_rewards" not in explicit_settings:
        algorithm_settings["normalize_rewards"] = warm_start.normalizes_rewards  # the units of the loaded critics


def _limit_batch_size_to_rollout(config: Config) -> None:
    rollout_length, batch_size = config["buffer"].get("rollout_length"), config["algo"].get("batch_size")
    num_envs = config["env"]["num_envs"] or import_object(config["buffer"]["_target_"]).default_num_envs
    if all(isinstance(value, int | float) and value >= 1 for value in (rollout_length, batch_size, num_envs)):
        config["algo"]["batch_size"] = min(batch_size, int(rollout_length * num_envs))


def _limit_warmup_to_budget(config: Config) -> None:
    warmup_steps, total_steps = config["algo"]["warmup_steps"], config["total_steps"]
    warmup_steps = DEFAULT_WARMUP_STEPS if warmup_steps is None else warmup_steps
    if all(isinstance(value, int | float) and 0 < value < math.inf for value in (warmup_steps, total_steps)):
        rank_steps = math.ceil(total_steps / choose_hardware(config["trainer"]).rank_count)
        config["algo"]["warmup_steps"] = limit_warmup_steps(warmup_steps, rank_steps)
