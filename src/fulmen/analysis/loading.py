"""Loading a policy from a checkpoint."""

import inspect
import logging
import os
from typing import Any

from fulmen.envs.running_statistics import describe_missing_statistics, find_saved_running_statistics
from fulmen.errors import UsageError
from fulmen.import_paths import import_object
from fulmen.nn.actor_critic import ActorCritic
from fulmen.nn.continuous import DeterministicPolicy, SquashedGaussianPolicy
from fulmen.nn.model import Model
from fulmen.nn.policy import Policy
from fulmen.nn.q_policy import QPolicy
from fulmen.nn.structure import check_structure_changes
from fulmen.runtime.arguments import deserialize_arguments, list_unsaved_arguments
from fulmen.runtime.checkpoint import KEY, find_checkpoint, load_weights, read_checkpoint
from fulmen.runtime.plain import unpack_state
from fulmen.runtime.randomness import fork_rng
from fulmen.runtime.trust import open_policy_parameters
from fulmen.spaces import Spaces

log = logging.getLogger(__name__)

_POLICY_PREFIX = "policy."
_BUILTIN_POLICIES = {
    policy_class.stored_name: policy_class
    for policy_class in (ActorCritic, QPolicy, SquashedGaussianPolicy, DeterministicPolicy)
}


def load_policy(
    path: str | os.PathLike[str], *, trust: bool = False, policy_class: type[Policy] | None = None
) -> Policy:
    """Return the policy in a checkpoint, on the CPU, in evaluation mode and without gradients.

    Args:
        path: A `.ckpt` file, or a run directory, whose `last.ckpt` is read.
        trust: Whether to import the encoder or policy class that the checkpoint names, if another user saved it.
        policy_class: The class to construct in place of the named one, such as one that a notebook defines.
    """
    checkpoint = read_checkpoint(find_checkpoint(path))
    config = checkpoint[KEY].get("config") or {}
    if wrapper_names := find_saved_running_statistics(config.get("env", {}).get("wrappers")):
        log.warning(describe_missing_statistics(wrapper_names))
    return extract_policy(checkpoint, trust, policy_class)


def extract_policy(checkpoint: dict[str, Any], trust: bool, policy_class: type[Policy] | None = None) -> Policy:
    policy = build_policy(unpack_state(checkpoint[KEY]["policy"]), trust, policy_class)
    weights = {
        name.removeprefix(_POLICY_PREFIX): tensor
        for name, tensor in checkpoint["state_dict"].items()
        if name.startswith(_POLICY_PREFIX)
    }
    load_weights(policy, weights)
    return policy


def build_policy(parameters: dict[str, Any], trust: bool, policy_class: type[Policy] | None = None) -> Policy:
    """Construct a policy from `Policy.get_constructor_parameters()`, ready for its weights."""
    parameters = open_policy_parameters(parameters, trust, imports_class=policy_class is None)
    policy_class = policy_class or _find_policy_class(parameters)
    if unsaved_names := list_unsaved_arguments(parameters["options"]):
        raise UsageError(
            f"{policy_class.__name__} cannot be rebuilt: a checkpoint cannot hold its argument {unsaved_names[0]}. "
            "Construct the policy with plain data, or with a class or function from the top level of a module."
        )
    options = deserialize_arguments(parameters["options"])
    spaces, model = Spaces.from_dict(parameters["spaces"]), Model.from_dict(parameters["model"])
    # A subclass may build its `Model` itself, and take `spaces` alone.
    leading_parameters = list(inspect.signature(policy_class.__init__).parameters.values())[1:3]
    takes_model = any(item.kind is item.VAR_POSITIONAL or item.name == "model" for item in leading_parameters)
    with fork_rng():
        policy = policy_class(spaces, model, **options) if takes_model else policy_class(spaces, **options)
    check_structure_changes(policy, parameters.get("structure_changes", {}))
    return policy.eval().requires_grad_(False)


def _find_policy_class(parameters: dict[str, Any]) -> type[Policy]:
    import_path = parameters["subclass"]
    if not import_path:
        if parameters["kind"] not in _BUILTIN_POLICIES:
            raise UsageError(f"This Fulmen has no policy class {parameters['kind']!r}. Upgrade Fulmen to load it.")
        return _BUILTIN_POLICIES[parameters["kind"]]
    try:
        policy_class = import_object(import_path)
    except UsageError as error:
        raise UsageError(
            f"{error} Define the policy class at the top level of a module, or pass it to load_policy as policy_class."
        ) from None
    if not (isinstance(policy_class, type) and issubclass(policy_class, Policy)):
        raise UsageError(f"The checkpoint names the policy class {import_path}, which is not a fulmen.Policy.")
    return policy_class
