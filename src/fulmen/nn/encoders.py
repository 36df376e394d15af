"""Encoders, which map each observation of a batch to one feature vector."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, override

import numpy as np
import torch
from torch import Tensor, nn

from fulmen.compilation.traceable import traceable
from fulmen.errors import UsageError
from fulmen.nn.evaluation_mode import call_in_evaluation_mode
from fulmen.nn.images import get_image_layout, has_pixel_range
from fulmen.nn.layers import initialize_orthogonal
from fulmen.nn.model import Model
from fulmen.nn.normalizer import Obs
from fulmen.nn.policy import Policy
from fulmen.spaces import LeafSpec, Spaces, nest_values

_MAX_ONE_HOT_SIZE = 4096
_EMBEDDING_SIZE = 32
_MIN_LARGE_IMAGE_SIDE = 36  # the smallest input of the CNN of Mnih et al. 2015
_MAX_FEATURE_MAP_AREA = 100
_SMALL_IMAGE_FEATURES = 128
_LARGE_IMAGE_FEATURES = 512


@traceable
class Encoder(nn.Module):
    """A module whose output is [batch, size]."""

    size: int


def make_encoder(spaces: Spaces, model: Model) -> Encoder:
    """Return a module from normalised `Obs` to features [batch, encoder.size]: `model.encoder`, or the built-in one."""
    return UserEncoder(spaces, model.encoder) if model.encoder else PartsEncoder(spaces, model)


def estimate_feature_count(spaces: Spaces, model: Model) -> int:
    """Return a lower bound on the output size of the actor's and the critic's encoder, without building them."""

    def count_features(part: LeafSpec) -> int:
        if model.is_image(part, spaces):
            return _SMALL_IMAGE_FEATURES
        return part.size if part.is_box or part.is_binary else _count_category_features(part)

    sides = (model.select_actor_spaces(spaces), model.select_critic_spaces(spaces))
    return 1 if model.encoder else min(sum(map(count_features, side.input_parts)) for side in sides)


def describe_encoders(policy: Policy) -> str:
    """Return the kind of encoder of each observation part that the actor reads, for the start-up summary."""
    encoder = next((module for module in policy.modules() if isinstance(module, PartsEncoder | UserEncoder)), None)
    standardized = policy.normalizer.names if policy.normalizer else ()
    descriptions = []
    for index, part in enumerate(policy.actor_spaces.input_parts):
        kind = str(encoder.parts[index].kind) if isinstance(encoder, PartsEncoder) else "model.encoder"
        descriptions.append(f"{part.name}: {kind}{' (standardised)' if part.name in standardized else ''}")
    if not (policy.model.actor_keys or policy.model.critic_keys):
        return ", ".join(descriptions)
    critic_names = [part.name for part in policy.model.select_critic_spaces(policy.spaces).input_parts]
    return f"{', '.join(descriptions)}; the critic reads {', '.join(critic_names)}"


@traceable
class PartsEncoder(Encoder):
    """Encodes each observation part by its type, and concatenates the features."""

    def __init__(self, spaces: Spaces, model: Model) -> None:
        super().__init__()
        self.names = tuple(part.name for part in spaces.input_parts)
        encoders = [_make_part_encoder(part, spaces, model) for part in spaces.input_parts]
        self.parts = nn.ModuleList(encoders)
        self.size = sum(encoder.size for encoder in encoders)

    @override
    def forward(self, obs: Obs) -> Tensor:
        features = [encode(obs[name]) for name, encode in zip(self.names, self.parts, strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, dim=1)


def _make_part_encoder(part: LeafSpec, spaces: Spaces, model: Model) -> Encoder:
    if model.is_image(part, spaces):
        return ImageEncoder(part, spaces.frame_stack, model.normalize_obs, model.layer_norm)
    if part.is_box or part.is_binary:
        return FlatEncoder(part, model.normalize_obs)
    return CategoryEncoder(part)


@traceable
class FlatEncoder(Encoder):
    kind = "flattened"

    def __init__(self, part: LeafSpec, normalized: bool) -> None:
        super().__init__()
        self.size, self.normalized = part.size, normalized
        self.is_bytes = part.is_box and part.dtype == np.uint8 and part.high.max() == 255

    @override
    def forward(self, values: Tensor) -> Tensor:
        flat = (values if values.ndim == 2 else values.reshape(-1, self.size)).float()
        return flat / 255 if self.is_bytes and not self.normalized else flat


def _count_category_features(part: LeafSpec) -> int:
    if part.choice_counts.max() > _MAX_ONE_HOT_SIZE:
        return part.size * _EMBEDDING_SIZE
    return int(part.choice_counts.sum())


@traceable
class CategoryEncoder(Encoder):
    """One-hot vectors or, where those would be very long, learned embeddings."""

    offset: Tensor

    def __init__(self, part: LeafSpec) -> None:
        super().__init__()
        self.element_count, self.size = part.size, _count_category_features(part)
        first_columns = np.cumsum(part.choice_counts) - part.choice_counts
        self.register_buffer("offset", torch.from_numpy(first_columns - part.low), persistent=False)
        needs_embedding = part.choice_counts.max() > _MAX_ONE_HOT_SIZE
        self.embedding = nn.Embedding(int(part.choice_counts.sum()), _EMBEDDING_SIZE) if needs_embedding else None
        self.kind = "embedding" if needs_embedding else "one-hot"

    @override
    def forward(self, values: Tensor) -> Tensor:
        columns = values.reshape(-1, self.element_count).long() + self.offset
        if self.embedding is not None:
            return self.embedding(columns).flatten(1)
        return torch.zeros(columns.shape[0], self.size, device=columns.device).scatter(1, columns, 1.0)


class _Convolution(NamedTuple):
    out_channels: int
    kernel_size: int
    stride: int
    padding: int


@traceable
class ImageEncoder(Encoder):
    """The CNN of Mnih et al. 2015, with further strided layers for large images, and a smaller CNN for small ones."""

    kind = "CNN"

    def __init__(self, part: LeafSpec, frame_stack: int, normalized: bool = False, layer_norm: bool = False) -> None:
        super().__init__()
        self.frames_shape, self.channels_last = get_image_layout(part.shape, frame_stack)
        frame_count, *frame = self.frames_shape
        channels, height, width = (frame[2], frame[0], frame[1]) if self.channels_last else frame
        channels *= frame_count
        self.image_shape = (channels, height, width)
        self.scale, self.normalized = 1 / _get_pixel_divisor(part), normalized and not has_pixel_range(part)

        is_small = min(height, width) < _MIN_LARGE_IMAGE_SIDE
        if is_small:
            pending = [_Convolution(16, 3, 1, 1), _Convolution(32, 3, 1, 1)]
        else:
            pending = [_Convolution(32, 8, 4, 0), _Convolution(64, 4, 2, 0), _Convolution(64, 3, 1, 0)]
        convolutions = []
        while pending or height * width > _MAX_FEATURE_MAP_AREA:
            out_channels, kernel_size, stride, padding = pending.pop(0) if pending else _Convolution(channels, 3, 2, 1)
            if is_small and height * width > _MAX_FEATURE_MAP_AREA:
                stride = 2
            convolutions.append(initialize_orthogonal(nn.Conv2d(channels, out_channels, kernel_size, stride, padding)))
            height, width = ((side + 2 * padding - kernel_size) // stride + 1 for side in (height, width))
            channels = out_channels
        self.convolutions = nn.ModuleList(convolutions).to(memory_format=torch.channels_last)
        self.size = _SMALL_IMAGE_FEATURES if is_small else _LARGE_IMAGE_FEATURES
        self.dense = initialize_orthogonal(nn.Linear(channels * height * width, self.size))

        # Each pixel's channels are normalised together, as in PQN (Gallici et al. 2024).
        sizes = [*(convolution.out_channels for convolution in convolutions), self.size]
        self.norms = nn.ModuleList(map(nn.LayerNorm, sizes)) if layer_norm else None

    @override
    def forward(self, images: Tensor) -> Tensor:
        x = images.reshape(-1, *self.frames_shape)
        x = (x.movedim(-1, 2) if self.channels_last else x).reshape(-1, *self.image_shape)
        x = x.contiguous(memory_format=torch.channels_last)  # convolutions are a third faster in this format
        if not self.normalized:
            x = x.float() * self.scale
        for index, convolution in enumerate(self.convolutions):
            x = convolution(x)
            if self.norms is not None:
                x = self.norms[index](x.movedim(1, -1)).movedim(-1, 1)
            x = torch.relu(x)
        x = self.dense(x.permute(0, 2, 3, 1).flatten(1))
        return torch.relu(x if self.norms is None else self.norms[-1](x)).float()


def _get_pixel_divisor(image: LeafSpec) -> float:
    """Return the largest magnitude that the bounds allow, or 1 if an element is unbounded."""
    if not image.is_bounded.all():
        return 1.0
    return max(abs(float(image.low.min())), abs(float(image.high.max()))) or 1.0


@traceable
class UserEncoder(Encoder):
    """Wraps `model.encoder`, which gets tensors nested as the space is: floats for Box parts, images in [0, 1]."""

    def __init__(self, spaces: Spaces, factory: Callable[..., Any]) -> None:
        super().__init__()
        self.space, self.parts = spaces.observation, spaces.input_parts
        self.divisors = {part.name: _get_pixel_divisor(part) for part in self.parts if part.is_image}
        takes_space = "observation_space" in inspect.signature(factory).parameters
        self.module = factory(observation_space=self.space) if takes_space else factory()
        if not isinstance(self.module, nn.Module):
            raise UsageError(f"model.encoder should make an nn.Module, but made {self.module!r}.")
        with torch.no_grad():
            zero_obs = {name: torch.from_numpy(rows) for name, rows in spaces.allocate_arrays(2).items()}
            features = call_in_evaluation_mode(self, self, zero_obs)
        if features.ndim != 2 or len(features) != 2:
            raise UsageError(f"model.encoder should return [batch, features], but 2 rows gave {list(features.shape)}.")
        self.size = features.shape[1]

    @override
    def forward(self, obs: Obs) -> Tensor:
        leaves = {part.path: self._convert_part(part, obs[part.name]) for part in self.parts}
        return self.module(nest_values(self.space, leaves))

    def _convert_part(self, part: LeafSpec, values: Tensor) -> Tensor:
        if part.name in self.divisors and not values.is_floating_point():  # floats come from the normaliser
            return values / self.divisors[part.name]
        return values.float() if part.is_box or part.is_binary else values.long()
