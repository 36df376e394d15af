import itertools
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from harness import ROLLOUT_SMOKE_TEST, Run, are_state_dicts_equal, fit, run_cli, train
from toy_envs import Counter

import fulmen
from fulmen.data import evaluation
from fulmen.runtime.migrations import migrate_config
from fulmen.seeds import Stream, derive_seed


def train_and_get_metrics(env, **options):
    settings = fulmen.Evaluation(every_steps=0, **options)
    experience = fulmen.Experience(env, fulmen.GAEBuffer(4), total_steps=4, num_envs=1, evaluation=settings)
    fit(algorithm := fulmen.PPO(experience.spaces), experience)
    return algorithm.reporter.latest


def test_short_episodes_are_not_overrepresented():
    lengths = itertools.cycle([1, 10])
    metrics = train_and_get_metrics(lambda: Counter(next(lengths)), episodes=4, num_envs=2)
    assert (metrics["eval/return"], metrics["eval/return_std"]) == (5.5, 4.5)


def test_max_episode_steps_applies_only_to_an_env_without_a_time_limit():
    assert train_and_get_metrics(lambda: Counter(10**9), max_episode_steps=25)["eval/length"] == 25
    assert (
        train_and_get_metrics(lambda: gym.wrappers.TimeLimit(Counter(10**9), 40), max_episode_steps=25)["eval/length"]
        == 40
    )


def test_evaluation_does_not_change_training_through_global_generators():
    class GlobalRandomEnv(Counter):
        def get_observation(self):
            return np.array([np.random.rand() + random.random() + float(torch.rand(()))], np.float32)

    weights = []
    for settings in (fulmen.Evaluation(episodes=0), fulmen.Evaluation(3, every_steps=32, deterministic=False)):
        experience = fulmen.Experience(GlobalRandomEnv, fulmen.GAEBuffer(4), total_steps=128, evaluation=settings)
        fit(algorithm := fulmen.PPO(experience.spaces, fulmen.Model(normalize_obs=True), epochs=2), experience)
        weights.append(algorithm.state_dict())
    assert are_state_dicts_equal(*weights)


def test_env_kwargs_and_log_info_apply_to_evaluation():
    run = train(*ROLLOUT_SMOKE_TEST, "env=toy_envs:Counter-v0", "eval.env_kwargs.length=5", "env.log_info=is_success")
    last_row = run.rows[-1]
    assert (last_row["episode/return"], last_row["episode/info/is_success"]) == (3, 1)
    assert (last_row["eval/return"], last_row["eval/info/is_success"]) == (5, 0)


@pytest.mark.parametrize(
    ("length", "expected_length", "cut_fraction"), [(20, 20, 0), (21, 21, 0), (100, 100, 0), (10**9, 20, 1)]
)
def test_only_endless_episodes_are_truncated_and_counted_in_cut_fraction(
    length, expected_length, cut_fraction, monkeypatch
):
    monkeypatch.setattr(evaluation, "ENDLESS_EPISODE_STEPS", 20)
    monkeypatch.setattr(evaluation, "MAX_EPISODE_STEPS", 100)
    metrics = train_and_get_metrics(lambda: Counter(length), episodes=3, num_envs=2)
    assert (metrics["eval/return"], metrics["eval/cut_fraction"]) == (expected_length, cut_fraction)


def test_an_episode_of_12000_steps_is_not_truncated_unless_a_limit_is_set():
    settings = (
        *ROLLOUT_SMOKE_TEST,
        "env=toy_envs:Counter-v0",
        "env.kwargs.length=12000",
        "eval.episodes=1",
        "algo.epochs=1",
    )
    assert train(*settings).summary["eval_return_mean"] == 12_000
    result = run_cli("train", *settings, "eval.max_episode_steps=50", "run_dir=cut").assert_success()
    assert "1 of 1 evaluation episodes did not end" in result.stderr and Run("cut").read_column(
        "eval/cut_fraction"
    ) == [1]
    assert "100% of them had not ended" in result.stdout


def test_all_training_seeds_get_the_same_episodes_and_train_on_none_of_them():
    def record_seeds(training_seed, **options):
        seeds = []

        class SeedRecordingEnv(Counter):
            def reset(self, *, seed=None, options=None):
                seeds.append(seed)
                return super().reset(seed=seed)

        settings = fulmen.Evaluation(2, every_steps=0, **options)
        experience = fulmen.Experience(
            SeedRecordingEnv, fulmen.GAEBuffer(2), total_steps=4, num_envs=2, evaluation=settings
        )
        fit(fulmen.PPO(experience.spaces, seed=training_seed), experience)
        _, *explicit_seeds = [seed for seed in seeds if seed is not None]  # the first is the probe's
        return explicit_seeds[:2], explicit_seeds[2:]

    (training_0, evaluation_0), (training_7, evaluation_7) = record_seeds(0), record_seeds(7)
    assert evaluation_0 == evaluation_7 and len({*training_0, *training_7, *evaluation_0}) == 6
    format_1_settings = migrate_config({"seed": 7, "eval": {}})["eval"]
    assert record_seeds(7, **format_1_settings)[1] == [derive_seed(7, Stream.EVAL_ENV, env) for env in range(2)]


def test_a_misspelt_info_key_is_named_with_the_keys_of_the_env():
    settings = (
        *ROLLOUT_SMOKE_TEST,
        "env=toy_envs:Counter-v0",
        "eval.episodes=0",
        "algo.epochs=1",
        "env.vectorization=async",
    )
    result = run_cli("train", *settings, "env.num_envs=2", "env.log_info=[is_success,sucess]").assert_success()
    (line,) = result.stderr.splitlines()
    assert "env.log_info=sucess" in line and "keys are: is_success." in line
