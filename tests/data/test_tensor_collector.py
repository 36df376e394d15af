import dataclasses
import functools
import random

import numpy as np
import pytest
import torch
import toy_envs
from env_harness import make_config
from gymnasium import spaces
from toy_tensor_envs import Counter, MaskedCue, Point

import fulmen
from fulmen.compilation.executor import Executor
from fulmen.data.collector import Collector
from fulmen.data.tensor_collector import TensorCollector
from fulmen.envs.make import make_batched_envs, make_envs, probe_spaces

CPU = torch.device("cpu")
ENDLESS_COUNTER = functools.partial(Counter, lengths=[-1])


class HostCounter(toy_envs.Counter):
    def reset(self, *, seed=None, options=None):
        self.length = seed or self.length
        return super().reset(seed=seed)


def make_collector(source, num_envs=2, length=12, model=None, is_compiled=False, **settings):
    config = make_config(source, num_envs, **settings)
    env_spaces = probe_spaces(config)
    policy = fulmen.PPO(env_spaces, model).policy
    envs = make_batched_envs(config, env_spaces, CPU)
    envs.construct_envs([0])
    executor = Executor(policy, [], CPU, enabled=is_compiled)
    collector = TensorCollector(
        envs, policy, length, randomize_episode_ages=config.randomize_episode_ages, executor=executor
    )
    collector.reset([0])
    return collector


@pytest.mark.parametrize(("frame_stack", "memory"), [(1, "none"), (3, "gru")])
def test_rows_equal_those_of_gymnasium_envs(frame_stack, memory):
    collector = make_collector(Counter, frame_stack=frame_stack, model=fulmen.Model(memory=memory))
    config = make_config(HostCounter, 2, frame_stack=frame_stack)
    reference = Collector(make_envs(config, probe_spaces(config)), collector.policy, 12)
    reference.reset([3, 5])
    for _ in range(2):
        torch.manual_seed(0)
        steps = collector.collect()
        torch.manual_seed(0)
        torch.testing.assert_close(dataclasses.asdict(steps), dataclasses.asdict(reference.collect()), rtol=0, atol=0)
        episodes = reference.pop_episodes()
        assert collector.pop_metrics()["episode/return"] == (sum(item.score for item in episodes), len(episodes))


def test_info_is_logged_from_last_step_and_as_sum():
    collector = make_collector(Counter, length=5, log_info=["is_success", "cost"], log_info_sum="cost")
    collector.collect()
    assert collector.pop_metrics() == {
        "episode/return": (3 + 5, 2),
        "episode/length": (3 + 5, 2),
        "episode/info/is_success": (1, 2),
        "episode/info/cost": (3 + 5, 2),
        "episode/info/cost_sum": (6 + 15, 2),
    }
    assert collector.pop_metrics() == {}


def test_simultaneous_time_limits_count_each_episode_once():
    collector = make_collector(ENDLESS_COUNTER, 4096, length=4, kwargs={"max_episode_steps": 4})
    for _ in range(2):
        steps = collector.collect()
        assert steps.truncated.sum(1).tolist() == [0, 0, 0, 4096] and not steps.terminated.any()
        assert (steps.next_obs["obs"][-1] == 4).all()
        assert collector.pop_metrics()["episode/return"] == (4 * 4096, 4096)


def test_random_ages_spread_truncations_and_do_not_lower_returns():
    settings = {"kwargs": {"max_episode_steps": 4}, "randomize_episode_ages": True}
    collector = make_collector(ENDLESS_COUNTER, 4000, length=8, **settings)
    assert collector.collect().truncated.sum(1).tolist() == pytest.approx([1000] * 8, abs=150)
    assert collector.pop_metrics()["episode/return"] == (4 * 4000, 4000)


def test_mask_is_obeyed_and_last_mask_may_allow_nothing():
    steps = make_collector(MaskedCue, 64).collect()
    assert set(steps.action.unique().tolist()) == {0, 1}
    assert steps.next_obs["action_mask"][steps.terminated].all()


def test_nested_actions_arrive_in_the_envs_units():
    class Nested(Point):
        action_space = spaces.Dict(gear=spaces.Discrete(2, start=5), push=spaces.Box(10, 12, (2,)))

        def compute_transition(self, state, action):
            return action["push"], action["gear"], False

    steps = make_collector(Nested, 64).collect()
    assert torch.equal(steps.reward, steps.action[..., 0] + 5)
    torch.testing.assert_close(steps.next_obs["obs"], 11 + steps.action[..., 1:].clamp(-1, 1))


