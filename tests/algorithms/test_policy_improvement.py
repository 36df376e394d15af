"""Each algorithm learns the optimal action and the optimal value of `DelayedReward`.

Replay uses one-step targets, so the reward reaches the first action only through the bootstrapped value.
"""

import functools

import numpy as np
import pytest
import torch
from harness import NO_EVALUATION, fit
from probe_envs import CUES, DelayedReward, get_optimal_action, make_first_observation

import fulmen
from fulmen.distributed.cluster import connect_to_cluster
from fulmen.functional.targets import invert_value_rescaling

GAMMA = 0.5
MODEL = fulmen.Model(hidden_sizes=(32, 32), memory_size=16)
OBSERVATIONS = np.stack([make_first_observation(cue) for cue in CUES])
OPTIMAL_ACTIONS = [get_optimal_action(cue) for cue in CUES]
REPLAY_SETTINGS = {"warmup_steps": 200, "batch_size": 64, "train_every_steps": 4, "lr": 0.01}
Q_LEARNING_SETTINGS = REPLAY_SETTINGS | {"target_every_steps": 40}


@pytest.fixture(scope="module")
def ray_collector():
    with connect_to_cluster(None):
        yield fulmen.RayCollector(actors=1, send_every_steps=40, refresh_every_steps=40)


def train_on_probe(algorithm_class, buffer, total_steps, *, continuous=False, collector=None, **settings):
    env = functools.partial(DelayedReward, continuous)
    experience = fulmen.Experience(
        env, buffer, total_steps=total_steps, num_envs=4, evaluation=NO_EVALUATION, collector=collector
    )
    algorithm = algorithm_class(
        experience.spaces, MODEL, gamma=GAMMA, lr_schedule="linear", seed=0, compile=False, threads=1, **settings
    )
    fit(algorithm, experience)
    return algorithm


def select_actions(policy):
    return [np.asarray(policy.act(observation)[0]).item() for observation in OBSERVATIONS]


def make_policy_inputs(policy):
    return {"obs": torch.from_numpy(OBSERVATIONS)}, torch.zeros(len(CUES), policy.state_size)


def assert_values_close(algorithm, values, expected):
    """`values` are in the units of the normalised rewards, and `expected` is in the env's."""
    normalizer = algorithm.reward_normalizer
    offset, scale = (0, 1) if normalizer is None else normalizer.transform
    torch.testing.assert_close(offset + scale * values, torch.as_tensor(expected).expand_as(values), atol=0.05, rtol=0)


def assert_optimal_actor_critic(algorithm, action_tolerance):
    policy = algorithm.policy
    assert select_actions(policy) == pytest.approx(OPTIMAL_ACTIONS, abs=action_tolerance)
    assert_values_close(algorithm, policy.predict_values(*make_policy_inputs(policy)), GAMMA)


def assert_optimal_q_values(algorithm, inverse_transform=torch.positive):
    policy = algorithm.policy
    assert select_actions(policy) == OPTIMAL_ACTIONS
    obs, state = make_policy_inputs(policy)
    q_values = inverse_transform(policy.compute_q_values(policy.network(policy.normalize(obs), state, noisy=False)[0]))
    assert_values_close(algorithm, q_values, GAMMA * torch.eye(4)[OPTIMAL_ACTIONS])


@pytest.mark.parametrize(
    ("algorithm_class", "settings"),
    [(fulmen.SAC, {"temperature": 0.003}), (fulmen.TD3, {"exploration_noise": 0.3, "target_noise": 0.05})],
)
def test_the_actor_maximizes_the_learned_critic(algorithm_class, settings):
    buffer = fulmen.ReplayBuffer(2000)
    algorithm = train_on_probe(algorithm_class, buffer, 2000, continuous=True, tau=0.1, **REPLAY_SETTINGS, **settings)
    assert select_actions(algorithm.policy) == pytest.approx(OPTIMAL_ACTIONS, abs=0.25)
    obs, state = make_policy_inputs(algorithm.policy)
    action = algorithm.policy.select_action(obs, state, deterministic=True)[0]
    assert_values_close(algorithm, algorithm.critics(algorithm.policy.normalize(obs), action), GAMMA)


def test_sac_tunes_its_temperature_to_the_target_entropy():
    settings = REPLAY_SETTINGS | {"tau": 0.1, "initial_temperature": 0.03, "target_entropy": -0.5}
    sac = train_on_probe(fulmen.SAC, fulmen.ReplayBuffer(2000), 2000, continuous=True, **settings)
    assert select_actions(sac.policy) == pytest.approx(OPTIMAL_ACTIONS, abs=0.25)
    assert sac.reporter.latest["train/entropy"] == pytest.approx(-0.5, abs=0.25)


def test_ppo_learns_continuous_actions():
    ppo = train_on_probe(fulmen.PPO, fulmen.GAEBuffer(32), 8000, continuous=True, epochs=4, lr=0.01)
    assert_optimal_actor_critic(ppo, action_tolerance=0.25)


def test_rainbow_learns_the_optimal_q_values():
    rainbow = train_on_probe(fulmen.Rainbow, fulmen.PrioritizedBuffer(2000), 2000, **Q_LEARNING_SETTINGS)
    assert_optimal_q_values(rainbow)


def test_r2d2_learns_the_optimal_q_values():
    buffer = fulmen.TrajectoryBuffer(4000, block_length=2, sequence_length=2, burn_in=1, n_step=1)
    r2d2 = train_on_probe(fulmen.R2D2, buffer, 2000, **Q_LEARNING_SETTINGS)
    assert_optimal_q_values(r2d2, invert_value_rescaling)


def test_apex_learns_the_optimal_q_values_from_ray_actors(ray_collector):
    buffer = fulmen.PrioritizedBuffer(2000)
    apex = train_on_probe(fulmen.ApeX, buffer, 2000, collector=ray_collector, **Q_LEARNING_SETTINGS)
    assert_optimal_q_values(apex)


def test_impala_learns_the_optimal_action_from_ray_actors(ray_collector):
    buffer = fulmen.VTraceBuffer(8)
    impala = train_on_probe(fulmen.IMPALA, buffer, 6400, collector=ray_collector, lr=0.003, entropy_coef=0.0)
    assert_optimal_actor_critic(impala, action_tolerance=0)
