"""The `fulmen` command. PyTorch is imported only after the subcommand has been parsed."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from fulmen import __version__
from fulmen.cli import usage
from fulmen.cli.arguments import PARSERS
from fulmen.cli.launch import console, shutdown
from fulmen.cli.launch.imports import import_module_without_gc
from fulmen.errors import UsageError, format_name_suggestion

_COMMANDS = ("train", *PARSERS)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Without `arguments` this is the process's entry point, and nothing that the command started outlives it."""
    if arguments is not None:
        _run_command(arguments)
    shutdown.kill_descendants_at_exit()
    try:
        _run_command(sys.argv[1:])
    except SystemExit as request:
        shutdown.limit_shutdown_time(request.code if isinstance(request.code, int) else int(bool(request.code)))
        raise


def _run_command(arguments: Sequence[str]) -> NoReturn:
    command, *command_arguments = arguments or ["--help"]
    if command in ("--version", "-V") or "--version" in command_arguments:
        print(f"fulmen {__version__}")
        sys.exit(0)
    if command in ("--help", "-h", "help") or (command == "train" and {"--help", "-h"} & set(command_arguments)):
        print(usage.format_train_help() if command == "train" else usage.format_main_help())
        sys.exit(0)

    console.configure_output()
    try:
        if command not in _COMMANDS:
            raise UsageError(f"There is no command {command!r}. {format_name_suggestion(command, _COMMANDS)}")
        parsed = PARSERS[command]().parse_args(command_arguments) if command in PARSERS else command_arguments
        if Path("config.yaml").exists() and Path("checkpoints").is_dir():
            os.environ["PYTHONSAFEPATH"] = "1"  # `python -c` in a spawned worker would import from this run directory
        sys.exit(import_module_without_gc(f"fulmen.cli.{command}").main(parsed))
    except (Exception, KeyboardInterrupt) as error:
        sys.exit(console.report_error(error))
