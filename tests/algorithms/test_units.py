"""With default normalisation settings, learning does not depend on the units of observations or rewards."""

import functools

import numpy as np
import pytest
import torch
from harness import NO_EVALUATION, ROOT, IterationCallback, Run, are_state_dicts_equal, fit
from toy_envs import Counter, Drift
from units_envs import Sign

import fulmen

OFF_POLICY = {"warmup_steps": 40, "batch_size": 32, "train_every_steps": 2, "lr": 1e-2}
SETUPS = {
    "ppo": (fulmen.PPO, lambda: fulmen.GAEBuffer(8), {"lr": 3e-3, "epochs": 4}),
    "a2c": (fulmen.A2C, lambda: fulmen.GAEBuffer(2), {}),
    "dqn": (fulmen.DQN, lambda: fulmen.PrioritizedBuffer(1000), OFF_POLICY),
    "rainbow": (fulmen.Rainbow, lambda: fulmen.PrioritizedBuffer(1000), OFF_POLICY),
    "r2d2": (fulmen.R2D2, lambda: fulmen.TrajectoryBuffer(2000, block_length=4, sequence_length=2), OFF_POLICY),
    "sac": (fulmen.SAC, lambda: fulmen.ReplayBuffer(1000), OFF_POLICY),
    "td3": (fulmen.TD3, lambda: fulmen.ReplayBuffer(1000), OFF_POLICY),
}


def train_on_sign(name, total_steps=300, **env_kwargs):
    algorithm_class, make_buffer, settings = SETUPS[name]
    make_env = functools.partial(Sign, continuous=name in ("sac", "td3"), **env_kwargs)
    experience = fulmen.Experience(
        make_env, make_buffer(), total_steps=total_steps, evaluation=NO_EVALUATION, log_every_steps=50
    )
    algorithm = algorithm_class(experience.spaces, fulmen.Model(hidden_sizes=(16,)), compile=False, **settings)
    fit(algorithm, experience)
    return algorithm, make_env()


def assert_solves_sign(algorithm, env):
    actions = [np.sum(algorithm.policy.act(env.make_observation(sign))[0]) for sign in (-1, 1)]
    assert actions[0] <= 0 < actions[1]


@pytest.mark.parametrize("name", SETUPS)
def test_scaling_by_powers_of_two_gives_the_same_weights(name):
    small, env = train_on_sign(name, obs_scale=2.0**-30, reward_scale=2.0**-20)
    large, _ = train_on_sign(name, obs_scale=2.0**20, reward_scale=2.0**20)
    assert are_state_dicts_equal(dict(small.named_parameters()), dict(large.named_parameters()))
    assert_solves_sign(small, env)
    if "train/q_value" in large.reporter.latest:
        assert 0.4 < large.reporter.latest["train/q_value"] / 2.0**20 < 1.2


@pytest.mark.parametrize(
    ("name", "dtype", "reward_offset"),
    [
        ("ppo", "float64", 10),
        ("ppo", "int32", 1e6),
        ("dqn", "int64", -1e4),
        ("rainbow", "float64", 1e4),
        ("sac", "float64", 1e4),
    ],
)
def test_offsets_do_not_hide_differences(name, dtype, reward_offset):
    assert_solves_sign(*train_on_sign(name, 600, obs_offset=1.7e9, dtype=dtype, reward_offset=reward_offset))


@pytest.mark.parametrize("name", ["dqn", "rainbow", "sac"])
@pytest.mark.parametrize("reward_scale", [1e-6, 1e6])
def test_rewards_that_start_after_the_warmup_are_learned(name, reward_scale):
    algorithm, env = train_on_sign(name, 500, reward_scale=reward_scale, unrewarded_steps=70)
    assert_solves_sign(algorithm, env)
    assert 0.3 < algorithm.reporter.latest["train/q_value"] / reward_scale < 1.3
    assert algorithm.trainer.datamodule.buffer.table.rows["reward"].max() == np.float32(reward_scale)


def test_a_change_in_a_constant_input_does_not_change_the_action():
    policy = train_on_sign("td3", 100)[0].policy
    assert policy.act([1, 300_000])[0] == policy.act([1, 300_001])[0] != policy.act([-1, 300_000])[0]


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_the_first_on_policy_update_has_standardized_inputs_and_a_ratio_of_one(memory):
    inputs, differences = [], []

    class RecordingPPO(fulmen.PPO):
        def loss(self, batch):
            inputs.append(self.policy.normalize(batch.obs)["obs"])
            distribution, value = self.policy.evaluate(batch.obs, batch.state, batch.restarts)
            differences.append(torch.cat([distribution.assess(batch.action)[0] - batch.log_prob, value - batch.value]))
            return super().loss(batch)

    experience = fulmen.Experience(lambda: Drift(3e5), fulmen.GAEBuffer(16), total_steps=1, evaluation=NO_EVALUATION)
    algorithm = RecordingPPO(experience.spaces, fulmen.Model(memory=memory), epochs=1)
    fit(algorithm, experience)
    assert inputs[0].std(0).tolist() == pytest.approx([1, 1], abs=0.01)
    assert differences[0].abs().max() < 1e-4


def test_inputs_do_not_clip_without_a_warmup():
    largest_inputs = []

    def record_largest_input(algorithm, _):
        obs = algorithm.trainer.datamodule.buffer.sample(64).rows.obs["obs"]
        largest_inputs.append(algorithm.policy.normalize({"obs": torch.from_numpy(obs)})["obs"].abs().max())

    experience = fulmen.Experience("Pendulum-v1", fulmen.ReplayBuffer(100), total_steps=100, evaluation=NO_EVALUATION)
    algorithm = fulmen.TD3(experience.spaces, fulmen.Model(hidden_sizes=(8,)), warmup_steps=0, batch_size=8)
    fit(algorithm, experience, IterationCallback(record_largest_input))
    assert 1 < max(largest_inputs) < 6


def test_a_rare_large_reward_is_not_clipped_to_a_smaller_one():
    targets = []

    class RecordingA2C(fulmen.A2C):
        def update_parameters(self, batch, indices=None):
            targets.append(batch.target)

    rewards = [0] * 998 + [1, 2]
    experience = fulmen.Experience(
        lambda: Counter(1000, rewards=rewards),
        fulmen.GAEBuffer(1000),
        total_steps=1,
        num_envs=1,
        evaluation=NO_EVALUATION,
    )
    fit(RecordingA2C(experience.spaces, gamma=0.0), experience)
    assert targets[0][-2:].tolist() == pytest.approx([5, 10], rel=0.01)


def test_a_format_1_run_resumed_from_python_keeps_its_normalization_settings():
    released = Run(ROOT / "tests/released/format-1/dqn")
    model = fulmen.Model(hidden_sizes=released.config["model"]["hidden_sizes"])
    experience = fulmen.Experience(
        "CartPole-v1",
        fulmen.ReplayBuffer(1000),
        total_steps=released.summary["env_steps"] + 100,
        num_envs=released.config["env"]["num_envs"],
        frame_stack=released.config["env"]["frame_stack"],
        evaluation=NO_EVALUATION,
    )
    algorithm = fulmen.DQN(experience.spaces, model, warmup_steps=10)
    fit(algorithm, experience, ckpt_path=released.directory / "checkpoints/last.ckpt")
    assert algorithm.clock.updates > released.summary["updates"]
    assert algorithm.policy.normalizer is None and algorithm.reward_normalizer is None
