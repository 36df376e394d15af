"""Reading the `info` of a vector env of tensors, with no read from its device in a step."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fulmen.envs.tensor_reader import TensorReader, Tensors
from fulmen.errors import UsageError, format_name_suggestion

_TERMS_KEY = "log"  # as in Isaac Lab, mjlab and rsl_rl
_METRIC_PREFIX = "env/"


class LoggedTerms:
    """Sums the values in `info["log"]` over the steps that have them, as rsl_rl does. A tensor counts as its mean."""

    def __init__(self) -> None:
        self._number_totals: dict[str, tuple[float, int]] = {}
        self._tensor_totals: dict[tuple[tuple[str, ...], torch.device], tuple[Tensor, int]] = {}

    def add_info(self, info: Mapping[str, Any]) -> None:
        terms = info.get(_TERMS_KEY)
        if not isinstance(terms, Mapping):
            return
        scalars_by_device: dict[torch.device, Tensors] = {}
        for name, value in terms.items():
            if isinstance(value, Tensor) and value.numel():
                scalars_by_device.setdefault(value.device, {})[name] = value.float().mean() if value.ndim else value
            elif isinstance(value, int | float | np.number | np.ndarray):
                _add_total(self._number_totals, name, float(np.mean(value)), 1)
        for device, scalars in scalars_by_device.items():  # two kernels, however many terms there are
            _add_total(self._tensor_totals, (tuple(scalars), device), torch.stack(list(scalars.values())).double(), 1)

    def pop_totals(self) -> dict[str, tuple[float, int]]:
        """Return each term's sum and count since the last call, by metric name. This reads from the device."""
        totals, self._number_totals = self._number_totals, {}
        while self._tensor_totals:
            (names, _), (sums, count) = self._tensor_totals.popitem()
            for name, total in zip(names, sums.tolist(), strict=True):
                _add_total(totals, name, total, count)
        return {f"{_METRIC_PREFIX}{name}": total for name, total in totals.items() if not name.startswith("_")}


def _add_total(totals: dict[Any, Any], key: Any, value: Any, count: int) -> None:
    previous_sum, previous_count = totals.get(key, (0.0, 0))
    totals[key] = (previous_sum + value, previous_count + count)


class InfoValues:
    """Reads the keys of `env.log_info` and `env.log_info_sum`. A dotted key selects from nested dicts."""

    def __init__(self, reader: TensorReader, last_step_keys: Sequence[str], summed_keys: Sequence[str]) -> None:
        self._reader, self._last_step_keys = reader, last_step_keys
        self._keys = tuple(dict.fromkeys([*last_step_keys, *summed_keys]))
        self._unseen_keys = set(self._keys)

    def read_values(self, info: Mapping[str, Any], is_done: Tensor) -> Tensors:
        """Where `is_done`, `info["final_info"]` takes precedence. A key that a step lacks counts as 0."""
        values, final_info = {}, info.get("final_info")
        for key in self._keys:
            value, final_value = self._read_value(info, key), self._read_value(final_info, key)
            value = torch.zeros_like(is_done, dtype=torch.float32) if value is None else value.clone()
            values[key] = value if final_value is None else torch.where(is_done, final_value, value)
        if self._unseen_keys and is_done.any():  # a key may come with an episode's last step only
            key = min(self._unseen_keys)
            setting = "env.log_info" if key in self._last_step_keys else "env.log_info_sum"
            suggestion = format_name_suggestion(key, [*_iterate_keys(info), *_iterate_keys(final_info)])
            raise UsageError(
                f"{setting}={key}, but no step of the first episode of {self._reader.env_name} has that key in its "
                f"info. {suggestion}".strip()
            )
        return values

    def _read_value(self, info: Any, key: str) -> Tensor | None:
        if (value := _find_value(info, key)) is None:
            return None
        self._unseen_keys.discard(key)
        if isinstance(value, np.ndarray | np.generic):
            value = torch.as_tensor(value, device=self._reader.device)
        if isinstance(value, Tensor) and not value.ndim:
            value = value.expand(self._reader.num_envs)
        return self._reader.read_numbers(value, f"info[{key!r}]")


def _find_value(info: Any, key: str) -> Any:
    if not isinstance(info, Mapping):
        return None
    parent, _, child = key.partition(".")
    return info[key] if key in info else _find_value(info.get(parent), child)


def _iterate_keys(info: Any, prefix: str = "") -> Iterator[str]:
    for key, value in info.items() if isinstance(info, Mapping) else ():
        if str(key).startswith(("_", "final_")):
            continue
        yield from _iterate_keys(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [f"{prefix}{key}"]
