"""The base of all algorithms: it turns the losses that they state into updates, with or without a Trainer."""

import abc
import logging
import os
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, cast, override

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from fulmen.algorithms import compatibility, execution, footprint, rebuilding, resuming, signature
from fulmen.algorithms.losses import TD_ERROR, Loss, Metrics, compute_loss_gradient
from fulmen.algorithms.optimizers import check_all_parameters_trained, find_torch_optimizers
from fulmen.algorithms.statistics import ObsStatistics, RewardStatistics
from fulmen.algorithms.training_mode import TrainingMode
from fulmen.batches import Batch
from fulmen.compilation.executor import ExecutionMode, Executor
from fulmen.context import RunContext
from fulmen.errors import UsageError
from fulmen.functional.schedules import compute_decay_factor
from fulmen.nn.model import Model
from fulmen.nn.policy import Policy
from fulmen.nn.privileged import warn_if_actor_is_privileged
from fulmen.nn.reward_normalizer import RewardNormalizer
from fulmen.nn.structure import check_structure_changes
from fulmen.optim.optimizer import FlatOptimizer, OptimizerFactory, Trainable, get_optimizer_class
from fulmen.protocol import DataRequest, DataSource, DataSpec
from fulmen.runtime import allocator, lightning
from fulmen.runtime.checkpoint import KEY, check_format, find_checkpoint, load_weights, read_checkpoint
from fulmen.runtime.clock import Clock
from fulmen.runtime.plain import unpack_state
from fulmen.runtime.randomness import fork_rng, restore_generators
from fulmen.runtime.ranks import Ranks
from fulmen.runtime.reporter import Measurements, Reporter, collect_measurements
from fulmen.runtime.threads import choose_thread_count
from fulmen.seeds import Stream, derive_seed
from fulmen.settings import (
    ArgumentRecorder,
    Count,
    Fraction,
    LearningRateSchedule,
    NonNegative,
    PositiveCount,
    SettingError,
    Switch,
    validate_arguments,
)
from fulmen.spaces import Spaces

log = logging.getLogger(__name__)


class NetworkDefaults(NamedTuple):
    """An algorithm's values for the fields that the user's `Model` leaves unset."""

    hidden_sizes: tuple[int, ...]
    activation: str
    memory: str = "none"


class UpdateResult(NamedTuple):
    """What `update_parameters` returns."""

    measurements: Measurements
    priorities: Tensor | None
    """One per sample, if the update has the metric `train/td_error`."""

    @property
    def metrics(self) -> Metrics:
        """The mean of each metric over the batch."""
        return dict(zip(self.measurements.names, self.measurements.values.unbind(), strict=True))


