"""A worker process that serves method calls on one object. It and its descendants end with the parent."""

import contextlib
import functools
import gc
import inspect
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.util
import os
import pickle
import signal
import sys
import threading
import traceback
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, ClassVar

import cloudpickle
import torch
from gymnasium.vector.utils import CloudpickleWrapper

from fulmen.errors import FulmenError, UsageError
from fulmen.runtime.processes import call_in_background_after, kill_descendants, wait_for_process_exit

_IS_POSIX = os.name == "posix"

# Terminals, schedulers and service managers send these to every process of a job. The parent decides when to stop.
_JOB_SIGNALS = [
    getattr(signal, f"SIG{name}")
    for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "XCPU", "BREAK")
    if hasattr(signal, f"SIG{name}")
]


class EnvWorkerError(FulmenError):
    """An env raised in a worker, or the worker died. The message holds the env's own traceback."""


class ForkSafety:
    """The threads and CUDA context that env code has left in this process. Neither survives a fork."""

    _threads: ClassVar[weakref.WeakSet[threading.Thread]] = weakref.WeakSet()
    uses_cuda = False

    @classmethod
    @contextlib.contextmanager
    def monitor_env_code(cls) -> Iterator[None]:
        threads, had_cuda = set(threading.enumerate()), torch.cuda.is_initialized()
        try:
            yield
        finally:
            cls._threads.update(set(threading.enumerate()) - threads)
            cls.uses_cuda |= torch.cuda.is_initialized() and not had_cuda

    @classmethod
    def choose_start_method(cls) -> str:
        """Fork where that is safe: a spawned worker takes seconds to import PyTorch."""
        if sys.platform != "linux" or multiprocessing.get_start_method(allow_none=True) == "spawn":
            return "spawn"
        has_threads = any(thread.is_alive() for thread in cls._threads) or "jax" in sys.modules  # JAX's are native
        return "spawn" if cls.uses_cuda or has_threads else "fork"


class Worker:
    """Serves the object that `factory(*arguments)` returns. `factory` may be anything that cloudpickle takes."""

    def __init__(self, index: int, factory: Callable[..., Any], *arguments: Any) -> None:
        self.index, self.pending_replies = index, 0
        self._reply: Any = None
        self.connection, child_connection = multiprocessing.Pipe()
        start_method = ForkSafety.choose_start_method()
        context: Any = multiprocessing.get_context(start_method)
        serve_arguments = (child_connection, CloudpickleWrapper(factory), arguments, ForkSafety.uses_cuda)
        # Not daemonic, so that an env can start processes.
        self.process = context.Process(target=_serve_calls, args=serve_arguments)
        with child_connection, _hide_unguarded_script() if start_method == "spawn" else contextlib.nullcontext():
            _start_from_new_thread(self.process)
        # This also runs at exit, before multiprocessing joins its non-daemonic children.
        self.kill = multiprocessing.util.Finalize(self, _kill_worker, (self.process, self.connection), exitpriority=1)

    def send_call(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        message = _serialize_message((method, args, kwargs), "An argument")
        self.pending_replies += 1
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # `receive_result` reports the worker's exit
            self.connection.send_bytes(message)

    def receive_result(self) -> Any:
        """Return or raise the result of the latest call. Unread replies to earlier calls are dropped."""
        try:
            while self.pending_replies:
                self._read_reply()
        except (EOFError, ConnectionResetError):
            self.process.join(1)
            raise EnvWorkerError(f"Env worker {self.index} died with exit code {self.process.exitcode}.") from None
        if isinstance(self._reply, Exception):
            raise self._reply
        return self._reply

    def wait_for_reply(self, timeout_seconds: float) -> bool:
        """Return whether the reply to the latest call has arrived. That of a dead worker never does."""
        with contextlib.suppress(EOFError, OSError):
            while self.pending_replies and self.connection.poll(timeout_seconds):
                self._read_reply()
        return not self.pending_replies

    def _read_reply(self) -> None:
        self._reply = self.connection.recv()
        self.pending_replies -= 1


@contextlib.contextmanager
def _hide_unguarded_script() -> Iterator[None]:
    """A spawned process runs the main script again. With no `__name__` guard, that would start a second training."""
    main_module = sys.modules["__main__"]
    with contextlib.suppress(OSError, TypeError):  # a notebook has no source file, and is not run again
        if "__name__" not in inspect.getsource(main_module):
            sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module


def _start_from_new_thread(process: multiprocessing.Process) -> None:
    """A fork copies the calling thread's OpenMP pool without its threads, and parallel torch operations then hang."""
    errors: list[Exception] = []

    def start_process() -> None:
        if _IS_POSIX:  # the worker unblocks them once its handlers are installed
            signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)
        try:
            process.start()
        except Exception as error:
            errors.append(error)

    with warnings.catch_warnings():
        # Python warns of any other thread, even the one that waits here. `ForkSafety` has checked the env's threads.
        warnings.filterwarnings("ignore", r".*use of fork\(\) may lead to deadlocks", DeprecationWarning)
        thread = threading.Thread(target=start_process)
        thread.start()
        thread.join()
    if errors:
        raise errors[0]


