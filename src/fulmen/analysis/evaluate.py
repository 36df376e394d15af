"""Scoring a policy outside of training, from Python and for `fulmen eval`."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from fulmen.data.evaluation import Evaluation, Evaluator, summarize_episodes
from fulmen.data.simulator_evaluation import SimulatorEvaluator
from fulmen.envs.config import EnvConfig, check_env_setting_names
from fulmen.envs.duck_typed import is_duck_typed_vector_env
from fulmen.envs.env_object import EnvObject
from fulmen.envs.make import inspect_env, probe_spaces, resolve_env_config
from fulmen.envs.native import convert_to_vector_env
from fulmen.envs.registry import get_env_family
from fulmen.envs.running_statistics import describe_missing_statistics
from fulmen.envs.simulator import Simulator, is_simulator_config
from fulmen.errors import UsageError
from fulmen.nn.policy import Policy
from fulmen.runtime.randomness import fork_rng
from fulmen.runtime.ranks import Ranks
from fulmen.runtime.threads import use_threads
from fulmen.seeds import derive_restart_seed
from fulmen.settings import Count, PositiveCount, validate_arguments
from fulmen.spaces import Spaces

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class EvaluationResult:
    returns: np.ndarray
    """The sum of the env's own rewards in each episode."""
    lengths: np.ndarray
    metrics: dict[str, float]
    """What an evaluation logs in training, such as `eval/length` and `eval/info/KEY`."""

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        return float(self.returns.std())


@validate_arguments
def evaluate_policy(
    policy: Any,
    env: Any,
    num_episodes: PositiveCount = 20,
    *,
    deterministic: bool = True,
    seed: Count | None = None,
    max_episode_steps: PositiveCount | None = None,
    **env_settings: Any,
) -> EvaluationResult:
    """Run `policy` for `num_episodes` episodes in `env`: an id, a function that makes an env, an env or a vector env.

    An env or a vector env is stepped itself, and stays open. `env_settings` are the fields of `EnvConfig`.
    The default `seed` is that of `fulmen eval`, and `seed=0` gives the episodes of the evaluations in training.
    `max_episode_steps` applies to an env that has no time limit.
    """
    check_env_setting_names(env_settings, evaluate_policy)
    if not isinstance(policy, Policy):
        raise UsageError(
            f"policy should be a fulmen.Policy, from load_policy or algorithm.policy, but is a {type(policy).__name__}."
        )
    if isinstance(env, os.PathLike) or (isinstance(env, str) and Path(env, "checkpoints").is_dir()):
        raise UsageError(f"env={str(env)!r} is a path. For the env of a run, pass fulmen.load_env({str(env)!r}).")
    env = convert_to_vector_env(env, "The env") if is_duck_typed_vector_env(env) else env
    is_vector_env = isinstance(env, gym.vector.VectorEnv)
    if is_vector_env and max_episode_steps:
        raise UsageError("max_episode_steps cannot be applied to a vector env. Give its sub-envs a TimeLimit wrapper.")
    evaluation = Evaluation(
        num_episodes,
        deterministic=deterministic,
        num_envs=env.num_envs if is_vector_env else env_settings.pop("num_envs", Evaluation.num_envs),
        max_episode_steps=max_episode_steps,
        seed=derive_test_seed(Evaluation.seed) if seed is None else seed,
    )
    with fork_rng(policy.device):
        return run_evaluation(policy, _make_env_config(env, policy.actor_spaces, env_settings), evaluation)


def derive_test_seed(evaluation_seed: int) -> int:
    """`best.ckpt` was selected on the episodes of `evaluation_seed`, so its score on them is biased upwards."""
    return derive_restart_seed(evaluation_seed, 1)


def run_evaluation(policy: Policy, env_config: EnvConfig, evaluation: Evaluation) -> EvaluationResult:
    if policy.actor_spaces is not policy.spaces:  # the env need not have the critic's parts
        env_config = dataclasses.replace(env_config, obs_keys=policy.actor_spaces.obs_keys)
    evaluator = _make_evaluator(policy, env_config, evaluation)
    with contextlib.closing(evaluator), use_threads(1), _use_eval_mode(policy):
        episodes = evaluator.run_episodes(policy)
    return EvaluationResult(
        returns=np.array([episode.score for episode in episodes]),
        lengths=np.array([episode.length for episode in episodes]),
        metrics=summarize_episodes(episodes),
    )


def _make_evaluator(policy: Policy, config: EnvConfig, evaluation: Evaluation) -> Evaluator | SimulatorEvaluator:
    """A simulator is constructed only once, since that can take minutes or be impossible a second time."""
    evaluator: Evaluator | SimulatorEvaluator
    simulator = Simulator(config) if isinstance(config.id, gym.vector.VectorEnv) else None
    if is_simulator_config(config) and not (simulator and simulator.is_array_env_object):
        evaluator = SimulatorEvaluator(evaluation, config, policy.actor_spaces, Ranks())
        running_statistics = evaluator.simulator.running_statistics if evaluator.simulator else ()
    else:
        description = simulator or inspect_env(config)
        running_statistics = description.running_statistics
        policy.actor_spaces.check_interchangeable(description.spaces, "That env")
        evaluator = Evaluator(evaluation, config, policy.actor_spaces, evaluation.seed, Ranks(), policy.device)
    if running_statistics:
        log.warning(describe_missing_statistics(running_statistics))
    return evaluator


def _make_env_config(env: Any, spaces: Spaces, env_settings: dict[str, Any]) -> EnvConfig:
    """By default the env gets the policy's `obs_keys`, and its frame stack unless it is stacked or a vector env."""
    defaults: dict[str, Any] = {"obs_keys": spaces.obs_keys, "life_loss": False}
    if not spaces.mask_in_info:
        defaults["mask_method"] = None
    source = EnvObject(env, copy_error="evaluate_policy makes no copy of an env") if isinstance(env, gym.Env) else env
    config = resolve_env_config(EnvConfig(source, **defaults | env_settings), 1)
    can_stack = "frame_stack" not in env_settings and not isinstance(env, gym.vector.VectorEnv)
    if not can_stack or config.frame_stack == spaces.frame_stack:
        return config
    can_have_stack = get_env_family(config.id) != "atari" and not is_simulator_config(config)
    is_stacked = can_have_stack and probe_spaces(config).frame_stack > 1
    if is_stacked:
        return config
    return resolve_env_config(EnvConfig(source, **defaults | env_settings, frame_stack=spaces.frame_stack), 1)


@contextlib.contextmanager
def _use_eval_mode(policy: Policy) -> Iterator[None]:
    training_modules = [module for module in policy.modules() if module.training]
    policy.eval()
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True
