"""Rainbow's automatic support."""

import gymnasium as gym
import pytest
import torch
from harness import NO_EVALUATION, fit
from toy_envs import Counter

import fulmen

SMALL = fulmen.Model(hidden_sizes=(16,))


def make_experience(env, total_steps, **settings):
    return fulmen.Experience(
        env, fulmen.PrioritizedBuffer(2000), total_steps=total_steps, evaluation=NO_EVALUATION, **settings
    )


def test_the_support_holds_returns_that_a_running_sum_of_past_rewards_misses():
    """From the second step the return is -10 - 0.9 * 10. No discounted sum of past rewards is below 0."""
    experience = make_experience(lambda: Counter(3, rewards=[30, -10, -10]), 60)
    fit(rainbow := fulmen.Rainbow(experience.spaces, SMALL, gamma=0.9, warmup_steps=30), experience)
    assert rainbow.policy.support[0] <= -19 and rainbow.policy.support[-1] >= 30 - 0.9 * 19


def test_action_values_stay_when_the_support_moves():
    changes = []

    class GrowingRewards(gym.RewardWrapper):
        step_count = 0

        def reward(self, reward):
            self.step_count += 1
            return reward * (1 if self.step_count < 300 else 10)

    class RecordingRainbow(fulmen.Rainbow):
        @torch.no_grad()
        def compute_values(self):
            obs = self.policy.normalize({"obs": torch.arange(3.0)[:, None]})
            networks = (self.policy.network, self.target.network)
            return torch.stack([self.policy.compute_q_values(network(obs, noisy=False)[0]) for network in networks])

        def merge_statistics(self, replay_round):
            values, support = self.compute_values(), self.policy.support.clone()
            super().merge_statistics(replay_round)
            if self.clock.updates and not torch.equal(support, self.policy.support):
                changes.append((values, self.compute_values()))

    experience = make_experience(lambda: GrowingRewards(Counter(3)), 400)
    model = fulmen.Model(hidden_sizes=(16,), normalize_obs=False)
    settings = {"gamma": 0.9, "warmup_steps": 30, "lr": 0.02, "target_every_steps": 20}
    fit(rainbow := RecordingRainbow(experience.spaces, model, **settings), experience)
    assert changes and rainbow.policy.support[-1] >= 27.1
    for before, after in changes:
        assert after == pytest.approx(before, abs=0.1)
