"""One seed per random stream, all derived from the run's seed."""

import enum

import numpy as np


class Stream(enum.IntEnum):
    """Derived seeds depend on these values, so append new members and never renumber."""

    WEIGHTS = 0
    TORCH = 1
    NUMPY = 2
    PYTHON = 3
    REPLAY = 4
    ENV = 5
    EVAL_ENV = 6
    EVAL_TORCH = 7
    EVAL_NUMPY = 8
    EVAL_PYTHON = 9


def derive_seed(seed: int, stream: Stream, index: int = 0) -> int:
    """Return a seed that fits int32, as ALE and `np.random.seed` require.

    A hash would collide in so few bits. This is one-to-one for seeds below 2**15 and indices below
    2**12; only the bits above those are hashed.
    """
    packed_bits = (seed % 2**15) << 16 | stream << 12 | index % 2**12
    offset = int(np.random.SeedSequence([seed >> 15, index >> 12]).generate_state(1)[0])
    return (packed_bits * 0x9E3779B1 + offset) % 2**31  # an odd factor permutes the residues


def derive_restart_seed(seed: int, *restart_keys: int) -> int:
    """Return a seed for a stream that restarts during a run, and must not repeat its earlier draws."""
    return int(np.random.SeedSequence([seed, *restart_keys]).generate_state(1)[0] >> 1)
