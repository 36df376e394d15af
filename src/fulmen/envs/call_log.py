"""The log of `call_env_method` calls, which is replayed on new and resumed envs."""

import collections
import copy
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fulmen.envs.config import EnvConfig
from fulmen.errors import UsageError
from fulmen.runtime.plain import pack_state

log = logging.getLogger(__name__)

MAX_CALLS_PER_METHOD = 1_000
_READ_ONLY_METHODS = ("get_wrapper_attr", "has_wrapper_attr", "render", "state_dict")
_PATH_OR_SPECIAL_NAME = re.compile(r"[/\\:]|\.\.|^__")


class MethodCall(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    call_index: int | None = None
    """The number of logged calls before this one, or None if the call is not logged."""
    is_outside_training: bool = False
    """Whether the call was made before the envs' first reset in a `fit`, or after the `fit`."""


class CallLog:
    """Outlives the envs, so that it also holds the calls made before `fit` and between two fits."""

    def __init__(self, config: EnvConfig) -> None:
        self.call_count = 0
        self.applied_count = 0
        """The calls with a smaller `call_index` have already been applied to a borrowed env."""
        self._calls_by_method: dict[str, collections.deque[MethodCall]] = {}
        self._evicted_methods: set[str] = set()
        self._is_replay_enabled = config.restore
        self._opens_without_trust = isinstance(config.id, str) and ":" not in config.id

    def append_call(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], is_outside_training: bool = False
    ) -> MethodCall:
        """Return the call, with the arguments themselves. The log holds a copy of those that can be saved."""
        call = MethodCall(name, tuple(args), dict(kwargs), is_outside_training=is_outside_training)
        if name in _READ_ONLY_METHODS:
            return call
        call = call._replace(call_index=self.call_count)
        self.call_count += 1
        self._store_call(_copy_call(call) if _is_call_serializable(call) else call)
        return call

    def remove_last_call(self, call: MethodCall) -> None:
        """Undo the `append_call` that returned `call`."""
        if call.call_index is not None:
            self._get_method_calls(call).pop()
            self.call_count -= 1

    def _store_call(self, call: MethodCall) -> None:
        calls = self._get_method_calls(call)
        if len(calls) == calls.maxlen:
            self._evicted_methods.add(call.name)
        calls.append(call)

    def _get_method_calls(self, call: MethodCall) -> collections.deque[MethodCall]:
        """Each method has its own queue, so that a getter which is polled does not evict the calls of a setter."""
        key = f"{call.name}({call.args[0]!r})" if call.name == "set_wrapper_attr" and call.args else call.name
        return self._calls_by_method.setdefault(key, collections.deque(maxlen=MAX_CALLS_PER_METHOD))

    def list_calls(self, first_index: int = 0) -> list[MethodCall]:
        """Return the logged calls from `first_index` on, in order."""
        by_index = {call.call_index or 0: call for calls in self._calls_by_method.values() for call in calls}
        return [by_index[index] for index in sorted(by_index) if index >= first_index]

    def remove_training_calls(self) -> None:
        """Keep only the calls made outside training, so that a new run does not inherit an earlier run's curriculum."""
        calls = [call for call in self.list_calls() if call.is_outside_training]
        self._calls_by_method.clear()
        self._evicted_methods.clear()
        for call in calls:
            self._store_call(call)

    def state_dict(self) -> dict[str, Any]:
        calls, unserializable_methods = [], set()
        for call in self.list_calls():
            if _is_call_serializable(call):
                calls.append(call._asdict())
            else:
                unserializable_methods.add(call.name)
        return {
            "calls": calls,
            "call_count": self.call_count,
            "evicted_methods": sorted(self._evicted_methods),
            "unserializable_methods": sorted(unserializable_methods),
        }

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Call this before the envs are constructed. `state` is None for a checkpoint that has no log.

        A call made before this `fit` is dropped if the saved run made the same one, and otherwise follows the saved
        calls. So a script that is run again repeats no call, and a changed setting takes effect.
        """
        state = state or {"calls": [], "call_count": 0, "evicted_methods": [], "unserializable_methods": []}
        current_calls = self.list_calls()
        saved_calls = self._select_replayable_calls([MethodCall(**fields) for fields in state["calls"]])
        saved_by_index = {call.call_index: call for call in saved_calls}
        unmatched = [call for call in current_calls if not _are_calls_equal(call, saved_by_index.get(call.call_index))]
        new_calls = [call for call in unmatched if call.is_outside_training]
        # A call whose arguments cannot be saved is not lost if the script has made it again.
        lost_methods = set(state["unserializable_methods"]) - {call.name for call in new_calls}
        _warn_calls_not_replayed(lost_methods, "a checkpoint cannot hold their arguments")
        _warn_calls_not_replayed(state["evicted_methods"], f"the log holds the last {MAX_CALLS_PER_METHOD:,} of them")

        if unmatched:
            self.applied_count = min(self.applied_count, unmatched[0].call_index or 0)
        self.call_count, self._evicted_methods = state["call_count"], set(state["evicted_methods"])
        self._calls_by_method.clear()
        for call in saved_calls:
            self._store_call(call)
        for call in new_calls:
            self.append_call(call.name, call.args, call.kwargs)

    def _select_replayable_calls(self, calls: list[MethodCall]) -> list[MethodCall]:
        if not self._is_replay_enabled:
            _warn_calls_not_replayed((call.name for call in calls), "env.restore is false")
            return []
        if not self._opens_without_trust:
            return calls
        # Such a checkpoint may be untrusted. It must not reach Python's internals, or redirect `RecordVideo`.
        unsafe_methods = {call.name for call in calls if _has_path_or_private_name(call)}
        _warn_calls_not_replayed(unsafe_methods, "they hold a path or a private name")
        return [call for call in calls if call.name not in unsafe_methods]


def replay_call(call: MethodCall, apply_call: Callable[[MethodCall], Any], errors: dict[str, str]) -> None:
    """Record an error in `errors`. A getter may raise on a new env, as a success rate does before any episode."""
    try:
        apply_call(call)
    except Exception as error:
        errors[call.name] = repr(error)


def warn_replay_failed(errors: Mapping[str, str]) -> None:
    """`errors` maps a method's name to the error that it raised when a call of it was replayed."""
    for name, error in errors.items():
        log.warning(f"A logged call of the env method {name} raised when it was replayed, and is skipped: {error}")


