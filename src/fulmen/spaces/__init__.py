"""Gymnasium spaces as flat lists of named arrays. This package does not import PyTorch."""

from fulmen.spaces.layout import MASK, Arrays, Spaces
from fulmen.spaces.parts import LeafSpec, nest_values

__all__ = ["MASK", "Arrays", "LeafSpec", "Spaces", "nest_values"]
