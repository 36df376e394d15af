"""Tracing a function into one graph. This module uses private API, and is imported only on tested PyTorch versions.

Whole graphs make ppo_cartpole 2.1 times and ppo_cheetah 2.6 times as fast as eager execution.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, override

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fulmen.compilation import inductor
from fulmen.compilation.activations import get_activation_decompositions
from fulmen.compilation.loops import get_loop_decompositions
from fulmen.compilation.products import get_product_decompositions
from fulmen.runtime.overrides import override_attribute

_PYTHON_CONVERSIONS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__"}


def compile_without_guards(
    function: Callable[..., list[Tensor]], examples: Sequence[Tensor]
) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """Compile the tensor operations of `function`, gradients and optimizer steps included, without running them.

    The result takes a list of tensors with the layouts of `examples`, and does not check them. Python values are
    constants in it. Parameters and other tensors that `function` refers to are read and written in place.
    """
    decompositions = get_product_decompositions() | get_activation_decompositions() | get_loop_decompositions()
    module, storages = trace_function(function, examples, decompositions)
    compiled = inductor.compile_graph_module(module, [*examples, *storages])
    return lambda tensors: compiled(tensors + storages)


def trace_function(
    function: Callable[..., list[Tensor]], examples: Sequence[Tensor], decompositions: dict[Any, Any]
) -> tuple[fx.GraphModule, list[Tensor]]:
    """Return the graph, and the tensors that it takes after `examples`: the storages that `function` refers to."""

    def call_and_copy_outputs(*tensors: Tensor) -> list[Tensor]:
        with _UndoWritesMode(), _RejectReadsMode(), _enter_compile_session():
            return [output.detach().clone() for output in function(*tensors)]

    trace = make_fx(call_and_copy_outputs, decompositions, tracing_mode="fake", _allow_non_fake_inputs=True)
    return _lift_storages(trace(*examples))


def _enter_compile_session() -> contextlib.AbstractContextManager[Any]:
    """Make `torch.compiler.is_compiling()` return True, so that `torch.optim` converts no tensor to a number."""
    if hasattr(torch.compiler, "_is_compiling_flag"):  # later releases keep the flag per thread
        return override_attribute(torch.compiler, "_is_compiling_flag", True)
    return torch.compiler._compile_session_context()


class _RejectReadsMode(TorchFunctionMode):
    """Prevents a fault: a Python value that is read from a parameter or a buffer would become a constant."""

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _PYTHON_CONVERSIONS:
            raise RuntimeError(f"`Tensor.{name}` converts a tensor to a Python value, which cannot be traced")
        return func(*args, **(kwargs or {}))


class _UndoWritesMode(TorchDispatchMode):
    """Prevents a fault: tracing executes an operation such as `step += 1` if none of its operands is fake."""

    def __init__(self) -> None:
        super().__init__()
        self._backups: list[tuple[Tensor, Tensor]] = []

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.is_mutable and isinstance(args[0], Tensor) and not is_fake(args[0]):
            with _disable_current_modes():
                self._backups.append((args[0].detach(), args[0].detach().clone()))
        return func(*args, **(kwargs or {}))

    @override
    def __exit__(self, *exception_info: Any) -> None:
        super().__exit__(*exception_info)
        with _disable_current_modes():
            for tensor, original in reversed(self._backups):
                tensor.copy_(original)


def _lift_storages(traced: fx.GraphModule) -> tuple[fx.GraphModule, list[Tensor]]:
    """Tracing treats weights and optimizer state as constants. Make each of their storages an input instead."""
    graph = traced.graph
    first_operation = next(node for node in graph.nodes if node.op != "placeholder")
    inputs: dict[int, tuple[fx.Node, Tensor]] = {}
    constants = [node for node in graph.nodes if node.op == "get_attr"]
    for node in constants:
        tensor = getattr(traced, str(node.target)).detach()
        storage = tensor.untyped_storage()
        if storage._cdata not in inputs:
            with graph.inserting_before(first_operation):
                placeholder = graph.placeholder(f"storage_{len(inputs)}")
            inputs[storage._cdata] = placeholder, _view_storage(tensor)
        placeholder, base = inputs[storage._cdata]
        with graph.inserting_before(node):
            if tensor.is_contiguous() and tensor.shape == base.shape:
                view = placeholder
            elif tensor.is_contiguous() and tensor.numel() == base.numel():
                view = graph.call_function(torch.ops.aten.view.default, (placeholder, list(tensor.shape)))
            else:
                layout = (list(tensor.shape), list(tensor.stride()), tensor.storage_offset())
                view = graph.call_function(torch.ops.aten.as_strided.default, (placeholder, *layout))
        node.replace_all_uses_with(view)
    for node in constants:
        graph.erase_node(node)
    for node in graph.nodes:
        node.meta.clear()
    return fx.GraphModule(torch.nn.Module(), graph), [base for _, base in inputs.values()]


def _view_storage(tensor: Tensor) -> Tensor:
    """Return all of `tensor`'s storage, if possible in its shape. To write one row of a view, Inductor copies all."""
    flat = tensor.new_empty(0).set_(tensor.untyped_storage())
    return flat.view(tensor.shape) if tensor.is_contiguous() and tensor.numel() == flat.numel() else flat
