"""Forming the process group of a run, with ranks that Fulmen starts or that an external launcher has started."""

import contextlib
import datetime
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import ClusterEnvironment

from fulmen.cli.composition.hardware import Hardware
from fulmen.cli.launch.child_processes import ChildRanks, RankFailedError
from fulmen.cli.launch.rendezvous import RankAssignment, Rendezvous
from fulmen.config.tree import Config, find_differences, is_key_within
from fulmen.env_references import conceal_references
from fulmen.errors import UsageError
from fulmen.runtime.ranks import Ranks

# A rank waits in a collective while another evaluates or saves, for longer than NCCL's default of 10 minutes.
# A rank that dies is noticed by the launcher, and not through this timeout.
_COLLECTIVE_TIMEOUT = datetime.timedelta(days=7)
_KEYS_THAT_MAY_DIFFER = ("run_dir", "resume", "init_from", "trust", "threads", "logger", "trainer.devices")


def check_platform(hardware: Hardware) -> None:
    if hardware.rank_count > 1 and sys.platform == "win32":
        raise UsageError("Several ranks are not supported on Windows. Use trainer.devices=1, or WSL.")


@contextlib.contextmanager
def join_process_group(hardware: Hardware, rank: int, local_rank: int, init_method: str) -> Iterator[Ranks]:
    device = hardware.get_device(local_rank)
    if hardware.gpu_indices:
        torch.cuda.set_device(device)
    dist.init_process_group(hardware.backend, init_method, _COLLECTIVE_TIMEOUT, hardware.rank_count, rank)
    try:
        yield Ranks(rank, hardware.rank_count, device)
    finally:
        dist.destroy_process_group()


def join_external_ranks(hardware: Hardware, cluster: ClusterEnvironment) -> contextlib.AbstractContextManager[Ranks]:
    if cluster.world_size() != hardware.rank_count:
        raise UsageError(
            f"The launcher started {cluster.world_size()} processes, but trainer.devices={hardware.ranks_per_node} "
            f"times trainer.num_nodes={hardware.node_count} is {hardware.rank_count}."
        )
    os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
    return join_process_group(hardware, cluster.global_rank(), cluster.local_rank(), "env://")


def check_same_settings(ranks: Ranks, config: Config, resumed_steps: int) -> None:
    """An external launcher gives each node its own command line."""
    settings = conceal_references(config) | {"the resumed step": resumed_steps}
    settings["use of init_from"] = bool(config["init_from"]) and not resumed_steps
    first, *others = ranks.gather_objects(settings)
    for rank, other in enumerate(others, start=1):
        for key, _, _ in (*find_differences(first, other), *find_differences(other, first)):
            if not is_key_within(key, _KEYS_THAT_MAY_DIFFER):
                raise UsageError(f"Ranks 0 and {rank} differ in {key}. Start all ranks with the same settings.")


@contextlib.contextmanager
def start_local_ranks(
    hardware: Hardware, assignment: RankAssignment, on_unresponsive: Callable[[RankFailedError], None]
) -> Iterator[ChildRanks]:
    """Start the other ranks on this machine, and join them as rank 0. They use loopback, so no port is exposed.

    A thread calls `on_unresponsive` if a rank has died and the main thread does not notice, as in an NCCL collective.
    """
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with contextlib.ExitStack() as stack:
        rendezvous = Rendezvous(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fulmen-"))))
        rendezvous.write_assignment(assignment)
        children = stack.enter_context(ChildRanks(hardware.rank_count, rendezvous.directory, on_unresponsive))
        # `init_process_group` would block in native code, where neither a signal nor a child's failure is noticed.
        while rendezvous.count_ready_ranks() < hardware.rank_count - 1:
            if failure := children.wait_for_failure():
                raise failure
        stack.enter_context(join_process_group(hardware, 0, 0, rendezvous.init_method))
        try:
            yield children
        except BaseException as error:
            children.abort_ranks(error)  # before the group closes, which they would report as errors of their own
            raise
        children.wait_for_exit()
