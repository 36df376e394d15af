"""Replaying a function's PyTorch calls without the Python code between them.

That code takes half of the time of acting with a small network. A tape makes uncompiled ppo_cartpole 1.14 times as
fast.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, override

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fulmen.compilation.traceable import is_traceable

type _Call = tuple[Callable[..., Any], list[int], int | slice]
"""A function, the registers of its arguments, and the registers for its results."""


class Tape:
    """The first call runs and records `function`. Later calls repeat its PyTorch calls, with bit-identical results.

    `function` must work in place on tensors that it refers to. If `module` is not traceable, nothing is recorded.
    """

    def __init__(self, function: Callable[[], None], module: nn.Module) -> None:
        self.function, self.module = function, module
        self._replay: Callable[[], None] | None = None

    def __call__(self) -> None:
        if self._replay is None and not is_traceable(self.module):
            self._replay = self.function
        if self._replay is not None:
            self._replay()
            return
        with _Recorder() as recorder:
            self.function()
        self._replay = recorder.make_replay_function()

    def clear_recording(self) -> None:
        self._replay = None


class _Recorder(TorchFunctionMode):
    """Translates PyTorch calls into instructions over a list of registers, which hold constants and results."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[_Call] = []
        self._registers: list[Any] = []  # these references also keep the ids of results unique
        self._result_indices: dict[int, int] = {}

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs = result if isinstance(result, tuple | list) else (result,)
        is_identity = bool(args) and result is args[0] and not func.__name__.endswith("_")
        if func is Tensor.__setitem__ or (outputs and isinstance(outputs[0], Tensor) and not is_identity):
            if kwargs:
                func, args = _convert_keywords_to_positional(func, list(kwargs)), (*args, *kwargs.values())
            self._record_call(func, args, result)
        return result

    def _record_call(self, function: Callable[..., Any], arguments: Sequence[Any], result: Any) -> int:
        """Return the index of the first register of `result`."""
        indices = [self._find_register(argument) for argument in arguments]
        start = len(self._registers)
        is_sequence = isinstance(result, tuple | list) and function is not _pack_arguments
        for output in result if is_sequence else [result]:
            if isinstance(output, Tensor):
                self._result_indices[id(output)] = len(self._registers)
            self._registers.append(output)
        destination = slice(start, len(self._registers)) if is_sequence else start
        self._calls.append((function, indices, destination))
        return start

    def _find_register(self, value: Any) -> int:
        if id(value) in self._result_indices:
            return self._result_indices[id(value)]
        if isinstance(value, tuple | list) and any(isinstance(item, Tensor) for item in value):
            return self._record_call(_pack_arguments, value, value)
        self._registers.append(value)
        return len(self._registers) - 1

    def make_replay_function(self) -> Callable[[], None]:
        registers, calls = self._registers, _reuse_registers(self._calls, self._registers)
        instructions = [(function, _make_getter(indices), destination) for function, indices, destination in calls]

        def replay_instructions() -> None:
            for function, get_arguments, destination in instructions:
                registers[destination] = function(*get_arguments(registers))

        return replay_instructions


def _reuse_registers(calls: list[_Call], registers: list[Any]) -> list[_Call]:
    """Store each result over an earlier result that its call is the last to read, which frees that tensor.

    Otherwise the activations of a large batch all stay allocated, and no longer fit the CPU's cache: at 1,024 rows,
    `act_batch` takes 12% longer.
    """
    last_readers = {index: position for position, (_, indices, _) in enumerate(calls) for index in indices}
    new_indices: dict[int, int] = {}
    new_calls: list[_Call] = []
    for position, (function, indices, destination) in enumerate(calls):
        argument_indices = [new_indices.get(index, index) for index in indices]
        if isinstance(destination, int):
            dead_indices = [new_indices[i] for i in indices if i in new_indices and last_readers[i] == position]
            new_indices[destination] = dead_indices[0] if dead_indices else destination
            registers[destination] = None
            destination = new_indices[destination]
        new_calls.append((function, argument_indices, destination))
    return new_calls


def _pack_arguments(*arguments: Any) -> tuple[Any, ...]:
    return arguments


def _convert_keywords_to_positional(function: Callable[..., Any], keywords: list[str]) -> Callable[..., Any]:
    """Return `function` with the values of `keywords` as its last positional arguments."""
    count = len(keywords)
    return lambda *values: function(*values[:-count], **dict(zip(keywords, values[-count:], strict=True)))


def _make_getter(indices: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))
