"""Detecting the launcher of this process, as one of Lightning's cluster environments."""

import os
from typing import override

from pytorch_lightning.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

_FIRST_SPECIAL_STEP_ID = 0xFFFFFFF0  # SLURM numbers the batch script and the shell of salloc from here


class LocalEnvironment(LightningEnvironment):
    """A rank on this machine that Fulmen has started itself."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank = rank

    @property
    @override
    def creates_processes_externally(self) -> bool:
        return True

    @override
    def local_rank(self) -> int:
        return self._rank

    @override
    def node_rank(self) -> int:
        return 0


class _SlurmStepEnvironment(SLURMEnvironment):
    @staticmethod
    @override
    def _validate_srun_variables() -> None:
        """Fault prevented: Lightning refuses `srun --ntasks`. `join_external_ranks` checks the task count instead."""


def detect_external_launcher() -> ClusterEnvironment | None:
    """Return the environment of torchrun or srun, if one of them started this process as one of several."""
    if TorchElasticEnvironment.detect():
        environment = TorchElasticEnvironment()
        return environment if environment.world_size() > 1 else None
    if _is_slurm_step() and int(os.environ.get("SLURM_NTASKS", "1")) > 1:
        return _SlurmStepEnvironment(auto_requeue=False)
    return None


def _is_slurm_step() -> bool:
    """A batch script, which is one process, also has SLURM_NTASKS and SLURM_PROCID=0. Only srun starts a job step."""
    step_id = os.environ.get("SLURM_STEP_ID", os.environ.get("SLURM_STEPID", ""))
    has_step_id = step_id.isdigit() and int(step_id) < _FIRST_SPECIAL_STEP_ID
    return has_step_id or os.environ.get("SLURM_PROCID", "0") != "0"
