"""The process-wide random generators. Fulmen draws from PyTorch's; envs may draw from any of them."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fulmen.seeds import Stream, derive_seed

_CPU = torch.device("cpu")

TRAINING_STREAMS = (Stream.TORCH, Stream.NUMPY, Stream.PYTHON)
EVALUATION_STREAMS = (Stream.EVAL_TORCH, Stream.EVAL_NUMPY, Stream.EVAL_PYTHON)


def seed_generators(seed: int, rank: int, streams: tuple[Stream, ...] = TRAINING_STREAMS) -> None:
    torch_seed, numpy_seed, python_seed = (derive_seed(seed, stream, rank) for stream in streams)
    torch.manual_seed(torch_seed)
    np.random.seed(numpy_seed)
    random.seed(python_seed)


def get_generator_states(device: torch.device) -> dict[str, Any]:
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "numpy": np.random.get_state(),
        "python": random.getstate(),
    }


def restore_generators(states: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(states["torch"].cpu())
    if device.type == "cuda" and states["cuda"] is not None:
        torch.cuda.set_rng_state(states["cuda"].cpu(), device)
    np.random.set_state(states["numpy"])
    random.setstate(states["python"])


@contextlib.contextmanager
def fork_rng(device: torch.device = _CPU) -> Iterator[None]:
    """Restore the states of the generators of PyTorch, NumPy and `random` on exit."""
    states = get_generator_states(device)
    try:
        yield
    finally:
        restore_generators(states, device)
