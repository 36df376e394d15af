"""The leaves of a nested space. Each leaf, or part, is one array."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from fulmen.errors import UsageError
from fulmen.spaces.arrays import convert_to_array

type Path = tuple[Any, ...]
"""The dict keys and tuple indices that lead from the root of a space to one leaf."""

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

# Envs declare an unbounded element with a bound of at least this magnitude, such as the largest float32.
_UNBOUNDED_MAGNITUDE = 1e15

# PyTorch has few kernels for these dtypes, so their values are stored in a dtype that it supports.
_STORAGE_DTYPES = {"uint16": "int32", "uint32": "int64", "uint64": "float64", "float128": "float64"}


class ShapeError(UsageError):
    """An observation part has `shape`, and not the shape that its space declares."""

    shape: tuple[int, ...]


def iterate_leaves(space: Space[Any], path: Path = ()) -> Iterator[tuple[Path, Space[Any]]]:
    if isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            yield from iterate_leaves(child, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, child in enumerate(space.spaces):
            yield from iterate_leaves(child, (*path, index))
    else:
        yield path, space


def prune_space(space: Space[Any], paths: Sequence[Path]) -> Space[Any]:
    """Return `space` without the Dict entries that none of `paths` leads through. A Tuple keeps its indices."""
    if not paths or () in paths:
        return space

    def prune_child(key: Any, child: Space[Any]) -> Space[Any]:
        return prune_space(child, [path[1:] for path in paths if path[0] == key])

    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(prune_child(index, child) for index, child in enumerate(space.spaces))
    assert isinstance(space, spaces.Dict)
    kept_keys = {path[0] for path in paths}
    return spaces.Dict([(key, prune_child(key, child)) for key, child in space.spaces.items() if key in kept_keys])


def describe_space(space: Space[Any]) -> str:
    """Return a short description for messages. Gymnasium's own prints every bound."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = [f"{format_path(path, '')}: {describe_space(leaf)}" for path, leaf in iterate_leaves(space)]
        return f"{type(space).__name__}({textwrap.shorten(', '.join(parts), 200, placeholder=' ...')})"
    if isinstance(space, spaces.Box):
        return f"Box(shape={space.shape}, {space.dtype})"
    return textwrap.shorten(str(space), 80, placeholder=" ...")


def format_path(path: Path, root_name: str) -> str:
    """Return the dotted name of a leaf, or `root_name` if the space is not nested."""
    return ".".join(map(str, path)) or root_name


def nest_values(space: Space[Any], values: Mapping[Path, Any], path: Path = ()) -> Any:
    """Arrange `values` in the dicts and tuples of `space`. A leaf without a value is omitted from a dict."""
    if path in values:
        return values[path]
    if isinstance(space, spaces.Dict):
        children = {key: nest_values(child, values, (*path, key)) for key, child in space.spaces.items()}
        return {key: child for key, child in children.items() if child is not None}
    if isinstance(space, spaces.Tuple):
        return tuple(nest_values(child, values, (*path, index)) for index, child in enumerate(space.spaces))
    return None


