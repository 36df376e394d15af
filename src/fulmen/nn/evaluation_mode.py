"""Calling a module in evaluation mode, whatever mode it is in, from any number of threads."""

import threading
from collections.abc import Callable

from torch import nn

# While a thread has switched modes, no other thread may take the switched modes for the module's own.
_MODE_LOCK = threading.RLock()


def call_in_evaluation_mode[*Arguments, Result](
    root: nn.Module, function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    """Return `function(*arguments)`, with `root` and its submodules in evaluation mode. Each gets its mode back.

    Calls run concurrently only if `root` is in evaluation mode already.
    """
    with _MODE_LOCK:
        if training_modules := _list_training_modules(root):
            _set_training(training_modules, False)
            try:
                return function(*arguments)
            finally:
                _set_training(training_modules, True)
    return function(*arguments)


def _list_training_modules(root: nn.Module) -> list[nn.Module]:
    # `root.modules()` builds a name for each module, which takes as long as the forward pass of a small network.
    modules: list[nn.Module | None] = [root]
    training_modules = []
    for module in modules:
        if module is not None:
            modules += module._modules.values()
            if module.training:
                training_modules.append(module)
    return training_modules


def _set_training(modules: list[nn.Module], is_training: bool) -> None:
    for module in modules:
        if "training" in vars(module):
            vars(module)["training"] = is_training  # `nn.Module.__setattr__` would double the time of a small call
        else:
            module.training = is_training  # TorchScript keeps the flag in C++
