"""Parameters as views of one vector, so that clipping, averaging and stepping are one operation each."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fulmen.errors import UsageError

# In elements. The rounding of a matrix product depends on alignment, and a loaded policy must act as the trained one.
_ALIGNMENT = 16


class FlatParameters:
    """Moves `parameters` into `vector`. Each keeps its memory format, such as channels-last."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self.parameters = list(parameters)
        if dtypes := {parameter.dtype for parameter in self.parameters} - {torch.float32}:
            raise UsageError(f"Every trained parameter must be float32, not {dtypes.pop()}.")
        self.padded_sizes = [parameter.numel() + _count_padding(parameter) for parameter in self.parameters]
        self._dimension_orders = [_get_dimension_order(parameter) for parameter in self.parameters]
        self._layouts = [(parameter.shape, torch.empty_like(parameter).stride()) for parameter in self.parameters]
        self._paddings = [parameter.new_zeros(_count_padding(parameter)) for parameter in self.parameters]
        self.vector = self.flatten_tensors(parameter.detach() for parameter in self.parameters)
        self._views = self.unflatten_vector(self.vector)
        for parameter, view in zip(self.parameters, self._views, strict=True):
            parameter.data = view

    def flatten_tensors(self, tensors: Iterable[Tensor]) -> Tensor:
        """Concatenate one tensor per parameter into a vector with the layout of `vector`."""
        segments = []
        for tensor, order, padding in zip(tensors, self._dimension_orders, self._paddings, strict=True):
            segments.append((tensor.permute(order) if order else tensor).flatten())
            if padding.numel():
                segments.append(padding)
        return torch.cat(segments)

    def split_vector(self, vector: Tensor) -> list[Tensor]:
        """Return each parameter's segment of `vector`, without padding."""
        segments = vector.split(self.padded_sizes)
        return [segment[: parameter.numel()] for segment, parameter in zip(segments, self.parameters, strict=True)]

    def unflatten_vector(self, vector: Tensor) -> list[Tensor]:
        """The inverse of `flatten_tensors`, as views of `vector`."""
        pairs = zip(self.split_vector(vector), self._layouts, strict=True)
        return [segment.as_strided(shape, strides) for segment, (shape, strides) in pairs]

    def find_relocated_parameters(self) -> list[tuple[nn.Parameter, Tensor]]:
        """Return each parameter whose storage is no longer `vector`, with its view of `vector`.

        A parameter is relocated when another `FlatParameters` includes it, or when its `data` is assigned.
        """
        pairs = zip(self.parameters, self._views, strict=True)
        return [(parameter, view) for parameter, view in pairs if parameter.data_ptr() != view.data_ptr()]


def _count_padding(parameter: Tensor) -> int:
    return -parameter.numel() % _ALIGNMENT


def _get_dimension_order(parameter: Tensor) -> list[int] | None:
    """Return the dimensions by descending stride, or None if that is their usual order."""
    order = sorted(range(parameter.ndim), key=parameter.stride, reverse=True)
    return None if order == sorted(order) else order
