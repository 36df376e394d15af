import pickle
import threading

import gymnasium as gym
import numpy as np
import pytest
from env_harness import collect_outcomes, make_config, open_envs
from harness import NO_EVALUATION, are_state_dicts_equal, fit
from toy_envs import Counter, Levels, Scale

import fulmen


class StepCountingEnv(Counter):
    def __init__(self):
        super().__init__()
        self.step_count, self.is_closed = 0, False

    def step(self, action):
        self.step_count += 1
        return super().step(action)

    def close(self):
        self.is_closed = True


class UnpicklableEnv(StepCountingEnv):
    def __init__(self):
        super().__init__()
        self.connection = threading.Lock()


def train_ppo(env, evaluation=None, **settings):
    evaluation = evaluation or fulmen.Evaluation(3, every_steps=16)
    experience = fulmen.Experience(env, fulmen.GAEBuffer(4), total_steps=32, evaluation=evaluation, **settings)
    fit(algorithm := fulmen.PPO(experience.spaces, epochs=1), experience)
    return algorithm


def test_an_object_gives_the_run_that_its_id_gives():
    expected = train_ppo("CartPole-v1", num_envs=2)
    for vectorization in ("sync", "async"):
        algorithm = train_ppo(gym.make("CartPole-v1"), num_envs=2, vectorization=vectorization)
        assert are_state_dicts_equal(algorithm.state_dict(), expected.state_dict())
        assert algorithm.reporter.latest["eval/return"] == expected.reporter.latest["eval/return"]


@pytest.mark.parametrize(("num_envs", "expected_step_count"), [(1, 32), (None, 0)])
def test_only_a_single_training_env_is_the_object_itself(num_envs, expected_step_count):
    env = StepCountingEnv()
    algorithm = train_ppo(gym.wrappers.TransformReward(env, lambda reward: 2 * reward), num_envs=num_envs)
    assert algorithm.reporter.latest["eval/return"] == 6
    assert env.step_count == expected_step_count and not env.is_closed


@pytest.mark.parametrize("env_id", ["Hopper-v5", "ALE/Pong-v5"])
def test_copies_keep_the_changes_made_after_the_constructor(env_id):
    env = gym.make(make_config(env_id).id)
    if env_id == "Hopper-v5":
        env.unwrapped.model.opt.gravity[2] = -1
    else:
        env.unwrapped._frameskip = 2
    source = pickle.loads(pickle.dumps(make_config(env, 2).id))  # as another process gets it
    outcomes = []
    for candidate_env in (env, source()):
        candidate_env.reset(seed=1)
        candidate_env.action_space.seed(1)
        obs, *_, info = candidate_env.step(candidate_env.action_space.sample())
        outcomes.append((obs.tolist(), info.get("episode_frame_number")))
    assert outcomes[0] == outcomes[1]


def test_copies_keep_views_of_their_own_arrays():
    env = Counter()
    env.state = np.zeros((2, 3))
    env.velocities = env.state[:, 1]
    env_copy = make_config(env, 2).id()
    env_copy.state += 1
    assert env_copy.velocities.tolist() == [1, 1] and not env.state.any()


def test_an_object_that_cannot_be_copied_is_the_only_env(caplog):
    env = UnpicklableEnv()
    assert "eval/return" not in train_ppo(env).reporter.latest
    assert env.step_count == 32 and "no evaluation" in caplog.text and "_thread.lock" in caplog.text
    algorithm = train_ppo(env, fulmen.Evaluation(3, every_steps=0, env=(evaluation_env := UnpicklableEnv())))
    assert algorithm.reporter.latest["eval/return"] == 3 and evaluation_env.step_count == 9
    assert not env.is_closed and not evaluation_env.is_closed


def test_settings_that_cannot_apply_to_an_object_are_refused_by_cause():
    env, counter = UnpicklableEnv(), Counter()
    with_closure = gym.wrappers.TransformReward(counter, lambda reward: reward * counter.t)
    cases = [
        (env, {"num_envs": 2}, "_thread.lock.*num_envs=2"),
        (env, {"vectorization": "async"}, "vectorization=async"),
        (env, {"evaluation": fulmen.Evaluation(env=Scale(env, 1))}, "for training and for evaluation"),
        (with_closure, {"num_envs": 2}, "<lambda> refers to"),
        (counter, {"reset_option": {}}, "Experience takes no argument reset_option. Did you mean reset_options"),
        (counter, {"kwargs": {"length": 4}}, "arguments length cannot be applied"),
        (counter, {"evaluation": fulmen.Evaluation(env_kwargs={"length": 4})}, "eval.env_kwargs"),
    ]
    for source, settings, pattern in cases:
        with pytest.raises(fulmen.UsageError, match=pattern):
            fulmen.Experience(source, fulmen.GAEBuffer(), **settings)
    assert env.step_count == 0


def test_a_factory_that_returns_one_object_is_refused_for_two_envs():
    env = Counter()
    train_ppo(lambda: env, NO_EVALUATION, num_envs=1)
    for settings in ({"num_envs": 2, "evaluation": NO_EVALUATION}, {"num_envs": 1}):
        with pytest.raises(fulmen.UsageError, match="would be stepped as two envs"):
            train_ppo(lambda: env, **settings)


def test_settings_apply_on_top_of_an_object():
    settings = {"wrappers": lambda env: Scale(env, 3), "frame_stack": 2, "reset_options": {"start": 1}}
    with open_envs(Levels(), **settings) as envs:
        envs.reset([0])
        assert collect_outcomes(envs, 1) == [([[[1], [2]]], [3], [])]
