"""Keeping freed memory in the process, for updates whose activations are large."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

MIN_RETAINED_FLOATS = 2**20
"""In one activation. glibc reuses smaller blocks by default."""

# The parameters of `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_RETAINING_SETTINGS = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}
# Any call of `mallopt` stops glibc from raising the two thresholds on demand. These are the highest that it would set.
_DEFAULT_SETTINGS = {_M_MMAP_MAX: 65_536, _M_MMAP_THRESHOLD: 32 << 20, _M_TRIM_THRESHOLD: 64 << 20}


@contextlib.contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Otherwise glibc returns the activations to the kernel after each update, and the next one faults them in again.

    It makes PPO's update 1.45 times as fast on 16,384 CartPole envs. With any other C library, it has no effect.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    library = ctypes.CDLL(None)
    for parameter, value in _RETAINING_SETTINGS.items():
        library.mallopt(parameter, value)
    try:
        yield
    finally:
        for parameter, value in _DEFAULT_SETTINGS.items():
            library.mallopt(parameter, value)
        library.malloc_trim(0)
