import dataclasses

import numpy as np
import pytest
import torch
from gymnasium import spaces
from harness import NO_EVALUATION, fit
from hypothesis import given
from hypothesis import strategies as st
from toy_envs import Counter

import fulmen

SPACES = fulmen.Spaces(spaces.Box(0, 1, (1,)), spaces.Discrete(2))


class KnownCritic(fulmen.A2C):
    """V = 10 x obs. It keeps the rollout instead of learning from it."""

    def __init__(self, spaces):
        super().__init__(spaces, fulmen.Model(hidden_sizes=(), normalize_obs=False), gamma=0.5, normalize_rewards=False)
        self.policy.critic.layers[0].weight.data.fill_(10)

    def update_parameters(self, batch, indices=None):
        self.batch = batch


@pytest.mark.parametrize(
    ("buffer", "ending", "targets"),
    [
        (fulmen.GAEBuffer(6, 1.0), "truncated", [5.5, 9, 16]),
        (fulmen.GAEBuffer(6, 1.0), "terminated", [1.75, 1.5, 1]),
        (fulmen.GAEBuffer(6, 1.0), "both", [1.75, 1.5, 1]),
        (fulmen.GAEBuffer(6, 0.5), "truncated", [6, 10, 16]),
        (fulmen.GAEBuffer(6, 0.5), "terminated", [5.0625, 6.25, 1]),
        (fulmen.GAEBuffer(6, 0.5, "discounted_return"), "truncated", [5.5, 9, 16]),
        (fulmen.VTraceBuffer(6, 0.5), "truncated", [6, 10, 16]),
        (fulmen.ReturnsBuffer(6), "truncated", [5.5, 9, 16]),
        (fulmen.ReturnsBuffer(6), "terminated", [1.75, 1.5, 1]),
    ],
)
def test_time_limits_bootstrap_from_the_final_observation(buffer, ending, targets):
    experience = fulmen.Experience(
        lambda: Counter(3, ending), buffer, total_steps=6, num_envs=1, evaluation=NO_EVALUATION
    )
    fit(algorithm := KnownCritic(experience.spaces), experience)
    assert algorithm.batch.target.tolist() == targets * 2


def compute_naive_advantage(steps, value, next_value, gamma, gae_lambda, start, env):
    total, factor = 0.0, 1.0
    for step in range(start, steps.length):
        bootstrap = 0 if steps.terminated[step, env] else gamma * next_value[step, env]
        total += factor * (steps.reward[step, env] + bootstrap - value[step, env])
        factor *= gamma * gae_lambda
        if steps.terminated[step, env] or steps.truncated[step, env]:
            break
    return total


@given(st.integers(1, 12), st.integers(1, 3), st.sampled_from([0, 0.7, 1]), st.integers(0, 99))
def test_a_partly_filled_rollout_matches_the_sum_of_td_errors(length, num_envs, gae_lambda, seed):
    rng, buffer = np.random.default_rng(seed), fulmen.GAEBuffer(12, gae_lambda, "discounted_return")
    buffer.allocate(SPACES, num_envs)
    buffer.store.reward[:] = np.nan  # the unfilled part must not be read
    steps = buffer.store.head(length)
    steps.reward[:], value, next_value = rng.standard_normal((3, length, num_envs), np.float32)
    steps.terminated[:], steps.truncated[:] = rng.random((2, length, num_envs)) < 0.2
    advantage, target = buffer.estimate(steps, value, next_value, 0.9)
    for index in np.ndindex(length, num_envs):
        assert advantage[index] == pytest.approx(
            compute_naive_advantage(steps, value, next_value, 0.9, gae_lambda, *index), abs=1e-5
        )
        assert target[index] == pytest.approx(
            value[index] + compute_naive_advantage(steps, value, next_value, 0.9, 1, *index), abs=1e-5
        )


def test_vtrace_matches_literal_values_for_ratios_of_one_half():
    (buffer := fulmen.VTraceBuffer(3, gae_lambda=1)).allocate(SPACES, 1)
    steps, value = (
        dataclasses.replace(buffer.store, log_prob=np.zeros((3, 1), np.float32)),
        np.float32([[0], [10], [20]]),
    )
    steps.reward[:], steps.terminated[2] = 1, True
    advantage, target = buffer.estimate(steps, value, value + 10, 0.5, np.full((3, 1), np.log(0.5), np.float32))
    assert target.ravel().tolist() == pytest.approx([2.53125, 8.125, 10.5])
    assert advantage.ravel().tolist() == pytest.approx([0.5 * (1 + 0.5 * 8.125), 0.5 * (1 + 0.5 * 10.5 - 10), -9.5])


@given(st.sampled_from([0, 0.7, 1]), st.sampled_from([0, 2]), st.integers(0, 99))
def test_vtrace_is_the_lambda_return_on_policy_and_where_ratios_are_clipped(gae_lambda, log_ratio, seed):
    rng, buffer = np.random.default_rng(seed), fulmen.VTraceBuffer(12, gae_lambda)
    buffer.allocate(SPACES, 2)
    buffer.store.reward[:], value, next_value, log_prob = rng.standard_normal((4, 12, 2), np.float32)
    buffer.store.terminated[:], buffer.store.truncated[:] = rng.random((2, 12, 2)) < 0.2
    arguments = (dataclasses.replace(buffer.store, log_prob=log_prob), value, next_value, 0.9, log_prob + log_ratio)
    np.testing.assert_allclose(
        buffer.estimate(*arguments), fulmen.GAEBuffer(12, gae_lambda).estimate(*arguments), atol=1e-5
    )


def test_a_rollout_too_large_for_the_machine_is_refused():
    with pytest.raises(fulmen.UsageError, match="would fit"):
        fulmen.GAEBuffer(10**12).allocate(SPACES, 8)


ESTIMATORS = [fulmen.GAEBuffer(5, value_target="discounted_return"), fulmen.ReturnsBuffer(5), fulmen.VTraceBuffer(5)]


@pytest.mark.parametrize("buffer", ESTIMATORS, ids=lambda buffer: type(buffer).__name__)
def test_estimate_returns_the_array_type_of_value_without_gradient(buffer):
    buffer.allocate(SPACES, 2)
    buffer.steps.reward.normal_()
    value = torch.randn(5, 2, requires_grad=True)
    tensors = buffer.estimate(buffer.steps, value, value, 0.9)
    arrays = buffer.estimate(buffer.store, value.detach().numpy(), value.detach().numpy(), 0.9)
    for tensor, array in zip(tensors, arrays, strict=True):
        assert isinstance(array, np.ndarray) and np.array_equal(tensor.numpy(), array)
    with pytest.raises(ValueError, match=r"\[steps, envs\] = \[5, 2\].*\[5, 1\]"):
        buffer.estimate(buffer.steps, value[:, :1], value, 0.9)


@pytest.mark.parametrize("buffer", ESTIMATORS, ids=lambda buffer: type(buffer).__name__)
def test_estimate_reads_nothing_from_the_device(buffer):
    """Tensors on `meta` have no data, so any read, and any operation with a CPU tensor, raises."""
    buffer.allocate(SPACES, 2, device="meta")
    value = torch.zeros(5, 2, device="meta")
    steps = dataclasses.replace(buffer.steps, log_prob=value)
    for result in buffer.estimate(steps, value, value, 0.9, log_prob=value):
        assert result.is_meta and result.shape == (5, 2)
