"""`fulmen.evaluate_policy` and `fulmen.load_env`."""

import json
import shutil
import signal
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from env_harness import open_envs
from harness import ROLLOUT_SMOKE_TEST, ROOT, run_cli, train
from isolation_envs import Reseeding, draw_from_global_generators, seed_global_generators
from toy_envs import Counter, Levels, Masked

import fulmen

SHORT_RUN = (*ROLLOUT_SMOKE_TEST, "total_steps=8", "env.num_envs=1", "buffer.rollout_length=8", "algo.epochs=1")


def make_policy(env, model=None, **settings):
    experience = fulmen.Experience(env, fulmen.GAEBuffer(), **settings)
    return fulmen.PPO(experience.spaces, model).policy


def test_every_form_of_an_env_gives_the_returns_of_the_eval_command():
    train(*SHORT_RUN, "env.frame_stack=2")
    policy = fulmen.load_policy("run")
    expected = json.loads(run_cli("eval", "run", "--json", "--episodes=13").assert_success().stdout)["returns"]
    assert len(set(expected)) > 1
    for env in ("cartpole", lambda: gym.make("CartPole-v1"), gym.make("CartPole-v1"), fulmen.load_env("run")):
        result = fulmen.evaluate_policy(policy, env, num_episodes=13)
        assert result.returns.tolist() == result.lengths.tolist() == expected and result.mean == np.mean(expected)
    assert fulmen.evaluate_policy(policy, "cartpole", 13, seed=1).returns.tolist() != expected


def test_an_env_object_is_stepped_for_exactly_the_episodes():
    env = gym.wrappers.RecordEpisodeStatistics(Levels())
    env.close = lambda: pytest.fail("the env was closed")
    result = fulmen.evaluate_policy(make_policy(Levels), env, 12, log_info_sum="cost", reset_options={"start": 2})
    assert list(env.length_queue) == [3] * 12 and result.metrics["eval/info/cost"] == 1


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_a_vector_env_gives_the_returns_of_its_id_with_memory_and_a_frame_stack(mode):
    policy = make_policy("CartPole-v1", fulmen.Model(memory="lstm"), frame_stack=2)
    factories = [lambda: gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 2)] * 3
    vector_env = gym.vector.SyncVectorEnv(factories, autoreset_mode=mode)
    for episode_count in (2, 7):
        expected = fulmen.evaluate_policy(policy, "CartPole-v1", episode_count, num_envs=3).returns.tolist()
        result = fulmen.evaluate_policy(policy, vector_env, episode_count)
        assert result.returns.tolist() == result.lengths.tolist() == expected and len(expected) == episode_count
    assert not vector_env.closed


def test_masks_apply_in_an_env_and_in_a_vector_env():
    for env in (Masked, Masked(), gym.vector.SyncVectorEnv([Masked] * 2)):  # `Masked.step` asserts the mask
        assert fulmen.evaluate_policy(make_policy(Masked), env, 6, deterministic=False).lengths.tolist() == [4] * 6


def test_only_an_endless_episode_of_a_vector_env_is_refused(monkeypatch):
    monkeypatch.setattr("fulmen.data.evaluation.MAX_EPISODE_STEPS", 10)
    policy = make_policy(Counter)
    assert fulmen.evaluate_policy(policy, gym.vector.SyncVectorEnv([lambda: Counter(10)]), 3).mean == 10
    with pytest.raises(fulmen.UsageError, match="did not end within 10 steps"):
        fulmen.evaluate_policy(policy, gym.vector.SyncVectorEnv([Counter, lambda: Counter(10**9)]))


def test_the_process_state_and_the_policys_modes_are_unchanged():
    def get_process_state():
        modes = [module.training for module in policy.modules()]
        return modes, torch.get_num_threads(), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)

    policy, thread_count = make_policy(Reseeding).train(), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        seed_global_generators(0)
        expected = get_process_state(), draw_from_global_generators()
        seed_global_generators(0)
        fulmen.evaluate_policy(policy, Reseeding, 2, deterministic=False)
        assert (get_process_state(), draw_from_global_generators()) == expected
    finally:
        torch.set_num_threads(thread_count)


def test_invalid_arguments_are_refused_by_name():
    policy, vector_env = make_policy(Counter), gym.vector.SyncVectorEnv([Counter])
    Path("run/checkpoints").mkdir(parents=True)
    cases = {
        "num_episodes=0": (policy, Counter, 0),
        "other spaces": (policy, "CartPole-v1"),
        "Pass the vector env itself": (policy, lambda: vector_env),
        "load_policy": ("run", Counter),
        r"load_env\('run'\)": (policy, "run"),
    }
    for pattern, arguments in cases.items():
        with pytest.raises(fulmen.UsageError, match=pattern):
            fulmen.evaluate_policy(*arguments)
    keyword_cases = {
        "Did you mean num_episodes": {"n_eval_episodes": 3},
        "max_episode_steps cannot be applied": {"max_episode_steps": 2},
        "num_envs=2 cannot be applied": {"num_envs": 2},
    }
    for pattern, settings in keyword_cases.items():
        with pytest.raises(fulmen.UsageError, match=pattern):
            fulmen.evaluate_policy(policy, vector_env, **settings)


def test_load_env_applies_the_runs_settings_and_needs_trust_for_its_code(monkeypatch):
    env_settings = ("env=toy_envs:Levels-v0", "env.kwargs.length=4", "env.wrappers={_target_:toy_envs.Scale,factor:3}")
    train(*SHORT_RUN, *env_settings, "env.frame_stack=2", "env.reset_options.start=1", "eval.env_kwargs.length=6")
    env = fulmen.load_env("run")
    assert env.reset()[0].tolist() == [[1], [1]] and env.step(0)[1] == 3
    assert env.reset(options={"start": 3})[0].tolist() == [[3], [3]]
    variants = (env, fulmen.load_env("run", evaluation=True), fulmen.load_env("run", evaluation=True, length=9))
    assert [variant.unwrapped.length for variant in variants] == [4, 6, 9]
    shutil.rmtree("home")  # the record of this user's own runs
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "toy_envs")
        with pytest.raises(fulmen.UsageError, match=r"toy_envs.*trust=True"):
            fulmen.load_env("run")
        assert "toy_envs" not in sys.modules
    assert fulmen.load_env("run/checkpoints/last.ckpt", trust=True).unwrapped.length == 4


def test_load_env_opens_a_format_1_run():
    run_directory = ROOT / "tests" / "released" / "format-1" / "dqn"
    result = fulmen.evaluate_policy(fulmen.load_policy(run_directory), fulmen.load_env(run_directory), 2)
    assert result.lengths.min() > 1


def test_load_env_gives_an_ale_game_with_the_preprocessing_of_training():
    kwargs = {"max_num_frames_per_episode": 100}
    train(*SHORT_RUN, "env=ALE/Breakout-v5", "env.kwargs.max_num_frames_per_episode=100", "eval.episodes=0")
    with fulmen.load_env("run") as env, open_envs("ALE/Breakout-v5", kwargs=kwargs) as envs:
        envs.reset([3])
        obs, _ = env.reset(seed=3)
        for _ in range(60):
            assert env.observation_space.contains(obs) and np.array_equal(obs, envs.step_buffers.obs["obs"][0])
            envs.step()
            obs, _, terminated, truncated, _ = env.step(0)
            if terminated or truncated:
                obs, _ = env.reset()
        assert fulmen.evaluate_policy(fulmen.load_policy("run"), env, 1).lengths[0] <= 25
