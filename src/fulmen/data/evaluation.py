"""Scoring a policy on envs of its own, with no effect on training."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from fulmen.compilation.executor import ExecutionMode, Executor
from fulmen.data.collector import Collector, Episode
from fulmen.data.tensor_collector import TensorCollector
from fulmen.envs.base import Envs
from fulmen.envs.batched import BatchedEnvs
from fulmen.envs.closing import close_envs_or_warn
from fulmen.envs.config import EnvConfig
from fulmen.envs.duck_typed import is_duck_typed_vector_env
from fulmen.envs.env_object import EnvObject, capture_env, is_borrowed_object
from fulmen.envs.make import is_batched, make_env_group, probe_spaces, resolve_env_config
from fulmen.envs.simulator import is_simulator_config
from fulmen.envs.wrappers import FALLBACK_TRUNCATED
from fulmen.errors import UsageError
from fulmen.nn.policy import Policy
from fulmen.runtime.randomness import EVALUATION_STREAMS, fork_rng, seed_generators
from fulmen.runtime.ranks import Ranks
from fulmen.seeds import Stream, derive_seed
from fulmen.settings import Count, PositiveCount, validate_fields
from fulmen.spaces import Spaces

log = logging.getLogger(__name__)

_STEPS_PER_COLLECT = 8
ENDLESS_EPISODE_STEPS = 10_000
"""The length at which the episodes of an endless env are truncated."""
MAX_EPISODE_STEPS = 200_000
"""An episode that is still running after this many steps counts as endless."""


@validate_fields
@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The `eval.*` settings.

    `every_steps` defaults to a tenth of the run. `max_episode_steps` truncates the episodes of an env that has no time
    limit; by default only endless ones are truncated. `env` is an id, a factory or an env to use instead of the
    training env's. `env_kwargs` and `reset_options` are merged over the training env's. `seed` selects the episodes,
    which no training seed shares.
    """

    episodes: Count = 10
    every_steps: Count | None = None
    deterministic: bool = True
    env_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    num_envs: PositiveCount = 10
    max_episode_steps: PositiveCount | None = None
    env: Any = None
    seed: Count = 0
    reset_options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def make_env_config(
        self, training_config: EnvConfig, spaces: Spaces, can_share_envs: bool = False
    ) -> EnvConfig | None:
        """Return the resolved config of the evaluation envs, or None if there is no evaluation.

        `can_share_envs` is true for a simulator, which is evaluated on its training instance if it has no second one.
        """
        if isinstance(self.env, gym.vector.VectorEnv) or is_duck_typed_vector_env(self.env):
            raise UsageError("The evaluation env must be an id, an env or a function that makes one, not a vector env.")
        if self.episodes and self.env is None and can_share_envs:
            options = training_config.reset_options | self.reset_options
            kwargs = training_config.kwargs | self.env_kwargs
            return dataclasses.replace(
                training_config, kwargs=kwargs, reset_options=options, life_loss=False, randomize_episode_ages=False
            )
        source = self._select_source(training_config.id) if self.episodes else None
        if source is None:
            return None
        is_env_object = isinstance(source, EnvObject)
        config = dataclasses.replace(
            training_config,
            id=source,
            num_envs=1,
            kwargs=({} if is_env_object else training_config.kwargs) | self.env_kwargs,
            reset_options=training_config.reset_options | self.reset_options,
            vectorization=self._select_vectorization(source, training_config.vectorization),
            life_loss=False,
            randomize_episode_ages=False,
        )
        config = resolve_env_config(config, 1)
        is_changed = self.env_kwargs or self.reset_options or self.env is not None
        if is_changed and not is_simulator_config(config):  # `SimulatorEvaluator` checks the instance that it uses
            spaces.check_interchangeable(probe_spaces(config), "The evaluation env")
        return config

    def _select_vectorization(self, source: Any, training_vectorization: Any) -> Any:
        if is_borrowed_object(source):
            return "sync"
        # Another env gets its own default, which is `native` if it has no other form.
        return training_vectorization if self.env is None or training_vectorization == "async" else None

    def _select_source(self, training_source: Any) -> Any:
        """Return a source that shares no object with the training envs, or None if there is none."""
        if isinstance(self.env, gym.Env):
            source = capture_env(self.env)
            if isinstance(training_source, EnvObject) and training_source.original.unwrapped is self.env.unwrapped:
                source.check_env_copyable("using it for training and for evaluation")
            return source
        if self.env is not None:
            return self.env
        if isinstance(training_source, gym.vector.VectorEnv):
            reason = "A vector env cannot be copied"
        elif not isinstance(training_source, EnvObject):
            return training_source
        elif training_source.template:
            return dataclasses.replace(training_source, is_borrowed=False)
        else:
            reason = training_source.copy_error
        log.warning(f"There will be no evaluation. {reason}. Pass Evaluation(env=...).")
        return None


