"""A video of each evaluation."""

from pathlib import Path
from typing import override

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.loggers import WandbLogger

from fulmen.algorithms.base import Algorithm, get_algorithm
from fulmen.analysis.video import record_video
from fulmen.data.experience import get_experience
from fulmen.runtime.signals import call_until_signal


class Videos(Callback):
    """Writes `step-N.mp4` into `directory`, and sends it to W&B if that is one of the loggers."""

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory)

    @override
    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        algorithm = get_algorithm(trainer)
        experience = get_experience(trainer)
        if trainer.sanity_checking or experience.eval_config is None:
            return
        with algorithm.ranks.share_errors():
            if trainer.is_global_zero:
                call_until_signal(lambda: self._record_video(trainer, algorithm))

    def _record_video(self, trainer: Trainer, algorithm: Algorithm) -> None:
        experience = get_experience(trainer)
        assert experience.eval_config is not None
        path = self.directory / f"step-{algorithm.clock.env_steps}.mp4"
        record_video(
            algorithm.policy,
            experience.eval_config,
            path,
            experience.evaluation.seed,
            experience.evaluation.deterministic,
        )
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                import wandb

                # `commit=False` joins it to the evaluation's row.
                logger.experiment.log({"eval/video": wandb.Video(str(path), format="mp4")}, commit=False)
