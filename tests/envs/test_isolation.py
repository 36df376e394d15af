import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from env_harness import open_envs
from harness import NO_EVALUATION, are_state_dicts_equal, fit
from isolation_envs import Differentiable, GlobalNoise, Reseeding, draw_from_global_generators, seed_global_generators
from toy_envs import Counter

import fulmen
from fulmen.envs import generators
from fulmen.runtime.plain import pack_state, unpack_state


@pytest.fixture(params=["memory", "public_api"])
def state_access(request, monkeypatch):
    if request.param == "memory":
        assert generators.find_state_views() is not None, "every env step would take 40 us longer"
    else:
        monkeypatch.setattr(generators, "find_state_views", lambda: None)


def collect_observations(envs, step_count):
    observations = []
    for _ in range(step_count):
        observations.append(envs.step_buffers.obs["obs"].copy())
        envs.step()
        draw_from_global_generators()  # as the learner may
    return np.stack(observations)


def run_envs(source, seeds, step_count=12, **settings):
    with open_envs(source, len(seeds), **settings) as envs:
        envs.reset(seeds)
        return collect_observations(envs, step_count)


def test_an_env_depends_on_its_seed_alone(state_access):
    observations = run_envs(GlobalNoise, [1, 2, 3])
    assert np.array_equal(observations, run_envs(GlobalNoise, [1, 2, 3], vectorization="async"))
    assert np.array_equal(observations[:, 1:2], run_envs(GlobalNoise, [2]))
    assert (observations[:, 0] != observations[:, 1]).all()


def test_an_env_draws_what_it_would_outside_fulmen(state_access):
    env = Reseeding()
    expected = [env.reset()[0], env.step(0)[0], env.step(0)[0]] * 2
    assert np.array_equal(run_envs(Reseeding, [1, 2], step_count=6)[:, 1], expected)


def test_envs_do_not_change_the_learners_generator_states(state_access):
    seed_global_generators(0)
    expected = [draw_from_global_generators() for _ in range(2)]
    seed_global_generators(0)
    first_draw = draw_from_global_generators()
    for source in (Reseeding, GlobalNoise, gym.vector.SyncVectorEnv([Reseeding])):
        with open_envs(source, 1) as envs:
            envs.reset([1])
            for _ in range(4):
                envs.step()
            envs.state_dict()
    assert [first_draw, draw_from_global_generators()] == expected


def test_an_env_that_seeds_torch_does_not_change_the_exploration():
    class TorchSeedingEnv(Counter):
        def reset(self, **options):
            torch.manual_seed(42)
            return super().reset(**options)

    weights = []
    for source in (Counter, TorchSeedingEnv):
        experience = fulmen.Experience(source, fulmen.GAEBuffer(8), total_steps=128, evaluation=NO_EVALUATION)
        fit(algorithm := fulmen.PPO(experience.spaces, epochs=1), experience)
        weights.append(algorithm.state_dict())
    assert are_state_dicts_equal(*weights)


def test_the_cuda_generator_is_switched_too(monkeypatch):
    fake_cuda_generator = torch.Generator().manual_seed(0)
    expected = fake_cuda_generator.get_state()
    monkeypatch.setattr(generators, "_get_cuda_generator", lambda: fake_cuda_generator)
    with generators.EnvGenerators(1) as env_generators:
        env_generators.seed_env(0, 5)
        assert fake_cuda_generator.initial_seed() == 5
    assert torch.equal(fake_cuda_generator.get_state(), expected)


@pytest.mark.parametrize(("step_count", "vectorization"), [(3, "sync"), (13, "sync"), (13, "async")])
def test_a_restored_env_continues_with_the_same_draws(step_count, vectorization, state_access):
    with open_envs(GlobalNoise, 2) as envs:
        envs.reset([1, 2])
        collect_observations(envs, step_count)
        states, expected = pack_state(envs.state_dict()), collect_observations(envs, 12)
    for _ in range(2):  # a restored env can be saved again
        with open_envs(GlobalNoise, 2, vectorization=vectorization) as envs:
            envs.construct_envs([1, 2])
            assert envs.load_state_dict(unpack_state(states), [8, 9]) == [None, None]
            states = pack_state(envs.state_dict())
            assert np.array_equal(collect_observations(envs, 12), expected)


def test_the_state_dict_holds_only_the_generators_that_the_env_used():
    class PythonRandomEnv(Counter):
        def get_observation(self):
            return np.array([random.random()], np.float32)

    with open_envs(PythonRandomEnv, 1) as envs:
        envs.reset([1])
        collect_observations(envs, 4)
        assert envs.state_dict()[0]["origin"]["generators"].keys() == {"python"}


def test_a_random_map_that_the_constructor_draws_is_seeded():
    def make_map(seed):
        with open_envs("FrozenLake-v1", 1, kwargs={"map_name": None}) as envs:
            envs.construct_envs([seed])
            return envs.envs[0].unwrapped.desc.tobytes()

    assert make_map(1) == make_map(1) != make_map(2)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_an_env_may_use_autograd_in_training_and_evaluation(precision):
    evaluation = fulmen.Evaluation(1, every_steps=8)
    experience = fulmen.Experience(Differentiable, fulmen.ReplayBuffer(64), total_steps=16, evaluation=evaluation)
    fit(algorithm := fulmen.DQN(experience.spaces, warmup_steps=8, batch_size=4), experience, precision=precision)
    assert algorithm.reporter.latest["eval/length"] == 3


def test_an_envs_global_torch_settings_apply_to_it_alone():
    class TorchSettingsEnv(Counter):
        def __init__(self):
            super().__init__()
            torch.set_grad_enabled(False)
            torch.set_default_dtype(torch.float64)
            torch.set_num_threads(thread_count + 1)

        def get_observation(self):
            assert not torch.is_grad_enabled() and torch.zeros(1).dtype == torch.float64
            return super().get_observation()

    thread_count = torch.get_num_threads()
    run_envs(TorchSettingsEnv, [1, 2])
    assert torch.is_grad_enabled() and torch.zeros(1).dtype == torch.float32
    assert torch.get_num_threads() == thread_count
