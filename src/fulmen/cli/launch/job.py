"""The objects of one run on one rank, and the Trainer that fits them."""

import math
from pathlib import Path

from pytorch_lightning import Trainer
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.environments import ClusterEnvironment

from fulmen.analysis.runs import METRICS_FILE, read_rows
from fulmen.analysis.video import check_env_renderable, prepare_video_recording
from fulmen.callbacks.checkpoint_directory import SAVED_MARKER
from fulmen.callbacks.checkpoints import Checkpoints
from fulmen.callbacks.metrics_file import MetricsFile
from fulmen.callbacks.progress import Progress
from fulmen.callbacks.stop import Stop
from fulmen.callbacks.videos import Videos
from fulmen.callbacks.wandb_logger import WandbRun
from fulmen.cli.composition import build
from fulmen.cli.composition.device_choice import DeviceChoice, choose_device
from fulmen.cli.composition.hardware import choose_hardware
from fulmen.cli.composition.warm_start import WarmStart
from fulmen.cli.launch.cluster import LocalEnvironment, detect_external_launcher
from fulmen.cli.launch.plan import JobPlan
from fulmen.cli.launch.ranks import check_platform
from fulmen.config.factories import make_factory
from fulmen.config.tree import Config
from fulmen.env_references import conceal_references
from fulmen.envs.simulator import SimulatorPlacement
from fulmen.import_paths import make_partial
from fulmen.seeds import Stream, derive_seed


class Job:
    """Constructing a job validates its whole config, and writes no file."""

    def __init__(self, plan: JobPlan, child_rank: int = 0) -> None:
        self.config = config = plan.config
        self.resumption = plan.resumption
        self.hardware = choose_hardware(config["trainer"])
        check_platform(self.hardware)
        if self.hardware.is_gpu_optional and (saved := self.resumption.metadata):
            self.hardware = self.hardware.apply_choice(DeviceChoice(saved.device_type, "as before the resume"))
        if config["eval"]["video"]:
            prepare_video_recording(Path("evaluation.mp4"))
        self.experience = build.build_experience(config, self._place_simulator(child_rank))
        self.algorithm = build.build_algorithm(config, self.experience)
        self.resumption.check_config(config, self.hardware.rank_count)

        is_new_run = self.resumption.checkpoint_path is None
        if is_new_run:
            self.experience.check_new_run()
        if is_new_run and config["init_from"]:
            (plan.warm_start or WarmStart(str(config["init_from"]))).load_weights(self.algorithm)
        self.algorithm.check_data(self.experience.get_data_spec(), self.hardware.ranks_per_node)
        if self.hardware.is_gpu_optional:
            self.hardware = self.hardware.apply_choice(choose_device(self.algorithm, self.experience))
        self.experience.allocate_buffer(self.algorithm.policy.state_size, self.hardware.ranks_per_node)
        if is_new_run:
            self.algorithm.check_budget(self.experience.total_steps, self.hardware.rank_count)
        if config["eval"]["video"]:
            check_env_renderable(self.algorithm.policy, self.experience.eval_config)

        with build.qualify_setting_errors("stop"):
            self.stop = Stop(**config["stop"])
        self.stop.check_evaluation(self.experience)
        with build.qualify_setting_errors("checkpoint"):
            self.checkpoints = Checkpoints("", **config["checkpoint"])  # `fit_algorithm` gives it its directory
        self._user_callbacks = build.build_callbacks(config)
        self.hardware.check_trainer_arguments(LocalEnvironment(0))

    def _place_simulator(self, child_rank: int) -> SimulatorPlacement:
        """`child_rank` is the rank of a process that Fulmen has started itself."""
        cluster, seed = detect_external_launcher(), self.config["seed"]
        local_rank, rank = (cluster.local_rank(), cluster.global_rank()) if cluster else (child_rank, child_rank)
        device = self.hardware.get_device(local_rank % self.hardware.ranks_per_node)
        is_valid_seed = isinstance(seed, int | float) and 0 <= seed < math.inf  # the algorithm refuses any other
        return SimulatorPlacement(device, derive_seed(int(seed) if is_valid_seed else 0, Stream.ENV, rank))

    def create_loggers(self, run_directory: Path) -> list[Logger]:
        metrics_path, resumed_steps = run_directory / METRICS_FILE, self.resumption.env_steps
        metrics_file = MetricsFile(metrics_path, resumed_steps, write_run_files=False)
        if not (node := self.config["logger"]):
            return [metrics_file]
        with build.qualify_setting_errors("logger"):
            if self._has_user_logger():
                logger = make_factory(node, "logger")()
            else:
                logger = make_partial(node)(run_directory, conceal_references(self.config))
        if isinstance(logger, WandbRun) and metrics_path.exists():
            logger.log_missing_rows(read_rows(metrics_path), resumed_steps)
        return [metrics_file, logger]

    def fit_algorithm(self, run_directory: Path, cluster: ClusterEnvironment, loggers: list[Logger]) -> None:
        self.checkpoints.directory = run_directory / self.resumption.checkpoint_subdirectory
        self.checkpoints.marker_path = run_directory / SAVED_MARKER
        self.checkpoints.config = self.config
        arguments: Config = {"enable_model_summary": False} | self.hardware.build_trainer_arguments(cluster)
        if self._user_callbacks and not self._has_user_logger():
            arguments["log_every_n_steps"] = 1  # so that each row has the values of monitors; no row is added
        progress = [Progress()] if arguments.get("enable_progress_bar", True) else []
        videos = [Videos(run_directory / "videos")] if self.config["eval"]["video"] else []
        trainer = Trainer(
            **arguments,
            callbacks=[*self._user_callbacks, self.stop, *videos, *progress, self.checkpoints],
            logger=loggers,
            default_root_dir=run_directory,
            max_epochs=-1,
            num_sanity_val_steps=0,
        )
        try:
            trainer.fit(self.algorithm, self.experience, ckpt_path=self.resumption.checkpoint_path, weights_only=True)
        finally:
            self.stop.close_listener()

    def _has_user_logger(self) -> bool:
        return not self.config["logger"].get("_target_", "fulmen.").startswith("fulmen.")
