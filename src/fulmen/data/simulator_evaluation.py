"""Scoring a policy on a simulator: on a second instance, or on the training instance if there can be no other."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence

import torch

from fulmen.data.collector import Collector, Episode
from fulmen.data.evaluation import ENDLESS_EPISODE_STEPS, Evaluation, warn_episodes_truncated
from fulmen.data.tensor_collector import TensorCollector
from fulmen.envs.batched import BatchedEnvs
from fulmen.envs.call_log import CallLog
from fulmen.envs.config import EnvConfig
from fulmen.envs.simulator import Simulator, SimulatorPlacement
from fulmen.envs.vector_api import get_time_limit, get_vector_env_state, load_vector_env_state
from fulmen.envs.wrappers import FALLBACK_TRUNCATED
from fulmen.errors import NonFiniteError, UsageError
from fulmen.nn.policy import Policy
from fulmen.runtime.randomness import EVALUATION_STREAMS, fork_rng, seed_generators
from fulmen.runtime.ranks import Ranks
from fulmen.seeds import Stream, derive_seed
from fulmen.spaces import Spaces

log = logging.getLogger(__name__)


class SimulatorEvaluator:
    """Each round resets all envs and scores the first episode of each. The first N to end would be the short ones.

    `training_simulator` is the instance that the run trains on, if any.
    """

    def __init__(
        self,
        settings: Evaluation,
        config: EnvConfig,
        spaces: Spaces,
        ranks: Ranks,
        training_simulator: Simulator | None = None,
    ) -> None:
        self.settings, self.config, self.spaces, self.ranks = settings, config, spaces, ranks
        self._episode_indices = range(ranks.rank, settings.episodes, ranks.size)
        self.simulator = self._open_simulator(training_simulator) if self._episode_indices else None
        self.uses_training_envs = self.simulator is not None and self.simulator is training_simulator
        """If so, `run_episodes` leaves them in the middle of evaluation episodes."""
        self._has_warned = False

    def _open_simulator(self, training: Simulator | None) -> Simulator:
        settings = self.settings
        can_share = training is not None and settings.env is None and not settings.env_kwargs
        if training and training.is_single_instance and settings.env is None:
            if not can_share:
                raise UsageError(f"eval.env_kwargs needs a second {training.name}, but a process can hold only one.")
            return _share_simulator(training, "A process can hold only one")
        default_placement = training.placement if training else SimulatorPlacement.from_environment()
        placement = default_placement._replace(seed=derive_seed(settings.seed, Stream.EVAL_ENV, self.ranks.rank))
        config = dataclasses.replace(self.config, num_envs=min(settings.num_envs, len(self._episode_indices)))
        try:
            simulator = Simulator(config, placement)
        except Exception as error:
            if not (training and can_share):
                raise
            training.is_single_instance = True
            return _share_simulator(training, f"Constructing a second one raised {error!r:.120}")
        try:
            self.spaces.check_interchangeable(simulator.spaces, "The evaluation env" if training else "That env")
        except UsageError:
            simulator.close()
            raise
        return simulator

    def run_episodes(self, policy: Policy) -> list[Episode]:
        """Return this rank's episodes. Every call starts from the same seeds and leaves a curriculum where it was."""
        if self.simulator is None:
            return []
        vector_env, episodes = self.simulator.vector_env, list[Episode]()
        step_limit = self.settings.max_episode_steps or max(get_time_limit(vector_env) or 0, ENDLESS_EPISODE_STEPS)
        saved_state = get_vector_env_state(vector_env)
        try:
            with fork_rng(policy.device):
                seed_generators(self.settings.seed, self.ranks.rank, EVALUATION_STREAMS)
                for indices in itertools.batched(self._episode_indices, vector_env.num_envs):
                    episodes += self._run_round(policy, self.simulator, indices, step_limit)
        except NonFiniteError as error:
            raise NonFiniteError(f"During an evaluation: {error}") from None
        finally:
            load_vector_env_state(vector_env, saved_state)
        if not any(FALLBACK_TRUNCATED in episode.info for episode in episodes):
            return episodes
        episodes = [episode._replace(info={FALLBACK_TRUNCATED: 0.0, **episode.info}) for episode in episodes]
        if not self._has_warned:
            self._has_warned = True
            warn_episodes_truncated(episodes, step_limit)
        return episodes

    def _run_round(
        self, policy: Policy, simulator: Simulator, indices: Sequence[int], step_limit: int
    ) -> list[Episode]:
        """Env `i` runs the episode `indices[i]`. Any further envs are stepped, and not scored."""
        envs = simulator.make_envs(self.config, self.spaces, CallLog(self.config))
        collector: Collector | TensorCollector
        if isinstance(envs, BatchedEnvs):
            collector = TensorCollector(envs, policy, 1, deterministic=self.settings.deterministic)
        else:
            envs.should_report_fallback = False  # an evaluation bootstraps nothing
            collector = Collector(envs, policy, 1, deterministic=self.settings.deterministic)
        seeds = [derive_seed(self.settings.seed, Stream.EVAL_ENV, index) for index in indices]
        collector.reset(seeds + seeds[-1:] * (envs.seed_count - len(seeds)))
        returns = torch.zeros_like(collector.steps.reward[0], dtype=torch.float64)
        episode_by_env: dict[int, Episode] = {}
        while len(episode_by_env) < len(indices) and collector.vector_steps < step_limit:
            returns += collector.collect().reward[0]
            for episode in collector.pop_episodes():
                if episode.env < len(indices):
                    episode_by_env.setdefault(episode.env, episode)
        for env, score in enumerate(returns[: len(indices)].tolist()):
            episode_by_env.setdefault(env, Episode(env, score, step_limit, {FALLBACK_TRUNCATED: 1.0}))
        return [episode_by_env[env]._replace(env=index) for env, index in enumerate(indices)]

    def close(self) -> None:
        if self.simulator and not self.uses_training_envs:
            self.simulator.close()
        self.simulator = None


def _share_simulator(simulator: Simulator, reason: str) -> Simulator:
    log.info(
        f"Evaluating on the training instance of {simulator.name}, whose episodes restart after each evaluation. "
        f"{reason}."
    )
    return simulator
