"""`fulmen.run_training`: the `train` command as a function."""

import threading
from pathlib import Path

from fulmen.cli.launch import console
from fulmen.cli.launch.process_state import restore_process_state
from fulmen.errors import FulmenError, UsageError, format_error

# A run seeds and draws from the global random generators, so two at once would not be reproducible.
_training_lock = threading.RLock()


def run_training(*arguments: str) -> Path:
    """Train in this process as `fulmen train` does, presets included, and return the absolute run directory.

        run_directory = fulmen.run_training("algo=sac", "env=Pendulum-v1", "total_steps=2e4")

    Each argument is one `KEY=VALUE` override, without shell quoting, or `--config-dir=DIR`. An invalid setting raises
    `UsageError`. Ctrl-C, or another stop signal, saves the run and then raises `KeyboardInterrupt`. Signal handlers,
    environment variables, logging, the thread count and the random generators are restored afterwards. Calls from
    several threads run one after another.
    """
    for argument in arguments:
        if not isinstance(argument, str):
            raise UsageError(f'run_training takes one string per override, as in "algo=sac", but got {argument!r}.')
    with _training_lock, restore_process_state():
        console.configure_output()
        try:
            from fulmen.cli.single_run import run_single_job  # its imports set environment variables too

            return run_single_job(arguments)
        except SystemExit as error:  # from a module or a constructor that the config names
            raise FulmenError(format_error(error)) from None
