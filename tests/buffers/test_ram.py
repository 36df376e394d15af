import re
from pathlib import Path

import psutil
import pytest
from harness import run_cli

from fulmen import UsageError
from fulmen.buffers import ram

GIB = 2**30
V1_UNLIMITED = 9223372036854771712
V2_MOUNT = "30 23 0:26 / {root} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1_MOUNTS = (
    "33 32 0:30 / {root}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n36 32 0:33 / {root}/memory rw - cgroup cgroup rw,memory"
)


@pytest.fixture
def install_cgroups(tmp_path, monkeypatch):
    """Replace /proc/self and the cgroup file system with files, on a machine of 1 TiB."""
    virtual_memory = psutil.virtual_memory()._replace(total=1024 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: virtual_memory)
    monkeypatch.setattr(ram, "_PROC_DIRECTORY", tmp_path)

    def install(membership, mounts, files):
        root = tmp_path / "cgroup fs"
        (tmp_path / "cgroup").write_text(membership + "\n")
        other_mount = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        (tmp_path / "mountinfo").write_text(other_mount + mounts.format(root=str(root).replace(" ", r"\040")) + "\n")
        for name, value in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{value}\n")

    return install


CGROUP_LAYOUTS = {
    "v2 container": ("0::/", V2_MOUNT, {"memory.max": 4 * GIB}),
    "v2 systemd scope": (
        "0::/user.slice/run-r1.scope",
        V2_MOUNT,
        {"user.slice/memory.max": 8 * GIB, "user.slice/run-r1.scope/memory.max": 4 * GIB, "other/memory.max": GIB},
    ),
    "v2 MemoryHigh": ("0::/a.service", V2_MOUNT, {"a.service/memory.max": "max", "a.service/memory.high": 4 * GIB}),
    "v2 SLURM limit on an ancestor": (
        "0::/slurm/job_7/step_0/task_0",
        V2_MOUNT,
        {"slurm/job_7/memory.max": 4 * GIB, "slurm/job_7/step_0/task_0/memory.max": "max"},
    ),
    "v1 SLURM limit on an ancestor": (
        "4:memory:/slurm/job_7/step_0\n2:cpu,cpuacct:/other\n0::/",
        V1_MOUNTS,
        {
            "memory/slurm/job_7/memory.limit_in_bytes": 4 * GIB,
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/other/memory.limit_in_bytes": GIB,
        },
    ),
    "v1 container that mounts its own subtree": (
        "4:memory:/docker/abc",
        "36 32 0:33 /docker/abc {root} ro - cgroup cgroup rw,memory",
        {"memory.limit_in_bytes": 4 * GIB},
    ),
    "v1 limit on an invisible ancestor": (
        "4:memory:/",
        V1_MOUNTS,
        {
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/memory.stat": f"cache 0\nhierarchical_memory_limit {4 * GIB}\nhierarchical_memsw_limit {GIB}",
        },
    ),
}


@pytest.mark.parametrize("layout", CGROUP_LAYOUTS)
def test_the_lowest_cgroup_limit_applies(layout, install_cgroups):
    install_cgroups(*CGROUP_LAYOUTS[layout])
    assert ram.find_memory_limit().byte_count == 4 * GIB


@pytest.mark.parametrize(
    ("variables", "expected_bytes"),
    [
        ({}, 1024 * GIB),
        ({"SLURM_MEM_PER_NODE": "4096"}, 4 * GIB),
        ({"SLURM_MEM_PER_NODE": "0"}, 1024 * GIB),
        ({"SLURM_MEM_PER_CPU": "1024", "SLURM_CPUS_ON_NODE": "6"}, 6 * GIB),
        ({"SLURM_MEM_PER_GPU": "8192", "SLURM_GPUS_ON_NODE": "2"}, 16 * GIB),
        ({"SLURM_MEM_PER_CPU": "1024"}, 1024 * GIB),
    ],
)
def test_the_slurm_allocation_applies_without_cgroups(variables, expected_bytes, install_cgroups, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert ram.find_memory_limit().byte_count == expected_bytes


def test_the_process_memory_counts_against_the_limit(install_cgroups):
    process_bytes = psutil.Process().memory_info().rss
    install_cgroups("0::/", V2_MOUNT, {"memory.max": 2 * process_bytes})
    with pytest.raises(UsageError, match=r"memory\.max") as error:
        ram.check_memory_fits("buffer.capacity", int(1.5 * process_bytes), row_bytes=1)
    suggested_rows = int(re.search(r"=(\d+) would fit", str(error.value))[1])
    ram.check_memory_fits("buffer.capacity", suggested_rows, row_bytes=1)
    assert suggested_rows > 0.8 * process_bytes


def test_a_replay_above_the_slurm_allocation_is_refused_before_training(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "4096")
    result = run_cli("train", "algo=dqn", "buffer.capacity=2e8", "total_steps=2e8", "stop.minutes=0.01", "run_dir=run")
    result.assert_usage_error("buffer.capacity=200000000", "SLURM_MEM_PER_NODE=4096")
    assert not Path("run").exists()
