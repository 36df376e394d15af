"""The memory available to buffers: the machine's RAM, or a lower limit from a cgroup or from SLURM."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from fulmen.errors import UsageError

_PROC_DIRECTORY = Path("/proc/self")
_USABLE_FRACTION = 0.9
# Version 2 kills a process above memory.max, and throttles it almost to a halt above memory.high.
_CGROUP_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")
# Each is in MiB, per the count in the second variable.
_SLURM_LIMIT_VARIABLES = {
    "SLURM_MEM_PER_NODE": None,
    "SLURM_MEM_PER_CPU": "SLURM_CPUS_ON_NODE",
    "SLURM_MEM_PER_GPU": "SLURM_GPUS_ON_NODE",
}


class MemoryLimit(NamedTuple):
    byte_count: int
    source: str


def find_memory_limit() -> MemoryLimit:
    """Return the lowest limit on the total memory of this run's processes on this machine."""
    physical = MemoryLimit(psutil.virtual_memory().total, "this machine's RAM")
    return min([physical, *_read_slurm_limits(), *_read_cgroup_limits()], key=lambda limit: limit.byte_count)


def get_usable_bytes() -> float:
    return _USABLE_FRACTION * find_memory_limit().byte_count


def check_memory_fits(key: str, row_count: int, row_bytes: float, copies: int = 1) -> None:
    """Refuse `copies` buffers of `row_count` rows each, one per rank on this machine, if they cannot all fit."""
    limit = find_memory_limit()
    process_bytes = copies * psutil.Process().memory_info().rss  # most of a low limit goes to PyTorch itself
    usable_bytes = max(min(_USABLE_FRACTION * limit.byte_count, limit.byte_count - process_bytes), 0)
    required_bytes = row_count * row_bytes * copies
    if required_bytes <= usable_bytes:
        return
    max_rows = int(0.99 * usable_bytes / row_bytes / copies)  # the margin covers a different RSS in the next process
    rounded_rows = max_rows - max_rows % 10 ** max(len(str(max_rows)) - 2, 0)
    advice = f"{key}={rounded_rows} would fit." if rounded_rows else "No value fits within this limit."
    raise UsageError(
        f"{key}={row_count} needs {required_bytes / 1e9:,.1f} GB, and {usable_bytes / 1e9:,.1f} GB is available for "
        f"it within {limit.source} ({limit.byte_count / 1e9:,.1f} GB). {advice}"
    )


def _read_slurm_limits() -> Iterator[MemoryLimit]:
    """Read the job's allocation, which some clusters enforce by polling and not through a cgroup."""
    for size_variable, count_variable in _SLURM_LIMIT_VARIABLES.items():
        size = os.environ.get(size_variable, "")
        count = os.environ.get(count_variable, "") if count_variable else "1"
        if size.isdecimal() and count.isdecimal() and (mebibytes := int(size) * int(count)):  # 0 is the whole node
            yield MemoryLimit(mebibytes * 2**20, f"the SLURM allocation {size_variable}={size}")


def _read_cgroup_limits() -> Iterator[MemoryLimit]:
    """Read the limits that containers, systemd and SLURM set on this process's cgroup or on its ancestors."""
    for directory in _find_cgroup_directories():
        for path in (directory / name for name in _CGROUP_LIMIT_FILES):
            if (text := _read_kernel_file(path).strip()).isdecimal():
                yield MemoryLimit(int(text), f"the cgroup limit {path}")
        # Version 1 also reports the limit of ancestors that a container cannot see.
        if match := re.search(r"(?m)^hierarchical_memory_limit (\d+)$", _read_kernel_file(directory / "memory.stat")):
            yield MemoryLimit(int(match[1]), f"the cgroup limit in {directory / 'memory.stat'}")


def _find_cgroup_directories() -> Iterator[Path]:
    """Yield the directories of this process's memory cgroup and its visible ancestors. See cgroups(7)."""
    cgroup_by_filesystem = {}
    for line in _read_kernel_file(_PROC_DIRECTORY / "cgroup").splitlines():
        _, controllers, cgroup = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            cgroup_by_filesystem["cgroup" if controllers else "cgroup2"] = PurePosixPath(cgroup)

    for line in _read_kernel_file(_PROC_DIRECTORY / "mountinfo").splitlines():
        mount_fields, _, filesystem_fields = line.partition(" - ")
        filesystem, *_, options = filesystem_fields.split(" ")
        if filesystem not in cgroup_by_filesystem or (filesystem == "cgroup" and "memory" not in options.split(",")):
            continue
        mount_root, mount_point = map(_unescape_mount_field, mount_fields.split(" ")[3:5])
        with contextlib.suppress(ValueError):  # the mount shows another subtree
            relative = cgroup_by_filesystem[filesystem].relative_to(mount_root)
            yield from (Path(mount_point, ancestor) for ancestor in (relative, *relative.parents))


def _unescape_mount_field(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read_kernel_file(path: Path) -> str:
    """Return the text of `path`, or "" if this system has no such file or denies access to it."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
