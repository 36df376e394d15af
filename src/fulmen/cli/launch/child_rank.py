"""The entry point of a child rank, which `ChildRanks` starts."""

import signal
import sys
import threading
from pathlib import Path

from fulmen.cli.launch import console
from fulmen.cli.launch.imports import import_module_without_gc
from fulmen.cli.launch.shutdown import exit_process
from fulmen.runtime.processes import call_in_background_after, wait_for_stdin_eof


def main(rank: int, rendezvous_directory: Path) -> None:
    call_in_background_after(wait_for_stdin_eof, lambda: exit_process(1))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # until training starts; rank 0 gets Ctrl-C too
    console.configure_output(warnings_only=True)
    console.ignore_output_errors()
    import_module_without_gc("fulmen.cli.launch.job")
    exit_code = 0
    try:
        _train_rank(rank, rendezvous_directory)
    except BaseException as error:
        exit_code = console.report_error(error, f" on rank {rank}")
    sys.stdout.flush()
    exit_process(exit_code)  # Python's own shutdown would keep rank 0 waiting for a second


def _train_rank(rank: int, rendezvous_directory: Path) -> None:
    from tqdm import tqdm

    from fulmen.analysis.runs import CONFIG_FILE
    from fulmen.cli.launch.cluster import LocalEnvironment
    from fulmen.cli.launch.job import Job
    from fulmen.cli.launch.plan import JobPlan
    from fulmen.cli.launch.ranks import join_process_group
    from fulmen.cli.launch.rendezvous import Rendezvous
    from fulmen.config.files import read_config
    from fulmen.env_references import resolve_references
    from fulmen.runtime.ranks import is_shared_error

    # torch's compiler uses tqdm, whose own lock is a semaphore that `os._exit` would leak, with a warning.
    tqdm.set_lock(threading.RLock())
    rendezvous = Rendezvous(rendezvous_directory)
    assignment = rendezvous.read_assignment()
    assignment.install_definitions()
    config = resolve_references(read_config(assignment.run_directory / CONFIG_FILE))  # rank 0 has just written it
    job = Job(JobPlan(config, assignment.resumption), rank)
    rendezvous.mark_rank_ready(rank)
    with join_process_group(job.hardware, rank, rank, rendezvous.init_method):
        try:
            job.fit_algorithm(assignment.run_directory, LocalEnvironment(rank), loggers=[])
        except BaseException as error:  # exit before the other ranks see the group close
            is_shown_by_rank_zero = is_shared_error(error) or job.stop.signal is not None
            exit_process(1 if is_shown_by_rank_zero else console.report_error(error, f" on rank {rank}"))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