class Algorithm(LightningModule, ArgumentRecorder, abc.ABC):
    """A subclass builds `self.policy` and its optimizers, and writes `update_networks` in terms of `minimize`.

    Settings:
        lr: The learning rate.
        lr_schedule: `constant`, or a `linear` or `cosine` decay to 0 over the run.
        gamma: The discount factor.
        max_grad_norm: The limit of each optimizer's gradient norm. None or 0 disables clipping.
        optimizer: A `torch.optim` class, its name, or a `functools.partial` of one.
        seed: The seed of the weights, the envs and all sampling.
        compile: Whether to compile acting and updates. `auto` does if the run is long enough to gain.
        threads: PyTorch's threads per rank. None chooses by the size of an update.
    """

    buffer_types: ClassVar[tuple[type, ...]]
    default_network: ClassVar[NetworkDefaults]
    unused_settings: ClassVar[tuple[str, ...]] = ()
    """Settings of a base class that have no effect in this class."""
    can_trace_memory: ClassVar[bool] = True
    can_adapt_lr: ClassVar[bool] = False
    """Whether `_prepare_step` implements `lr_schedule="adaptive"`."""

    policy: Policy
    return_moments: RewardNormalizer | None
    """`reward_normalizer`, under the name that checkpoints have had for it since format 1."""

    @override
    def __init_subclass__(cls, **options: Any) -> None:
        """Let `help` and `inspect.signature` show the inherited settings too."""
        super().__init_subclass__(**options)
        merged = signature.merge_signatures(cls, cls.unused_settings)
        cls.__signature__, cls.__doc__ = merged, signature.merge_docstrings(cls, set(merged.parameters))  # type: ignore[attr-defined]

    @validate_arguments
    def __init__(
        self,
        spaces: Spaces,
        model: Model | None = None,
        *,
        lr: NonNegative = 3e-4,
        lr_schedule: LearningRateSchedule = "constant",
        gamma: Fraction = 0.99,
        max_grad_norm: NonNegative | None = None,
        optimizer: OptimizerFactory | str = torch.optim.Adam,
        seed: Count = 0,
        compile: Switch = "auto",
        threads: PositiveCount | None = None,
    ) -> None:
        super().__init__()
        if lr_schedule == "adaptive" and not self.can_adapt_lr:
            raise SettingError(
                f"lr_schedule=adaptive follows PPO's KL divergence, which {type(self).__name__} does not measure. "
                "Choose constant, linear or cosine."
            )
        self.automatic_optimization = False
        self.spaces = spaces
        self.model = (model or Model()).apply_defaults(spaces, *self.default_network)
        self.lr, self.lr_schedule, self.gamma, self.max_grad_norm = lr, lr_schedule, gamma, max_grad_norm
        self.critic_lr: float | None = None
        self.seed, self.compilation, self.threads = seed, compile, threads
        self.return_moments, self._should_normalize_rewards = None, False
        self.is_warm_started = False
        self.context = RunContext()
        self._optimizer_factory = get_optimizer_class(optimizer) if isinstance(optimizer, str) else optimizer
        self._optimizers: list[FlatOptimizer] = []
        self._obs_statistics = ObsStatistics(None, self.ranks)
        self._reward_statistics = RewardStatistics(None, self.ranks, collector_count=0, num_envs=0)
        self._training_mode = TrainingMode()
        self._autocast_device: str | None = None
        self._compiled_functions: dict[Any, Callable[..., Any]] = {}
        self._resume_state: resuming.ResumeState | None = None
        torch.manual_seed(derive_seed(seed, Stream.WEIGHTS))  # for the networks that subclasses go on to build

    # What a subclass provides.

    @abc.abstractmethod
    def update_networks(self, batch: Any, *static_arguments: Any) -> Metrics:
        """Learn from one minibatch. This is compiled, so it should only compute with tensors."""

    def get_static_arguments(self) -> tuple[Any, ...]:
        """Further arguments for the next `update_networks` call. Each combination of values is compiled separately."""
        return ()

    def get_critic_modules(self) -> list[nn.Module]:
        """The modules that `critic_lr` applies to."""
        return []

    def follow_schedules(self, progress: float) -> None:
        """Set whatever changes over the run. `progress` goes from 0 to 1."""
        self._set_learning_rates(compute_decay_factor(self.lr_schedule, progress))

    def rank_state(self) -> dict[str, Any]:
        """Plain data that an exact resume needs, beyond parameters and buffers. Each rank keeps its own."""
        optimizer_states = {name: optimizer.state_dict() for name, optimizer in find_torch_optimizers(self).items()}
        statistics = self._obs_statistics.state_dict() | self._reward_statistics.state_dict()
        return statistics | {"torch_optimizers": optimizer_states}

    def load_rank_state(self, state: dict[str, Any]) -> None:
        self._obs_statistics.load_state_dict(state)
        self._reward_statistics.load_state_dict(state)
        for name, optimizer in find_torch_optimizers(self).items():
            if optimizer_state := state.get("torch_optimizers", {}).get(name):
                optimizer.load_state_dict(optimizer_state)

    # What a subclass uses.

    @property
    def constructor_arguments(self) -> dict[str, Any]:
        """By name, as the caller passed them."""
        return signature.get_constructor_arguments(self)

    @property
    def clock(self) -> Clock:
        return self.context.clock

    @property
    def ranks(self) -> Ranks:
        return self.context.ranks

    @property
    def reporter(self) -> Reporter:
        return self.context.reporter

    @property
    def reward_normalizer(self) -> RewardNormalizer | None:
        return self.return_moments

    @property
    def normalize_rewards(self) -> bool:
        """It is read-only, since the critic's units depend on it."""
        return self._should_normalize_rewards

    def make_optimizer(self, *modules: Trainable) -> FlatOptimizer:
        """Return an optimizer for the parameters that `modules` have when training starts."""
        self._optimizers.append(FlatOptimizer(modules, self._optimizer_factory, self.max_grad_norm))
        return self._optimizers[-1]

    def minimize(
        self, optimizer: FlatOptimizer, loss: Callable[..., Loss], batch: Batch, *arguments: Any, name: str = ""
    ) -> Metrics:
        """Take one step of `optimizer` on the weighted mean of `loss(batch, *arguments)`.

        Returns the loss's metrics, with `loss/NAME` and `train/NAME_grad_norm`. Without a `name`, those two are
        `loss/total` and `train/grad_norm`.
        """
        if not isinstance(optimizer, FlatOptimizer):
            raise UsageError(
                f"minimize got a {type(optimizer).__name__}, and needs the result of make_optimizer. "
                "Choose the torch optimizer with the constructor's argument `optimizer`."
            )
        compute_gradient = compute_loss_gradient
        if self.clock.updates and not self.policy.state_size:
            if (key := (id(optimizer), name)) not in self._compiled_functions:
                self._compiled_functions[key] = self.context.executor.compile_guarded_function(compute_gradient)
            compute_gradient = self._compiled_functions[key]
        gradient, mean, metrics = compute_gradient(optimizer, loss, self._autocast_device, batch, arguments)
        self._prepare_step(optimizer, batch, metrics)
        norm_key = f"train/{name}_grad_norm" if name else "train/grad_norm"
        return {f"loss/{name or 'total'}": mean, **metrics, norm_key: optimizer.step(gradient)}

    def _prepare_step(self, optimizer: FlatOptimizer, batch: Any, metrics: Metrics) -> None:
        """`minimize` calls this with the loss's `metrics`, after the gradient and before the step of `optimizer`."""

    def update_parameters(self, batch: Batch, indices: Tensor | None = None) -> UpdateResult:
        """Make one whole update on `batch`, or on `batch.select_rows(indices)`. It needs no env and no Trainer."""
        context = self.context
        if not context.is_attached:
            self._prepare_standalone_update()
        # An optimizer creates its state in its first step, which therefore cannot be traced.
        update = self._compiled_functions["update"] if context.clock.updates else self._run_update
        result = update(batch, indices, *self.get_static_arguments())
        context.clock.updates += 1
        context.reporter.record_update(result.measurements)
        return result

    def mark_warm_start(self) -> None:
        """Call after loading trained weights into a new run, so that the policy acts as it did from the first step."""
        self.is_warm_started = True
        if self.policy.normalizer is not None:
            self.policy.normalizer.freeze_transform(include_constants=not self.lr)

    # What `OnPolicy` and `OffPolicy` provide.

    @abc.abstractmethod
    def make_data_request(self, data: DataSpec) -> DataRequest:
        """State what this learner needs from `data`."""

    def _renew_request(self) -> None:
        """Pass the settings that can change during a run on to the data source."""

    @abc.abstractmethod
    def count_updates_per_step(self, data: DataSpec) -> float:
        """Return the number of updates per env step of one rank."""

    @abc.abstractmethod
    def learn_from_item(self, item: Any) -> None:
        """Update the statistics and the parameters from one item of the dataset."""

    @abc.abstractmethod
    def _compute_update_metrics(self, batch: Any, indices: Tensor | None, *static_arguments: Any) -> Metrics:
        """Call `update_networks`, with the preparation that belongs into the same compiled graph."""

    def check_data(self, data: DataSpec, local_rank_count: int = 1) -> None:
        """Refuse data that this learner cannot use, and sizes that do not fit in memory."""
        self.policy.spaces.check_interchangeable(data.spaces, "The env")
        footprint.check_run_fits(self, self.policy, data, local_rank_count)
        if not isinstance(data.buffer, self.buffer_types):
            expected = " or ".join(buffer_type.__name__ for buffer_type in self.buffer_types)
            raise UsageError(
                f"{type(self).__name__} cannot learn from a {type(data.buffer).__name__}. It needs a {expected}."
            )

    def check_budget(self, total_steps: int, rank_count: int) -> None:
        """Refuse a new run that would end before it learns."""

    def prepare_training(self, data: DataSpec) -> None:
        """Called at the start of `fit`, when the weights and the optimizers are restored and on their device."""
        warn_if_actor_is_privileged(self.policy)
        self._obs_statistics = ObsStatistics(self.policy.normalizer, self.ranks)
        self._reward_statistics = RewardStatistics(
            self.reward_normalizer, self.ranks, data.collector_count, data.num_envs
        )
        rank_steps = data.total_steps / self.ranks.size
        workload = execution.Workload(
            update_count=rank_steps * self.count_updates_per_step(data),
            update_cost=self.context.request.batch_size * footprint.count_trained_weights(self),
        )
        local_rank_count = lightning.count_local_ranks(self.trainer)
        thread_count = self.threads or choose_thread_count(workload.update_cost, local_rank_count)
        self.context.exit_stack.enter_context(execution.tune_process(thread_count))
        activation_size = self.context.request.batch_size * max(self.model.hidden_sizes or (0,))
        if self.device.type == "cpu" and activation_size >= allocator.MIN_RETAINED_FLOATS:
            self.context.exit_stack.enter_context(allocator.retain_freed_memory())
        self._autocast_device = self.device.type if self.trainer.precision == "bf16-mixed" else None
        self._build_executor(execution.should_compile(self.compilation, workload, self.device))
        has_many_calls = rank_steps / data.num_envs >= execution.MIN_CALLS_TO_COMPILE
        self.context.should_compile_acting = self.compilation is True or has_many_calls

    # Execution.

    def _run_update(self, batch: Batch, indices: Tensor | None, *static_arguments: Any) -> UpdateResult:
        metrics = self._compute_update_metrics(batch, indices, *static_arguments)
        return UpdateResult(collect_measurements(metrics), metrics.get(TD_ERROR))

    def _build_executor(self, is_enabled: bool) -> None:
        self._scan_modules()
        use_triton = self.compilation is True and self.ranks.size == 1
        executor = self.context.executor = Executor(self, self._optimizers, self.device, is_enabled, use_triton)
        is_compilable = self.can_trace_memory or not self.policy.state_size or executor.mode is ExecutionMode.CAPTURED
        update = executor.compile_graph(self._run_update) if is_compilable else self._run_update
        self._compiled_functions = {"update": update}
        if executor.mode is not ExecutionMode.EAGER and (self.device.type == "cpu" or use_triton):
            log.info("Compiling, which takes some seconds the first time. compile=false turns it off.")

    def _scan_modules(self) -> None:
        check_all_parameters_trained(self, self._optimizers)
        self._training_mode.scan_modules(self)

    def _prepare_standalone_update(self) -> None:
        if not self._compiled_functions or any(optimizer.list_unbound_parameters() for optimizer in self._optimizers):
            if self.ranks.size > 1:  # the process group of an earlier `fit` is gone
                self.context = RunContext(Ranks(device=self.device))
            self._autocast_device = None
            self._bind_optimizers(Ranks(device=self.device))
            self._build_executor(self.compilation is True)
        self.follow_schedules(0.0)
        self._apply_changes()

    def _apply_changes(self) -> None:
        """Call whenever user code may have changed a setting or a module."""
        for optimizer in self._optimizers:
            optimizer.max_grad_norm = self.max_grad_norm
        if self.context.executor.invalidate_stale_graphs() or self.training:
            self._scan_modules()

    def _set_learning_rates(self, factor: float) -> None:
        critic_lr = None if self.critic_lr is None else self.critic_lr * factor
        for optimizer in self._optimizers:
            if self.lr_schedule != "constant" and optimizer.has_scheduler:
                raise UsageError(
                    f"algo.lr_schedule={self.lr_schedule} would override the learning rate that a torch scheduler "
                    "sets. Pass algo.lr_schedule=constant, or remove the scheduler."
                )
            optimizer.set_lr(self.lr * factor, critic_lr, is_adaptive=self.lr_schedule == "adaptive")

    def _bind_optimizers(self, ranks: Ranks) -> list[torch.optim.Optimizer]:
        capture = self.compilation is not False and self.device.type == "cuda"
        critic_parameters = list(nn.ModuleList(self.get_critic_modules()).parameters())
        return [
            optimizer.bind_parameters(ranks, self.lr, capture, critic_parameters, self.critic_lr)
            for optimizer in self._optimizers
        ]

    @override
    def __getstate__(self) -> dict[str, Any]:
        """A copy's parameters are not views of a flat vector, so it binds its optimizers and compiles again."""
        return super().__getstate__() | {"_compiled_functions": {}}

    # The Trainer's loop.

    def begin_run(self, data: DataSpec, ranks: Ranks, previous: RunContext | None, local_rank_count: int) -> RunContext:
        """The data module calls this in `setup`, with the context of its last `fit`, if it had one.

        If that `fit` was this learner's and has steps left, the run continues where it stopped.
        """
        self.check_data(data, local_rank_count)
        if self._is_trained_on_raw_inputs():
            log.info("The policy was trained before this run on raw observations, so they stay unnormalised.")
            self.mark_warm_start()
        if previous is not self.context or self.clock.env_steps >= data.total_steps or ranks != self.ranks:
            self.context = RunContext(ranks)
        self._resume_state = None
        self.context.attach_data(data, self.make_data_request(data), self._begin_iteration)
        self.context.exit_stack.callback(self._forget_compiled_functions)
        self.context.exit_stack.enter_context(lightning.ignore_eval_mode_warning())
        return self.context

    def _is_trained_on_raw_inputs(self) -> bool:
        """Whether `update_parameters` or `backward` has run before the normaliser had any statistics."""
        normalizer = self.policy.normalizer
        if self.is_warm_started or not (normalizer and normalizer.names) or normalizer.moments.sample_count:
            return False
        return self.clock.updates > 0 or any(parameter.grad is not None for parameter in self.policy.parameters())

    def _forget_compiled_functions(self) -> None:
        """When `fit` ends, Lightning moves the parameters to the CPU."""
        self._compiled_functions = {}

    def _get_data_source(self) -> DataSource:
        return cast(DataSource, self.trainer.datamodule)  # type: ignore[attr-defined]

    @override
    def configure_callbacks(self) -> list[Callback]:
        lightning.check_device(self.trainer)  # the only hook that runs before Lightning initialises the device
        return []

    @override
    def setup(self, stage: str) -> None:
        if not self.context.is_attached:
            raise UsageError("Fit an algorithm on a fulmen.Experience: trainer.fit(algorithm, experience).")

    @override
    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        if self.ranks.size > 1:  # machines may differ in the last bits of an initialisation
            for parameter in self.parameters():
                parameter.detach().copy_(self.ranks.gather_tensors(parameter.detach())[0])
        return self._bind_optimizers(self.ranks)

    @override
    def on_train_start(self) -> None:
        trainer, source = self.trainer, self._get_data_source()
        resumed, self._resume_state = self._resume_state, None
        resuming.check_policy_saveable(self.policy)
        for hook in lightning.list_skipped_hooks(trainer):
            log.warning(f"{hook} is never called: `minimize` computes the gradients and steps the optimizers itself.")
        continued_state = self.rank_state() if self.clock.env_steps and not resumed else None
        self.prepare_training(source.get_data_spec())
        if continued_state:
            self.load_rank_state(continued_state)
        self._renew_request()
        trainer.should_stop |= self.clock.is_finished
        source.start_collection(resumed.experience if resumed else None, has_steps_left=not trainer.should_stop)
        if resumed:
            self._finish_resume(resumed)
        lightning.hide_dataset_length(trainer)
        self.clock.start_timer()
        needs_score = self.context.is_evaluation_due or trainer.should_stop
        if resumed and needs_score and self.context.eval_every_steps is not None and self.reporter.score is None:
            lightning.run_validation(trainer)  # the checkpoint was saved before this evaluation

    def _finish_resume(self, resumed: resuming.ResumeState) -> None:
        self.load_rank_state(resumed.algorithm)
        if resumed.generators:
            restore_generators(resumed.generators, self.device)
        if resumed.total_steps != self.clock.total_steps:
            self.follow_schedules(self.clock.progress)
            log.info(
                f"The budget goes from {resumed.total_steps:,} to {self.clock.total_steps:,} steps, and schedules "
                f"stretch to fit it: the learning rate goes from {resumed.lr:.3g} to {self._get_lr():.3g}."
            )

    def _get_lr(self) -> float:
        return float(self._optimizers[0].optimizer.param_groups[0]["lr"])

    def _begin_iteration(self) -> None:
        self.follow_schedules(self.clock.progress)
        self._renew_request()
        self._apply_changes()

    @override
    def training_step(self, batch: Any, batch_idx: int) -> None:
        context = self.context
        self._apply_changes()  # from the callbacks' `on_train_batch_start`
        if self._autocast_device is None:
            self.learn_from_item(batch)
        else:
            # Lightning's autocast would cache the cast weights over all of an iteration's updates.
            with torch.autocast(self._autocast_device, enabled=False):
                self.learn_from_item(batch)
        if self._optimizers and (context.is_log_point or context.is_evaluation_point):
            context.reporter.add_metric("train/lr", self._get_lr())
        context.reporter.flush_updates()
        self._get_data_source().report_metrics()
        context.end_iteration(self.trainer)

    @override
    def validation_step(self, evaluate: Callable[[], dict[str, float] | None], batch_idx: int) -> None:
        if not self.trainer.sanity_checking and self.reporter.score is None:
            with torch.autocast(self.device.type, enabled=False):  # score the policy as it will be used
                if evaluation := evaluate():
                    self.reporter.publish_metrics(self.trainer, evaluation)
            self.clock.poll_conditions(self.ranks)  # a signal may have arrived during the evaluation

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        resuming.check_weights_finite(self, self.clock.env_steps)
        state = resuming.dump_run_state(type(self).__name__, self.rank_state(), self.context, self._get_data_source())
        checkpoint.setdefault(KEY, {}).update(state, is_warm_started=self.is_warm_started)
        checkpoint[KEY]["arguments"] = rebuilding.dump_arguments(self.constructor_arguments)

    @classmethod
    @override
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike[str],
        map_location: torch.device | str = "cpu",
        *,
        strict: bool = True,
        trust: bool = False,
        **overrides: Any,
    ) -> Self:
        """Rebuild the algorithm with its constructor's arguments and the weights of all its networks.

        Args:
            checkpoint_path: A `.ckpt` file, or a run directory, whose `last.ckpt` is read.
            map_location: The device of the result.
            strict: Whether a missing or unexpected weight is an error.
            trust: Whether to import the encoder or optimizer that the checkpoint names, if another user saved it.
            overrides: Constructor arguments that replace the saved ones.
        """
        checkpoint = read_checkpoint(find_checkpoint(checkpoint_path))
        with fork_rng():  # the constructor seeds PyTorch's generator
            algorithm = cls(**rebuilding.load_arguments(cls, checkpoint, overrides, trust))
        algorithm.on_load_checkpoint(checkpoint)
        load_weights(algorithm, checkpoint["state_dict"], strict)
        return algorithm.to(map_location)

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_format(checkpoint, "The checkpoint")
        if self.context.is_attached:  # `load_from_checkpoint` needs the weights only
            num_envs = self._get_data_source().get_data_spec().num_envs
            self._resume_state = resuming.load_run_state(checkpoint, type(self).__name__, self.context, num_envs)
        self.is_warm_started = checkpoint[KEY].get("is_warm_started", False)
        policy_parameters = unpack_state(checkpoint[KEY]["policy"])
        compatibility.check_same_parts(self.policy, policy_parameters["model"])
        compatibility.check_same_images(self.policy, policy_parameters["model"])
        compatibility.remove_unsaved_obs_normalizer(self, self.policy, checkpoint["state_dict"])
        check_structure_changes(self.policy, policy_parameters.get("structure_changes", {}))
        if self.return_moments is not None and not compatibility.has_reward_normalizer(checkpoint["state_dict"]):
            log.info("The checkpoint was trained with algo.normalize_rewards=false, and resumes with that setting.")
            self.return_moments, self._should_normalize_rewards = None, False


def get_algorithm(trainer: Trainer) -> Algorithm:
    """Return the algorithm that `trainer` is fitting."""
    return cast(Algorithm, trainer.lightning_module)