class LeafSpec:
    """One array of an observation or action.

    `low` and `high` are inclusive and flat. `choice_counts` holds the number of values that each element can take,
    and is empty for a Box.
    """

    def __init__(self, name: str, path: Path, space: Space[Any]) -> None:
        self.name, self.path, self.space = name, path, space
        self.shape = tuple(int(length) for length in space.shape or ())
        self.size = int(np.prod(self.shape))
        self.dtype = np.dtype(_STORAGE_DTYPES.get(str(space.dtype), str(space.dtype)))
        self.is_box = isinstance(space, spaces.Box)
        self.is_binary = isinstance(space, spaces.MultiBinary)
        low, high = _get_bounds(space)
        self.low, self.high = low.reshape(-1), high.reshape(-1)
        self.choice_counts = np.empty(0, np.int64) if self.is_box else self.high - self.low + 1

    @property
    def is_image(self) -> bool:
        """Whether this is a uint8 Box with at most four axes, two of which have a length of 4 or more."""
        long_axis_count = sum(length >= 4 for length in self.shape)
        return self.is_box and self.dtype == np.uint8 and len(self.shape) <= 4 and long_axis_count >= 2

    @property
    def is_bounded(self) -> np.ndarray:
        """For each element, whether it has both bounds."""
        low, high = self.low.astype(np.float64), self.high.astype(np.float64)
        return (low > -_UNBOUNDED_MAGNITUDE) & (high < _UNBOUNDED_MAGNITUDE)

    @property
    def needs_float64(self) -> bool:
        """Whether float32 cannot represent every value of `dtype`."""
        return self.dtype.itemsize == 8 or self.dtype == np.int32

    def extract_value(self, obs: Any) -> np.ndarray:
        """Return this part of one observation, as an array of `shape` that can be cast to `dtype`.

        Lists, tensors, other dtypes and extra axes of length 1 are accepted.
        """
        value = self._select_leaf(obs) if self.path else obs
        if self.is_box and type(value) is np.ndarray and value.shape == self.shape and value.dtype is self.dtype:
            return value
        array = self._convert_to_numeric_array(value)
        if array.shape != self.shape:
            if array.squeeze().shape != tuple(length for length in self.shape if length != 1):
                raise self._make_shape_error(array.shape, self._describe_mismatch(f"has shape {array.shape}"))
            array = array.reshape(self.shape)
        self._check_values(array)
        return array

    def extract_batch(self, observations: Any) -> np.ndarray:
        """Return this part of a batch of observations, as an array [batch, *shape] that can be cast to `dtype`."""
        array = self._convert_to_numeric_array(self._select_leaf(observations) if self.path else observations)
        if not array.ndim or array.shape[1:] != self.shape:
            if array.shape == (0,):  # an empty list
                return array.reshape(0, *self.shape)
            expected_shape = ", ".join(map(str, ["batch", *self.shape]))
            raise self._make_shape_error(
                array.shape,
                f"The batch of the observation {self.name!r} has shape {array.shape}, and [{expected_shape}] is "
                "expected.",
            )
        self._check_values(array)
        return array

    def _select_leaf(self, value: Any) -> Any:
        try:
            for key in self.path:
                value = value[key]
        except (KeyError, IndexError, TypeError):
            raise UsageError(f"The observation lacks {self.name!r}, which its space declares.") from None
        return value

    def _convert_to_numeric_array(self, value: Any) -> np.ndarray:
        try:
            array = convert_to_array(value)
        except ValueError:
            raise UsageError(self._describe_mismatch("has rows of different lengths")) from None
        if array.dtype.kind not in "biuf":
            raise UsageError(self._describe_mismatch(f"is {value!r:.80}"))
        return array

    def _check_values(self, array: np.ndarray) -> None:
        """Refuse a discrete value that is out of range, and a value that a cast to an integer `dtype` would change."""
        if not self.is_box:
            rows = array.reshape(-1, self.size)
            if np.count_nonzero((rows < self.low) | (rows > self.high)):
                raise UsageError(self._describe_mismatch(f"is {np.array2string(array, threshold=16)}"))
        if self.dtype.kind != "f" and array.dtype != self.dtype:
            with np.errstate(invalid="ignore"):
                if np.count_nonzero(array.astype(self.dtype) != array):
                    raise UsageError(self._describe_mismatch(f"has values that {self.dtype} cannot hold"))

    def _describe_mismatch(self, problem: str) -> str:
        return f"The observation {self.name!r} {problem}, but its space is {describe_space(self.space)}."

    @staticmethod
    def _make_shape_error(shape: tuple[int, ...], message: str) -> ShapeError:
        error = ShapeError(message)
        error.shape = shape
        return error


def _get_bounds(space: Space[Any]) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        start = np.asarray(space.start, np.int64)
        count = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec, np.int64)
        return start, np.asarray(start + count - 1)
    return np.zeros(space.shape or (), np.int64), np.ones(space.shape or (), np.int64)
