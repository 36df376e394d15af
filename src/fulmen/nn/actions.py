"""Converting a policy's actions to the env's.

A policy's action is one float32 row: the indices of all discrete elements, then all Box elements. Box
elements with both bounds are in units in which those bounds are -1 and 1.
"""

from typing import cast, override

import numpy as np
import torch
from torch import Tensor, nn

from fulmen.compilation.traceable import traceable
from fulmen.functional.dtypes import get_torch_dtype
from fulmen.spaces import LeafSpec, Spaces
from fulmen.spaces.actions import compute_box_scale, get_box_bounds


@traceable
class ActionDecoder(nn.Module):
    """Converts a policy's actions to members of the env's action space, as one tensor per part."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        parts = sorted(spaces.action_parts, key=lambda part: part.is_box)
        self.names = tuple(part.name for part in parts)
        self.sizes = tuple(part.size for part in parts)
        self.parts = nn.ModuleList(_BoxDecoder(part) if part.is_box else _IndexDecoder(part) for part in parts)

    @property
    def device(self) -> torch.device:
        first_part, *_ = self.parts
        return cast(Tensor, first_part.low).device

    @override
    def forward(self, action: Tensor) -> dict[str, Tensor]:
        columns = action.split(self.sizes, dim=1) if len(self.sizes) > 1 else (action,)
        return {name: decode(values) for name, decode, values in zip(self.names, self.parts, columns, strict=True)}


@traceable
class _IndexDecoder(nn.Module):
    low: Tensor

    def __init__(self, part: LeafSpec) -> None:
        super().__init__()
        self.shape, self.has_offset = part.shape, bool(part.low.any())
        self.register_buffer("low", torch.from_numpy(part.low), persistent=False)

    @override
    def forward(self, indices: Tensor) -> Tensor:
        values = indices.long() + self.low if self.has_offset else indices.long()
        return values.reshape(-1, *self.shape)


@traceable
class _BoxDecoder(nn.Module):
    low: Tensor
    high: Tensor
    center: Tensor
    radius: Tensor

    def __init__(self, part: LeafSpec) -> None:
        super().__init__()
        self.shape, self.is_integer = part.shape, np.dtype(part.space.dtype).kind != "f"
        self.dtype = get_torch_dtype(part.dtype)
        low, high = get_box_bounds(part)
        center, radius = compute_box_scale(part)
        compute_dtype = torch.float32 if part.dtype in (np.float16, np.float32) else torch.float64
        for name, values in {"low": low, "high": high, "center": center, "radius": radius}.items():
            self.register_buffer(name, torch.from_numpy(values).to(compute_dtype), persistent=False)

    @override
    def forward(self, action: Tensor) -> Tensor:
        # The collector reports a NaN only after the env's step, so the env must still get a valid action.
        values = torch.addcmul(self.center, self.radius, action.nan_to_num(0.0, 1.0, -1.0))
        if self.is_integer:
            values = values.round()
        values = values.clamp_(self.low, self.high).to(self.dtype)
        return values if len(self.shape) == 1 else values.reshape(-1, *self.shape)
