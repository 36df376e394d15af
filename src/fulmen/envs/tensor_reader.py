"""Checking the shapes, dtypes and devices of the tensors that a batched env returns. No value is read."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fulmen.errors import UsageError
from fulmen.functional.dtypes import get_torch_dtype
from fulmen.spaces import MASK, LeafSpec, Spaces
from fulmen.spaces.parts import describe_space

type Tensors = dict[str, Tensor]
"""Observations or actions: one tensor per part, by name, with a leading env axis."""


def select_rows(is_selected: Tensor, selected: Tensor, others: Tensor) -> Tensor:
    """Return the rows of `selected` where the flags `is_selected` [envs] are true, and those of `others` elsewhere."""
    return torch.where(is_selected.view(-1, *[1] * (selected.ndim - 1)), selected, others)


class TensorReader:
    """Returns tensors as `Steps` stores them, but not yet frame-stacked. They may share the env's memory."""

    def __init__(self, env_name: str, spaces: Spaces, num_envs: int, device: torch.device) -> None:
        self.env_name, self.spaces, self.num_envs, self.device = env_name, spaces, num_envs, device
        self._dtypes = {part.name: get_torch_dtype(part.dtype) for part in spaces.stored_parts}

    def read_observation(self, obs: Any, info_mask: Any = None) -> Tensors:
        """`obs` is nested as the observation space is. `info_mask` is the action mask, if `spaces.mask_in_info`."""
        parts = {part.name: self._read_part(part, obs) for part in self.spaces.observed_parts}
        if masks := self.spaces.masks:
            mask = obs.get(MASK) if self.spaces.mask_in_obs else info_mask
            parts[MASK] = self.read_tensor(mask, MASK, (masks.size,)).bool()
        return parts

    def _read_part(self, part: LeafSpec, obs: Any) -> Tensor:
        try:
            for key in part.path:
                obs = obs[key] if isinstance(obs, Mapping | tuple | list) else None
        except (KeyError, IndexError):
            raise UsageError(
                f"The observation of {self.env_name} lacks {part.name!r}, which its space declares."
            ) from None
        frame_shape = part.shape[1:] if self.spaces.frame_stack > 1 else part.shape
        values, dtype = self.read_tensor(obs, f"observation {part.name!r}", frame_shape), self._dtypes[part.name]
        if values.is_floating_point() and not (dtype.is_floating_point or part.is_binary):
            raise UsageError(
                f"The observation {part.name!r} of {self.env_name} has the dtype {values.dtype}, but its space is "
                f"{describe_space(part.space)}."
            )
        return values.to(dtype)

    def read_numbers(self, values: Any, description: str) -> Tensor:
        """Return float32 [envs], such as the rewards. A Python number applies to all envs."""
        if isinstance(values, int | float):
            return torch.full((self.num_envs,), float(values), device=self.device)
        return self.read_tensor(values, description).float()

    def read_flags(self, flags: Any, description: str) -> Tensor:
        """Return booleans [envs], such as `terminated`. A Python bool applies to all envs."""
        if isinstance(flags, bool):
            return torch.full((self.num_envs,), flags, device=self.device)
        tensor = self.read_tensor(flags, description)
        if tensor.is_floating_point():
            raise UsageError(f"The {description} of {self.env_name} has the dtype {tensor.dtype}, and not torch.bool.")
        return tensor.bool()

    def read_tensor(self, value: Any, description: str, row_shape: tuple[int, ...] = ()) -> Tensor:
        """Return `value` as [envs, *row_shape]. Rows may have more or fewer axes of length 1."""
        subject, shape = f"The {description} of {self.env_name}", (self.num_envs, *row_shape)
        if not isinstance(value, Tensor):
            raise UsageError(f"{subject} is a {type(value).__name__}, and a tensor {list(shape)} is expected.")
        if value.device != self.device:
            raise UsageError(f"{subject} is on the device {value.device}, but the env is on {self.device}.")
        if value.shape == shape:
            return value
        if value.shape[:1] != shape[:1] or _drop_unit_axes(value.shape[1:]) != _drop_unit_axes(row_shape):
            raise UsageError(
                f"{subject} has the shape {list(value.shape)}, and {list(shape)} is expected: one row for each of "
                f"{self.num_envs} envs."
            )
        return value.reshape(shape)


def _drop_unit_axes(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
