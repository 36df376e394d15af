"""Recording a function's in-place writes, so that it can be run as a test and then undone."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, override

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_UNDECLARED_WRITES = ("running_mean", "running_var")  # batch norm's schemas do not mark these as mutable
_COPY_OPERATORS = (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default)


class Write(NamedTuple):
    tensor: Tensor
    previous_value: Tensor


class WriteLog(TorchDispatchMode):
    """While it is active, each tensor that existed before is copied ahead of the first write to it.

    An operation raises a `RuntimeError` if a CUDA graph on `device` would capture it without an error, but not repeat
    its effect.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.storages: dict[int, torch.UntypedStorage] = {}
        """By address, those that existed before and that an operation has used."""
        self._writes: dict[Hashable, Write] = {}
        self._created_addresses: set[int] = set()

    @property
    def writes(self) -> list[Write]:
        return list(self._writes.values())

    def has_written(self, tensor: Tensor) -> bool:
        """Whether any part of the storage of `tensor` was written."""
        return any(_get_address(write.tensor) == _get_address(tensor) for write in self.writes)

    @torch.no_grad()
    def undo_writes(self) -> None:
        for tensor, previous_value in reversed(self.writes):  # written views may overlap
            tensor.copy_(previous_value)

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        parameters = func._schema.arguments
        values = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        if values.get("generator") is not None:
            raise RuntimeError(f"{func} has a `generator` argument, and only the default generator can be captured")
        for parameter in parameters:
            is_written = parameter.name in _UNDECLARED_WRITES or (
                parameter.alias_info and parameter.alias_info.is_write
            )
            for tensor in _iterate_tensors(values.get(parameter.name)):
                if _get_address(tensor) not in self._created_addresses:
                    self.storages[_get_address(tensor)] = tensor.untyped_storage()
                    if is_written and torch.Tag.inplace_view not in func.tags:
                        self._record_write(func, tensor)
        result = func(*args, **kwargs)
        results = list(_iterate_tensors(result))
        self._created_addresses |= set(map(_get_address, results)) - self.storages.keys()
        self._check_host_use(func, [*_iterate_tensors(args), *results])
        return result

    def _record_write(self, operator: Any, tensor: Tensor) -> None:
        if tensor.device != self.device and not (operator in _COPY_OPERATORS and tensor.is_pinned()):
            raise RuntimeError(f"{operator} writes to a tensor on {tensor.device} instead of {self.device}")
        key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if key not in self._writes:
            self._writes[key] = Write(tensor.detach(), tensor.detach().clone())

    def _check_host_use(self, operator: Any, tensors: list[Tensor]) -> None:
        host_tensors = [tensor for tensor in tensors if tensor.device != self.device]
        has_device_tensor = len(host_tensors) < len(tensors)
        if host_tensors and not has_device_tensor and torch.Tag.nondeterministic_seeded in operator.tags:
            raise RuntimeError(f"{operator} draws random numbers on {host_tensors[0].device} instead of {self.device}")
        if has_device_tensor and operator in _COPY_OPERATORS and not all(map(Tensor.is_pinned, host_tensors)):
            raise RuntimeError(f"{operator} copies between {self.device} and host memory that is not pinned")


def _get_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _iterate_tensors(value: object) -> Iterator[Tensor]:
    """Yield the non-empty tensors of an operator's arguments or results."""
    if isinstance(value, Tensor) and value.numel():
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _iterate_tensors(item)