class Evaluator:
    """Each env seed gets a fixed number of the episodes. Taking the first N to end would favour short ones."""

    def __init__(
        self,
        settings: Evaluation,
        config: EnvConfig,
        spaces: Spaces,
        seed: int,
        ranks: Ranks,
        device: torch.device | None = None,
    ) -> None:
        self.device = device or ranks.device
        self.settings, self.config, self.spaces, self.seed, self.ranks = settings, config, spaces, seed, ranks
        self._is_vector_env = isinstance(config.id, gym.vector.VectorEnv)
        seed_count = config.id.num_envs if self._is_vector_env else min(settings.num_envs, settings.episodes)
        episodes_by_env = np.array_split(range(settings.episodes), seed_count)
        env_indices = range(ranks.rank, len(episodes_by_env), ranks.size)
        self._episode_counts = [len(episodes_by_env[index]) for index in env_indices]
        self._env_seeds = [derive_seed(seed, Stream.EVAL_ENV, index) for index in env_indices]
        num_envs = 1 if is_borrowed_object(config.id) else len(env_indices)
        # Workers start now. Forked later, they would keep a copy of each replay page that training then overwrites.
        self.envs = self._make_envs(dataclasses.replace(config, num_envs=num_envs)) if env_indices else None
        self._step_limit = settings.max_episode_steps or ENDLESS_EPISODE_STEPS
        self._can_raise_limit = settings.max_episode_steps is None
        self._has_warned = False
        self.executor: Executor | None = None
        """If it captures CUDA graphs, it also runs the steps of a `TensorEnv`."""
        self._tensor_collector: TensorCollector | None = None

    def _make_envs(self, config: EnvConfig) -> Envs | BatchedEnvs:
        return make_env_group(config, self.spaces, self.device)

    def run_episodes(self, policy: Policy) -> list[Episode]:
        """Return this rank's episodes, by env. Every call starts from the same seeds, so that scores are comparable."""
        if self.envs is None:
            return []
        with fork_rng(policy.device):
            episodes = self._collect_episodes(policy, self.envs)
            truncated_episodes = [episode for episode in episodes if episode.info.get(FALLBACK_TRUNCATED)]
            if truncated_episodes and self._can_raise_limit:
                self._can_raise_limit = False
                self._discard_envs(self.envs)
                if not self._is_episode_endless(policy, truncated_episodes[0].env):
                    self._step_limit = MAX_EPISODE_STEPS
                    return self.run_episodes(policy)
            elif (env_state := self.envs.state_dict()[0]) and env_state.get("state") is not None:
                self._discard_envs(self.envs)  # these envs carry state from one episode to the next
        if truncated_episodes and not self._has_warned:
            self._has_warned = True
            warn_episodes_truncated(episodes, self._step_limit)
        return episodes

    def _discard_envs(self, envs: Envs | BatchedEnvs) -> None:
        self._tensor_collector = None  # its graph refers to the tensors of these envs
        close_envs_or_warn(envs.discard_envs)

    def _collect_episodes(self, policy: Policy, envs: Envs | BatchedEnvs) -> list[Episode]:
        """A single borrowed env takes the seeds one after another, which gives the episodes of separate envs."""
        episodes: list[Episode] = []
        seed_generators(self.seed, self.ranks.rank, EVALUATION_STREAMS)
        for env_indices in itertools.batched(range(len(self._env_seeds)), envs.num_envs):
            episodes += self._generate_episodes(policy, envs, env_indices, self._step_limit)
        return sorted(episodes, key=lambda episode: episode.env)

    def _is_episode_endless(self, policy: Policy, env_index: int) -> bool:
        """Run the episodes of one env again up to `MAX_EPISODE_STEPS`, which is cheaper than running all envs."""
        log.info(f"An evaluation episode reached {self._step_limit:,} steps. Checking whether it ever ends.")
        if is_batched(self.config):  # an env's random numbers depend on the size of its batch
            config, env_indices = self.config, list(range(len(self._env_seeds)))
        else:
            config, env_indices = dataclasses.replace(self.config, vectorization="sync"), [env_index]
        envs = self._make_envs(dataclasses.replace(config, num_envs=len(env_indices)))
        try:
            seed_generators(self.seed, self.ranks.rank, EVALUATION_STREAMS)
            episodes = self._generate_episodes(policy, envs, env_indices, MAX_EPISODE_STEPS)
            long_episode = next((episode for episode in episodes if episode.length > self._step_limit), None)
            return long_episode is not None and bool(long_episode.info[FALLBACK_TRUNCATED])
        finally:
            close_envs_or_warn(envs.close)

    def _generate_episodes(
        self, policy: Policy, envs: Envs | BatchedEnvs, env_indices: Sequence[int], step_limit: int
    ) -> Iterator[Episode]:
        """`env_indices` selects a seed and an episode count for each env of `envs`."""
        seeds = [self._env_seeds[index] for index in env_indices]
        remaining_counts = [self._episode_counts[index] for index in env_indices]
        envs.construct_envs(seeds, step_limit)
        collector = self._make_collector(policy, envs)
        collector.reset(seeds)
        progress_step = 0
        while any(remaining_counts):
            if self._is_vector_env and collector.vector_steps - progress_step > MAX_EPISODE_STEPS:
                raise UsageError(
                    f"An episode of the vector env did not end within {MAX_EPISODE_STEPS:,} steps. Fulmen cannot "
                    "truncate its episodes, so give its sub-envs a gymnasium.wrappers.TimeLimit."
                )
            collector.collect()
            for episode in collector.pop_episodes():
                if remaining_counts[episode.env]:
                    remaining_counts[episode.env] -= 1
                    progress_step = collector.vector_steps
                    yield episode._replace(env=env_indices[episode.env])

    def _make_collector(self, policy: Policy, envs: Envs | BatchedEnvs) -> Collector | TensorCollector:
        if isinstance(envs, BatchedEnvs):
            collector = self._tensor_collector
            if collector is None or collector.envs is not envs or collector.policy is not policy:
                # On the CPU, compiling pays only for the temporary envs of `_is_episode_endless`.
                modes = (ExecutionMode.CAPTURED, *([ExecutionMode.TRACED] if envs is not self.envs else []))
                executor = self.executor if self.executor and self.executor.mode in modes else None
                collector = TensorCollector(
                    envs, policy, 1, deterministic=self.settings.deterministic, executor=executor
                )
            self._tensor_collector = collector
            return collector
        is_borrowed = self._is_vector_env or is_borrowed_object(self.config.id)
        step_count = 1 if is_borrowed else _STEPS_PER_COLLECT  # the env's owner would see the extra steps
        return Collector(envs, policy, step_count, deterministic=self.settings.deterministic)

    def close(self) -> None:
        if self.envs:
            close_envs_or_warn(self.envs.close)
            self.envs = None


def warn_episodes_truncated(episodes: list[Episode], step_limit: int) -> None:
    truncated_count = sum(bool(episode.info.get(FALLBACK_TRUNCATED)) for episode in episodes)
    log.warning(
        f"{truncated_count} of {len(episodes)} evaluation episodes did not end, and are scored on their first "
        f"{step_limit:,} steps. eval/cut_fraction logs this; eval.max_episode_steps sets the limit."
    )


def summarize_episodes(episodes: list[Episode]) -> dict[str, float]:
    """Return an evaluation's metrics, with `eval/cut_fraction` if the env has no time limit of its own."""
    scores = [episode.score for episode in episodes]
    summary = {"return": np.mean(scores), "return_std": np.std(scores)}
    summary["length"] = np.mean([episode.length for episode in episodes])
    for key in sorted({key for episode in episodes for key in episode.info}):
        name = "cut_fraction" if key == FALLBACK_TRUNCATED else f"info/{key}"
        summary[name] = np.mean([episode.info[key] for episode in episodes if key in episode.info])
    return {f"eval/{name}": float(value) for name, value in summary.items()}
