"""Vector envs of tensors and of arrays, as `env.vectorization=native` steps them."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from env_harness import make_config
from gymnasium.vector import AutoresetMode
from harness import NO_EVALUATION, IterationCallback, fit
from simulator_envs import ArrayCounters, BatchedSpacesEnv, Counters, IsaacPoint, IsaacPointConfig, MaskedCounters
from toy_envs import Counter

import fulmen
from fulmen.data.collector import Collector
from fulmen.data.tensor_collector import TensorCollector
from fulmen.envs.batched import BatchedEnvs
from fulmen.envs.call_log import CallLog
from fulmen.envs.simulator import Simulator, SimulatorPlacement
from fulmen.functional.tree import map_leaves

MODES = [mode.value for mode in AutoresetMode]
FIELDS = ("obs", "next_obs", "reward", "terminated", "truncated", "reset", "skipped")


def make_collector(source, step_count, num_envs=None, device="cpu", **settings):
    config = make_config(source, num_envs, **settings)
    simulator = Simulator(config, SimulatorPlacement(torch.device(device), seed=0))
    envs = simulator.make_envs(config, simulator.spaces, CallLog(config))
    policy = fulmen.PPO(simulator.spaces, fulmen.Model([4])).policy.to(device)
    collector = (TensorCollector if isinstance(envs, BatchedEnvs) else Collector)(envs, policy, step_count)
    collector.simulator = simulator  # which closes the env when it is collected
    collector.reset(list(range(envs.seed_count)))
    return collector


def make_gymnasium_counters(mode, ending):
    factories = [functools.partial(Counter, length, ending) for length in (3, 5)]
    return gym.vector.SyncVectorEnv(factories, autoreset_mode=mode)


def assert_same_rows(steps, expected_steps):
    for field in FIELDS:
        torch.testing.assert_close(getattr(steps, field), getattr(expected_steps, field), msg=field)


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("env_class", [Counters, ArrayCounters])
def test_reused_buffers_and_stale_last_observations_give_the_rows_of_gymnasium_envs(env_class, mode, ending):
    collector = make_collector(env_class, 16, 2, kwargs={"mode": mode, "ending": ending})
    reference = make_collector(make_gymnasium_counters(mode, ending), 16)
    steps, expected_steps = collector.collect(), reference.collect()
    assert_same_rows(steps, expected_steps)
    assert steps.next_obs["obs"][:3, 0, 0].tolist() == [1, 2, 3]
    assert steps.action.any(), "the env zeroes the actions that it is given"
    scores = [episode.score for episode in reference.pop_episodes()]
    if env_class is Counters:
        assert collector.pop_metrics()["episode/return"] == (sum(scores), len(scores))
    else:
        assert [episode.score for episode in collector.pop_episodes()] == scores


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_gymnasiums_numpy_to_torch_wrapper_gives_the_same_rows(mode):
    pytest.importorskip("array_api_compat")
    env = gym.wrappers.vector.NumpyToTorch(make_gymnasium_counters(mode, "truncated"))
    assert_same_rows(make_collector(env, 12).collect(), make_collector(env.env, 12).collect())


def test_last_observations_may_be_a_list_with_none_for_running_episodes():
    class ListCounters(Counters):
        def step(self, actions):
            *results, info = super().step(actions)
            return *results, {"final_obs": [row if row[0] > 0 else None for row in info["final_obs"]]}

    assert_same_rows(make_collector(ListCounters, 9, 2).collect(), make_collector(Counters, 9, 2).collect())


def test_batched_spaces_are_unbatched_and_imply_same_step_resets():
    collector = make_collector(BatchedSpacesEnv, 9, 2)
    assert collector.envs.spaces.action == gym.spaces.Discrete(2)
    assert_same_rows(collector.collect(), make_collector(Counters, 9, 2).collect())


@pytest.mark.parametrize("env_class", [Counters, ArrayCounters])
def test_without_a_last_observation_the_steps_own_is_used_and_one_line_says_so(env_class, caplog):
    collector = make_collector(env_class, 6, 1, kwargs={"ending": "truncated", "final_key": None})
    for _ in range(2):
        assert collector.collect().next_obs["obs"].flatten().tolist() == [1, 2, 2, 1, 2, 2]
        if env_class is Counters:
            collector.pop_metrics()
    assert caplog.text.count("Counters gives no last observation") == 1


def test_a_time_limit_without_a_last_observation_is_bootstrapped(caplog):
    env_kwargs = {"lengths": (3,), "ending": "truncated", "final_key": None}
    buffer = fulmen.GAEBuffer(rollout_length=6)
    experience = fulmen.Experience(
        Counters, buffer, total_steps=3000, evaluation=NO_EVALUATION, num_envs=8, kwargs=env_kwargs
    )
    algorithm = fulmen.PPO(
        experience.spaces, fulmen.Model([8]), gamma=0.5, lr=0.01, epochs=2, normalize_rewards=False, compile=False
    )
    fit(algorithm, experience)
    obs = {"obs": torch.tensor([[0.0], [1.0], [2.0]])}
    assert algorithm.policy.predict_values(obs, torch.zeros(3, 0)).tolist() == pytest.approx([2, 2, 2], abs=0.1)
    assert caplog.text.count("bootstrapped from the step's own observation") == 1


def test_thousands_of_episodes_that_end_on_one_step_are_each_counted_once():
    collector = make_collector(Counters, 7, 4096, kwargs={"lengths": (3,), "ending": "truncated"})
    collector.collect()
    metrics = collector.pop_metrics()
    assert metrics["episode/return"] == metrics["episode/length"] == (3 * 8192, 8192)
    assert "episode/return" not in collector.pop_metrics()


def test_mani_skills_final_entries_give_the_last_observation_and_the_logged_info(caplog):
    settings = {"log_info": ["success"], "log_info_sum": ["episode.cost"]}
    collector = make_collector("simulator_envs:ManiSkillCounters-v0", 5, 2, **settings)
    assert_same_rows(collector.collect(), make_collector(make_gymnasium_counters("SameStep", "truncated"), 5).collect())
    metrics = collector.pop_metrics()
    assert metrics["episode/info/success"] == (1, 2)
    assert metrics["episode/info/episode.cost"] == (0.5 * (3 + 5), 2)
    assert "no last observation" not in caplog.text


def test_logged_terms_are_averaged_over_the_steps():
    collector = make_collector(Counters, 2, 2)
    collector.collect()
    collector.envs.call_method("set_reward", 4.0)
    collector.collect()
    assert collector.envs.pop_logged_terms() == {"env/tensor_term": (2 + 2 + 8 + 8, 4), "env/number_term": (12, 4)}
    assert collector.envs.pop_logged_terms() == {}


@pytest.mark.parametrize("mode", MODES)
def test_masks_in_the_info_restrict_the_actions(mode):
    steps = make_collector(MaskedCounters, 12, 2, kwargs={"mode": mode}).collect()
    assert steps.reward[~steps.skipped].eq(1).all()
    assert steps.next_obs["action_mask"][steps.terminated].all()


@pytest.mark.parametrize("mode", MODES)
def test_a_step_reads_nothing_from_the_device(mode):
    settings = {"kwargs": {"mode": mode}, "log_info": ["age"], "log_info_sum": ["age"], "frame_stack": 2}
    collector = make_collector(MaskedCounters, 3, 2, device="meta", **settings)
    leaves = []
    map_leaves(leaves.append, collector.fill_steps())
    assert {leaf.device.type for leaf in leaves} == {"meta"}


def test_frames_are_stacked_as_gymnasium_stacks_them():
    factories = [lambda length=length: gym.wrappers.FrameStackObservation(Counter(length), 3) for length in (3, 5)]
    reference = make_collector(gym.vector.SyncVectorEnv(factories, autoreset_mode="SameStep"), 9)
    assert_same_rows(make_collector(Counters, 9, 2, frame_stack=3).collect(), reference.collect())


def make_isaac_point(num_envs, **settings):
    IsaacPoint.instances.clear()
    config = IsaacPointConfig(**settings)
    config.scene.num_envs, config.sim.device = num_envs, "cpu"
    return gym.make("IsaacPoint-v0", cfg=config)


def test_isaac_labs_stale_last_observation_is_masked_and_its_ages_are_randomised():
    collector = make_collector(make_isaac_point(64, compute_final_obs=True), 30)
    collector.envs.randomize_episode_ages()
    steps = collector.collect()
    ages = steps.next_obs["critic"][..., 1]
    assert torch.equal(ages == 20, steps.truncated) and ages.min() == 1
    assert len(set(steps.truncated.int().argmax(0).tolist())) > 10
    assert not steps.terminated.any()


def test_the_time_limit_of_a_finite_horizon_task_terminates():
    steps = make_collector(make_isaac_point(2, is_finite_horizon=True), 20).collect()
    assert steps.terminated.sum(0).tolist() == [1, 1]


def test_a_simulators_seeding_leaves_the_learners_generator_alone():
    collector = make_collector(make_isaac_point(2), 1)
    state = torch.get_rng_state()
    collector.envs.reset([5])
    assert torch.equal(torch.get_rng_state(), state)


def test_method_calls_reach_the_simulator_and_a_second_fit_replays_them():
    buffer = fulmen.GAEBuffer(rollout_length=4)
    experience = fulmen.Experience(Counters, buffer, total_steps=16, evaluation=NO_EVALUATION, num_envs=2)
    assert experience.call_env_method("set_reward", 3.0) == [3.0]
    rewards = []
    callback = IterationCallback(lambda _, rollout: rewards.append(np.unique(rollout.steps.reward).tolist()))
    for _ in range(2):
        fit(fulmen.PPO(experience.spaces, compile=False), experience, callback)
    assert rewards == [[3.0]] * 4
