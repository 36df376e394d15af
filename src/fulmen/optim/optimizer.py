"""From a loss to new weights: gradient, mean over ranks, clipping, and any `torch.optim` step."""

import functools
import inspect
import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn, optim

from fulmen.errors import UsageError, format_name_suggestion
from fulmen.optim.flat import FlatParameters
from fulmen.optim.rmsprop import RMSpropTF
from fulmen.optim.traced_step import trace_step
from fulmen.runtime.ranks import Ranks

log = logging.getLogger(__name__)

OptimizerFactory = Callable[..., optim.Optimizer]
type Trainable = nn.Module | nn.Parameter
type _Groups = dict[bool, list[nn.Parameter]]
"""Parameter groups, keyed by whether they are the critic's."""

REQUESTED_LR = "requested_lr"
"""The key of a parameter group for the rate from `bind_parameters` or `set_lr`. A scheduler makes `lr` differ."""
_IS_LR_ADAPTIVE = "is_lr_adaptive"

_CLASSES = {name: getattr(optim, name) for name in optim.__all__ if name[0].isupper() and name != "Optimizer"}
_CLASSES["RMSpropTF"] = RMSpropTF
# These update each element independently, so they can step the flat vector. The others need the parameters' shapes.
_ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta", "RMSpropTF")


def get_optimizer_class(name: str) -> OptimizerFactory:
    """Return a `torch.optim` class or `RMSpropTF`, by its case-insensitive name."""
    short_name = name.removeprefix("torch.optim.")
    for class_name, optimizer_class in _CLASSES.items():
        if class_name.lower() == short_name.lower():
            return optimizer_class
    raise UsageError(f"torch.optim has no {short_name}. {format_name_suggestion(short_name, _CLASSES)}")


def is_stock_optimizer(import_path: str) -> bool:
    """Whether `import_path` is that of a `torch.optim` class or of `RMSpropTF`."""
    own_paths = ("fulmen.RMSpropTF", f"{RMSpropTF.__module__}.RMSpropTF")
    return import_path in own_paths or import_path in (f"torch.optim.{name}" for name in _CLASSES)


def _list_ids(groups: _Groups) -> list[list[int]]:
    return [list(map(id, parameters)) for parameters in groups.values()]


def _write_group_lr(group: dict[str, Any], lr: Tensor | float) -> None:
    if not isinstance(group["lr"], Tensor):
        group["lr"] = float(lr)
    elif isinstance(lr, Tensor):
        group["lr"].copy_(lr)
    else:
        group["lr"].fill_(lr)


