"""Where one rank's experience is collected and stored: in this process, or elsewhere."""

import abc
import functools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, override

from fulmen.buffers.rollout import RolloutBuffer
from fulmen.buffers.steps import Steps
from fulmen.buffers.stored import ReplayItemBuilder, StoredReplay
from fulmen.context import RunContext
from fulmen.data.collector import Collector, Episode, derive_env_seeds
from fulmen.data.datasets import CollectedSteps, ExperienceDataset, RolloutDataset
from fulmen.data.replay_dataset import ReplayDataset, get_schedule
from fulmen.data.sampler import BatchSampler, Replay
from fulmen.data.tensor_collector import TensorCollector
from fulmen.envs.base import Envs
from fulmen.envs.batched import BatchedEnvs
from fulmen.envs.call_log import CallLog
from fulmen.envs.config import EnvConfig
from fulmen.envs.registry import get_spec
from fulmen.protocol import DataSpec
from fulmen.runtime.plain import pack_state
from fulmen.seeds import derive_restart_seed

log = logging.getLogger(__name__)

_MAX_STEPS_PER_COLLECT = 64
_ITEM_BUILDER_KEY = "cutter"  # as stored since format 1

STATE_WITHOUT_ENVS = {"collector": None, _ITEM_BUILDER_KEY: None}
"""The rank state of a source whose envs cannot be read. On resume, they start new episodes."""


