"""Capturing kernels into CUDA graphs, and replaying them with new inputs."""

import contextlib
import gc
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen.runtime.ranks import intercept_sums, sum_in_place

_UNKNOWN_VERSION = -1
_replay_indices = itertools.count()
_invalidated_graphs: list[torch.cuda.CUDAGraph] = []  # the allocators keep pointers to a graph whose capture failed


@contextlib.contextmanager
def use_new_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot capture. cuBLAS has one workspace per stream, which graphs then do not share."""
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.stream(torch.cuda.Stream(device)):
            yield
    finally:
        torch.cuda.synchronize(device)


@contextlib.contextmanager
def reject_synchronization() -> Iterator[None]:
    """Raise a `RuntimeError` for an operation that waits for the device, which would invalidate a capture."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # "a prototype feature"
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


class Capture:
    """The kernels that `function` launches on the current stream. Capturing runs none of them.

    A sum over ranks is not captured, so that any backend can compute it. It ends one graph and begins the next.
    """

    def __init__(
        self, function: Callable[[], Sequence[Tensor]], device: torch.device, storages: Iterable[torch.UntypedStorage]
    ) -> None:
        self.device = device
        self._references = (function, *storages)  # the graphs use this memory by its address
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._summands: list[Tensor] = []
        self._open_graph: torch.cuda.CUDAGraph | None = None
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()  # the allocator cannot release its cache during a capture
        with _pause_garbage_collection(), intercept_sums(self._split_graph):
            self._begin_graph()
            try:
                self.outputs = [output.detach() for output in function()]
            finally:
                self._end_graph()

    def replay_graphs(self, sum_over_ranks: Callable[[Tensor], None] = sum_in_place) -> None:
        """Overwrite `outputs`."""
        for graph, summand in zip(self._graphs, self._summands, strict=False):
            graph.replay()
            sum_over_ranks(summand)
        self._graphs[-1].replay()

    def _split_graph(self, summand: Tensor) -> None:
        self._end_graph()
        self._summands.append(summand)
        self._begin_graph()

    def _begin_graph(self) -> None:
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a call from another thread, such as NCCL's watchdog, invalidates the capture.
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        self._open_graph = graph

    def _end_graph(self) -> None:
        graph, self._open_graph = self._open_graph, None
        if graph is None:
            return
        try:
            graph.capture_end()
        except RuntimeError:
            _invalidated_graphs.append(graph)
            _leave_capture_mode(self._pool, self.device)
            raise
        self._graphs.append(graph)


def _leave_capture_mode(pool: Any, device: torch.device) -> None:
    """Prevents a fault: if `capture_end` raises, the allocator and the generator may still be in capture mode."""
    with contextlib.suppress(AttributeError, RuntimeError):  # a later release has ended it
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    with use_new_stream(device):  # only the end of a valid capture resets the generator
        graph, tensor = torch.cuda.CUDAGraph(), torch.zeros(1, device=device)
        graph.capture_begin(capture_error_mode="thread_local")
        tensor.add_(1)
        graph.capture_end()


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Prevents a fault: destroying an unreachable CUDA graph invalidates a running capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class StaticInputs:
    """The tensors at whose addresses a graph reads its arguments."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self._previous_arguments: list[tuple[Tensor, int]] = []
        """Those of the last call, with their version counters at that time."""
        self._replay_index = -1

    @torch.no_grad()
    def copy_arguments(self, arguments: list[Tensor]) -> None:
        """Call before each replay. Leading arguments that are unchanged since the last, as a rollout is, are skipped.

        Later ones may be a simulator's tensors, which it overwrites without incrementing their version counters.
        """
        previous_index, self._replay_index = self._replay_index, next(_replay_indices)
        is_consecutive = self._replay_index == previous_index + 1  # another graph's writes increment no counter either
        start = self._count_unchanged(arguments) if is_consecutive else 0
        self._previous_arguments[start:] = [(tensor, _get_version(tensor)) for tensor in arguments[start:]]
        if start < len(arguments):
            torch._foreach_copy_(self.tensors[start:], arguments[start:])

    def _count_unchanged(self, arguments: list[Tensor]) -> int:
        for index, (tensor, version) in enumerate(self._previous_arguments):
            if arguments[index] is not tensor or version == _UNKNOWN_VERSION or tensor._version != version:
                return index
        return len(self._previous_arguments)


def _get_version(tensor: Tensor) -> int:
    return _UNKNOWN_VERSION if tensor.is_inference() else tensor._version
