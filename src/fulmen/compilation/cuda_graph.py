"""A function of tensors whose kernels are captured once on a GPU, and then replayed with one launch."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, override

import torch
from torch import Tensor, optim

from fulmen.compilation.capture import Capture, StaticInputs, reject_synchronization, use_new_stream
from fulmen.compilation.graph import CompiledFunction, FlatFunction, Graph
from fulmen.compilation.write_log import WriteLog
from fulmen.errors import summarize_error
from fulmen.optim.traced_step import reject_state_creation
from fulmen.runtime.randomness import fork_rng
from fulmen.runtime.ranks import intercept_sums

log = logging.getLogger(__name__)

# Kernels that add atomically round differently in each run, and Adam magnifies that for gradients near 0.
_TOLERANCE_OF_CHANGE = 0.05
_TOLERANCE_OF_VALUE = 1e-6
_ABSOLUTE_TOLERANCE = 1e-5


class CudaGraph(Graph):
    """The function must not read from `device`, and may use the host only for non-blocking copies of pinned memory.

    Each variant is checked before its first use. An eager call and a replay start from the same state, must have the
    same results, and are both undone. So every call that takes effect is a replay, in a resumed run too. Neither of
    the two communicates, so one rank can fall back to eager execution while the others replay.

    With `should_fuse`, the graph holds kernels that Inductor has generated, unless they fail or fail that check.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        on_failure: Callable[[Exception], None],
        device: torch.device,
        optimizers: Sequence[optim.Optimizer] = (),
        should_fuse: bool = False,
    ) -> None:
        super().__init__(function, on_failure)
        self.device, self.optimizers, self.should_fuse = device, optimizers, should_fuse

    @override
    def _create_example(self, tensor: Tensor) -> Tensor:
        if tensor.device != self.device:
            raise RuntimeError(f"an argument is on {tensor.device} instead of {self.device}")
        return tensor.detach().clone()

    @override
    def _compile_function(self, function: FlatFunction, examples: list[Tensor]) -> CompiledFunction:
        with use_new_stream(self.device):
            # The eager call also initialises cuBLAS and cuDNN for this stream, which a capture cannot do.
            write_log = WriteLog(self.device)
            with self._undo_effects(write_log):
                with reject_synchronization(), write_log:
                    outputs = function(*examples)
                expected = self._read_results(outputs, write_log)
            capture = self._capture_function(function, examples, write_log, expected)
        return _make_replay_function(capture, StaticInputs(examples), write_log)

    def _capture_function(
        self, function: FlatFunction, examples: list[Tensor], write_log: WriteLog, expected: list[Tensor]
    ) -> Capture:
        if self.should_fuse:
            try:
                fused_function = self._fuse_kernels(function, examples, write_log)
                return self._capture_and_check(lambda: fused_function(*examples), write_log, expected)
            except Exception as error:
                self.should_fuse = False
                log.warning(f"Running a CUDA graph without fused kernels: {summarize_error(error)}")
        return self._capture_and_check(lambda: function(*examples), write_log, expected)

    def _fuse_kernels(
        self, function: FlatFunction, examples: list[Tensor], write_log: WriteLog
    ) -> Callable[..., Sequence[Tensor]]:
        from fulmen.compilation import fusion  # it imports PyTorch's private compiler API

        with self._undo_effects(write_log):
            fused_function = fusion.fuse_kernels(function, examples)
            fused_function(*examples)
        return fused_function

    def _capture_and_check(
        self, function: Callable[[], Sequence[Tensor]], write_log: WriteLog, expected: list[Tensor]
    ) -> Capture:
        capture = Capture(function, self.device, write_log.storages.values())
        with self._undo_effects(write_log):
            capture.replay_graphs(_skip_sum)
            actual = self._read_results(capture.outputs, write_log)
        initial = [*map(torch.zeros_like, capture.outputs), *(write.previous_value for write in write_log.writes)]
        if not all(_are_close(*tensors) for tensors in zip(actual, expected, initial, strict=True)):
            raise RuntimeError("the results of its CUDA graph differ from those of eager execution")
        return capture

    @contextlib.contextmanager
    def _undo_effects(self, write_log: WriteLog) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for optimizer in self.optimizers:
                stack.enter_context(reject_state_creation(optimizer))
            stack.enter_context(fork_rng(self.device))
            stack.enter_context(intercept_sums(_skip_sum))
            stack.callback(write_log.undo_writes)
            stack.callback(torch.cuda.synchronize, self.device)  # a copy to pinned memory may be pending
            yield

    def _read_results(self, outputs: Sequence[Tensor], write_log: WriteLog) -> list[Tensor]:
        torch.cuda.synchronize(self.device)
        return [tensor.detach().clone() for tensor in (*outputs, *(write.tensor for write in write_log.writes))]


def _make_replay_function(capture: Capture, inputs: StaticInputs, write_log: WriteLog) -> CompiledFunction:
    written_indices = [index for index, tensor in enumerate(inputs.tensors) if write_log.has_written(tensor)]

    def replay_with_arguments(arguments: list[Tensor]) -> list[Tensor]:
        inputs.copy_arguments(arguments)
        capture.replay_graphs()
        for index in written_indices:
            arguments[index].copy_(inputs.tensors[index])
        return [output.clone() for output in capture.outputs]

    return replay_with_arguments


def _skip_sum(summand: Tensor) -> None:
    """Leave this rank's `summand` in place of the sum over ranks."""


def _are_close(actual: Tensor, expected: Tensor, initial: Tensor) -> bool:
    """The error is relative to the change from `initial`, since an update changes only a weight's last digits."""
    if actual.shape != expected.shape:
        return False
    if torch.equal(actual, expected):
        return True
    actual, expected, initial = (tensor.double().nan_to_num(0.0, 0.0, 0.0) for tensor in (actual, expected, initial))
    tolerance = _TOLERANCE_OF_CHANGE * (expected - initial).norm() + _TOLERANCE_OF_VALUE * expected.norm()
    return bool((actual - expected).norm() <= tolerance + _ABSOLUTE_TOLERANCE)
