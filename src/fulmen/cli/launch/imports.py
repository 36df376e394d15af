"""Importing PyTorch and Lightning without the garbage collector, whose passes take 40% of the import time."""

import atexit
import gc
import importlib
import sys
from types import ModuleType


def import_module_without_gc(name: str) -> ModuleType:
    if name not in sys.modules:
        gc.disable()
        try:
            importlib.import_module(name)
        finally:
            gc.freeze()  # module objects live until exit, so later collections can skip them too
            gc.enable()
            atexit.register(gc.unfreeze)  # Triton's bindings report frozen objects as leaks at exit
    return sys.modules[name]
