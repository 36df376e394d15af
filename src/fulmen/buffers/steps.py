"""The record of consecutive env steps that a collector fills, as tensors and as NumPy views of those tensors."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self, override

import numpy as np
import torch
from torch import Tensor

from fulmen.functional.dtypes import get_torch_dtype
from fulmen.functional.tree import map_leaves
from fulmen.spaces import Spaces


@dataclasses.dataclass(frozen=True, eq=False)
class _StepRecord[Array: (Tensor, np.ndarray)]:
    """Every array is [steps, envs, ...]. The arrays are writable. To swap one, use `dataclasses.replace`."""

    obs: dict[str, Array]
    action: Array
    reward: Array
    next_obs: dict[str, Array]
    """The observation that the step returned. At an episode's end it is the final one, and not that of the reset."""
    terminated: Array
    truncated: Array
    reset: Array
    """Whether the env was reset after the step. With `env.life_loss`, a step can terminate without a reset."""
    skipped: Array
    """True where a vector env ignored the action and only reset. No loss or statistic may include such a row."""
    state: Array
    """The policy's recurrent state before the step."""
    next_state: Array
    log_prob: Array | None = None
    """The actions' log-probabilities under the behaviour policy, if its weights differ from the learner's."""

    @property
    def length(self) -> int:
        return self.reward.shape[0]

    @property
    def row_count(self) -> int:
        """`length` times the number of envs."""
        length, num_envs = self.reward.shape
        return length * num_envs

    @property
    def ended(self) -> Array:
        return self.terminated | self.truncated

    def head(self, length: int) -> Self:
        """Return a view of the first `length` steps. Views are cached, since a collector needs one for each round."""
        if length == self.length:
            return self
        if length not in self._head_by_length:
            self._head_by_length[length] = map_leaves(lambda array: array[:length], self)
        return self._head_by_length[length]

    @cached_property
    def _head_by_length(self) -> dict[int, Self]:
        return {}

    @override
    def __getstate__(self) -> dict[str, Any]:
        """Return the fields only. In a copy, cached views would no longer share memory with them."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def _convert_fields(self, convert: Callable[[Array], Any]) -> dict[str, Any]:
        return map_leaves(convert, self.__getstate__())


@dataclasses.dataclass(frozen=True, eq=False)
class StepArrays(_StepRecord[np.ndarray]):
    """Consecutive steps of several envs, as NumPy arrays."""

    def convert_to_tensors(self) -> "Steps":
        """Return CPU tensors that share memory with these arrays."""
        return Steps(**self._convert_fields(torch.from_numpy))


@dataclasses.dataclass(frozen=True, eq=False)
class Steps(_StepRecord[Tensor]):
    """Consecutive steps of several envs, as tensors on the envs' device."""

    @classmethod
    def allocate(
        cls, spaces: Spaces, length: int, num_envs: int, state_size: int = 0, device: torch.device | str = "cpu"
    ) -> Self:
        """Return a record of zeros."""

        def allocate_field(row_shape: tuple[int, ...], dtype: type | np.dtype) -> Tensor:
            shape = (length, num_envs, *row_shape)
            if torch.device(device).type == "cpu":  # unlike torch, NumPy commits the pages on their first write
                return torch.from_numpy(np.zeros(shape, dtype))
            return torch.zeros(shape, dtype=get_torch_dtype(dtype), device=device)

        return cls(
            obs={part.name: allocate_field(part.shape, part.dtype) for part in spaces.stored_parts},
            action=allocate_field((spaces.action_size,), np.float32),
            reward=allocate_field((), np.float32),
            next_obs={part.name: allocate_field(part.shape, part.dtype) for part in spaces.stored_parts},
            terminated=allocate_field((), bool),
            truncated=allocate_field((), bool),
            reset=allocate_field((), bool),
            skipped=allocate_field((), bool),
            state=allocate_field((state_size,), np.float32),
            next_state=allocate_field((state_size,), np.float32),
        )

    @cached_property
    def is_on_host(self) -> bool:
        """Whether consumers compute on `arrays` with NumPy and Numba. If not, they compute on the tensors' device."""
        return self.reward.is_cpu

    @property
    def arrays(self) -> StepArrays:
        """The same fields as NumPy arrays: cached views of CPU tensors, or new host copies from any other device."""
        if self.reward.is_cpu:
            return self._array_views
        return StepArrays(**self._convert_fields(lambda tensor: tensor.numpy(force=True)))

    @cached_property
    def _array_views(self) -> StepArrays:
        return StepArrays(**self._convert_fields(Tensor.numpy))
