"""Running means and variances, held in the policy's buffers so that checkpoints and Ray actors get them too."""

from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

from fulmen.compilation.traceable import traceable
from fulmen.functional.moments import Moments
from fulmen.nn.images import get_image_layout, has_pixel_range
from fulmen.nn.model import Model
from fulmen.spaces import LeafSpec, Spaces

type Obs = dict[str, Tensor]
"""A batch of observations: one tensor per part, by name."""

MAX_STANDARD_SCORE = 10.0


@traceable
class RunningMoments(nn.Module):
    """The count, means and variances of `size` elements, in one buffer. Checkpoints store it under `packed`."""

    packed: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("packed", torch.from_numpy(Moments.create_empty(size).convert_to_array()))

    @property
    def moments(self) -> Moments:
        return Moments.from_array(self.packed.cpu().numpy())

    def merge_moments(self, moments: Moments) -> None:
        self.packed.copy_(torch.from_numpy(self.moments.merge(moments).convert_to_array()))


@traceable
class Standardizer(nn.Module):
    """Shifts and scales one part. If float32 would lose digits of its dtype, the shift is in float64."""

    shift: Tensor
    scale: Tensor

    def __init__(self, part: LeafSpec) -> None:
        super().__init__()
        shift_dtype = torch.float64 if part.needs_float64 else torch.float32
        self.register_buffer("shift", torch.zeros(part.shape, dtype=shift_dtype))
        self.register_buffer("scale", torch.ones(part.shape))

    @override
    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.shift).float() * self.scale).clamp(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)


@traceable
class ObsNormalizer(RunningMoments):
    """Standardises the Box parts, except booleans and images with a pixel range. It changes only in `merge_moments`.

    An element with no variance gets a scale of 0: the networks have learned nothing about it, so a later change in it
    must not reach them. Elements marked in `frozen` keep their shift and scale. An image has one of each per channel.
    """

    frozen: Tensor
    variance_epsilon: Tensor

    def __init__(self, spaces: Spaces, model: Model) -> None:
        boxes = [part for part in spaces.input_parts if part.is_box and part.dtype != bool]
        parts = [part for part in boxes if not (model.is_image(part, spaces) and has_pixel_range(part))]
        size = sum(part.size for part in parts)
        super().__init__(size)
        self.names, self.sizes = tuple(part.name for part in parts), tuple(part.size for part in parts)
        self.parts = nn.ModuleList(Standardizer(part) for part in parts)
        self._image_layouts = [
            get_image_layout(part.shape, spaces.frame_stack) if model.is_image(part, spaces) else None for part in parts
        ]
        self.register_buffer("frozen", torch.zeros(size, dtype=torch.bool))
        self.register_buffer("variance_epsilon", torch.zeros((), dtype=torch.float64))
        self.register_load_state_dict_pre_hook(_add_format_1_defaults)

    @override
    def forward(self, obs: Obs) -> Obs:
        """`obs` may lack parts, as it does when only the actor runs."""
        return obs | {name: part(obs[name]) for name, part in zip(self.names, self.parts, strict=True) if name in obs}

    @override
    def merge_moments(self, moments: Moments) -> None:
        super().merge_moments(moments)
        self.update_transform()

    def update_transform(self, use_moments: bool = True) -> None:
        """Derive each part's shift and scale from the moments. Without moments, the scale is 0."""
        moments, frozen, start = self.moments, self.frozen.cpu().numpy(), 0
        has_scale = use_moments and moments.sample_count > 0
        for part, size, layout in zip(self.parts, self.sizes, self._image_layouts, strict=True):
            assert isinstance(part, Standardizer)
            span = slice(start, start + size)
            start += size
            mean, variance = moments.mean[span], moments.variance[span]
            if layout:
                mean, variance = _pool_per_channel(mean, variance, *layout)
            std = np.sqrt(variance + float(self.variance_epsilon))
            scale = np.divide(1, std, out=np.zeros_like(std), where=(variance > 0) & has_scale)
            for buffer, values in ((part.shift, mean), (part.scale, scale.clip(max=np.finfo(np.float32).max))):
                updated = np.where(frozen[span], buffer.cpu().numpy().reshape(-1), values)
                buffer.copy_(torch.from_numpy(updated).view_as(buffer))

    def freeze_transform(self, include_constants: bool) -> None:
        """Fix the shift and scale that loaded weights were trained with, and reset the moments.

        Without `include_constants`, an element that was constant in that run is standardised once it varies.
        """
        if self.moments.sample_count:  # otherwise the weights were trained on the initial, identity transform
            self.update_transform()
        has_scale = [torch.as_tensor(part.scale).flatten() != 0 for part in self.parts]
        self.frozen.copy_(torch.cat([self.frozen[:0], *has_scale]) | include_constants)
        self.packed.copy_(torch.from_numpy(Moments.create_empty(len(self.frozen)).convert_to_array()))


def _pool_per_channel(
    mean: np.ndarray, variance: np.ndarray, shape: tuple[int, ...], channels_last: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Give each pixel the moments of its whole channel, since a convolution treats all positions alike."""
    axes = (0, 1, 2) if channels_last else (0, 2, 3)
    min_mean = mean.reshape(shape).min(axes, keepdims=True)
    excess = mean.reshape(shape) - min_mean  # exactly 0 in a constant channel
    pooled_mean = min_mean + excess.mean(axes, keepdims=True)
    pooled_variance = variance.reshape(shape).mean(axes, keepdims=True) + excess.var(axes, keepdims=True)
    return np.broadcast_to(pooled_mean, shape).ravel(), np.broadcast_to(pooled_variance, shape).ravel()


def _add_format_1_defaults(normalizer: ObsNormalizer, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Format 1 added 1e-8 to the variance, and its weights depend on that."""
    state_dict.setdefault(f"{prefix}variance_epsilon", torch.tensor(1e-8, dtype=torch.float64))
    state_dict.setdefault(f"{prefix}frozen", torch.zeros_like(normalizer.frozen))
