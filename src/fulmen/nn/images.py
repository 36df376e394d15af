"""Deciding which observation parts are images, from their dtype, shape and bounds."""

import numpy as np

from fulmen.spaces import LeafSpec

_PIXEL_RANGES = ((0, 1), (0, 255), (-1, 1))
_MAX_CHANNELS = 32


def get_image_layout(shape: tuple[int, ...], frame_stack: int) -> tuple[tuple[int, ...], bool]:
    """Return `shape` as (frames, a frame's three axes), and whether a frame's channels come last."""
    is_stacked = len(shape) == 4 or (len(shape) == 3 and frame_stack > 1 and shape[0] == frame_stack)
    frames, frame = (shape[0], shape[1:]) if is_stacked else (1, shape)
    if len(frame) == 2:
        return (frames, 1, *frame), False
    first, middle, last = frame
    if (first == middle) != (middle == last):  # the two equal axes are the height and the width
        return (frames, *frame), first == middle
    return (frames, *frame), last <= first


def has_pixel_range(part: LeafSpec) -> bool:
    """Whether the dtype or the bounds give the scale of the values, so that an image needs no statistics."""
    if part.dtype == np.uint8:
        return True
    return any((part.low == low).all() and (part.high == high).all() for low, high in _PIXEL_RANGES)


def is_image(part: LeafSpec, frame_stack: int, detection: str) -> bool:
    """`detection` is `model.image_detection`. Without a pixel dtype or range, larger sides are required."""
    if detection != "auto":
        return detection == "uint8" and part.is_image
    frame = part.shape[1:] if frame_stack > 1 and part.shape[:1] == (frame_stack,) else part.shape
    if not (part.is_box or part.is_binary) or len(frame) < 2 or len(part.shape) > 4:
        return False
    (_, *axes), channels_last = get_image_layout(part.shape, frame_stack)
    channels, sides = (axes[2], axes[:2]) if channels_last else (axes[0], axes[1:])
    short_side, aspect_ratio = min(sides), max(sides) / max(min(sides), 1)
    is_matrix = len(frame) == 2
    if is_matrix and ((part.low != part.low[0]).any() or (part.high != part.high[0]).any()):
        return False  # a table, whose columns have bounds of their own
    if part.dtype == np.uint8:
        return part.is_image and not (is_matrix and short_side < 8 and aspect_ratio > 10)

    is_boolean = part.is_binary or part.dtype == bool
    if is_matrix:
        min_side = 8 if is_boolean else 16 if has_pixel_range(part) else 32
        return short_side >= min_side and aspect_ratio <= 2 and bool(part.low[0] >= 0)
    if has_pixel_range(part):
        return short_side >= (5 if is_boolean else 7) and aspect_ratio <= 4 and channels <= _MAX_CHANNELS
    return short_side >= 16 and aspect_ratio <= 2 and channels <= 4
