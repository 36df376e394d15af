"""Joining a Ray cluster, or starting a private one that contacts nothing outside this machine."""

import contextlib
import logging
import os
import secrets
import shlex
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from fulmen.distributed.reaper import run_reaper
from fulmen.distributed.signals import block_stop_signals
from fulmen.errors import UsageError, import_extra
from fulmen.runtime.overrides import override_attribute, override_environment

_AUTH_TOKEN = secrets.token_hex(32)  # one per process, since Ray reads it only once
_USER_HOME_VARIABLE = "FULMEN_HOME"
# A Unix socket's path has at most 103 bytes on macOS. Ray appends up to 64, and the scratch directory 20.
_MAX_TEMP_DIRECTORY_BYTES = 19


@contextlib.contextmanager
def connect_to_cluster(address: str | None) -> Iterator[None]:
    """Join the cluster at `address`, or start a private one. If Ray is initialised already, use it and leave it so."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        yield
        return
    with _join_cluster(address) if address else _start_private_cluster():
        yield


@contextlib.contextmanager
def use_private_environment() -> Iterator[Path]:
    """Set the environment variables for a private cluster's processes, and yield their scratch directory (mode 700).

    By default, Ray listens on the machine's external address, and a head node queries cloud metadata services even
    with usage statistics disabled. It skips those queries if its HOME contains a bootstrap config.
    """
    with tempfile.TemporaryDirectory(
        prefix="fulmen-", dir=_select_temp_directory(), ignore_cleanup_errors=True
    ) as scratch_directory:
        Path(scratch_directory, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "HOME": scratch_directory,
            _USER_HOME_VARIABLE: str(Path.home()),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, on Linux too
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": _AUTH_TOKEN,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",  # at Ray's default of 15, an actor gets 3% of a core that another job uses
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "PYTHONUSERBASE": sysconfig.get_config_var("userbase") or "",
        }
        with override_environment(**variables):
            yield Path(scratch_directory)


def restore_home_directory() -> None:
    """Set HOME back to the user's in a process that has the private environment, so that env code finds its files."""
    if _USER_HOME_VARIABLE in os.environ:
        os.environ["HOME"] = os.environ[_USER_HOME_VARIABLE]


def _select_temp_directory() -> str:
    """Return `TMPDIR` if Ray's socket paths fit under it and it needs no shell quoting, or else a system default."""
    for directory in (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm"):
        is_short = len(os.fsencode(directory)) <= _MAX_TEMP_DIRECTORY_BYTES
        if is_short and shlex.quote(directory) == directory and os.access(directory, os.W_OK):
            return directory
    raise UsageError(
        f"Ray's sockets need a writable directory whose path has at most {_MAX_TEMP_DIRECTORY_BYTES} characters and "
        f"no spaces, and /tmp is not writable. Set TMPDIR to one: it is {tempfile.gettempdir()} now."
    )


@contextlib.contextmanager
def _start_private_cluster() -> Iterator[None]:
    with use_private_environment() as scratch_directory, contextlib.ExitStack() as stack:
        ray = import_extra("ray", extra="ray")
        # Keeps Ray on loopback if the program imported it before RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER was set.
        stack.enter_context(override_attribute(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Ray sends each process SIGTERM and waits a second for it, which always times out while that signal is blocked.
        process_class = ray._private.services.ConsolePopen
        stack.enter_context(override_attribute(process_class, "terminate", process_class.kill))
        earlier_children = set(psutil.Process().children(recursive=True))
        with block_stop_signals():
            _initialize_ray(
                ray,
                "local",
                include_dashboard=False,
                job_config=_create_job_config(ray),
                _node_ip_address="127.0.0.1",
                _temp_dir=str(scratch_directory / "ray"),  # a subdirectory, since Ray sets its mode to 777
            )
            ray_processes = set(psutil.Process().children(recursive=True)) - earlier_children
            stack.enter_context(run_reaper(ray_processes, scratch_directory))
            stack.callback(ray.shutdown)
        restore_home_directory()
        yield


@contextlib.contextmanager
def _join_cluster(address: str) -> Iterator[None]:
    ray = import_extra("ray", extra="ray")
    try:
        _initialize_ray(ray, address, runtime_env=_create_runtime_env())
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise UsageError(f"Cannot join Ray at collector.address={address}: {str(error).splitlines()[0]}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _create_job_config(ray: ModuleType) -> Any:
    """Return a job config that adds nothing to the workers' `sys.path`, which PYTHONPATH makes the learner's."""

    class JobConfig(ray.job_config.JobConfig):  # type: ignore[name-defined]
        def _serialize(self) -> bytes:
            self._py_driver_sys_path: list[str] = []  # Ray prepends the working directory, which may be untrusted
            return super()._serialize()

    return JobConfig()


def _initialize_ray(ray: ModuleType, address: str, **options: Any) -> None:
    """Call `ray.init` without three side effects, for which it has no arguments."""
    constants = ray._private.ray_constants
    with (
        # Under `uv run`, Ray would upload the working directory and install all packages again.
        override_attribute(constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        # Its C++ handler would print a stack trace on SIGTERM.
        override_attribute(constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        # Its Python handler would exit on SIGTERM without a checkpoint.
        override_attribute(ray._private.utils, "set_sigterm_handler", lambda handler: None),
    ):
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)


def _create_runtime_env() -> dict[str, Any]:
    runtime_env: dict[str, Any] = {"py_modules": _find_user_modules()}
    # Ray starts workers through a shell without quoting the interpreter's path, and then waits for them indefinitely.
    if (quoted_executable := shlex.quote(sys.executable)) != sys.executable:
        runtime_env["py_executable"] = quoted_executable
    return runtime_env


def _find_user_modules() -> list[str]:
    """Return the paths of the modules and packages imported from the working directory, which other nodes lack."""
    user_paths = []
    for name, module in list(sys.modules.items()):
        if "." not in name and name not in ("__main__", "fulmen"):
            attributes = getattr(module, "__dict__", {})
            paths = attributes.get("__path__") or [attributes.get("__file__")]
            user_paths += [str(path) for path in paths if path and Path(path).parent == Path.cwd()]
    return user_paths
