import platform
import resource

import pytest
import torch

from fulmen.runtime.allocator import retain_freed_memory

FLOAT_COUNT = 2**24  # twice the largest block that glibc would reuse


def count_faults_of_repeated_allocation():
    """Return the lowest count of several rounds, since the heap may grow in the first ones."""
    fault_counts = []
    for _ in range(4):
        previous_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        torch.ones(FLOAT_COUNT)
        fault_counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - previous_count)
    return min(fault_counts)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_large_block_is_reused_without_page_faults():
    with retain_freed_memory():
        assert count_faults_of_repeated_allocation() < 16  # with huge pages, a new block has 32
