"""Restoring the process-wide state that a run changes, for a caller that continues afterwards."""

import contextlib
import signal
import sys
import threading
import warnings
from collections.abc import Iterator

from fulmen.cli.launch.console import restore_output
from fulmen.import_paths import restore_import_path
from fulmen.runtime.overrides import override_environment


@contextlib.contextmanager
def restore_process_state() -> Iterator[None]:
    """PyTorch is imported inside the block, since importing it changes environment variables and warning filters."""
    with (
        override_environment(),
        _restore_signal_handlers(),
        warnings.catch_warnings(),
        restore_output(),
        restore_import_path(),
        _restore_torch_state(),
    ):
        yield


@contextlib.contextmanager
def _restore_signal_handlers() -> Iterator[None]:
    is_main_thread = threading.current_thread() is threading.main_thread()  # no other thread can set a handler
    previous = (
        {signal_number: signal.getsignal(signal_number) for signal_number in signal.valid_signals()}
        if is_main_thread
        else {}
    )
    try:
        yield
    finally:
        for signal_number, handler in previous.items():
            if handler is not None and signal.getsignal(signal_number) != handler:
                signal.signal(signal_number, handler)


@contextlib.contextmanager
def _restore_torch_state() -> Iterator[None]:
    import torch
    from pytorch_lightning.utilities import rank_zero_only

    from fulmen.runtime.lightning import set_logging_rank
    from fulmen.runtime.randomness import fork_rng
    from fulmen.runtime.threads import use_threads

    # `trainer.deterministic` and `trainer.benchmark` set these.
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    was_benchmarking = torch.backends.cudnn.benchmark
    excepthook = sys.excepthook  # `init_process_group` wraps it, to prefix each traceback with the rank
    logging_rank = rank_zero_only.rank  # type: ignore[attr-defined]
    try:
        with fork_rng(), use_threads(torch.get_num_threads()):
            yield
    finally:
        if torch.are_deterministic_algorithms_enabled() != was_deterministic:
            torch.use_deterministic_algorithms(was_deterministic, warn_only=was_warn_only)
        torch.backends.cudnn.benchmark = was_benchmarking
        sys.excepthook = excepthook
        set_logging_rank(logging_rank)