def _warn_calls_not_replayed(names: Iterable[str], reason: str) -> None:
    if sorted_names := sorted(set(names)):
        log.warning(
            f"Not all earlier calls of {', '.join(sorted_names)} are replayed into the envs, because {reason}. "
            "What those calls changed is lost, unless the env saves it in state_dict() or you call them again."
        )


def _has_path_or_private_name(call: MethodCall) -> bool:
    texts = [str(value) for value in (*call.args, *call.kwargs.values()) if isinstance(value, str | bytes)]
    return call.name.startswith("_") or any(_PATH_OR_SPECIAL_NAME.search(text) for text in texts)


def _is_call_serializable(call: MethodCall) -> bool:
    try:
        pack_state([call.args, call.kwargs])
    except UsageError:
        return False
    return True


def _copy_call(call: MethodCall) -> MethodCall:
    try:
        return copy.deepcopy(call)
    except RuntimeError:  # a tensor that is part of an autograd graph
        return call


def _are_calls_equal(first: MethodCall, second: MethodCall | None) -> bool:
    if second is None or first.name != second.name or not _is_call_serializable(first):
        return False
    return _are_values_equal(pack_state([first.args, first.kwargs]), pack_state([second.args, second.kwargs]))


def _are_values_equal(first: Any, second: Any) -> bool:
    """Compare two results of `pack_state`."""
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_are_values_equal(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_are_values_equal, first, second))
    if isinstance(first, torch.Tensor):
        return torch.equal(first.cpu(), second.cpu())
    return bool(first == second)