class ExperienceSource(abc.ABC):
    """A subclass supplies the steps, and `replay` for an off-policy run. The datasets over them are the same."""

    def __init__(self, data: DataSpec, context: RunContext, replay: Replay | None, may_skip: bool) -> None:
        self.context, self.replay, self.may_skip = context, replay, may_skip
        self.dataset: ExperienceDataset[Any]
        if isinstance(data.buffer, RolloutBuffer):
            self.dataset = RolloutDataset(self._collect_and_count_steps, context, data.buffer, may_skip)
        else:
            assert replay is not None
            steps_to_fill = data.buffer.steps_before_first_row * data.num_envs * data.collector_count
            sampler = BatchSampler(replay, data.buffer, context)
            self.dataset = ReplayDataset(self._collect_and_count_steps, context, sampler, steps_to_fill)

    @abc.abstractmethod
    def start_collection(self, state: dict[str, Any] | None) -> None:
        """Begin, or continue from the result of `get_rank_state`. The policy is on its device by now."""

    @abc.abstractmethod
    def collect_steps(self) -> CollectedSteps:
        """Return the next steps. Off-policy, they have been added to the replay."""

    @abc.abstractmethod
    def pop_episodes(self) -> list[Episode]:
        """Return the episodes that have ended since the last call."""

    @abc.abstractmethod
    def call_env_method(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Call a method of each env, add the call to the `CallLog`, and return the results."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def get_rank_state(self) -> dict[str, Any]:
        return {}

    def report_metrics(self) -> None:
        """Called at the end of each iteration."""
        reporter = self.context.reporter
        for episode in self.pop_episodes():
            reporter.add_metric("episode/return", episode.score)
            reporter.add_metric("episode/length", episode.length)
            for key, value in episode.info.items():
                reporter.add_metric(f"episode/info/{key}", value)

    def _collect_and_count_steps(self) -> CollectedSteps:
        collected, clock, ranks = self.collect_steps(), self.context.clock, self.context.ranks
        row_count = collected.steps.row_count
        clock.rank_steps += row_count
        if self.may_skip:
            clock.env_steps += int(ranks.reduce_sum((~collected.steps.skipped).sum()))
        else:
            clock.env_steps += row_count * ranks.size
        return collected


class SourceFactory(Protocol):
    """The settings of a source other than the local one, such as `RayCollector`."""

    @property
    def collector_count(self) -> int: ...

    def check_data(self, data: DataSpec, env_config: EnvConfig) -> None: ...

    def make_source(
        self, data: DataSpec, env_config: EnvConfig, context: RunContext, call_log: CallLog
    ) -> ExperienceSource: ...


class LocalSource(ExperienceSource):
    """Envs that this process steps, or whose workers it drives."""

    collector: Collector | TensorCollector
    """It exists once the collection has started."""

    def __init__(self, data: DataSpec, env_config: EnvConfig, context: RunContext, envs: Envs | BatchedEnvs) -> None:
        self.env_config, self.envs, buffer = env_config, envs, data.buffer
        self.item_builder: ReplayItemBuilder | None = None
        self._has_device_steps = isinstance(envs, BatchedEnvs) and context.ranks.device.type != "cpu"
        self._storage: Steps | int
        if isinstance(buffer, StoredReplay):
            gamma = context.request.gamma
            self.item_builder = buffer.make_item_builder(gamma, data.num_envs, self._has_device_steps, envs.may_skip)
            steps_per_train = math.ceil(get_schedule(context).train_every_steps / data.num_envs)
            self._storage = min(steps_per_train, _MAX_STEPS_PER_COLLECT)
        else:
            self._storage = buffer.steps
        self._buffer: Any = buffer
        super().__init__(data, context, buffer if isinstance(buffer, StoredReplay) else None, self.envs.may_skip)

    @override
    def start_collection(self, state: dict[str, Any] | None) -> None:
        context = self.context
        if isinstance(self._buffer, StoredReplay) and context.ranks.device.type != "cpu":
            self._buffer.move_to_device(context.ranks.device, self._has_device_steps)
        seeds = self._seeds = derive_env_seeds(context.request.seed, context.ranks.rank, self.envs.seed_count)
        self.envs.construct_envs(seeds)
        self.collector = self._make_collector()
        if state is None:
            if not isinstance(self.envs, BatchedEnvs):
                self.envs.check_precision(is_normalized=context.request.policy.normalizer is not None)
            self.collector.reset(seeds)
            pack_state(self.envs.state_dict())  # fail at start-up if the envs' state could not be saved
        else:
            self._restore_envs(state, self._derive_restart_seeds())

    def _derive_restart_seeds(self) -> list[int]:
        return [derive_restart_seed(seed, self.context.clock.env_steps) for seed in self._seeds]

    def restart_episodes(self) -> None:
        """Truncate the running episodes and start new ones, after an evaluation has stepped the same envs."""
        self.collector.reset(self._derive_restart_seeds())
        self._truncate_episodes(list(range(self.envs.num_envs)))

    def _truncate_episodes(self, env_indices: list[int]) -> None:
        items = self.item_builder.truncate_episodes(env_indices) if self.item_builder and env_indices else None
        if items is not None:
            self._buffer.add(items)

    def _make_collector(self) -> Collector | TensorCollector:
        context, config, policy = self.context, self.env_config, self.context.request.policy
        if isinstance(self.envs, BatchedEnvs):
            return TensorCollector(
                self.envs,
                policy,
                self._storage,
                clip_rewards=bool(config.clip_rewards),
                randomize_episode_ages=config.randomize_episode_ages is True,
                executor=context.executor,
            )
        compile_acting = functools.partial(
            context.executor.compile_acting, module=policy, should_compile=context.should_compile_acting
        )
        return Collector(
            self.envs, policy, self._storage, clip_rewards=bool(config.clip_rewards), compile=compile_acting
        )

    def _restore_envs(self, state: dict[str, Any], restart_seeds: list[int]) -> None:
        is_batched = isinstance(self.collector, TensorCollector)
        if state["collector"] is None or is_batched != ("batched_envs" in state["collector"]):
            if state["collector"]:
                log.warning("The envs start new episodes instead of resuming: env.vectorization has changed.")
            self.collector.reset(restart_seeds)
            restarted_envs = list(range(self.envs.num_envs))
        else:
            self._log_action_replay(state["collector"].get("envs", []))
            restarted_envs = self.collector.load_state_dict(state["collector"], restart_seeds)
        if self.item_builder and state[_ITEM_BUILDER_KEY] is not None:
            self.item_builder.load_state_dict(state[_ITEM_BUILDER_KEY])
            self._truncate_episodes(restarted_envs)

    def _log_action_replay(self, env_states: list[Any]) -> None:
        action_count = sum(state["steps"] for state in env_states if state and state["actions"] is not None)
        config = self.env_config
        is_repeatable = not (isinstance(config.id, str) and get_spec(config.id).nondeterministic)
        if action_count and config.restore and is_repeatable:
            log.info(
                f"Replaying {action_count:,} logged actions into the envs, to restore their running episodes. "
                "env.restore=false starts new episodes instead."
            )

    @override
    def collect_steps(self) -> CollectedSteps:
        if self.item_builder is None:
            return CollectedSteps(self.collector.collect())
        context = self.context
        period, self.item_builder.gamma = get_schedule(context).train_every_steps, context.request.gamma
        steps_until_training = period - context.clock.rank_steps % period
        steps = self.collector.collect(math.ceil(steps_until_training / self.envs.num_envs))
        self._buffer.add(self.item_builder.build_items(steps))
        return CollectedSteps(steps)

    @override
    def pop_episodes(self) -> list[Episode]:
        return [] if isinstance(self.collector, TensorCollector) else self.collector.pop_episodes()

    @override
    def report_metrics(self) -> None:
        """Batched envs report totals, since thousands of episodes can end in one step."""
        super().report_metrics()
        if isinstance(self.collector, TensorCollector):
            for name, (total, count) in self.collector.pop_metrics().items():
                self.context.reporter.add_metric(name, total, count)

    @override
    def call_env_method(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return self.envs.call_method(name, *args, **kwargs)

    @override
    def get_rank_state(self) -> dict[str, Any]:
        item_builder_state = self.item_builder and self.item_builder.state_dict()
        return {"collector": self.collector.state_dict(), _ITEM_BUILDER_KEY: item_builder_state}

    @override
    def close(self) -> None:
        self.envs.close()
