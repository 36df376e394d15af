"""Detecting any change to a module other than to the values in its tensors."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.modules import module as module_globals


class ModuleSnapshot:
    """A shallow copy of every dict that defines `root`: attributes, tensors, submodules, hooks and class members.

    It selects nothing by name or type, so no kind of attribute can be overlooked.
    """

    def __init__(self, root: nn.Module) -> None:
        self._modules = list(root.modules())
        self._classes = list(map(type, self._modules))
        self._dicts: list[Mapping[Any, Any]] = [
            module_globals._global_forward_hooks,
            module_globals._global_forward_pre_hooks,
            *map(vars, set(self._classes)),
        ]
        self._arrays: list[tuple[Any, str, Tensor | np.ndarray]] = []
        for module in self._modules:
            members: list[Any] = [vars(module), module._parameters, module._buffers]
            self._dicts += [*members, module._modules, module._forward_hooks, module._forward_pre_hooks]
            self._arrays += [
                (mapping, name, value)
                for mapping in members
                for name, value in mapping.items()
                if isinstance(value, Tensor | np.ndarray)
            ]
        self._copies = [dict(mapping.items()) for mapping in self._dicts]

    def is_current(self) -> bool:
        # Dicts compare values by identity first, and then with `==`, which for arrays does not imply identity.
        for mapping, name, array in self._arrays:
            if name not in mapping or mapping[name] is not array:
                return False
        try:
            return self._dicts == self._copies and all(map(operator.is_, map(type, self._modules), self._classes))
        except (RuntimeError, ValueError):  # an attribute has become an array, whose `==` has no truth value
            return False
