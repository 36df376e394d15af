import functools
import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from harness import NO_EVALUATION, IterationCallback, fit
from toy_envs import Counter, Faulty

import fulmen
from fulmen.data.collector import Collector
from fulmen.envs.config import EnvConfig
from fulmen.envs.make import make_envs, probe_spaces, resolve_env_config
from fulmen.errors import NonFiniteError


class CounterBySeed(Counter):
    def reset(self, *, seed=None, options=None):
        self.length = seed or self.length
        return super().reset(seed=seed)


def make_collector(source, **settings):
    config = resolve_env_config(EnvConfig(source, **settings), 2)
    spaces = probe_spaces(config)
    collector = Collector(make_envs(config, spaces), fulmen.PPO(spaces).policy, storage=24)
    collector.reset([3, 5])
    return collector


VECTOR_OPTIONS = {gym.vector.SyncVectorEnv: {}, gym.vector.AsyncVectorEnv: {"context": "fork"}}  # fork starts sooner
COLLECTOR_FACTORIES = {
    "sync": lambda: make_collector(CounterBySeed, log_info="is_success"),
    "async": lambda: make_collector(CounterBySeed, vectorization="async", log_info="is_success"),
    **{
        f"{vector_class.__name__}-{mode.name}": lambda vector_class=vector_class, mode=mode: make_collector(
            vector_class([CounterBySeed] * 2, autoreset_mode=mode, **VECTOR_OPTIONS[vector_class]),
            log_info="is_success",
        )
        for vector_class, mode in itertools.product(VECTOR_OPTIONS, AutoresetMode)
    },
}


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("adapter", COLLECTOR_FACTORIES)
def test_unskipped_steps_are_transitions_within_one_episode(adapter):
    collector = COLLECTOR_FACTORIES[adapter]()
    for _ in range(2):
        steps = collector.collect().arrays
        is_transition = ~steps.skipped
        assert (steps.next_obs["obs"] - steps.obs["obs"])[is_transition].flatten().tolist() == [1] * is_transition.sum()
        assert np.array_equal(steps.terminated, (steps.next_obs["obs"][..., 0] == [3, 5]) & is_transition)
        assert is_transition.all() == ("NEXT_STEP" not in adapter)
    episodes = {
        (episode.env, episode.score, episode.length, episode.info["is_success"]) for episode in collector.episodes
    }
    assert episodes == {(0, 3, 3, 1), (1, 5, 5, 0)}
    collector.envs.close()


def test_steps_spent_on_resets_are_neither_counted_nor_learned_from():
    class RecordingA2C(fulmen.A2C):
        def update_parameters(self, batch, indices=None):
            self.batch = batch

    vector = gym.vector.SyncVectorEnv([functools.partial(Counter, 3), functools.partial(Counter, 5)])
    experience = fulmen.Experience(vector, fulmen.GAEBuffer(12), total_steps=1, evaluation=NO_EVALUATION)
    fit(algorithm := RecordingA2C(experience.spaces), experience)
    assert algorithm.clock.env_steps == 9 + 10
    is_final_obs = algorithm.batch.obs["obs"].view(12, 2).numpy() == [3, 5]
    assert np.array_equal(algorithm.batch.weight.view(12, 2) == 0, is_final_obs)


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize(("fault", "message"), [("observation", "observation 'obs'.*nan"), ("reward", "reward.*inf")])
def test_a_non_finite_value_is_traced_to_its_env_and_step(fault, message, continuous):
    collector = make_collector(lambda: Faulty(fault, fault_step=30, continuous=continuous))
    collector.collect()
    with pytest.raises(NonFiniteError, match=f"{message}.*env 0, at its step 30"):
        collector.collect()


def test_each_rollout_uses_the_latest_weights_and_none_is_prefetched():
    update_counts, step_counts = [], []

    class UpdateCountRecorder(Counter):
        def step(self, action):
            update_counts.append(algorithm.clock.updates)
            return super().step(action)

    experience = fulmen.Experience(
        UpdateCountRecorder, fulmen.GAEBuffer(2), total_steps=7, num_envs=1, evaluation=NO_EVALUATION
    )
    algorithm = fulmen.PPO(experience.spaces, epochs=3)
    fit(algorithm, experience, IterationCallback(lambda *_: step_counts.append(len(update_counts))))
    assert update_counts == [0, 0, 3, 3, 6, 6, 9, 9]
    assert step_counts == [2, 4, 6, 8]
