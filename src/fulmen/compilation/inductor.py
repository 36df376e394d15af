"""Compiling graphs with Inductor's private API. This module is imported only on tested PyTorch versions."""

import contextlib
import hashlib
import logging
import os
import platform
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch._inductor.runtime.cache_dir_utils import cache_dir

from fulmen.compilation.build_cache import load_or_build_graph
from fulmen.runtime.overrides import override_attribute

_CPU_OPTIONS: dict[str, Any] = {
    "cpp_wrapper": True,  # no Python between the kernels
    "fallback_random": True,  # the same random numbers as in eager mode
    "compile_threads": 1,  # no pool of worker processes
    "cpp.min_chunk_size": 1024,  # elements per thread. For fewer, a barrier costs more than the loop
    "size_asserts": False,  # `Graph` and Dynamo's guards have checked the layouts
    "alignment_asserts": False,
    # These only shorten compilation, from 20 s to 8 s.
    "cpp.vec_isa_ok": True,
    "cpp_cache_precompile_headers": False,
    "pattern_matcher": False,
    "use_joint_graph_passes": False,
    "layout_optimization": False,
}

_MAX_RECOMPILE_COUNT = 4
_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"

# Inductor imports this module to compile for the CPU too, and it then warns that there is no CUDA runtime.
logging.getLogger("torch.utils.cpp_extension").addFilter(lambda record: "No CUDA runtime" not in record.getMessage())


def compile_with_autograd(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """`torch.compile`, with the calls of `torch.autograd.grad` inside the graph."""
    options = _CPU_OPTIONS if device.type == "cpu" else None
    compiled = torch.compile(function, fullgraph=True, dynamic=False, options=options)

    def call_compiled_function(*args: Any, **kwargs: Any) -> Any:
        with (
            torch._dynamo.config.patch(trace_autograd_ops=True, recompile_limit=_MAX_RECOMPILE_COUNT),
            _quote_library_path(),
        ):
            return compiled(*args, **kwargs)

    return call_compiled_function


def compile_graph_module(module: fx.GraphModule, inputs: list[Tensor]) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """The cache key is the traced graph. Inductor's own cache is consulted only after seconds of lowering."""
    layouts = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs]
    machine = (platform.machine(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads(), os.cpu_count())
    key = repr((module.code, layouts, machine, torch.__version__, _CPU_OPTIONS))

    def generate_source(directory: Path) -> str:
        with _use_cache_directory(directory):
            return _generate_source(module, inputs)

    def load_source(directory: Path, source: str) -> Callable[[list[Tensor]], Sequence[Tensor]]:
        with _use_cache_directory(directory):
            return PyCodeCache.load(source).call

    with config.patch(_CPU_OPTIONS), _quote_library_path():
        pick_vec_isa()  # builds its probes once, in the shared directory
        digest = hashlib.sha256(key.encode()).hexdigest()
        return load_or_build_graph(Path(cache_dir()), digest, generate_source, load_source)


def _generate_source(module: fx.GraphModule, inputs: list[Tensor]) -> str:
    """Return the source of Inductor's module, which is called without AOTAutograd's wrappers."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner  # slow, and not needed for a cached build

    expected_counts, sources = _count_inputs_and_outputs(module.graph), []

    def compile_lowered_graph(lowered: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        counts = _count_inputs_and_outputs(lowered.graph)
        compiled: Any = compile_fx_inner(lowered, *args, **kwargs)
        if counts != expected_counts or compiled.constants:
            raise RuntimeError("the compiled graph cannot be called without its wrappers")
        sources.append(compiled.source_code)
        return compiled

    with torch.no_grad(), torch._functorch.config.patch(enable_autograd_cache=False):
        compile_fx(module, inputs, inner_compile=compile_lowered_graph, config_patches=_CPU_OPTIONS)
    (source,) = sources
    return source


def _count_inputs_and_outputs(graph: fx.Graph) -> tuple[int, int]:
    outputs = graph.output_node().args[0]
    assert isinstance(outputs, Sequence)
    return len(graph.find_nodes(op="placeholder")), len(outputs)


@contextlib.contextmanager
def _use_cache_directory(directory: Path) -> Iterator[None]:
    """Inductor's `temporary_cache_dir` would also clear its in-memory caches, which take seconds to fill."""
    previous_directory = os.environ[_CACHE_VARIABLE]  # `cache_dir` has set it
    os.environ[_CACHE_VARIABLE] = str(directory)
    try:
        yield
    finally:
        os.environ[_CACHE_VARIABLE] = previous_directory


def _quote_library_path() -> contextlib.AbstractContextManager[None]:
    """Prevents a fault: before torch 2.14, Inductor's command line breaks if torch's path contains a space."""
    path = str(Path(torch.__file__).parent / "lib")
    if shlex.quote(path) == path or torch.__version__ >= "2.14":
        return contextlib.nullcontext()
    from torch.utils import cpp_extension

    return override_attribute(cpp_extension, "TORCH_LIB_PATH", shlex.quote(path))
