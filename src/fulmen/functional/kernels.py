"""Compiling loops over NumPy arrays with Numba."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """`numba.njit`, cached on disk unless neither the package directory nor the user's cache is writable."""
    try:
        return njit(cache=True)(function)
    except RuntimeError:  # Numba found no writable cache directory
        return njit(function)
