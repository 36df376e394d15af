"""Upgrading the configs of runs that an earlier release saved. This needs no PyTorch."""

import copy
from typing import Any


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a saved `config`, with each setting that it predates at the value that its run used.

    A saved config holds every key of its release, so a missing key identifies an earlier one.
    """
    config = copy.deepcopy(config)
    if "model" in config:
        config["model"].setdefault("image_detection", "uint8")
        config["model"].setdefault("layer_norm", False)
    if "updates_per_train" in config.get("algo", {}):  # off-policy
        config["algo"].setdefault("normalize_rewards", False)
    if "eval" in config and "seed" in config:
        config["eval"].setdefault("seed", config["seed"])
    if "env" in config:
        config["env"].setdefault("mask_method", None)
    optimizer = config.get("algo", {}).get("optimizer")
    if isinstance(optimizer, dict) and optimizer.get("_target_") == "fulmen.runtime.rmsprop.RMSpropTF":
        optimizer["_target_"] = "fulmen.optim.rmsprop.RMSpropTF"
    return config
