"""Describing a network's layers, so that a checkpoint is never loaded into other layers with the same weight shapes."""

from collections.abc import Mapping

from torch import nn

from fulmen.errors import UsageError
from fulmen.nn.layers import MLP

DROPOUT_TYPES = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)

type Structure = dict[str, str | None]
"""By a submodule's path, its class and an MLP's activation. None stands for a submodule that does not exist."""


def describe_structure(root: nn.Module) -> Structure:
    """Dropout is left out, since it has no effect on acting, and so are numbers that a run may adjust."""
    return {
        path: f"MLP({module.extra_repr()})" if type(module) is MLP else type(module).__name__
        for path, module in root.named_modules()
        if path and not isinstance(module, DROPOUT_TYPES)
    }


def find_structure_changes(root: nn.Module, original: Structure) -> Structure:
    """Return the entries of `root`'s structure that differ from `original`."""
    current = describe_structure(root)
    return {path: current.get(path) for path in original | current if current.get(path) != original.get(path)}


def check_structure_changes(policy: nn.Module, saved_changes: Mapping[str, str | None]) -> None:
    """Refuse a `policy` that lacks the changes that were made to the saved one after its construction."""
    current = describe_structure(policy)
    for path, saved in saved_changes.items():
        if current.get(path) != saved:
            raise UsageError(
                f"policy.{path} was changed to {saved} after the policy was constructed, and a new one has "
                f"{current.get(path)}. Make that change in the constructor of a subclass of {type(policy).__name__}. "
                "An existing checkpoint loads with load_policy(path, policy_class=SUBCLASS)."
            )
