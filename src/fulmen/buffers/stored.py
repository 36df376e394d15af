"""The base class of the replay buffers: allocation, conversion of existing rows, saving, loading and copying."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, ClassVar, NamedTuple, Protocol, override

import numpy as np
import torch

from fulmen.buffers.archive import convert_to_host, copy_arrays, read_archive, write_archive
from fulmen.buffers.conversion import check_action_range, convert_columns
from fulmen.buffers.device_table import DeviceTable
from fulmen.buffers.priorities import Priorities
from fulmen.buffers.steps import Steps
from fulmen.buffers.table import Columns, RowLayout, Schema, Table, split_slots
from fulmen.errors import UsageError
from fulmen.functional.tree import map_leaves
from fulmen.settings import ArgumentRecorder
from fulmen.spaces import Spaces


class Sample(NamedTuple):
    rows: Any
    """`Transitions`, or `Windows` from a `TrajectoryBuffer`."""
    weight: np.ndarray | None = None
    """Importance weights, or None if all are 1."""
    handles: np.ndarray | None = None
    """The argument for `update_priorities`, or None if the buffer has no priorities."""


class ReplayItemBuilder(Protocol):
    """Converts a collector's steps into the items that a buffer's `add` takes."""

    gamma: float

    def build_items(self, steps: Steps) -> Any: ...

    def truncate_episodes(self, envs: Sequence[int]) -> Any: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def flatten_obs(name: str, obs: Any, convert: Callable[[Any], Any] = convert_to_host) -> Columns:
    """Return the columns of an observation, which is an array or a dict of arrays."""
    if isinstance(obs, dict):
        return {f"{name}/{key}": convert(part) for key, part in obs.items()}
    return {name: convert(obs)}


class StoredReplay(ArgumentRecorder, abc.ABC):
    """A ring of `capacity` slots. A pickled or copied buffer has its own copy of the rows and priorities."""

    default_num_envs = 1
    table: Table
    priorities: Priorities | None = None
    write_count: int
    """The number of slots written so far, including those that were overwritten."""
    steps_before_first_row: int
    """After this many steps of one env, the buffer is certain to have a row to sample."""

    _COUNTER_BY_KEY: ClassVar[Mapping[str, str]]
    """For each key in a replay file's header, the name of the attribute that it stores. The keys must not change."""
    _extra_row_bytes = 0
    _is_ordered = True

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._obs_keys: list[Any] | None = None
        self._spaces: Spaces | None = None
        self._reset_counters()
        self.seed(0)

    @abc.abstractmethod
    def __len__(self) -> int:
        """Return the number of occupied slots."""

    @abc.abstractmethod
    def make_item_builder(
        self, gamma: float, num_envs: int, has_device_steps: bool = False, may_skip: bool = True
    ) -> ReplayItemBuilder:
        """`has_device_steps` is the opposite of `Steps.is_on_host`. Without `may_skip`, no row of them is skipped."""

    def move_to_device(self, device: torch.device, has_device_steps: bool, max_bytes: float | None = None) -> None:
        """Keep the rows on `device` from now on, if the buffer's class supports that."""

    @abc.abstractmethod
    def add(self, rows: Any, priorities: Any = None, /) -> None: ...

    @abc.abstractmethod
    def sample(self, count: int, progress: float = 0.0) -> Sample:
        """Sample `count` rows with replacement. `progress` is the completed fraction of the run, from 0 to 1."""

    def update_priorities(self, handles: np.ndarray, priorities: np.ndarray) -> None:
        raise TypeError(f"A {type(self).__name__} has no priorities.")

    def seed(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    @property
    def is_allocated(self) -> bool:
        return hasattr(self, "table")

    def allocate(self, spaces: Spaces, num_envs: int = 1, state_size: int = 0, copies: int = 1) -> None:
        """Prepare for training on `spaces`, with `copies` such buffers on this machine.

        Existing rows and priorities are kept, and converted as `fulmen.buffers.conversion` describes. If they do not
        fit `spaces`, this raises a `UsageError` and leaves them unchanged.
        """
        example = self._make_example(spaces, state_size)
        if len(self):
            self._convert_table(Schema.from_columns(self._get_columns(example), spaces.frame_stack), spaces, copies)
            self._obs_keys = list(example.obs)
        else:
            self.allocate_like(example, spaces.frame_stack, copies)
        self._spaces = spaces

    def allocate_like(self, example: Any, frame_stack: int = 1, copies: int = 1) -> None:
        """Start empty, with the shapes and dtypes of `example`, which is an item as `add` takes it.

        Observations that are stacks of `frame_stack` frames store each distinct frame once.
        """
        self._allocate_storage(Schema.from_columns(self._get_columns(example), frame_stack), copies)
        self._obs_keys = list(example.obs) if isinstance(example.obs, dict) else None
        self._spaces = None
        self._reset_counters()

    def save(self, file: IO[bytes]) -> None:
        self._check_allocated()
        header = {
            "layout": self._describe_layout(self.table.schema),
            "rng": self.rng.bit_generator.state,
            "frames": self.table.frame_counts,
            **{key: getattr(self, attribute) for key, attribute in self._COUNTER_BY_KEY.items()},
        }
        write_archive(file, header, self._list_arrays())

    def load(self, file: IO[bytes]) -> None:
        """Replace the contents with those that a buffer of the same class, capacity and row layout saved.

        If the file's header does not match, the buffer is unchanged. If the rest is damaged, it is left empty.
        """
        self._check_allocated()
        has_cleared = False

        def prepare_arrays(header: dict[str, Any]) -> list[np.ndarray]:
            nonlocal has_cleared
            schemas = [self.table.schema._replace(uses_pools=uses_pools) for uses_pools in (True, False)]
            self._clear_storage(schemas[[self._describe_layout(schema) for schema in schemas].index(header["layout"])])
            has_cleared = True
            self.rng.bit_generator.state, self.table.frame_counts = header["rng"], header["frames"]
            for key, attribute in self._COUNTER_BY_KEY.items():
                setattr(self, attribute, header[key])
            return self._list_arrays()

        try:
            read_archive(file, prepare_arrays)
        except BaseException:
            if has_cleared:
                self._clear_storage(self.table.schema)
            raise
        self._rebuild_indices()

    @override
    def __getstate__(self) -> dict[str, Any]:
        """The table and the priorities consist of views, and of mostly unused memory, so pickle only their contents."""
        state = {name: value for name, value in vars(self).items() if name not in ("table", "priorities")}
        if self.is_allocated:
            arrays = [convert_to_host(array) for array in self._list_arrays()]
            state["_contents"] = (self.table.schema, self.table.frame_counts, arrays)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if contents := vars(self).pop("_contents", None):
            schema, frame_counts, arrays = contents
            self._allocate_storage(schema)
            self.table.frame_counts = frame_counts
            copy_arrays(self._list_arrays(), arrays)
            self._rebuild_indices()

    @abc.abstractmethod
    def _make_example(self, spaces: Spaces, state_size: int) -> Any:
        """Return an item with no steps, in the format in which training stores them."""

    @abc.abstractmethod
    def _get_columns(self, item: Any) -> Columns:
        """Return an item's table rows. Replay files store the columns' names and order."""

    def _make_priorities(self) -> Priorities | None:
        return None

    def _check_allocated(self) -> None:
        if not self.is_allocated:
            raise UsageError("The buffer has no row layout yet. Call add, allocate or allocate_like first.")

    def _list_occupied_slots(self) -> np.ndarray:
        return self._list_slots(self.write_count - len(self), len(self))

    def _list_slots(self, start: int, count: int) -> np.ndarray:
        return np.arange(start, start + count) % self.capacity

    def _prepare_columns(self, item: Any, row_count: int) -> Columns:
        """Return the validated columns of an item that is being added. The first item defines the row layout."""
        if not self.is_allocated:
            self.allocate_like(item)
        columns = self._get_columns(item)
        if self._spaces is not None and ("obs" in columns or columns["action"].ndim != 2):
            columns = convert_columns(columns, self.table.schema, self._spaces)
        self.table.check_columns(columns, row_count)
        return columns

    def _unflatten_obs(self, name: str, columns: Columns) -> Any:
        if self._obs_keys is None:
            return columns[name]
        return {key: columns[f"{name}/{key}"] for key in self._obs_keys}

    def _make_table(self, schema: Schema, copies: int) -> Table:
        return Table(self.capacity, schema, self._is_ordered, copies, self._extra_row_bytes)

    def _allocate_storage(self, schema: Schema, copies: int = 1) -> None:
        self.table, self.priorities = self._make_table(schema, copies), self._make_priorities()

    def _clear_storage(self, schema: Schema) -> None:
        del self.table  # first, so that the memory check does not count its rows
        self._allocate_storage(schema)
        self._reset_counters()

    def _reset_counters(self) -> None:
        for attribute in self._COUNTER_BY_KEY.values():
            setattr(self, attribute, 0)

    def _convert_table(self, schema: Schema, spaces: Spaces, copies: int) -> None:
        """Each row keeps its slot, so that priorities, handles and the eviction order stay valid."""
        if isinstance(self.table, DeviceTable):
            self._move_rows(self._make_table(self.table.schema, copies))
        slots = self._list_occupied_slots()
        if schema == self.table.schema and list(schema.columns) == list(self.table.schema.columns):
            check_action_range(self.table.rows["action"][slots], spaces)
            return
        table = self._make_table(schema, copies)
        for chunk in split_slots(slots):
            table.write_rows(chunk, convert_columns(self.table.read_rows(chunk), schema, spaces))
        self.table = table

    def _move_rows(self, table: Table) -> None:
        """Replace `self.table` by `table`, which is empty and has the same columns."""
        if table.layout.dtype == self.table.layout.dtype:
            table.frame_counts = self.table.frame_counts
            copy_arrays(table.list_arrays(self._slot_count), self.table.list_arrays(self._slot_count))
            table.rebuild_indices()
        else:
            for chunk in split_slots(self._list_occupied_slots()):
                table.write_rows(chunk, map_leaves(convert_to_host, self.table.read_rows(chunk)))
        self.table = table

    @property
    def _slot_count(self) -> int:
        """The number of slots that were ever written."""
        return min(self.write_count, self.capacity)

    def _describe_layout(self, schema: Schema) -> list[Any]:
        """Replay files store the class's name, which for the built-in buffers is public and so does not change."""
        return [type(self).__name__, self.capacity, RowLayout(schema).describe_format()]

    def _list_arrays(self) -> list[Any]:
        priority_arrays = [] if self.priorities is None else self.priorities.list_arrays(self._slot_count)
        return self.table.list_arrays(self._slot_count) + priority_arrays

    def _rebuild_indices(self) -> None:
        self.table.rebuild_indices()
        if self.priorities is not None:
            self.priorities.rebuild_trees(self._slot_count)
