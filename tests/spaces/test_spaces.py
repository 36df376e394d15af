import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from harness import NO_EVALUATION, are_state_dicts_equal, fit
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from toy_envs import AnySpaces, Counter

import fulmen

SHAPES = st.sampled_from([(), (1,), (3,), (2, 2), (2, 1, 3)])
NUMERIC_DTYPES = [np.float16, np.float32, np.float64, np.int8, np.uint8, np.uint16, np.int32, np.int64, np.uint64]
BOXES = st.one_of(
    st.builds(lambda shape, dtype: spaces.Box(1, 7, shape, dtype), SHAPES, st.sampled_from(NUMERIC_DTYPES)),
    st.builds(lambda shape: spaces.Box(0.1, 0.7, shape, np.float64), SHAPES),
    st.just(spaces.Box(0, 1, (2,), np.bool_)),
)
LEAVES = st.one_of(
    BOXES,
    st.builds(spaces.Box, st.sampled_from([-np.inf, 2.0]), st.just(np.inf), SHAPES),
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-2, 2)),
    st.sampled_from([spaces.MultiDiscrete([2, 4], start=[-1, 5]), spaces.MultiDiscrete([[2, 3], [3, 2]], np.int32)]),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 3, (2, 2)])),
)
OBSERVATION_ONLY_LEAVES = st.sampled_from([spaces.Box(0, 255, (5, 6, 3), np.uint8), spaces.Discrete(10_000)])


def build_nested_strategy(leaves):
    def build_container_strategy(children):
        dicts = st.dictionaries(st.sampled_from(["a", "b c", "obs", "items"]), children, min_size=1, max_size=3)
        return dicts.map(spaces.Dict) | st.lists(children, min_size=1, max_size=3).map(spaces.Tuple)

    return st.recursive(leaves, build_container_strategy, max_leaves=4)


ALGORITHM_CASES = st.one_of(
    st.tuples(
        st.sampled_from([fulmen.PPO, fulmen.A2C]),
        build_nested_strategy(LEAVES),
        st.sampled_from(["none", "lstm", "gru"]),
    ),
    st.tuples(st.sampled_from([fulmen.DQN, fulmen.Rainbow]), st.just(spaces.Discrete(3, start=1)), st.just("none")),
    st.tuples(st.sampled_from([fulmen.SAC, fulmen.TD3]), BOXES, st.just("none")),
)


@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(build_nested_strategy(LEAVES | OBSERVATION_ONLY_LEAVES), ALGORITHM_CASES, st.booleans())
def test_random_spaces_train_save_and_load(observation_space, algorithm_case, normalize_obs):
    algorithm_class, action_space, memory = algorithm_case
    is_on_policy = algorithm_class in (fulmen.PPO, fulmen.A2C)

    def make_env():
        return AnySpaces(copy.deepcopy(observation_space), action_space)

    buffer = fulmen.GAEBuffer(4) if is_on_policy else fulmen.PrioritizedBuffer(10, n_step=2)
    experience = fulmen.Experience(make_env, buffer, total_steps=16, num_envs=2, evaluation=fulmen.Evaluation(1, 0))
    model = fulmen.Model(hidden_sizes=(4,), normalize_obs=normalize_obs, memory=memory, memory_size=3)
    algorithm_settings = {} if is_on_policy else {"warmup_steps": 8, "batch_size": 4}
    algorithm = algorithm_class(experience.spaces, model, **algorithm_settings)
    initial_weights = copy.deepcopy(algorithm.state_dict())
    fit(algorithm, experience).save_checkpoint("policy.ckpt")
    assert not are_state_dicts_equal(initial_weights, algorithm.state_dict())

    policy, obs = fulmen.load_policy("policy.ckpt"), make_env().reset(seed=0)[0]
    action, state = policy.act(obs)
    assert data_equivalence(action, algorithm.policy.act(obs)[0], exact=True)
    assert action_space.contains(action) and action_space.contains(policy.act(obs, state, deterministic=False)[0])


