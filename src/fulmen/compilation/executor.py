"""Choosing how the updates and the acting of a run are executed. Every mode computes the same function."""

import enum
import inspect
import logging
import os
import shutil
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from torch import nn

from fulmen.compilation.change_detector import ChangeDetector
from fulmen.compilation.graph import Graph, TracedGraph
from fulmen.compilation.guarded import compile_with_guards
from fulmen.compilation.tape import Tape
from fulmen.compilation.traceable import find_gradient_hook, find_untraceable_module, is_traceable
from fulmen.compilation.versions import is_tested_torch_version
from fulmen.errors import summarize_error
from fulmen.optim.optimizer import FlatOptimizer

log = logging.getLogger(__name__)

_MAX_CHANGE_COUNT = 3


class ExecutionMode(enum.Enum):
    EAGER = enum.auto()
    """Plain PyTorch."""
    GUARDED = enum.auto()
    """Each loss and its gradient go through `torch.compile`, which checks every Python value that they read."""
    TRACED = enum.auto()
    """On the CPU, a whole update is one graph, optimizer steps included, and is called without guards."""
    CAPTURED = enum.auto()
    """On a GPU, a whole update is replayed as a CUDA graph, or as one on each side of a sum over ranks."""


class Executor:
    """Compiles functions of `root` and of its bound `optimizers`, or with `enabled=False` leaves them eager.

    Each `compile_*` method returns a function with the signature of its argument. On a GPU, kernels are generated only
    with `use_triton`.
    """

    def __init__(
        self,
        root: nn.Module,
        optimizers: Sequence[FlatOptimizer],
        device: torch.device,
        enabled: bool,
        use_triton: bool = False,
    ) -> None:
        self.root, self.optimizers, self.device, self.use_triton = root, optimizers, device, use_triton
        if device.type == "cuda":  # an optimizer's first step, and the check of each graph, run outside a capture
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        self.mode = self._choose_mode() if enabled else ExecutionMode.EAGER
        self.graphs: list[Graph] = []
        self.tapes: list[Tape] = []
        self._change_detector: ChangeDetector | None = None
        self._change_count = 0

    def _choose_mode(self) -> ExecutionMode:
        is_cpu = self.device.type == "cpu"
        if is_cpu and not _has_cpp_compiler():
            log.warning("Running without compilation, which is slower: no C++ compiler was found.")
            return ExecutionMode.EAGER
        if reason := find_gradient_hook(self.root):
            log.warning(f"Running without compilation, which is slower: {reason}.")
            return ExecutionMode.EAGER
        if self.device.type == "cuda":
            return self._choose_gpu_mode()
        is_elementwise = all(optimizer.is_elementwise for optimizer in self.optimizers)
        if is_cpu and is_traceable(self.root) and is_tested_torch_version() and is_elementwise:
            return ExecutionMode.TRACED
        return ExecutionMode.GUARDED

    def _choose_gpu_mode(self) -> ExecutionMode:
        if (reason := find_capture_obstacle(self.root, self.optimizers)) is None:
            return ExecutionMode.CAPTURED
        log.info(f"Running without CUDA graphs, which is slower: {reason}.")
        return ExecutionMode.GUARDED if self.use_triton else ExecutionMode.EAGER

    def compile_graph[Function: Callable[..., Any]](self, function: Function) -> Function:
        """Compile any function of tensors, in the modes `TRACED` and `CAPTURED`."""
        if self.mode is ExecutionMode.CAPTURED:
            should_fuse = self.use_triton and is_tested_torch_version()
            return cast(Function, self._add_graph(self._create_cuda_graph(function, should_fuse)))
        if self.mode is ExecutionMode.TRACED:
            return cast(Function, self._add_graph(TracedGraph(function, self._log_failure)))
        return function

    def compile_acting(
        self, function: Callable[[], None], module: nn.Module, should_compile: bool
    ) -> Callable[[], None]:
        """Compile an in-place function of `module`. If that is not requested or possible, replay it from a `Tape`."""
        if self.mode is ExecutionMode.CAPTURED:
            return self._add_graph(self._create_cuda_graph(function, should_fuse=False))  # it copies from the host
        if should_compile and self.mode is ExecutionMode.TRACED:
            return self.compile_graph(function)
        self._start_change_detection()
        self.tapes.append(Tape(function, module))
        return self.tapes[-1]

    def compile_guarded_function[Function: Callable[..., Any]](self, function: Function) -> Function:
        """Compile a module-level function with `torch.compile`, in the mode `GUARDED`."""
        if self.mode is not ExecutionMode.GUARDED:
            return function
        compiled = compile_with_guards(function, self.device)

        def call_with_fallback(*args: Any, **kwargs: Any) -> Any:
            if self.mode is ExecutionMode.EAGER:
                return function(*args, **kwargs)
            try:
                return compiled(*args, **kwargs)
            except Exception as error:
                failure = error
            result = function(*args, **kwargs)  # an error in the function itself is raised here, unchained
            self.mode = ExecutionMode.EAGER
            self._log_failure(failure)
            return result

        return cast(Function, call_with_fallback)

    def invalidate_stale_graphs(self) -> bool:
        """Discard graphs and tapes if a value that they treat as constant has changed, and return whether one has.

        Call it whenever a user's code may have run.
        """
        if self._change_detector is None:
            self._start_change_detection()
            return False
        if not self._change_detector.has_changed():
            return False
        self._change_detector = ChangeDetector(self.root, self.optimizers)
        self._change_count += 1
        for graph in self.graphs:
            graph.variants.clear()
        for tape in self.tapes:
            tape.clear_recording()
        if self.mode is not ExecutionMode.EAGER and (reason := self._find_fallback_reason()):
            log.warning(f"Running without compilation from here on: {reason}.")
            self.mode = ExecutionMode.EAGER
            for graph in self.graphs:
                graph.enabled = False
        return True

    def _find_fallback_reason(self) -> str | None:
        if self.mode is ExecutionMode.GUARDED:
            return find_gradient_hook(self.root)
        if self._change_count > _MAX_CHANGE_COUNT:
            return (
                f"module or optimizer attributes changed {self._change_count} times (limit: {_MAX_CHANGE_COUNT}). "
                "Store values that change in tensors registered with `register_buffer`"
            )
        return find_gradient_hook(self.root) or find_untraceable_module(self.root)

    def _create_cuda_graph(self, function: Callable[..., Any], should_fuse: bool) -> Graph:
        from fulmen.compilation.cuda_graph import CudaGraph  # it imports PyTorch's private API

        optimizers = [optimizer.optimizer for optimizer in self.optimizers]
        return CudaGraph(function, self._log_failure, self.device, optimizers, should_fuse)

    def _add_graph(self, graph: Graph) -> Graph:
        self._start_change_detection()
        self.graphs.append(graph)
        return graph

    def _start_change_detection(self) -> None:
        if self._change_detector is None:
            self._change_detector = ChangeDetector(self.root, self.optimizers)

    def _log_failure(self, error: Exception) -> None:
        log.warning(f"Running part of the algorithm without compilation: {summarize_error(error)}")
        log.debug("".join(traceback.format_exception(error)))


def find_capture_obstacle(root: nn.Module, optimizers: Iterable[FlatOptimizer]) -> str | None:
    """Return why the updates of `root` cannot be CUDA graphs, or None if they can."""
    for optimizer in optimizers:
        if not (optimizer.is_elementwise and "capturable" in inspect.signature(optimizer.factory.func).parameters):
            return f"the optimizer {optimizer.name} cannot be captured"
    return find_untraceable_module(root)


def _has_cpp_compiler() -> bool:
    """Look for the executable that Inductor would use."""
    default_name = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    return shutil.which(os.environ.get("CXX", default_name)) is not None