class FlatOptimizer:
    """Trains the parameters of `modules` that require a gradient when `bind_parameters` is called.

    A parameter may belong to several optimizers. Each keeps its own state for it.
    """

    optimizer: optim.Optimizer

    def __init__(self, modules: Iterable[Trainable], factory: OptimizerFactory, max_grad_norm: float | None) -> None:
        self.modules: list[nn.Module] = []
        self.add_modules(*modules)
        self.max_grad_norm = max_grad_norm
        self.factory = functools.partial(factory)  # partial flattens nested partials
        self.name = getattr(self.factory.func, "__name__", "")
        self.is_elementwise = self.name in _ELEMENTWISE and self.factory.func is _CLASSES[self.name]
        self.is_capturable = False
        self.is_bound = False
        self._validate_factory()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.is_bound:  # a copy of a torch optimizer has no hooks
            self.optimizer.register_load_state_dict_pre_hook(self._adapt_state_dict)

    def _validate_factory(self) -> None:
        if self.name in ("LBFGS", "SparseAdam"):
            raise UsageError(f"{self.name} cannot step on one dense gradient per minibatch. Choose another optimizer.")
        if "lr" in self.factory.keywords:
            raise UsageError("Set the learning rate with algo.lr, not in algo.optimizer.")
        if self.factory.func in _CLASSES.values():
            known_keys = inspect.signature(self.factory.func).parameters
            if unknown_keys := self.factory.keywords.keys() - known_keys.keys():
                key = min(unknown_keys)
                raise UsageError(f"{self.name} takes no argument {key}. {format_name_suggestion(key, known_keys)}")

    def add_modules(self, *modules: Trainable) -> None:
        """Train these modules or single parameters too, from the next call of `bind_parameters` on."""
        self.modules += [nn.ParameterList([item]) if isinstance(item, nn.Parameter) else item for item in modules]

    def list_unbound_parameters(self) -> list[nn.Parameter]:
        """Return the trainable parameters of `modules` that the last `bind_parameters` call did not include."""
        bound = set(self.flat.parameters) if self.is_bound else set()
        return [item for item in nn.ModuleList(self.modules).parameters() if item.requires_grad and item not in bound]

    @property
    def has_scheduler(self) -> bool:
        """Whether a `torch.optim.lr_scheduler.LRScheduler` has been attached to `optimizer`."""
        return self.is_bound and "initial_lr" in self.optimizer.param_groups[0]

    def bind_parameters(
        self,
        ranks: Ranks,
        lr: float,
        capture: bool = False,
        critic_parameters: Iterable[nn.Parameter] = (),
        critic_lr: float | None = None,
    ) -> optim.Optimizer:
        """Flatten the parameters, which must be on `ranks.device`, and return the torch optimizer that steps them.

        `capture` requests steps that a CUDA graph can record. With a `critic_lr`, those of `critic_parameters` that
        this optimizer trains form the last parameter group. A later call with the same groups returns the same torch
        optimizer, with its state.
        """
        groups = self._group_parameters(critic_parameters)
        self._has_shared_rate = critic_lr is None and len(groups) > 1
        if self._has_shared_rate:
            groups = self._group_parameters(())
        keeps_state = self.is_bound and _list_ids(groups) == _list_ids(self._groups)
        if self.is_bound and not keeps_state and any(self.optimizer.state.values()):
            log.warning(f"The trained parameters have changed, so {self.name} starts with a new state.")

        self.ranks = ranks
        self.flat = FlatParameters(parameter for parameters in groups.values() for parameter in parameters)
        self._groups: _Groups = groups
        self._group_sizes = self._compute_group_sizes(groups.values())
        self._device_options = self._choose_device_options(capture)
        self._group_lrs = self._select_group_lrs(lr, critic_lr)
        if keeps_state:
            for tensor, new_tensor in zip(
                self._stepped_tensors, self._split_stepped_views(self.flat.vector), strict=True
            ):
                tensor.data = new_tensor
            self.optimizer.load_state_dict(self.optimizer.state_dict())  # moves the state to the device
        else:
            self._stepped_tensors: list[Tensor] = self._split_stepped_views(self.flat.vector)
            self.optimizer = self._create_optimizer()
        self.is_bound = True
        return self.optimizer

    def _group_parameters(self, critic_parameters: Iterable[nn.Parameter]) -> _Groups:
        """Return the non-empty groups."""
        critic_ids = set(map(id, critic_parameters))
        bound_ids = set(map(id, self.flat.parameters)) if self.is_bound else set()  # frozen since, perhaps
        groups: _Groups = {False: [], True: []}
        for parameter in nn.ModuleList(self.modules).parameters():
            if parameter.requires_grad or id(parameter) in bound_ids:
                groups[id(parameter) in critic_ids].append(parameter)
        return {is_critic: parameters for is_critic, parameters in groups.items() if parameters}

    def _compute_group_sizes(self, groups: Iterable[list[nn.Parameter]]) -> list[int]:
        sizes = iter(self.flat.padded_sizes)
        return [sum(next(sizes) for _ in parameters) for parameters in groups]

    def _choose_device_options(self, capture: bool) -> dict[str, bool]:
        options = {}
        if self.is_elementwise and "capturable" in inspect.signature(self.factory.func).parameters:
            self.is_capturable = options["capturable"] = capture
        if self.name in ("Adam", "AdamW") and not {"fused", "foreach"} & self.factory.keywords.keys():
            options["fused"] = self.is_elementwise and self.ranks.device.type != "meta"
        return options

    def _select_group_lrs(self, lr: float, critic_lr: float | None) -> list[float]:
        if self._has_shared_rate and critic_lr is not None:
            raise UsageError("critic_lr was None when training started. To change it during a run, start with a value.")
        return [critic_lr if is_critic and critic_lr is not None else lr for is_critic in self._groups]

    def _convert_lr(self, lr: float) -> Tensor | float:
        """Return `lr` as a tensor if the step may become part of a graph, where a float would be a constant."""
        if self.is_capturable or (self.is_elementwise and self.ranks.device.type == "cpu"):
            return torch.tensor(lr, device=self.ranks.device)
        return lr

    def _create_optimizer(self) -> optim.Optimizer:
        tensor_count = 1 if self.is_elementwise else len(next(iter(self._groups.values())))
        first_tensors, critic_tensors = self._stepped_tensors[:tensor_count], self._stepped_tensors[tensor_count:]
        try:
            optimizer = self.factory(first_tensors, lr=self._convert_lr(self._group_lrs[0]), **self._device_options)
        except ValueError as error:
            raise UsageError(f"algo.optimizer: {error}") from None
        if critic_tensors:
            optimizer.add_param_group({"params": critic_tensors, "lr": self._convert_lr(self._group_lrs[1])})
        for group, lr in self._pair_groups_with_lrs(optimizer):
            group[REQUESTED_LR] = lr
        optimizer.register_load_state_dict_pre_hook(self._adapt_state_dict)
        return optimizer

    def _pair_groups_with_lrs(self, optimizer: optim.Optimizer) -> list[tuple[dict[str, Any], float]]:
        """A user's factory may divide the first group into several."""
        *groups, last_group = optimizer.param_groups
        return [*((group, self._group_lrs[0]) for group in groups), (last_group, self._group_lrs[-1])]

    def _adapt_state_dict(self, optimizer: optim.Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Apply this run's device options and rates. If the requested rate is the same, keep a scheduler's rate."""
        saved_groups = state_dict["param_groups"]
        if len(saved_groups) != len(optimizer.param_groups):
            raise UsageError(
                f"The checkpoint's optimizer has {len(saved_groups)} parameter group(s), and this one has "
                f"{len(optimizer.param_groups)}. Set algo.critic_lr only if the saved run did."
            )
        groups = []
        for saved_group, (_, requested_lr) in zip(saved_groups, self._pair_groups_with_lrs(optimizer), strict=True):
            lr = float(saved_group["lr"]) if saved_group.get(REQUESTED_LR) == requested_lr else requested_lr
            groups.append(saved_group | self._device_options | {"lr": self._convert_lr(lr), REQUESTED_LR: requested_lr})
        return state_dict | {"param_groups": groups}

    def _split_stepped_views(self, vector: Tensor) -> list[Tensor]:
        """Return the views of `vector` that the torch optimizer treats as its parameters."""
        if self.is_elementwise:
            return [vector] if len(self._group_sizes) == 1 else list(vector.split(self._group_sizes))
        if self.name == "Muon":  # it accepts matrices only
            pairs = zip(self.flat.split_vector(vector), self.flat.parameters, strict=True)
            return [segment.view(len(parameter) if parameter.ndim > 1 else 1, -1) for segment, parameter in pairs]
        return self.flat.unflatten_vector(vector)

    def set_lr(self, lr: float, critic_lr: float | None = None, is_adaptive: bool = False) -> None:
        """Write the rates if the arguments differ from the last ones, which a checkpoint stores too.

        Otherwise the rates stay where a torch scheduler or, with `is_adaptive`, `adapt_lr` has moved them.
        """
        group_lrs = self._select_group_lrs(lr, critic_lr)
        was_adaptive = self.optimizer.param_groups[0].get(_IS_LR_ADAPTIVE, False)
        if group_lrs == self._group_lrs and is_adaptive == was_adaptive:
            return
        self._group_lrs = group_lrs
        for group, group_lr in self._pair_groups_with_lrs(self.optimizer):
            group[REQUESTED_LR], group[_IS_LR_ADAPTIVE] = group_lr, is_adaptive
            _write_group_lr(group, group_lr)

    def adapt_lr(self, compute_lr: Callable[[Tensor], Tensor]) -> None:
        """Apply `compute_lr` to the first group's rate, and scale the rates of the other groups by the same factor.

        If the step can be part of a graph, so can this: the rates are then tensors, which change in place.
        """
        first_group, *other_groups = self.optimizer.param_groups
        old_lr = torch.as_tensor(first_group["lr"], device=self.ranks.device)
        new_lr = compute_lr(old_lr)
        for group in other_groups:
            _write_group_lr(group, group["lr"] * torch.where(old_lr > 0, new_lr / old_lr, 1.0))
        _write_group_lr(first_group, new_lr)

    def compute_gradient(self, loss: Tensor) -> Tensor:
        """Return the flat gradient of this optimizer's parameters. It is zero for unused and frozen ones."""
        parameters = self.flat.parameters
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        trainable_gradients = iter(torch.autograd.grad(loss, trainable, allow_unused=True) if trainable else ())
        gradients = []
        for parameter in parameters:
            gradient = next(trainable_gradients) if parameter.requires_grad else None
            gradients.append(torch.zeros_like(parameter) if gradient is None else gradient)
        return self.flat.flatten_tensors(gradients)

    def step(self, gradient: Tensor) -> Tensor:
        """Average `gradient` over ranks, clip it and step. Return its norm before clipping."""
        gradient = self.ranks.reduce_mean(gradient)
        norm = torch.linalg.vector_norm(gradient)
        if self.max_grad_norm:
            gradient = gradient * (self.max_grad_norm / (norm + 1e-6)).clamp(max=1.0)
        # Momentum and weight decay would change a frozen parameter, although its gradient is zero.
        frozen = [(parameter, parameter.clone()) for parameter in self.flat.parameters if not parameter.requires_grad]
        relocated = self.flat.find_relocated_parameters()
        for parameter, view in relocated:
            view.copy_(parameter.detach())
        self._step_torch_optimizer(gradient)
        for parameter, value in relocated + frozen:
            parameter.detach().copy_(value)
        return norm

    def _step_torch_optimizer(self, gradient: Tensor) -> None:
        for tensor, segment in zip(self._stepped_tensors, self._split_stepped_views(gradient), strict=True):
            tensor.grad = segment
        try:
            if torch.compiler.is_compiling():
                trace_step(self.optimizer)
            else:
                self.optimizer.step()
        finally:
            for tensor in self._stepped_tensors:
                tensor.grad = None
