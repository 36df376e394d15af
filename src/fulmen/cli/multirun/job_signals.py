"""Stopping a sweep's job in a launcher's worker process, where the request may come before training has started."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from fulmen.runtime.signals import SignalListener

POLL_SECONDS = 0.1

type SignalHandler = Callable[[int, FrameType | None], Any]


@contextlib.contextmanager
def stop_training_when(is_stop_requested: Callable[[], bool]) -> Iterator[None]:
    """Raise SIGTERM once `is_stop_requested()` and the run is listening, unless it has received a signal itself."""
    has_exited = threading.Event()

    def poll_request() -> None:
        while not has_exited.wait(POLL_SECONDS):
            if (listener := SignalListener.active) and is_stop_requested():
                if listener.received_signal is None:
                    signal.raise_signal(signal.SIGTERM)
                return

    thread = threading.Thread(target=poll_request, name="fulmen-stop-request", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_exited.set()
        thread.join()


def install_handler(signal_numbers: list[int], handler: SignalHandler) -> dict[int, Any]:
    """Handle the signals in this process, and return the previous handlers. A forked child gets the default action."""
    owner_pid = os.getpid()

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        if os.getpid() == owner_pid:
            handler(signal_number, frame)
        else:  # terminating an env's subprocess must not stop the sweep
            signal.signal(signal_number, signal.SIG_DFL)
            signal.raise_signal(signal_number)

    return {signal_number: signal.signal(signal_number, handle_signal) for signal_number in signal_numbers}


@contextlib.contextmanager
def handle_signals(signal_numbers: list[int], handler: SignalHandler) -> Iterator[None]:
    previous_handlers = install_handler(signal_numbers, handler)
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)


def get_stop_signals() -> list[int]:
    """Return SIGINT, SIGTERM and, unless it is ignored as under nohup, SIGHUP."""
    hangup = getattr(signal, "SIGHUP", None)
    is_hangup_handled = hangup is not None and signal.getsignal(hangup) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if is_hangup_handled else [])]
