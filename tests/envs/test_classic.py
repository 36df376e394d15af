import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

from fulmen.envs.classic import Acrobot, CartPole, Pendulum

STATE_BOUNDS = {CartPole: [2.5, 3, 0.22, 3], Pendulum: [10, 8], Acrobot: [np.pi, np.pi, 4 * np.pi, 9 * np.pi]}
parametrize_tasks = pytest.mark.parametrize("task", STATE_BOUNDS)


@parametrize_tasks
def test_transition_equals_gymnasiums(task):
    reference, rng, env = gym.make(task.gymnasium_id), np.random.default_rng(0), task()
    assert (env.observation_space, env.action_space) == (reference.observation_space, reference.action_space)
    assert env.max_episode_steps == reference.spec.max_episode_steps
    reference.action_space.seed(0)
    states = (rng.uniform(-1, 1, (300, len(STATE_BOUNDS[task]))) * STATE_BOUNDS[task]).astype(np.float32)
    actions = np.array([reference.action_space.sample() for _ in states])

    next_states, rewards, terminated = env.compute_transition(torch.from_numpy(states), torch.from_numpy(actions))
    outcomes = zip(env.compute_observation(next_states), rewards, terminated, strict=True)
    for state, action, (obs, reward, is_terminated) in zip(states, actions, outcomes, strict=True):
        reference.reset(seed=0)
        reference.unwrapped.state = state.astype(np.float64)
        expected_obs, expected_reward, expected_terminated, *_ = reference.step(action)
        np.testing.assert_allclose([*obs, reward], [*expected_obs, expected_reward], rtol=0, atol=1e-5)
        assert is_terminated == expected_terminated
    assert task is Pendulum or 0 < terminated.sum() < len(states)


@parametrize_tasks
def test_initial_states_have_gymnasiums_range(task):
    torch.manual_seed(0)
    env, reference = task(), gym.make(task.gymnasium_id)
    obs = env.compute_observation(env.sample_initial_state(1000)).numpy()
    expected = np.array([reference.reset(seed=seed)[0] for seed in range(1000)])
    quantiles = [0, 0.25, 0.75, 1]
    differences = np.quantile(obs, quantiles, axis=0) - np.quantile(expected, quantiles, axis=0)
    assert (np.abs(differences) < 0.08 * np.ptp(expected, axis=0)).all()


@parametrize_tasks
@pytest.mark.filterwarnings("ignore:.*(Box observation space|Box action spaces)")
def test_registered_id_passes_gymnasiums_checker_and_renders(task):
    env = gym.make(f"fulmen/{task.gymnasium_id}", render_mode="rgb_array")
    check_env(env.unwrapped, skip_render_check=True)
    env.reset(seed=0)
    first_frame = env.render()
    for _ in range(5):
        env.step(np.ones(1) if task is Pendulum else 0)
    assert first_frame.dtype == np.uint8 and (env.render() != first_frame).any()
