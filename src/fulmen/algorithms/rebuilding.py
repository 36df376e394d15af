"""An algorithm's constructor arguments in a checkpoint, from which `load_from_checkpoint` builds it again."""

import inspect
import logging
import re
from collections.abc import Mapping
from typing import Any

from fulmen.env_references import REFERENCE, conceal_references, mark_secrets, resolve_references
from fulmen.errors import UsageError
from fulmen.nn.model import Model
from fulmen.optim.optimizer import is_stock_optimizer
from fulmen.runtime import trust
from fulmen.runtime.arguments import (
    create_callable_record,
    deserialize_arguments,
    list_import_paths,
    list_unsaved_arguments,
    serialize_arguments,
)
from fulmen.runtime.checkpoint import KEY
from fulmen.runtime.migrations import migrate_config
from fulmen.runtime.plain import pack_state, unpack_state
from fulmen.spaces import Spaces

log = logging.getLogger(__name__)


def dump_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return `arguments` as plain data, without `spaces`, which the policy records. This user trusts the result."""
    data = {name: value for name, value in arguments.items() if name != "spaces"}
    if isinstance(data.get("model"), Model):
        data["model"] = dict(vars(data["model"]))
    data = conceal_references(serialize_arguments(data))
    data = pack_state(conceal_references(mark_secrets(data)))
    if _list_requirements(data):
        trust.record_trusted_data(data)
    return data


def load_arguments(
    algorithm_class: type, checkpoint: dict[str, Any], overrides: dict[str, Any], is_trusted: bool
) -> dict[str, Any]:
    """Return the arguments for `algorithm_class`. A saved argument that `overrides` replaces needs no trust."""
    saved, names = checkpoint[KEY], inspect.signature(algorithm_class).parameters.keys()
    if saved["algorithm"] not in (base.__name__ for base in algorithm_class.__mro__):
        raise UsageError(
            f"The checkpoint holds a {saved['algorithm']}, and not a {algorithm_class.__name__}. "
            f"Call {saved['algorithm']}.load_from_checkpoint, or fulmen.load_policy for the policy alone."
        )
    policy_parameters = unpack_state(saved["policy"])
    arguments = {"spaces": Spaces.from_dict(policy_parameters["spaces"])} if "spaces" in names else {}
    if "arguments" in saved:
        return arguments | _open_arguments(saved["arguments"], saved["arguments"], overrides, is_trusted) | overrides

    # Format 1 has the model in the policy's parameters, and the other settings in the config, if the run had one.
    if "model" in names and "model" not in overrides:
        model_data = trust.open_policy_parameters(policy_parameters, is_trusted, imports_class=False)["model"]
        overrides = overrides | {"model": Model.from_dict(model_data)}
    if config := saved.get("config"):
        settings = _read_config_settings(config)
    else:
        log.warning("This format 1 checkpoint records only the networks. The other settings get their defaults.")
        settings = _infer_network_settings(policy_parameters["options"], checkpoint["state_dict"])
    settings = {name: value for name, value in settings.items() if name in names}
    return arguments | _open_arguments(settings, config, overrides, is_trusted) | overrides


def _open_arguments(
    data: dict[str, Any], recorded_data: Any, overrides: dict[str, Any], is_trusted: bool
) -> dict[str, Any]:
    """Deserialise `data`, if it needs no trust or this user has saved `recorded_data`, of which it is a part."""
    data = {name: value for name, value in data.items() if name not in overrides}
    if unsaved_names := list_unsaved_arguments(data):
        raise UsageError(
            f"A checkpoint cannot hold the argument {unsaved_names[0]} of this run, which has a lambda, a local class "
            f"or another object in it. Pass it again: load_from_checkpoint(path, {unsaved_names[0]}=...)."
        )
    data = unpack_state(data)
    trust.check_trusted(recorded_data, _list_requirements(data), is_trusted)
    arguments = deserialize_arguments(resolve_references(data))
    if isinstance(arguments.get("model"), dict):
        arguments["model"] = Model(**arguments["model"])
    return arguments


def _list_requirements(data: dict[str, Any]) -> list[str]:
    """Return the import paths and the references to environment variables in `data` that need trust."""
    import_paths = [path for path in list_import_paths(data) if not is_stock_optimizer(path)]
    return import_paths + [match[0] for match in REFERENCE.finditer(ascii(data))]


def _read_config_settings(config: dict[str, Any]) -> dict[str, Any]:
    config = migrate_config(config)
    settings = config["algo"] | {name: config[name] for name in ("seed", "compile", "threads")}
    if isinstance(optimizer := settings.get("optimizer"), dict):
        settings["optimizer"] = create_callable_record(optimizer)
    return settings


def _infer_network_settings(policy_options: dict[str, Any], state_dict: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that determine the names and shapes in `state_dict`."""
    settings = {name: value for name, value in policy_options.items() if value is not None}
    settings["noisy"] = "noise_sigma" in settings
    critic_indices = {match[1] for name in state_dict if (match := re.match(r"critics\.members\.(\d+)\.", name))}
    return settings | ({"num_critics": len(critic_indices)} if critic_indices else {})