def _kill_worker(process: multiprocessing.Process, connection: Connection) -> None:
    assert process.pid is not None
    if process.is_alive():
        kill_descendants(process.pid)  # also those that have left the worker's process group
    _kill_process_group(process.pid)
    process.kill()
    process.join()
    connection.close()


def _kill_process_group(pid: int) -> None:
    """This also kills the descendants whose parents have exited."""
    if _IS_POSIX:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def _serve_calls(
    connection: Connection, factory: CloudpickleWrapper, arguments: tuple[Any, ...], uses_cuda: bool
) -> None:
    gc.freeze()  # otherwise a garbage collection copies the pages of the parent's objects: 200 MB in each worker
    parent = multiprocessing.parent_process()
    assert parent is not None and parent.pid is not None
    call_in_background_after(functools.partial(wait_for_process_exit, parent.pid), _kill_own_processes)
    ignore_job_signals()
    if _IS_POSIX:
        # If an env's child kept this end open, the parent would not see the worker die.
        os.set_inheritable(connection.fileno(), False)
        os.register_at_fork(after_in_child=connection.close)
        # Reset the inherited fork server. An env that starts a process would wait on it, and get a ChildProcessError.
        vars(multiprocessing.forkserver)["_forkserver"].__init__()
    torch.set_num_threads(1)
    if uses_cuda:  # `EnvGenerators` seeds and switches the CUDA generator only if CUDA is already initialised
        torch.cuda.init()
    target, method = factory.fn(*arguments), ""
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has exited
        while method != "close":
            method, args, kwargs = connection.recv()
            connection.send_bytes(_call_method(target, method, args, kwargs))
    kill_descendants()


def _call_method(target: Any, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bytes:
    """Return the pickled result, or the pickled exception that the parent is to raise."""
    try:
        return _serialize_message(getattr(target, method)(*args, **kwargs), "The result")
    except UsageError as error:
        return pickle.dumps(error)
    except SystemExit as error:
        return pickle.dumps(EnvWorkerError(f"An env called sys.exit({error.code!r}) in its worker process."))
    except BaseException:
        return pickle.dumps(EnvWorkerError(f"An env raised in its worker process:\n{traceback.format_exc().rstrip()}"))


def _serialize_message(message: Any, description: str) -> bytes:
    """Only cloudpickle takes lambdas, and the classes of a script, which the other process may not have."""
    try:
        return bytes(cloudpickle.dumps(message))
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            f"{description} of an env's method must be picklable with env.vectorization=async: {error}."
        ) from None


def ignore_job_signals() -> None:
    """Install handlers that do nothing. SIG_IGN would be inherited, and an env could not terminate its children."""
    signal.set_wakeup_fd(-1)
    for number in _JOB_SIGNALS:
        signal.signal(number, lambda *_: None)
    if not _IS_POSIX:
        return
    for number in _JOB_SIGNALS:
        signal.siginterrupt(number, False)
    # In a process group of their own, an env's children do not get the Ctrl-C that is meant for the run.
    os.setpgid(0, 0)
    for number in (signal.SIGTTIN, signal.SIGTTOU):  # terminal access would stop a background group
        signal.signal(number, signal.SIG_IGN)
    block, unblock = (
        functools.partial(signal.pthread_sigmask, how, _JOB_SIGNALS) for how in (signal.SIG_BLOCK, signal.SIG_UNBLOCK)
    )
    worker_pid = os.getpid()

    def restore_default_handlers() -> None:
        if os.getppid() == worker_pid:
            for number in _JOB_SIGNALS:
                signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        unblock()

    # Blocking keeps a signal that arrives just after a fork pending until the child has its default handlers.
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore_default_handlers)
    unblock()


def _kill_own_processes() -> None:
    kill_descendants()
    _kill_process_group(os.getpid())
    os._exit(1)
