import os
import sys
from pathlib import Path

from harness import run_subprocess

SCRIPT = """
import torch
from fulmen.compilation.tracing import compile_without_guards
function = compile_without_guards(lambda x: [2 * x + 1], [torch.ones(3)])
print(function([torch.arange(3.0)])[0].tolist())
"""


def test_a_truncated_build_is_rebuilt_and_an_intact_one_is_reused(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(Path("cache").absolute()))

    def build_and_run_library():
        assert run_subprocess(sys.executable, "-c", SCRIPT).assert_success().stdout == "[1.0, 3.0, 5.0]\n"
        (library,) = Path("cache/fulmen-builds").rglob("*.so")
        return library

    library = build_and_run_library()
    os.truncate(library, library.stat().st_size // 2)
    modified_time = build_and_run_library().stat().st_mtime_ns
    assert build_and_run_library().stat().st_mtime_ns == modified_time
