"""Detecting changes to the Python values and storage addresses that are constants in a traced graph."""

import operator
from collections.abc import Iterable, Sized
from typing import Any

from torch import Tensor, nn

from fulmen.optim.optimizer import REQUESTED_LR, FlatOptimizer

_VALUE_TYPES = (bool, int, float, str, tuple, type(None))
_get_tensor_hooks = operator.attrgetter("_backward_hooks")

type _Entry = tuple[dict[str, Any], str]
"""A dict and one of its keys."""


class ChangeDetector:
    """A snapshot of the public attributes, submodules, tensors and hooks of `root`, and of the optimizers' options.

    `has_changed` runs in every iteration, so its loops are `map` calls over prepared lists.
    """

    def __init__(self, root: nn.Module, optimizers: Iterable[FlatOptimizer]) -> None:
        entries: list[_Entry] = []
        self._counted_dicts: list[Sized] = []
        for module in root.modules():
            entries += _list_module_entries(module)
            self._counted_dicts += [module._modules, module._parameters]
            self._counted_dicts += [module._forward_hooks, module._forward_pre_hooks, module._backward_hooks]
        for optimizer in optimizers:
            if optimizer.is_bound:
                entries += _list_optimizer_entries(optimizer)
        self._dicts = [dictionary for dictionary, _ in entries]
        self._keys = [key for _, key in entries]
        self._tensors: list[Tensor] = [*root.parameters(), *root.buffers()]
        self._values, self._metadata = self._read_values(), self._read_metadata()

    def has_changed(self) -> bool:
        values = self._read_values()
        if not all(map(operator.is_, values, self._values)):
            if not all(map(_is_same_value, values, self._values)):
                return True
            self._values = values
        return self._read_metadata() != self._metadata

    def _read_values(self) -> list[object]:
        return list(map(dict.get, self._dicts, self._keys))

    def _read_metadata(self) -> tuple[list[int], list[bool], int]:
        addresses = list(map(Tensor.data_ptr, self._tensors))
        requires_grad = [tensor.requires_grad for tensor in self._tensors]
        tensor_hooks = filter(None, map(_get_tensor_hooks, self._tensors))
        return addresses, requires_grad, sum(map(len, self._counted_dicts)) + sum(map(len, tensor_hooks))


def _list_module_entries(module: nn.Module) -> list[_Entry]:
    attributes = vars(module)
    entries = [
        (attributes, name)
        for name, value in attributes.items()
        if isinstance(value, (*_VALUE_TYPES, Tensor)) and not name.startswith("_") and name != "training"
    ]
    for members in (module._parameters, module._buffers, module._modules):
        entries += [(members, name) for name in members]
    return entries


def _list_optimizer_entries(flat_optimizer: FlatOptimizer) -> list[_Entry]:
    attributes = vars(flat_optimizer.optimizer)
    entries = [(vars(flat_optimizer), "max_grad_norm"), (attributes, "state"), (attributes, "param_groups")]
    if flat_optimizer.is_elementwise:
        for group in flat_optimizer.optimizer.param_groups:
            # A step that is part of a graph has its rate in a tensor.
            ignored_keys = [REQUESTED_LR] if isinstance(group["lr"], Tensor) else [REQUESTED_LR, "lr"]
            entries += [(group, key) for key in group if key not in ignored_keys]
    return entries


def _is_same_value(new: object, old: object) -> bool:
    return new is old or (isinstance(new, _VALUE_TYPES) and type(new) is type(old) and new == old)
