"""Evaluation mode while acting and training mode during updates, except in modules that the user has frozen."""

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from fulmen.nn.structure import DROPOUT_TYPES
from fulmen.runtime.ranks import Ranks


class TrainingMode:
    """A module is frozen if it was in evaluation mode under a root in training mode, or trains none of its weights."""

    def __init__(self) -> None:
        self._frozen_modules: list[nn.Module] = []
        self.modules: list[nn.Module] = []
        """Those that are in training mode during updates."""
        self.batch_norms: list[nn.Module] = []
        """Those of `modules` that keep running statistics."""

    def scan_modules(self, root: nn.Module) -> None:
        """Find the modules that train, and put all in evaluation mode. Call again whenever they may have changed."""
        if root.training:
            self._frozen_modules = [module for module in root.modules() if not module.training]
        root.train()  # a module may override `train`, to keep a part of itself in evaluation mode
        for module in self._frozen_modules:
            module.training = False
        for module in root.modules():
            flags = [parameter.requires_grad for parameter in module.parameters()]
            if flags and not any(flags):
                module.eval()
        self.modules = [module for module in root.modules() if module.training]
        self.batch_norms = [module for module in self.modules if getattr(module, "running_mean", None) is not None]
        root.eval()

    @property
    def has_dropout(self) -> bool:
        return any(isinstance(module, DROPOUT_TYPES) and module.p > 0 for module in self.modules)

    def average_statistics(self, ranks: Ranks) -> None:
        """Average the running statistics of `batch_norms` over the ranks, which so stay identical."""
        if ranks.size > 1:
            for module in self.batch_norms:
                for statistic in (module.running_mean, module.running_var):
                    assert isinstance(statistic, Tensor)
                    statistic.copy_(ranks.reduce_mean(statistic))


@contextlib.contextmanager
def enable_training(modules: Sequence[nn.Module]) -> Iterator[None]:
    """This runs for each eager update, where `nn.Module.__setattr__` would add a tenth to a small one."""
    for module in modules:
        vars(module)["training"] = True
    try:
        yield
    finally:
        for module in modules:
            vars(module)["training"] = False
