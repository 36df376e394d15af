"""`collector=ray`: the same datasets, fed by actors."""

import contextlib
import dataclasses
import importlib.util
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, override

from fulmen.buffers.rollout import RolloutBuffer, VTraceBuffer
from fulmen.context import RunContext
from fulmen.data.collector import Episode
from fulmen.data.datasets import CollectedSteps
from fulmen.data.source import ExperienceSource
from fulmen.distributed.cluster import connect_to_cluster
from fulmen.envs.call_log import CallLog
from fulmen.envs.config import EnvConfig
from fulmen.envs.env_object import EnvObject
from fulmen.envs.registry import get_portable_spec
from fulmen.errors import UsageError, format_install_hint
from fulmen.protocol import DataSpec
from fulmen.settings import NonNegative, PositiveCount, validate_fields


@validate_fields
@dataclasses.dataclass(frozen=True)
class RayCollector:
    """The `collector.*` settings. Each rank has `actors` actors, and each of those `env.num_envs` envs.

    Off-policy, an actor sends its rows every `send_every_steps` of its steps and takes new weights every
    `refresh_every_steps`. On-policy, it does both with each rollout.
    """

    actors: PositiveCount = 2
    address: str | None = None
    actor_cpus: NonNegative = 0.0
    send_every_steps: PositiveCount = 128
    refresh_every_steps: PositiveCount = 400
    prefetch: PositiveCount = 8

    @property
    def collector_count(self) -> int:
        return self.actors

    def check_data(self, data: DataSpec, env_config: EnvConfig) -> None:
        if sys.platform == "win32":  # the private cluster depends on HOME, signal masks and `select` on a pipe
            raise UsageError("collector=ray does not run on Windows. Use collector=local, or run Fulmen under WSL.")
        if not importlib.util.find_spec("ray"):
            raise UsageError(f"collector=ray needs the ray extra. {format_install_hint('ray')}")
        if not (isinstance(env_config.id, str) or callable(env_config.id)):
            raise UsageError("Ray's actors make their own envs, so the env must be an id or a function that makes one.")
        if isinstance(env_config.id, EnvObject):
            env_config.id.check_env_copyable("collector=ray")
        if isinstance(data.buffer, RolloutBuffer) and not isinstance(data.buffer, VTraceBuffer):
            raise UsageError(
                "With collector=ray, rollouts come from older weights. Correct for that with buffer=vtrace."
            )

    def make_source(
        self, data: DataSpec, env_config: EnvConfig, context: RunContext, call_log: CallLog
    ) -> ExperienceSource:
        return RaySource(self, data, env_config, context, call_log)


class RaySource(ExperienceSource):
    def __init__(
        self, settings: RayCollector, data: DataSpec, env_config: EnvConfig, context: RunContext, call_log: CallLog
    ) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(connect_to_cluster(settings.address))
            # These import Ray, which must wait until its environment variables are set.
            from fulmen.distributed.pool import ActorPool
            from fulmen.distributed.replay import RemoteReplay
            from fulmen.distributed.workers import ActorConfig

            buffer, request = data.buffer, context.request
            common = (env_config, get_portable_spec(env_config.id), request.policy.get_constructor_parameters())
            if isinstance(buffer, RolloutBuffer):
                replay, config, refresh_every_steps = None, ActorConfig(*common, buffer.rollout_length), 1
            else:
                replay = RemoteReplay(buffer, data.spaces, request.policy.state_size, settings.prefetch)
                stack.callback(replay.close)
                config = ActorConfig(
                    *common,
                    length=math.ceil(settings.send_every_steps / data.num_envs),
                    replay=replay.server,
                    item_builder=buffer.make_item_builder(request.gamma, data.num_envs),
                    compute_priorities=request.compute_initial_priorities,
                )
                refresh_every_steps = settings.refresh_every_steps
            self.pool = ActorPool(context, config, call_log, settings.actors, settings.actor_cpus, refresh_every_steps)
            stack.callback(self.pool.close)
            self._exit_stack = stack.pop_all()
        super().__init__(data, context, replay, may_skip=False)
        self._last_counts = self._get_counts()

    @override
    def start_collection(self, state: dict[str, Any] | None) -> None:
        """The actors start at the first collection. After a resume their envs begin new episodes."""
        self._last_counts = self._get_counts()

    @override
    def collect_steps(self) -> CollectedSteps:
        return self.pool.collect_steps()

    @override
    def pop_episodes(self) -> list[Episode]:
        episodes, self.pool.episodes = self.pool.episodes, []
        return episodes

    @override
    def call_env_method(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return self.pool.call_env_method(name, args, kwargs)

    @override
    def report_metrics(self) -> None:
        super().report_metrics()
        context = self.context
        if context.is_log_point:
            earlier_counts, self._last_counts = self._last_counts, self._get_counts()
            seconds, steps, updates = (new - old for new, old in zip(self._last_counts, earlier_counts, strict=True))
            sampled_count = updates * context.request.batch_size * context.ranks.size
            context.reporter.add_metric("ray/actor_steps_per_second", steps / seconds)
            context.reporter.add_metric("ray/learner_updates_per_second", updates / seconds)
            context.reporter.add_metric("ray/replay_ratio", sampled_count / steps)

    def _get_counts(self) -> tuple[float, float, float]:
        clock = self.context.clock
        return clock.elapsed_seconds, clock.env_steps, clock.updates

    @override
    def close(self) -> None:
        self._exit_stack.close()
