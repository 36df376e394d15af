"""CUDA graphs on the CPU, for testing the mode `CAPTURED` without a GPU.

As on a GPU, a capture changes no tensor, a replay runs no Python code and uses the captured addresses, and reading a
tensor's value invalidates a capture. CUDA's own kernels, streams and allocator are not covered.
"""

import contextlib

import pytest
import torch
from pytorch_lightning import Callback
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fulmen.algorithms import execution
from fulmen.compilation.executor import ExecutionMode, Executor
from fulmen.compilation.write_log import WriteLog
from fulmen.nn import memory

_GPU = torch.device("cuda")
_READS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2")


def list_tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def get_address(tensor):
    return tensor.untyped_storage().data_ptr()


def is_device_read(operator, args):
    name = operator.overloadpacket.__name__
    has_mask = name in ("index", "index_put_") and any(index.dtype == torch.bool for index in list_tensors(args[1]))
    return name in _READS or has_mask


class RejectReadsMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if is_device_read(func, args):
            raise RuntimeError(f"called a synchronizing CUDA operation: {func}")
        return func(*args, **(kwargs or {}))


class RecordingMode(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.is_invalidated = [], False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if is_device_read(func, args):
            self.is_invalidated = True
            raise RuntimeError("operation not permitted when stream is capturing")
        result = func(*args, **kwargs)
        input_addresses = set(map(get_address, list_tensors(args, kwargs)))
        is_view = all(get_address(tensor) in input_addresses for tensor in list_tensors(result))
        if torch.Tag.inplace_view not in func.tags and (func._schema.is_mutable or not is_view):
            # `data` has a version counter of its own, and a real replay increments none.
            self.calls.append((func, *tree_map_only(torch.Tensor, lambda tensor: tensor.data, (args, kwargs, result))))
        return result


class EmulatedGraph:
    replay_count = 0

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.recording, write_log, self.exit_stack = (
            RecordingMode(),
            WriteLog(torch.device("cpu")),
            contextlib.ExitStack(),
        )
        self.exit_stack.callback(torch.set_rng_state, torch.get_rng_state())
        self.exit_stack.callback(write_log.undo_writes)
        self.exit_stack.enter_context(write_log)
        self.exit_stack.enter_context(self.recording)

    def capture_end(self):
        self.exit_stack.close()
        if self.recording.is_invalidated:
            raise RuntimeError("operation failed due to a previous error during capture")

    def replay(self):
        EmulatedGraph.replay_count += 1
        with torch.inference_mode(False), torch.no_grad():
            for operator, args, kwargs, captured in self.recording.calls:
                results = list_tensors(operator(*args, **kwargs))
                for destination, source in zip(list_tensors(captured), results, strict=True):
                    if destination.data_ptr() != source.data_ptr():
                        destination.copy_(source)


def emulate_cuda_graphs(monkeypatch):
    """Make runs on the CPU choose their execution mode as they do on a GPU."""
    debug_modes = contextlib.ExitStack()

    def set_sync_debug_mode(mode):
        if mode == "error":
            debug_modes.enter_context(RejectReadsMode())
        else:
            debug_modes.close()

    def unroll_stepwise(self, x, state, restarts=None):
        if len(x) == len(state):
            return forward(self, x, state)
        x = x.unflatten(0, (-1, len(state)))
        return self.unroll_stepwise(x, state, None if restarts is None else restarts.view(x.shape[:2]))

    replacements = {
        "CUDAGraph": EmulatedGraph,
        "Stream": lambda device: None,
        "stream": contextlib.nullcontext,
        "synchronize": lambda device: None,
        "current_device": lambda: 0,
        "graph_pool_handle": lambda: (0, 1),
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": set_sync_debug_mode,
        "mem_get_info": lambda device: (0, 0),  # so that a replay stays on the host
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    forward = memory.Memory.forward
    monkeypatch.setattr(memory.Memory, "forward", unroll_stepwise)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda device, pool: None, raising=False)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    should_compile = execution.should_compile
    monkeypatch.setattr(execution, "should_compile", lambda *arguments: should_compile(*arguments[:2], _GPU))
    monkeypatch.setattr(Executor, "_choose_mode", Executor._choose_gpu_mode)
    monkeypatch.setattr(EmulatedGraph, "replay_count", 0)


class EmulateCudaGraphs(Callback):
    """For a run in a subprocess. Replays do nothing on rank 1, which therefore falls back to eager execution."""

    def setup(self, trainer, algorithm, stage):
        emulate_cuda_graphs(monkeypatch := pytest.MonkeyPatch())
        if trainer.global_rank == 1:
            monkeypatch.setattr(EmulatedGraph, "replay", lambda graph: None)

    def on_train_end(self, trainer, algorithm):
        if trainer.global_rank == 0:
            assert_all_graphs_captured(algorithm)


def assert_all_graphs_captured(algorithm):
    executor = algorithm.context.executor
    assert executor.mode is ExecutionMode.CAPTURED
    assert all(graph.enabled for graph in executor.graphs)
    assert sum(len(graph.variants) for graph in executor.graphs) >= 2  # acting and an update
