"""A function of tensors that runs as one graph."""

import abc
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, override

import torch
from torch import Tensor

from fulmen.optim.traced_step import UninitializedStateError

type FlatFunction = Callable[..., list[Tensor]]
type CompiledFunction = Callable[[list[Tensor]], Sequence[Tensor]]
type Signature = tuple[Hashable, ...]
type _Unflatten = Callable[[Iterator[Tensor]], Any]


class _Variant(NamedTuple):
    run: CompiledFunction
    unflatten_result: _Unflatten


class Graph(abc.ABC):
    """Wraps `function`, whose arguments and results may nest tensors in tuples, lists, dicts and dataclasses.

    One variant is compiled for each signature: the layouts of the tensors and the values of all other arguments.
    If compilation fails, `on_failure` receives the exception, and `function` runs eagerly from then on.
    """

    def __init__(self, function: Callable[..., Any], on_failure: Callable[[Exception], None]) -> None:
        self.function, self.on_failure = function, on_failure
        self.variants: dict[Signature, _Variant] = {}
        self.enabled = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.enabled:
            return self.function(*args, **kwargs)
        tensors: list[Tensor] = []
        signature: list[Hashable] = []
        _flatten_values((*args, kwargs) if kwargs else args, tensors, signature)
        variant = self.variants.get(tuple(signature))
        if variant is None:
            return self._call_new_signature(tuple(signature), args, kwargs)
        return variant.unflatten_result(iter(variant.run(tensors)))

    @abc.abstractmethod
    def _compile_function(self, function: FlatFunction, examples: list[Tensor]) -> CompiledFunction:
        """Compile `function` without changing any tensor. `examples` come from `_create_example`."""

    def _call_new_signature(self, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            self.variants[signature] = self._compile_variant(args, kwargs)
        except UninitializedStateError:
            failure = None
        except Exception as error:
            failure = error
        else:
            return self(*args, **kwargs)
        result = self.function(*args, **kwargs)  # an error in the function itself is raised here, unchained
        if failure is not None:
            self.enabled = False
            self.on_failure(failure)
        return result

    def _compile_variant(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Variant:
        unflatten_arguments = _make_unflattener((args, kwargs))
        result_unflatteners = []

        def call_with_flat_tensors(*inputs: Tensor) -> list[Tensor]:
            new_args, new_kwargs = unflatten_arguments(iter(inputs))
            result = self.function(*new_args, **new_kwargs)
            result_unflatteners.append(_make_unflattener(result))
            return _list_tensors(result)

        is_grad_enabled = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
            # Tracing identifies inputs by their storage, and one tensor may be passed twice.
            tensors = _list_tensors((args, kwargs))
            examples = [self._create_example(tensor) for tensor in tensors]
            return _Variant(self._compile_function(call_with_flat_tensors, examples), result_unflatteners[0])

    def _create_example(self, tensor: Tensor) -> Tensor:
        return tensor.new_empty_strided(tensor.shape, tensor.stride())


class TracedGraph(Graph):
    """Traces the function, and compiles it to C++ for the CPU."""

    @override
    def _compile_function(self, function: FlatFunction, examples: list[Tensor]) -> CompiledFunction:
        from fulmen.compilation import tracing  # it imports PyTorch's private compiler API

        return tracing.compile_without_guards(function, examples)


# These run at every call of a graph, where torch's pytrees would take several times as long.


def _flatten_values(values: Any, tensors: list[Tensor], signature: list[Hashable]) -> None:
    """Append the tensors among `values` to `tensors`, and all that a graph treats as constant to `signature`."""
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            signature += (value.shape, value.stride(), value.dtype)
        elif value is None:
            signature.append(None)
        elif isinstance(value, (tuple, list)):
            _flatten_values(value, tensors, signature)
        elif isinstance(value, dict):
            signature += value
            _flatten_values(value.values(), tensors, signature)
        elif _is_dataclass_instance(value):
            _flatten_values(_get_fields(value).values(), tensors, signature)
        else:
            signature.append(value)


def _list_tensors(value: object) -> list[Tensor]:
    tensors: list[Tensor] = []
    _flatten_values([value], tensors, [])
    return tensors


def _make_unflattener(template: Any) -> _Unflatten:
    """Return a function that rebuilds `template` with tensors from an iterator."""
    if not _list_tensors(template):
        return lambda _: template
    if isinstance(template, Tensor):
        return next
    if isinstance(template, dict):
        children_by_key = {key: _make_unflattener(child) for key, child in template.items()}
        return lambda tensors: {key: unflatten(tensors) for key, unflatten in children_by_key.items()}
    if _is_dataclass_instance(template):
        unflatten_fields, record_class = _make_unflattener(_get_fields(template)), type(template)
        return lambda tensors: record_class(**unflatten_fields(tensors))
    children = [_make_unflattener(child) for child in template]
    make_sequence = getattr(type(template), "_make", type(template))
    return lambda tensors: make_sequence([unflatten(tensors) for unflatten in children])


def _is_dataclass_instance(value: object) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def _get_fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record) if field.init}