def test_compiled_steps_equal_eager_ones_and_follow_a_changed_attribute(caplog):
    class Noisy(Counter):
        def sample_initial_state(self, num_envs):
            return torch.randint(2, (num_envs, 1)).float()

    results = []
    for is_compiled in (False, True):
        collector = make_collector(Noisy, 256, length=6, model=fulmen.Model(hidden_sizes=()), is_compiled=is_compiled)
        first_steps = dataclasses.asdict(collector.collect())
        assert collector.envs.call_method("set_reward", 2.0) == [2.0]
        results.append([first_steps, dataclasses.asdict(collector.collect()), collector.pop_metrics()])
    torch.testing.assert_close(*results)
    assert (results[1][1]["reward"] == 2).all() and "without compilation" not in caplog.text
    assert all(graph.variants for graph in collector._executor.graphs)


class PlainConfig:
    def __init__(self):
        self.value, self.parent = 1.0, self


@dataclasses.dataclass(slots=True)
class SlotConfig:
    value: float = 1.0


@pytest.mark.parametrize("config_class", [PlainConfig, SlotConfig, torch.nn.Identity])
def test_change_within_an_attribute_is_detected_unless_it_is_in_a_tensor(config_class):
    envs = make_collector(Counter).envs
    envs.env.configs = {"task": [config := config_class()]}
    config.value = 1.0
    constants = envs.describe_constants()
    envs.env.lengths.fill_(9)
    assert envs.describe_constants() == constants
    config.value = 2.0
    assert envs.describe_constants() != constants


class CountsCalls(Point):
    call_count = 0

    def compute_transition(self, state, action):
        self.call_count += 1
        return state, torch.ones(len(state)), False


class DrawsFromPython(Point):
    def compute_transition(self, state, action):
        return state, random.random(), False


class DrawsFromNumpy(Point):
    def sample_initial_state(self, num_envs):
        return torch.from_numpy(np.random.default_rng().random((num_envs, 2), np.float32))

    def compute_transition(self, state, action):
        return state, 1.0, True


@pytest.mark.parametrize(
    ("env_class", "expected_cause"),
    [(Point, None), (CountsCalls, "call_count"), (DrawsFromPython, "other than"), (DrawsFromNumpy, "other than")],
)
def test_step_that_a_trace_would_freeze_is_detected(env_class, expected_cause):
    envs = make_collector(env_class).envs
    generator_state = torch.get_rng_state()
    cause = envs.find_untraceable_cause()
    assert cause is None if expected_cause is None else expected_cause in cause
    assert torch.equal(generator_state, torch.get_rng_state())


def test_step_that_reads_its_tensors_runs_eagerly_with_one_warning(caplog):
    class Branching(Counter):
        def compute_transition(self, state, action):
            state, _, terminated, _ = super().compute_transition(state, action)
            return state, 2.0 if terminated.any() else 0.0, terminated

    collector = make_collector(Branching, length=6, is_compiled=True)
    assert collector.collect().reward[:, 0].tolist() == [0, 0, 2, 0, 2, 2]
    assert caplog.text.count("without compilation") == 1


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        ({"cue": torch.tensor([0, 7])}, "In env 1 of Corrupt, at its step 1, the observation 'cue' is outside"),
        ({"action_mask": torch.tensor([[1, 0, 0], [0, 0, 0]])}, "In env 1 of Corrupt, .* allows no action"),
    ],
)
def test_invalid_values_name_the_env(corrupt, message):
    class Corrupt(MaskedCue):
        def compute_observation(self, state):
            return super().compute_observation(state) | (corrupt if len(state["cue"]) == 2 else {})

        def compute_transition(self, state, action):
            return state, 0.0, False

    collector = make_collector(Corrupt)
    assert collector.checker.compute_fault_flag(collector.fill_steps())
    with pytest.raises(fulmen.UsageError, match=message):
        make_collector(Corrupt).collect()


def test_fault_flag_is_set_by_one_nan_only():
    collector = make_collector(Point, 100)
    steps = collector.fill_steps()
    assert not collector.checker.compute_fault_flag(steps)
    steps.next_obs["obs"][3, 50, 1] = torch.nan
    assert collector.checker.compute_fault_flag(steps)
