"""The data module: it owns the envs and the buffer, and gives Lightning the datasets."""

import dataclasses
import logging
import math
from typing import Any, Protocol, cast, override

import torch
from gymnasium.vector import VectorEnv
from pytorch_lightning import LightningDataModule, Trainer

from fulmen.buffers.ram import check_memory_fits
from fulmen.buffers.rollout import RolloutBuffer
from fulmen.buffers.stored import StoredReplay
from fulmen.context import RunContext
from fulmen.data.collector import Episode
from fulmen.data.datasets import EvaluationDataset, ExperienceDataset
from fulmen.data.evaluation import Evaluation, Evaluator, summarize_episodes
from fulmen.data.replay_dataset import ReplayDataset
from fulmen.data.simulator_evaluation import SimulatorEvaluator
from fulmen.data.source import STATE_WITHOUT_ENVS, ExperienceSource, LocalSource, SourceFactory
from fulmen.envs.base import Envs
from fulmen.envs.batched import BatchedEnvs
from fulmen.envs.call_log import CallLog
from fulmen.envs.closing import close_envs_or_warn
from fulmen.envs.config import EnvConfig, EnvSource, check_env_setting_names
from fulmen.envs.make import (
    estimate_bytes_per_env,
    has_tensor_time_limit,
    inspect_env,
    is_batched,
    make_env_group,
    resolve_env_config,
)
from fulmen.envs.native import get_source_name
from fulmen.envs.running_statistics import describe_missing_statistics, refuse_running_statistics
from fulmen.envs.simulator import Simulator, SimulatorPlacement, is_simulator_config
from fulmen.envs.vector_api import check_reset_options, get_time_limit
from fulmen.errors import UsageError
from fulmen.protocol import DataSpec
from fulmen.runtime import lightning
from fulmen.runtime.randomness import fork_rng, seed_generators
from fulmen.runtime.ranks import Ranks, get_ranks
from fulmen.runtime.signals import call_until_signal
from fulmen.seeds import Stream, derive_restart_seed, derive_seed
from fulmen.settings import PositiveCount, validate_arguments

log = logging.getLogger(__name__)

_MIN_BYTES_PER_FRAME = 112  # the header of one NumPy array


class _Learner(Protocol):
    """The Trainer's module, as `Experience.setup` uses it."""

    def begin_run(
        self, data: DataSpec, ranks: Ranks, previous: RunContext | None, local_rank_count: int
    ) -> RunContext: ...


