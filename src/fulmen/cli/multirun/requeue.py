"""Jobs of Hydra's submitit launcher: they save before submitit requeues them, and resume afterwards."""

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path

from hydra.conf import HydraConf

from fulmen.analysis.runs import CONFIG_FILE
from fulmen.cli.multirun.job_signals import handle_signals, stop_training_when


def is_submitit_job(hydra_config: HydraConf) -> bool:
    return "submitit" in hydra_config.launcher._target_


@contextlib.contextmanager
def defer_requeue_signal() -> Iterator[None]:
    """Call submitit's handler for preemptions and timeouts, which exits immediately, only after the run has saved."""
    from submitit import JobEnvironment

    # Private. Fault prevented: with SUBMITIT_PREEMPT_SIGNAL set, a fixed SIGUSR2 would miss the preemption.
    requeue_signal = JobEnvironment._usr_sig()
    submitit_handler = signal.getsignal(requeue_signal)
    received_signals: list[int] = []
    try:
        with (
            handle_signals([requeue_signal], lambda signal_number, _: received_signals.append(signal_number)),
            stop_training_when(lambda: bool(received_signals)),
        ):
            yield
    except SystemExit:  # the run was interrupted; one that has finished needs no requeue
        if received_signals and callable(submitit_handler):
            submitit_handler(requeue_signal, None)
        raise


def claim_run_directory(run_directory: Path) -> bool:
    """Return whether an earlier attempt of this job started the run in `run_directory`, so that it must resume.

    A requeued job keeps its id. Its first attempt leaves a marker, unless the directory held another job's run.
    """
    from submitit import JobEnvironment

    environment = JobEnvironment()
    marker = environment.paths.stdout.with_suffix(".started")
    if (run_directory / CONFIG_FILE).exists():
        return bool(marker.exists())
    marker.touch()
    return False
