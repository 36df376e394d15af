"""The actors that step envs in Ray's processes. Nothing here imports Lightning, which would slow their start."""

import dataclasses
import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import ray
import torch
from gymnasium.envs.registration import EnvSpec

from fulmen.analysis.loading import build_policy
from fulmen.buffers.steps import StepArrays, Steps
from fulmen.buffers.stored import ReplayItemBuilder
from fulmen.data.collector import Collector, Episode, derive_env_seeds
from fulmen.distributed.cluster import restore_home_directory
from fulmen.distributed.failures import ACTOR_DEATH_ERRORS, ReplayDiedError
from fulmen.distributed.signals import replace_mask_with_handlers
from fulmen.envs.config import EnvConfig
from fulmen.envs.make import make_envs
from fulmen.functional.tree import map_leaves
from fulmen.nn.actor_critic import ActorCritic
from fulmen.nn.policy import Policy
from fulmen.runtime.randomness import seed_generators


class ActorConfig(NamedTuple):
    """The settings of an actor. The last three fields are for off-policy learning."""

    env: EnvConfig
    spec: EnvSpec | None
    """The env's registration, which the actor lacks if it was made in the user's script."""
    policy_parameters: dict[str, Any]
    """The result of `Policy.get_constructor_parameters`."""
    length: int
    """The number of steps of each env per `collect`."""
    replay: Any = None
    """The handle of the `ReplayServer`."""
    item_builder: ReplayItemBuilder | None = None
    compute_priorities: Callable[..., np.ndarray] | None = None
    """Returns the initial priorities, given the policy and the new rows."""


class CollectionResult(NamedTuple):
    arrays: StepArrays
    """Ray serialises arrays faster than tensors, but delivers them read-only."""
    episodes: list[Episode]

    def copy_steps(self) -> Steps:
        """Return the steps as writable CPU tensors."""
        return map_leaves(np.array, self.arrays).convert_to_tensors()


class Actor:
    """A collector with its own envs and its own copy of the policy."""

    def __init__(self, pickled_config: bytes, seed: int, index: int, pickled_call_log: bytes) -> None:
        restore_home_directory()
        torch.set_num_threads(1)
        replace_mask_with_handlers()
        self._pickled_config, self.seed, self.index = pickled_config, seed, index
        self._pickled_call_log = pickled_call_log
        self.collector: Collector | None = None

    @cached_property
    def config(self) -> ActorConfig:
        """Unpickling imports the user's modules, so it must follow `restore_home_directory`."""
        return pickle.loads(self._pickled_config)

    def collect(self, weights: dict[str, np.ndarray] | None, epsilon: float | None) -> CollectionResult:
        """Load `weights` and set `epsilon`, unless they are None, and take `config.length` steps of each env."""
        collector = self._get_collector()
        policy: Any = collector.policy
        if weights is not None:
            policy.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        if epsilon is not None:
            policy.epsilon.fill_(epsilon)
        steps = collector.collect()
        if self.config.item_builder is None:
            arrays = dataclasses.replace(steps.arrays, log_prob=_compute_log_probs(steps, policy))
        else:
            self._send_to_replay(self.config.item_builder.build_items(steps), policy)
            arrays = _drop_unused_observations(steps.arrays, policy)
        return CollectionResult(arrays, collector.pop_episodes())

    def call_env_method(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Return one result per env of this actor."""
        return self._get_collector().envs.call_method(name, *args, **kwargs)

    def close(self) -> None:
        if self.collector:
            self.collector.envs.close()

    def _get_collector(self) -> Collector:
        """Make the envs on first use. In the constructor, an env's error would be reported as the actor's death."""
        if self.collector is None:
            config = self.config
            if config.spec:
                gym.registry.setdefault(config.spec.id, config.spec)
            policy = build_policy(config.policy_parameters, trust=True)
            seed_generators(self.seed, self.index)
            envs = make_envs(config.env, policy.spaces, pickle.loads(self._pickled_call_log))
            collector = Collector(envs, policy, config.length, clip_rewards=bool(config.env.clip_rewards))
            envs.check_precision(is_normalized=policy.normalizer is not None)
            collector.reset(derive_env_seeds(self.seed, self.index, envs.num_envs))
            self.collector = collector
        return self.collector

    def _send_to_replay(self, rows: Any, policy: Policy) -> None:
        """Wait until the replay has added `rows`, so that a slow replay's queue stays short."""
        compute_priorities = self.config.compute_priorities
        priorities = compute_priorities(policy, rows) if compute_priorities else None
        try:
            ray.get(self.config.replay.add.remote(rows, priorities))
        except ACTOR_DEATH_ERRORS:
            raise ReplayDiedError from None


def _drop_unused_observations(arrays: StepArrays, policy: Policy) -> StepArrays:
    """An off-policy learner reads new observations only to update its normaliser."""
    names = policy.normalizer.names if policy.normalizer else ()
    return dataclasses.replace(arrays, obs={name: arrays.obs[name] for name in names}, next_obs={})


@torch.no_grad()
def _compute_log_probs(steps: Steps, policy: ActorCritic) -> np.ndarray:
    """Return the actions' log-probabilities under the behaviour policy, which V-trace's importance ratios need."""
    obs, state, action = map_leaves(lambda tensor: tensor.flatten(0, 1), (steps.obs, steps.state, steps.action))
    distribution, _ = policy.evaluate(obs, state)
    log_prob, _ = distribution.assess(action)
    return log_prob.numpy().reshape(steps.reward.shape)