class Experience(LightningDataModule):
    """An env, a buffer and a budget. `env_settings` are the fields of `EnvConfig`, such as `num_envs`.

    `log_every_steps` defaults to a hundredth of the run, and at most 10,000. `collector` may be a `RayCollector`.
    `placement` gives a simulator's constructor its device and seed; by default, this rank's GPU if there is one.
    A second `fit` with the same algorithm continues a run that stopped before `total_steps`.
    """

    source: ExperienceSource
    """It exists once `fit` has called `setup`."""

    @validate_arguments
    def __init__(
        self,
        env: Any,
        buffer: RolloutBuffer | StoredReplay,
        *,
        total_steps: PositiveCount = 100_000,
        evaluation: Evaluation | None = None,
        collector: Any = None,
        log_every_steps: PositiveCount | None = None,
        placement: SimulatorPlacement | None = None,
        **env_settings: Any,
    ) -> None:
        super().__init__()
        check_env_setting_names(env_settings, Experience)
        self.buffer, self.total_steps = buffer, total_steps
        self.env_config = resolve_env_config(EnvConfig(cast(EnvSource, env), **env_settings), buffer.default_num_envs)
        self.num_envs = cast(int, self.env_config.num_envs)
        check_memory_fits("env.frame_stack", self.env_config.frame_stack or 1, _MIN_BYTES_PER_FRAME)
        self.simulator: Simulator | None = None
        if is_simulator_config(self.env_config):
            self.simulator = self._open_simulator(placement, has_remote_collector=collector is not None)
            self.spaces, self.running_statistics = self.simulator.spaces, self.simulator.running_statistics
        else:
            self.spaces, self.running_statistics = inspect_env(self.env_config)
        if self.env_config.randomize_episode_ages == "auto":
            is_supported = (
                self.simulator.can_randomize_episode_ages if self.simulator else has_tensor_time_limit(self.env_config)
            )
            self.env_config = dataclasses.replace(self.env_config, randomize_episode_ages=is_supported)
        check_memory_fits("env.num_envs", self.num_envs, estimate_bytes_per_env(self.env_config, self.spaces))
        self.evaluation = evaluation or Evaluation()
        can_share_envs = self.simulator is not None and not self.simulator.is_array_env_object
        self.eval_config = self.evaluation.make_env_config(self.env_config, self.spaces, can_share_envs)
        every_steps = self.evaluation.every_steps
        self.eval_every_steps = self._choose_eval_interval() if every_steps is None else every_steps
        self.log_every_steps = log_every_steps or min(max(total_steps // 100, 1), 10_000)
        self.collector: SourceFactory | None = collector
        self.context: RunContext | None = None
        self.evaluator: Evaluator | SimulatorEvaluator | None = None
        self.has_started = False
        self._call_log = CallLog(self.env_config)
        self._is_collecting = False
        self._continuation_state: dict[str, Any] | None = None
        self._finished_state: dict[str, Any] | None = None
        self._open_resources: list[ExperienceSource | Evaluator | SimulatorEvaluator] = []

    def _open_simulator(self, placement: SimulatorPlacement | None, has_remote_collector: bool) -> Simulator:
        config = self.env_config
        if has_remote_collector and not isinstance(config.id, VectorEnv):
            raise UsageError(
                f"collector=ray steps single envs on CPU actors, but {get_source_name(config.id)} is one batch with "
                "env.vectorization=native. Use collector=local, and trainer.devices for more simulators."
            )
        simulator = Simulator(config, placement)
        check_reset_options(simulator.vector_env, config)
        return simulator

    def _choose_eval_interval(self) -> int:
        """An evaluation on the training instance restarts its episodes, so leave time for two whole ones."""
        interval, simulator = math.ceil(self.total_steps / 10), self.simulator
        if simulator and simulator.is_single_instance and self.eval_config and self.evaluation.env is None:
            return max(interval, 2 * (get_time_limit(simulator.vector_env) or 0) * self.num_envs)
        return interval

    def _warn_episodes_interrupted(self, simulator: Simulator, rank_count: int) -> None:
        episode_steps = (get_time_limit(simulator.vector_env) or 0) * self.num_envs * rank_count
        if 0 < self.eval_every_steps < min(episode_steps, self.total_steps):
            log.warning(
                f"eval.every_steps={self.eval_every_steps} restarts the episodes of {simulator.name} before they reach "
                f"their time limit, so episode/return omits the longest. Raise it above {episode_steps}."
            )

    @property
    def env_device(self) -> torch.device | None:
        """The device of a simulator's tensors. None for envs of arrays, and for a `TensorEnv`, which can be moved."""
        return self.simulator.device if self.simulator else None

    def get_data_spec(self) -> DataSpec:
        return DataSpec(
            spaces=self.spaces,
            buffer=self.buffer,
            num_envs=self.num_envs,
            collector_count=self.collector.collector_count if self.collector else 1,
            total_steps=self.total_steps,
            log_every_steps=self.log_every_steps,
            eval_every_steps=self.eval_every_steps if self.eval_config else None,
        )

    def allocate_buffer(self, state_size: int, local_rank_count: int = 1, device: torch.device | str = "cpu") -> None:
        """Refuse a collector or a size that cannot work, and allocate the buffer. This steps no env."""
        if self.collector:
            self.collector.check_data(self.get_data_spec(), self.env_config)
        has_tensor_envs = is_batched(self.env_config) or self.env_device is not None
        if isinstance(self.buffer, RolloutBuffer) and has_tensor_envs and not self.collector:
            self.buffer.allocate(self.spaces, self.num_envs, state_size, local_rank_count, device)
        else:
            self.buffer.allocate(self.spaces, self.num_envs, state_size, local_rank_count)

    def check_new_run(self) -> None:
        """Refuse wrappers with running statistics. A resumed run that has them gets a warning instead."""
        refuse_running_statistics(self.running_statistics, self.env_config)

    @override
    def setup(self, stage: str) -> None:
        trainer = cast(Trainer, self.trainer)
        if stage != "fit":
            raise UsageError("Experience serves Trainer.fit only. To score a policy, use fulmen.evaluate_policy.")
        lightning.check_trainer(trainer)
        lightning.set_logging_rank(trainer.global_rank)
        data, local_rank_count = self.get_data_spec(), lightning.count_local_ranks(trainer)
        learner = cast(_Learner, trainer.lightning_module)
        context = self.context = learner.begin_run(data, get_ranks(trainer), self.context, local_rank_count)
        context.exit_stack.enter_context(lightning.configure_validation(trainer, bool(self.eval_config)))
        self.allocate_buffer(context.request.policy.state_size, local_rank_count, context.ranks.device)
        self._seed_generators(context)

        is_continued = context.clock.env_steps > 0
        self._finished_state = None
        self._continuation_state = self.get_rank_state(include_envs=False) if is_continued else None
        if self.collector:
            self.source = self.collector.make_source(data, self.env_config, context, self._call_log)
        else:
            self.source = LocalSource(data, self.env_config, context, self._make_envs(context.ranks.device))
        self._open_resources = [self.source]
        if is_continued and isinstance(self.source.dataset, ReplayDataset):
            self.source.dataset.is_replay_restored = self.source.replay is self.buffer
        if self.eval_config:
            self.evaluator = self._make_evaluator(self.eval_config, context.ranks)
            self._open_resources.append(self.evaluator)

    def _make_envs(self, device: torch.device) -> Envs | BatchedEnvs:
        if self.simulator:
            return self.simulator.make_envs(self.env_config, self.spaces, self._call_log)
        return make_env_group(self.env_config, self.spaces, device, self._call_log)

    def _make_evaluator(self, config: EnvConfig, ranks: Ranks) -> Evaluator | SimulatorEvaluator:
        if is_simulator_config(config):
            evaluator = SimulatorEvaluator(self.evaluation, config, self.spaces, ranks, self.simulator)
            if self.simulator and evaluator.uses_training_envs:
                self._warn_episodes_interrupted(self.simulator, ranks.size)
            return evaluator
        return Evaluator(self.evaluation, config, self.spaces, self.evaluation.seed, ranks)

    def _seed_generators(self, context: RunContext) -> None:
        """A continued run must not repeat the random numbers of its beginning."""
        seed, env_steps = context.request.seed, context.clock.env_steps
        seed = derive_restart_seed(seed, env_steps) if env_steps else seed
        seed_generators(seed, context.ranks.rank)
        if isinstance(self.buffer, StoredReplay):
            self.buffer.seed(derive_seed(seed, Stream.REPLAY, context.ranks.rank))

    @override
    def train_dataloader(self) -> ExperienceDataset[Any]:
        return self.source.dataset

    @override
    def val_dataloader(self) -> EvaluationDataset:
        return EvaluationDataset(self._evaluate_policy)

    def _evaluate_policy(self) -> dict[str, float] | None:
        """Return None if a stop signal has cancelled the evaluation on any rank."""
        evaluator, context = self.evaluator, self.source.context
        assert evaluator is not None
        policy = context.request.policy
        if isinstance(evaluator, Evaluator):
            evaluator.executor = context.executor
        with context.ranks.share_errors(), fork_rng(policy.device):
            episodes = call_until_signal(lambda: evaluator.run_episodes(policy))
            if isinstance(evaluator, SimulatorEvaluator) and evaluator.uses_training_envs and self._is_collecting:
                cast(LocalSource, self.source).restart_episodes()
        episodes_by_rank = context.ranks.gather_objects(episodes)
        if None in episodes_by_rank:
            return None
        return summarize_episodes([Episode(*episode) for episodes in episodes_by_rank for episode in episodes])

    def start_collection(self, state: dict[str, Any] | None, has_steps_left: bool = True) -> None:
        """Reset the envs, or restore the result of `get_rank_state`. A finished run constructs no envs."""
        if state:
            self._call_log.load_state_dict(state.get("env_calls"))
        elif not self._continuation_state:
            self._call_log.remove_training_calls()
        state = state or self._continuation_state
        if not state:
            self.check_new_run()
        elif self.running_statistics:
            log.warning(describe_missing_statistics(self.running_statistics))
        self._finished_state = None if has_steps_left else state
        if self._finished_state is None:
            if state:
                self.source.dataset.load_rank_state(state["dataset"])
            self.source.start_collection(state)
            self._is_collecting = True
        self.has_started = True

    def call_env_method(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call the method `name` of each of this rank's training envs, and return the results.

        The call is logged, and replayed on the envs of a later `fit`, of a resumed run and of a restarted Ray actor.
        Before the first step of a `fit` and after its end, the results come from `num_envs` temporary envs, or from the
        simulator that the next `fit` uses.
        """
        if self._is_collecting:
            return self.source.call_env_method(name, args, kwargs)
        envs = self._make_envs(torch.device("cpu"))
        try:
            return envs.call_method(name, *args, **kwargs)
        finally:
            close_envs_or_warn(envs.close)

    def report_metrics(self) -> None:
        self.source.report_metrics()

    def get_rank_state(self, include_envs: bool = True) -> dict[str, Any]:
        if self._finished_state:
            return self._finished_state
        state = self.source.get_rank_state() if include_envs else STATE_WITHOUT_ENVS
        return state | {"dataset": self.source.dataset.get_rank_state(), "env_calls": self._call_log.state_dict()}

    def list_interface_wrappers(self) -> list[str]:
        return self.env_config.list_interface_wrappers()

    @override
    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # an algorithm moves the tensors that it needs

    @override
    def teardown(self, stage: str) -> None:
        self._end_fit()

    @override
    def on_exception(self, exception: BaseException) -> None:
        self._end_fit()

    def close(self) -> None:
        """An env's error here is logged and not raised, since it changes nothing about the run's result."""
        self._end_fit()
        if self.simulator:
            self.simulator.close()

    def _end_fit(self) -> None:
        """A simulator that cannot be constructed again stays open for the next `fit`, until `close`."""
        self._is_collecting = False
        while self._open_resources:
            close_envs_or_warn(self._open_resources.pop().close)
        if self.simulator and not self.simulator.is_single_instance:
            self.simulator.close()
        if self.context:
            self.context.detach_data()


def get_experience(trainer: Trainer) -> Experience:
    """Return the data module that `trainer` is fitting on."""
    return cast(Experience, trainer.datamodule)  # type: ignore[attr-defined]
