import os
import sys
from pathlib import Path

from harness import run_subprocess

KERNEL_MODULE = """
from fulmen.functional.kernels import compile_kernel

@compile_kernel
def add_one(x):
    return x + 1
"""


def test_a_kernel_compiles_with_no_writable_cache_directory():
    """Files stand where Numba would create its directories, since permissions do not restrict root."""
    Path("kernel_module.py").write_text(KERNEL_MODULE)
    Path("__pycache__").touch()
    Path("not_a_directory").touch()
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment["HOME"] = str(Path("not_a_directory").resolve())
    script = "from kernel_module import add_one; print(add_one(1), len(add_one.signatures))"
    assert run_subprocess(sys.executable, "-c", script, env=environment).assert_success().stdout.split() == ["2", "1"]
