"""Handling termination signals. The first requests a graceful stop, and the second aborts the running code."""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import ClassVar

log = logging.getLogger(__name__)

_ALWAYS_HANDLED = (signal.SIGINT, signal.SIGTERM)
# These terminate a process by default. One that is ignored, as SIGHUP is under nohup, or has a handler is not changed.
_HANDLED_IF_DEFAULT = ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM", "SIGBREAK")

# `timeout`, torchrun, uv and shells forward a signal that the process group has already received.
DUPLICATE_WINDOW_SECONDS = 0.5
_ABORT_TIMEOUT_SECONDS = 5.0


class _Cancelled(BaseException):
    """Unwinds the function that `call_until_signal` is running."""


class SignalListener:
    """Stores the first stop signal in `received_signal`. The second raises KeyboardInterrupt in the main thread.

    Python runs a handler only between bytecodes, so a thread reads the signals from the wakeup descriptor too. It
    calls `on_unresponsive` if the listener is still open `_ABORT_TIMEOUT_SECONDS` after the second signal.
    """

    active: ClassVar["SignalListener | None"] = None

    def __init__(self) -> None:
        self.received_signal: int | None = None
        self.on_unresponsive: Callable[[], None] | None = None
        self.can_abort = True
        self.is_cancellable = False
        self._should_abort = False
        self._closed = threading.Event()

    def install_handlers(self) -> None:
        """Call in the main thread. The handlers stay until Lightning restores those from before `Trainer.fit`."""
        optional_signals = [getattr(signal, name) for name in _HANDLED_IF_DEFAULT if hasattr(signal, name)]
        self._signal_numbers = [
            *_ALWAYS_HANDLED,
            *(item for item in optional_signals if signal.getsignal(item) == signal.SIG_DFL),
        ]
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._previous_descriptor = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        for signal_number in self._signal_numbers:
            signal.signal(signal_number, self._handle_signal)
        self._thread = threading.Thread(target=self._watch_signals, name="fulmen-signals", daemon=True)
        self._thread.start()
        SignalListener.active = self

    def close(self) -> None:
        if SignalListener.active is not self:
            return
        SignalListener.active, self.can_abort = None, False
        signal.set_wakeup_fd(self._previous_descriptor)
        self._closed.set()
        self._writer.shutdown(socket.SHUT_WR)
        self._thread.join(timeout=1)  # it may be blocked on a full pipe to stdout
        self._writer.close()

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        self.received_signal = self.received_signal or signal_number
        if self._should_abort and self.can_abort:
            self.can_abort = False
            raise KeyboardInterrupt
        if self.is_cancellable:
            self.is_cancellable = False
            raise _Cancelled

    def _watch_signals(self) -> None:
        first_signal_time: float | None = None
        with self._reader:
            while data := self._reader.recv(1):
                if data[0] not in self._signal_numbers:
                    continue
                if first_signal_time is None:
                    first_signal_time, self.received_signal = time.monotonic(), self.received_signal or data[0]
                    message = (
                        f"{signal.Signals(data[0]).name}: stopping and saving. A second signal aborts the iteration."
                    )
                    threading.Thread(target=log.info, args=(message,), daemon=True).start()
                elif time.monotonic() - first_signal_time > DUPLICATE_WINDOW_SECONDS and not self._should_abort:
                    self._abort_main_thread(data[0])

    def _abort_main_thread(self, signal_number: int) -> None:
        self._should_abort = True
        if signal.getsignal(signal_number) != self._handle_signal:
            return
        if hasattr(signal, "pthread_kill"):  # this also interrupts a blocking system call
            signal.pthread_kill(threading.main_thread().ident or 0, signal_number)
        else:
            signal.raise_signal(signal_number)
        if self.on_unresponsive and not self._closed.wait(_ABORT_TIMEOUT_SECONDS):
            self.on_unresponsive()

    @classmethod
    def reset_handlers_after_fork(cls) -> None:
        """A process that an env forks must end on SIGTERM, and its signals are not the run's."""
        if listener := cls.active:
            cls.active = None
            signal.set_wakeup_fd(-1)
            for signal_number in listener._signal_numbers:
                signal.signal(
                    signal_number, signal.default_int_handler if signal_number == signal.SIGINT else signal.SIG_DFL
                )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=SignalListener.reset_handlers_after_fork)


def call_until_signal[Result](function: Callable[[], Result]) -> Result | None:
    """Return `function()`, or None as soon as a stop signal has arrived. For work that must not delay the save."""
    listener = SignalListener.active
    if listener is None:
        return function()
    try:
        try:
            listener.is_cancellable = True
            return None if listener.received_signal else function()
        finally:
            listener.is_cancellable = False
    except _Cancelled:
        return None


def disable_abort() -> None:
    """Keep a second signal from raising KeyboardInterrupt, since the run is already saving in order to end."""
    if SignalListener.active:
        SignalListener.active.can_abort = False
