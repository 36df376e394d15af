"""An env's observation and action spaces, flattened into lists of named arrays."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, override

import numpy as np
from gymnasium import Space, spaces

from fulmen.errors import UsageError, format_name_suggestion
from fulmen.spaces.arrays import convert_to_array
from fulmen.spaces.masks import MaskReader
from fulmen.spaces.parts import (
    ARRAY_SPACES,
    LeafSpec,
    ShapeError,
    describe_space,
    format_path,
    iterate_leaves,
    nest_values,
    prune_space,
)
from fulmen.spaces.serialization import deserialize_space, serialize_space

MASK = "action_mask"
"""The key of the action mask in an `info`, in a Dict observation, and in `Arrays`."""

type Arrays = dict[str, np.ndarray]
"""Observations or actions: one array per part, by name. A space that is not nested has one part, `obs` or `action`."""


class Spaces:
    """The observation and action spaces of one env: `Spaces(env.observation_space, env.action_space)`.

    Args:
        observation: The observation space. A Dict may hold the action mask under the key `action_mask`.
        action: The action space.
        mask_in_info: Whether the env returns an action mask as `info["action_mask"]`.
        obs_keys: The observation parts to use, by dotted name or by a parent's name. By default, all.
        frame_stack: The number of frames that `observation` stacks along its first axis.

    Attributes:
        observed_parts: The selected observation parts, without the action mask.
        stored_parts: `observed_parts` and the action mask, if there is one. Buffers store these.
        input_parts: The parts that networks read. They include the mask only if it is a selected observation part.
        action_parts: The parts of an action.
        masks: The reader of the env's action masks, or None if it has none.
    """

    def __init__(
        self,
        observation: Space[Any],
        action: Space[Any],
        *,
        mask_in_info: bool = False,
        obs_keys: Sequence[str] = (),
        frame_stack: int = 1,
    ) -> None:
        self.observation, self.action = observation, action
        self.obs_keys, self.frame_stack = tuple(obs_keys), frame_stack
        self.action_parts = _list_action_parts(action)

        is_maskable = not all(part.is_box for part in self.action_parts)
        mask_space = observation.spaces.get(MASK) if is_maskable and isinstance(observation, spaces.Dict) else None
        self.mask_in_obs = mask_space is not None
        self.mask_in_info = is_maskable and mask_in_info and not self.mask_in_obs
        self.masks = self._mask_reader if self.mask_in_obs or self.mask_in_info else None
        self.expects_no_mask = is_maskable and self.masks is None
        self._is_mask_stacked = mask_space is not None and frame_stack > 1 and _is_stacked(mask_space, frame_stack)

        selected_parts = _list_observation_parts(observation, self.obs_keys)
        self.observed_parts = [part for part in selected_parts if not (self.mask_in_obs and part.path[0] == MASK)]
        self.stored_parts = list(self.observed_parts)
        if self.masks:
            self.stored_parts.append(LeafSpec(MASK, (MASK,), spaces.Box(0, 1, (self.masks.size,), np.bool_)))
        is_mask_selected = len(self.observed_parts) < len(selected_parts)
        self.input_parts = self.stored_parts if is_mask_selected else self.observed_parts

    @functools.cached_property
    def _mask_reader(self) -> MaskReader:
        """Unlike `masks`, this exists for an env without masks too, since a caller of `Policy.act` may pass one."""
        return MaskReader(self.action_parts)

    @property
    def action_size(self) -> int:
        """The width of an action as policies and buffers hold it: one float per element."""
        return sum(part.size for part in self.action_parts)

    def select_parts(self, keys: Sequence[str], setting_name: str) -> "Spaces":
        """Return the spaces of a network that reads only the `input_parts` that `keys` names, or `self` for all.

        The action mask stays in use. `setting_name` is the source of `keys`, for error messages.
        """
        names = [part.name for part in self.input_parts]
        all_names = [format_path(path, "obs") for path, _ in iterate_leaves(self.observation)]
        for key in keys:
            if _selects_any(key, all_names) and not _selects_any(key, names):
                raise UsageError(f"{setting_name} names {key!r}, which env.obs_keys leaves out. Add it there too.")
        _check_keys_exist(keys, names, setting_name)
        selected_names = [name for name in names if any(_is_selected_by(name, key) for key in keys)]
        if not keys or selected_names == names:
            return self
        if self.mask_in_obs and selected_names == [MASK]:
            raise UsageError(f"{setting_name} names only the action mask. Add an observation part.")
        paths = [part.path for part in self.input_parts if part.name in selected_names]
        return Spaces(
            prune_space(self.observation, [*paths, (MASK,)] if self.mask_in_obs else paths),
            self.action,
            mask_in_info=self.mask_in_info,
            obs_keys=selected_names,
            frame_stack=self.frame_stack,
        )

    def allocate_arrays(self, *batch_shape: int) -> Arrays:
        """Return an array of zeros, [*batch_shape, *part.shape], for each of `stored_parts`."""
        return {part.name: np.zeros((*batch_shape, *part.shape), part.dtype) for part in self.stored_parts}

    def write_observation(
        self, arrays: Arrays, row: int, obs: Any, info: Mapping[str, Any], final: bool = False
    ) -> None:
        """Copy one observation, as an env gives it, into `row` of `arrays`. `final` marks an episode's last one."""
        for part in self.observed_parts:
            try:
                arrays[part.name][row] = part.extract_value(obs)
            except ShapeError as error:
                raise UsageError(f"{error}{self._describe_frame_stack(part, error.shape)}") from None
        if self.masks:
            mask = self._extract_mask(obs, frame_axis=0) if self.mask_in_obs else info.get(MASK)
            arrays[MASK][row] = self.masks.read_mask(mask, final=final)

    def convert_observation(self, obs: Any, action_mask: Any = None) -> Arrays:
        """Copy one observation, as an env gives it, into a batch of one. `action_mask` replaces a mask in `obs`."""
        arrays = {}
        for part in self.observed_parts:
            try:
                arrays[part.name] = np.array(part.extract_value(obs)[None], part.dtype, order="C")
            except ShapeError as error:
                if error.shape[1:] == part.shape and error.shape:
                    raise UsageError(f"{error} For a batch of observations, use `act_batch`.") from None
                raise UsageError(f"{error}{self._describe_frame_stack(part, error.shape)}") from None
        if action_mask is None and self.mask_in_obs:
            action_mask = self._extract_mask(obs, frame_axis=0)
        if action_mask is not None or self.masks:
            arrays[MASK] = self._mask_reader.read_mask(action_mask, final=False)[None]
        return arrays

    def convert_observation_batch(self, observations: Any, action_mask: Any = None) -> Arrays:
        """`convert_observation`, for observations and masks whose arrays have a leading batch axis."""
        if isinstance(observations, list) and isinstance(self.observation, spaces.Dict | spaces.Tuple):
            raise UsageError(
                f"A batch for a {type(self.observation).__name__} space is a {type(self.observation).__name__.lower()} "
                "of arrays with a leading batch axis, as a Gymnasium vector env returns it, and not a list."
            )
        arrays = {}
        for part in self.observed_parts:
            try:
                arrays[part.name] = np.array(part.extract_batch(observations), part.dtype, order="C")
            except ShapeError as error:
                if error.shape == part.shape and self.frame_stack == 1:
                    raise UsageError(f"{error} For a single observation, use `act`.") from None
                raise UsageError(f"{error}{self._describe_frame_stack(part, error.shape[1:])}") from None
        batch_size, *other_sizes = {len(rows) for rows in arrays.values()}
        if other_sizes:
            sizes = {name: len(rows) for name, rows in arrays.items()}
            raise UsageError(f"The parts of the observations have different batch sizes: {sizes}.")
        if action_mask is None and self.mask_in_obs:
            action_mask = self._extract_mask(observations, frame_axis=1)
        if action_mask is not None or self.masks:
            arrays[MASK] = self._mask_reader.read_batch(action_mask, batch_size)
        return arrays

    def _extract_mask(self, obs: Mapping[str, Any], frame_axis: int) -> Any:
        mask = obs.get(MASK)
        return _select_last_frame(mask, frame_axis) if self._is_mask_stacked and mask is not None else mask

    def unbatch_actions(self, arrays: Arrays) -> Sequence[Any]:
        """Return one member of the action space per row. They are copies, so an env may keep or change them."""
        columns = [_unbatch_part(part, arrays[part.name]) for part in self.action_parts]
        if not self.action_parts[0].path:
            return columns[0]
        paths = [part.path for part in self.action_parts]
        return [nest_values(self.action, dict(zip(paths, row, strict=True))) for row in zip(*columns, strict=True)]

    def to_dict(self) -> dict[str, Any]:
        """Return plain data, which a checkpoint can hold without pickle."""
        return {
            "observation": serialize_space(self.observation),
            "action": serialize_space(self.action),
            "mask_in_info": self.mask_in_info,
            "obs_keys": list(self.obs_keys),
            "frame_stack": self.frame_stack,
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        options = {key: data[key] for key in ("mask_in_info", "obs_keys", "frame_stack")}
        return cls(deserialize_space(data["observation"]), deserialize_space(data["action"]), **options)

    def check_interchangeable(self, other: "Spaces", other_name: str) -> None:
        """Refuse `other` unless a policy for these spaces can act in it. Box observation bounds may differ."""
        if difference := next(self._find_differences(other), None):
            raise UsageError(f"{other_name} has other spaces: {difference}")

    def _find_differences(self, other: "Spaces") -> Iterator[str]:
        yield from self._find_part_differences("observation", self.observed_parts, other.observed_parts)
        yield from self._find_part_differences("action", self.action_parts, other.action_parts)
        if serialize_space(self.action) != serialize_space(other.action):
            for expected, actual in zip(self.action_parts, other.action_parts, strict=True):
                for index in np.flatnonzero((expected.low != actual.low) | (expected.high != actual.high)):
                    yield (
                        f"element {index} of its action {actual.name!r} ranges from {actual.low[index]} to "
                        f"{actual.high[index]}, and {expected.low[index]} to {expected.high[index]} is expected."
                    )
            yield f"its actions are {describe_space(other.action)}, and {describe_space(self.action)} is expected."
        if bool(self.masks) != bool(other.masks):
            yield "it gives no action mask, and one is expected." if self.masks else "it gives an action mask."

    def _find_part_differences(
        self, role: str, expected_parts: list[LeafSpec], actual_parts: list[LeafSpec]
    ) -> Iterator[str]:
        expected_names, actual_names = [part.name for part in expected_parts], [part.name for part in actual_parts]
        if actual_names != expected_names:
            yield f"its {role} has the parts {actual_names!s:.150}, and {expected_names!s:.150} are expected."
        for expected, actual in zip(expected_parts, actual_parts, strict=False):
            if _get_signature(expected) != _get_signature(actual):
                yield (
                    f"its {role} {actual.name!r} is {describe_space(actual.space)}, and "
                    f"{describe_space(expected.space)} is expected.{self._describe_frame_stack(expected, actual.shape)}"
                )

    def _describe_frame_stack(self, part: LeafSpec, shape: tuple[int, ...]) -> str:
        """Return a sentence on frame stacking if `shape` is `part.shape` with no stack or another, or else ""."""
        is_stacked_part = self.frame_stack > 1 and part in self.observed_parts and shape != part.shape
        if is_stacked_part and part.shape[1:] in (shape, shape[1:]):
            return (
                f" The policy was trained with env.frame_stack={self.frame_stack}: wrap the env in "
                f"gymnasium.wrappers.FrameStackObservation(env, {self.frame_stack})."
            )
        return ""

    @override
    def __str__(self) -> str:
        mask = " with a mask" if self.masks else ""
        return f"observations {describe_space(self.observation)}, actions {describe_space(self.action)}{mask}"


def _get_signature(part: LeafSpec) -> tuple[tuple[int, ...], np.dtype, list[int]]:
    return part.shape, part.dtype, part.choice_counts.tolist()


def _is_stacked(space: Space[Any], frame_stack: int) -> bool:
    shapes = [leaf.shape or () for _, leaf in iterate_leaves(space)]
    return all(len(shape) > 1 and shape[0] == frame_stack for shape in shapes)


def _select_last_frame(stack: Any, frame_axis: int) -> Any:
    if isinstance(stack, Mapping):
        return {key: _select_last_frame(child, frame_axis) for key, child in stack.items()}
    if isinstance(stack, tuple):
        return tuple(_select_last_frame(child, frame_axis) for child in stack)
    return convert_to_array(stack).take(-1, frame_axis)


def _unbatch_part(part: LeafSpec, rows: np.ndarray) -> Any:
    rows = rows.astype(part.space.dtype)
    if part.shape or isinstance(part.space, spaces.Discrete):
        return rows
    return [np.asarray(row) for row in rows]  # a Box contains only arrays, even if it has no axes


def _list_action_parts(action: Space[Any]) -> list[LeafSpec]:
    parts = []
    for path, space in iterate_leaves(action):
        name = format_path(path, "action")
        if not isinstance(space, ARRAY_SPACES):
            raise UsageError(
                f"No algorithm can produce the action {name!r}, a {type(space).__name__} space. "
                "Actions may be Box, Discrete, MultiDiscrete, MultiBinary, or Dict and Tuple mixes of them."
            )
        parts.append(LeafSpec(name, path, space))
    _check_parts(parts, "action")
    return parts


def _list_observation_parts(observation: Space[Any], obs_keys: Sequence[str]) -> list[LeafSpec]:
    leaves = [(format_path(path, "obs"), path, space) for path, space in iterate_leaves(observation)]
    _check_keys_exist(obs_keys, [name for name, _, _ in leaves], "env.obs_keys")
    if obs_keys:
        leaves = [leaf for leaf in leaves if any(_is_selected_by(leaf[0], key) for key in obs_keys)]

    array_names = [name for name, _, space in leaves if isinstance(space, ARRAY_SPACES)]
    for name, _, space in leaves:
        if not isinstance(space, ARRAY_SPACES):
            if array_names:
                fix = f"Select the parts to use: 'env.obs_keys=[{','.join(array_names)}]'"
            else:
                fix = "Turn it into arrays with env.wrappers; env.obs_keys selects among those."
            raise UsageError(f"No encoder can read the observation {name!r}, a {type(space).__name__} space. {fix}")
    parts = [LeafSpec(*leaf) for leaf in leaves]
    _check_parts(parts, "observation")
    return parts


def _is_selected_by(name: str, key: str) -> bool:
    """Whether `key` is the dotted `name`, or the name of one of its parents."""
    return f"{name}.".startswith(f"{key}.")


def _selects_any(key: str, names: Sequence[str]) -> bool:
    return any(_is_selected_by(name, key) for name in names)


def _check_keys_exist(keys: Sequence[str], names: Sequence[str], setting_name: str) -> None:
    for key in keys:
        if not _selects_any(key, names):
            parent_names = [name.rpartition(".")[0] for name in names if "." in name]
            suggestion = format_name_suggestion(key, list(dict.fromkeys([*names, *parent_names])))
            raise UsageError(f"{setting_name} names {key!r}, which the observation lacks. {suggestion}")


def _check_parts(parts: list[LeafSpec], role: str) -> None:
    if not sum(part.size for part in parts):
        raise UsageError(f"The {role} space is empty.")
    names = [part.name for part in parts]
    if len(set(names)) < len(names):
        raise UsageError(f"Two parts of the {role} space have the same dotted name: {names}.")