class NonconformingWrapper(gym.Wrapper):
    def __init__(self, env, deviation):
        super().__init__(env)
        self.deviation, self.reused_obs = deviation, np.zeros(3, np.float32)

    def convert_observation(self, obs):
        self.reused_obs[:] = obs
        forms = {"list": obs.tolist(), "float64": obs.astype(float), "axis": obs[None], "tensor": torch.tensor(obs)}
        return self.reused_obs if self.deviation == "reuse" else forms.get(self.deviation, obs)

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return self.convert_observation(obs), None if self.deviation == "types" else info

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        if self.deviation == "reuse":
            action *= 0
        if self.deviation == "types":
            reward, terminated, truncated, info = np.array([reward]), np.array([terminated]), int(truncated), None
        if self.deviation == "tensor":
            reward = torch.tensor(reward)
        return self.convert_observation(obs), reward, terminated, truncated, info


@pytest.mark.parametrize("deviation", ["list", "float64", "axis", "tensor", "reuse", "types"])
def test_nonconforming_env_gives_the_weights_of_a_conforming_one(deviation):
    def train_weights(wrap_env):
        def make_env():
            return wrap_env(gym.make("Pendulum-v1", max_episode_steps=7))

        experience = fulmen.Experience(
            make_env, fulmen.ReplayBuffer(99), total_steps=40, num_envs=2, evaluation=NO_EVALUATION
        )
        sac = fulmen.SAC(experience.spaces, fulmen.Model(hidden_sizes=(8,)), warmup_steps=20, batch_size=8)
        fit(sac, experience)
        return sac.state_dict()

    assert are_state_dicts_equal(
        train_weights(lambda env: NonconformingWrapper(env, deviation)), train_weights(lambda env: env)
    )


@pytest.mark.parametrize(
    ("space", "obs", "message"),
    [
        (spaces.Box(0, 1, (3,)), 0.5, "has shape"),
        (spaces.Box(0, 1, (2, 3)), np.zeros((3, 2)), r"has shape \(3, 2\)"),
        (spaces.Box(0, 255, (2,), np.uint8), [0.5, 0.2], "uint8 cannot hold"),
        (spaces.Discrete(3), 3, "is 3"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 1}, "lacks 'a'"),
        (spaces.Box(0, 1, (1,)), None, "is None"),
    ],
)
def test_observation_that_does_not_match_its_space_is_refused(space, obs, message):
    class MismatchedEnv(Counter):
        observation_space = space

        def get_observation(self):
            return obs

    with pytest.raises(fulmen.UsageError, match=message):
        fulmen.Experience(MismatchedEnv, fulmen.GAEBuffer())


@pytest.mark.parametrize(
    "unsupported_space", [spaces.Text(5), spaces.Sequence(spaces.Discrete(2)), spaces.Graph(spaces.Discrete(2), None)]
)
def test_unsupported_parts_are_refused_by_name_unless_obs_keys_omits_them(unsupported_space):
    def make_env():
        inner_space = spaces.Dict(note=unsupported_space, x=spaces.Discrete(2))
        return AnySpaces(spaces.Dict(inner=inner_space, y=spaces.Box(0, 1)), spaces.Discrete(2))

    with pytest.raises(fulmen.UsageError, match=r"'inner.note', a \w+ space.*env.obs_keys=\[inner.x,y\]"):
        fulmen.Experience(make_env, fulmen.GAEBuffer())
    experience = fulmen.Experience(make_env, fulmen.GAEBuffer(4), total_steps=1, obs_keys=["inner.x", "y"])
    fit(fulmen.A2C(experience.spaces), experience).save_checkpoint("policy.ckpt")
    assert fulmen.load_policy("policy.ckpt").act(make_env().reset()[0])[0] in (0, 1)
    with pytest.raises(fulmen.UsageError, match="No algorithm can produce"):
        fulmen.Spaces(spaces.Discrete(2), unsupported_space)
