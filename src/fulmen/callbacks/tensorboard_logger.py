"""TensorBoard, against env steps."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, override

from pytorch_lightning.loggers import TensorBoardLogger


class TensorBoardRun(TensorBoardLogger):
    """Writes to `tensorboard/` in the run directory, which a resumed run adds to."""

    def __init__(self, run_directory: Path, config: dict[str, Any]) -> None:
        super().__init__(run_directory, name="tensorboard", version="", default_hp_metric=False)
        self.hparams = dict(config)

    @override
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if "env_steps" in metrics:  # `self.log` would count iterations; its values come with each log point too
            super().log_metrics(metrics, step)
