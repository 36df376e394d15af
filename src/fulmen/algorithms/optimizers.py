"""Finding an algorithm's optimizers, and checking that they train all of its parameters."""

from collections.abc import Sequence

from torch import nn, optim

from fulmen.errors import UsageError
from fulmen.optim.optimizer import FlatOptimizer


def find_torch_optimizers(root: nn.Module) -> dict[str, optim.Optimizer]:
    """Return the attributes of `root` that are plain torch optimizers, which a subclass steps itself."""
    return {name: value for name, value in vars(root).items() if isinstance(value, optim.Optimizer)}


def check_all_parameters_trained(root: nn.Module, optimizers: Sequence[FlatOptimizer]) -> None:
    """Refuse a parameter that requires a gradient and is in neither a bound optimizer nor a plain torch one."""
    if not all(optimizer.is_bound for optimizer in optimizers):
        raise UsageError(
            f"{type(root).__name__}.configure_optimizers must return what the method of the base class returns. "
            "Choose the optimizer with the constructor's argument `optimizer`."
        )
    trained = {parameter for optimizer in optimizers for parameter in optimizer.flat.parameters}
    for torch_optimizer in find_torch_optimizers(root).values():
        trained.update(parameter for group in torch_optimizer.param_groups for parameter in group["params"])
    for name, parameter in root.named_parameters():
        if parameter.requires_grad and parameter not in trained:
            is_late = any(parameter in set(optimizer.list_unbound_parameters()) for optimizer in optimizers)
            advice = _LATE_PARAMETER_ADVICE if is_late else _format_missing_module_advice(root, name.partition(".")[0])
            raise UsageError(f"No optimizer of {type(root).__name__} trains {name}. {advice}")


_LATE_PARAMETER_ADVICE = (
    "It was frozen or absent when `fit` created the optimizers. Freeze it in a callback's `on_train_start` instead, "
    "reset weights in place, or make the change between two calls of `fit`."
)


def _format_missing_module_advice(root: nn.Module, attribute: str) -> str:
    optimizer_names = [f"self.{name}" for name, value in vars(root).items() if isinstance(value, FlatOptimizer)]
    return (
        "Before `fit`, add its module to the optimizer of the loss that should train it "
        f"({', '.join(optimizer_names) or 'from make_optimizer'}) with `.add_modules(self.{attribute})`, "
        f"or freeze it with `self.{attribute}.requires_grad_(False)`."
    )
