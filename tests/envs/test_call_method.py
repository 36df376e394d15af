import re
import threading
import traceback

import gymnasium as gym
import numpy as np
import pytest
from env_harness import collect_outcomes, make_config, open_envs
from harness import NO_EVALUATION, IterationCallback, are_state_dicts_equal, fit
from toy_envs import Levels, Scale

import fulmen
from fulmen.envs import call_log
from fulmen.envs.call_log import CallLog
from fulmen.envs.worker import EnvWorkerError
from fulmen.errors import UsageError
from fulmen.runtime.plain import pack_state, unpack_state


def make_wrapped_env():
    return Scale(Levels(), 2)


def open_adapter(adapter, **settings):
    if adapter == "vector":
        return open_envs(gym.vector.SyncVectorEnv([make_wrapped_env] * 2), **settings)
    return open_envs(make_wrapped_env, 2, vectorization=adapter, **settings)


def save_state(envs):
    return pack_state({"calls": envs.call_log.state_dict(), "envs": envs.state_dict()})


def load_state(envs, packed_state):
    state = unpack_state(packed_state)
    envs.call_log.load_state_dict(state["calls"])
    return envs.load_state_dict(state["envs"], range(8, 8 + envs.num_envs))


def get_levels(envs):
    return envs.call_method("get_wrapper_attr", "level")


@pytest.mark.parametrize("adapter", ["sync", "async", "vector"])
def test_a_call_reaches_every_env_through_its_wrappers_and_errors_name_their_cause(adapter):
    with open_adapter(adapter) as envs:
        assert envs.call_method("raise_level", amount=2) == [3, 3]
        envs.reset([1, 2])
        with pytest.raises(UsageError, match=r"method raise_levle\. Did you mean raise_level"):
            envs.call_method("raise_levle")
        with pytest.raises(UsageError, match=r"reset\(\) itself"):
            envs.call_method("reset")
        with pytest.raises(UsageError, match="name as a string"):
            envs.call_method(Levels.raise_level)
        with pytest.raises(EnvWorkerError if adapter == "async" else TypeError) as caught:
            envs.call_method("raise_level", "one")
        assert "self.level += amount" in "".join(traceback.format_exception(caught.value))
        assert collect_outcomes(envs, 1)[0][1] == [6, 6]


def test_an_attribute_is_refused_with_the_methods_that_access_it():
    with open_adapter("sync") as envs, pytest.raises(UsageError, match=r"set_wrapper_attr\('level', VALUE\)"):
        envs.call_method("level", 3)


def test_workers_take_lambdas_and_survive_values_that_cannot_be_pickled():
    with open_adapter("async") as envs:
        envs.call_method("set_wrapper_attr", "make_lock", lambda: threading.Lock())
        for call, description in [(("make_lock",), "The result"), (("raise_level", threading.Lock()), "An argument")]:
            with pytest.raises(UsageError, match=f"{description} .* must be picklable"):
                envs.call_method(*call)
        assert get_levels(envs) == [1, 1]


def test_a_method_of_a_batched_env_is_called_once():
    class CountingVectorWrapper(gym.vector.VectorWrapper):
        def get_env_count(self):
            return self.num_envs

    with open_envs(CountingVectorWrapper(gym.make_vec("CartPole-v1", 3))) as envs:
        assert envs.call_method("get_env_count") == [3]
    with open_envs("ALE/Pong-v5") as envs, pytest.raises(UsageError, match="has a method raise_level"):
        envs.call_method("raise_level")


@pytest.mark.parametrize(("step_count", "adapter"), [(3, "sync"), (10, "sync"), (13, "sync"), (13, "async")])
def test_a_resume_replays_each_call_at_its_step(step_count, adapter, caplog):
    with open_adapter("sync", log_info_sum="cost") as envs:
        envs.call_method("raise_level")
        envs.reset([1, 2])
        for _ in range(step_count):
            envs.step()
            envs.call_method("get_progress")  # which raises on an env that has not been reset
            envs.call_method("raise_level", np.int64(10))
        state, expected = save_state(envs), collect_outcomes(envs, 7)
    for _ in range(2):  # a resumed env can be saved again
        with open_adapter(adapter, log_info_sum="cost") as envs:
            assert load_state(envs, state) == [None, None]
            state = save_state(envs)
            assert collect_outcomes(envs, 7) == expected
    assert not caplog.text


def test_a_call_within_an_episode_changes_the_dynamics_from_its_step_on():
    with open_envs("CartPole-v1") as envs:
        envs.reset([1])
        collect_outcomes(envs, 3)
        envs.call_method("set_wrapper_attr", "force_mag", 1.0)
        collect_outcomes(envs, 2)
        state, expected = save_state(envs), collect_outcomes(envs, 30)
    with open_envs("CartPole-v1") as envs:
        assert load_state(envs, state) == [None]
        assert collect_outcomes(envs, 30) == expected


@pytest.mark.parametrize("adapter", ["sync", "vector"])
def test_envs_that_start_new_episodes_still_get_the_calls(adapter, monkeypatch):
    monkeypatch.setattr("fulmen.envs.history.MAX_LOGGED_STEPS", 1)
    with open_adapter(adapter) as envs:
        envs.reset([1, 2])
        collect_outcomes(envs, 2)
        envs.call_method("raise_level")
        state = save_state(envs)
    with open_adapter(adapter) as envs:
        assert all(load_state(envs, state)) and get_levels(envs) == [2, 2]


@pytest.mark.parametrize("is_borrowed", [False, True])
def test_a_call_before_a_resume_counts_once_if_the_saved_run_made_it(is_borrowed):
    def run_script(amounts, state=None):
        source = Levels() if is_borrowed else Levels
        log = CallLog(make_config(source))
        for amount in amounts:
            with open_envs(source, call_log=log) as envs:
                envs.call_method("raise_level", amount)
        with open_envs(source, call_log=log) as envs:
            if state:
                load_state(envs, state)
            else:
                envs.reset([1])
                envs.call_method("raise_level", 100)
            return get_levels(envs), save_state(envs)

    levels, state = run_script([10])
    assert levels == run_script([10], state)[0] == run_script([], state)[0] == [111]
    if not is_borrowed:
        assert run_script([10, 1000], state)[0] == [1111]


@pytest.mark.parametrize(
    ("source", "settings", "call", "warning"),
    [
        (Levels, {"restore": False}, ("raise_level",), "raise_level.* env.restore is false"),
        (Levels, {}, ("set_wrapper_attr", "hook", print), "set_wrapper_attr .* cannot hold their arguments"),
        (Levels, {}, ("get_progress",), "get_progress .* the log holds the last 2"),
        ("CartPole-v1", {}, ("set_wrapper_attr", "video_folder", "../videos"), "set_wrapper_attr .* a path"),
    ],
)
def test_calls_that_are_not_replayed_are_named(source, settings, call, warning, monkeypatch, caplog):
    monkeypatch.setattr(call_log, "MAX_CALLS_PER_METHOD", 2)
    with open_envs(source, **settings) as envs:
        envs.reset([1])
        envs.call_method("set_wrapper_attr", "marker", 7)
        for _ in range(3 if call == ("get_progress",) else 1):
            envs.call_method(*call)
        state = save_state(envs)
    with open_envs(source, **settings) as envs:
        load_state(envs, state)
        if call == ("get_progress",):
            assert envs.call_method("get_wrapper_attr", "marker") == [7], "other methods' calls are kept"
    assert re.search(warning, caplog.text)


def test_a_replayed_call_that_raises_is_named_and_skipped(monkeypatch, caplog):
    with open_envs(Levels) as envs:
        envs.reset([1])
        envs.call_method("get_progress")
        envs.call_method("raise_level")
        state = save_state(envs)
    monkeypatch.delattr(Levels, "get_progress")
    with open_envs(Levels) as envs:
        assert load_state(envs, state) == [None] and get_levels(envs) == [2]
    assert "get_progress raised when it was replayed" in caplog.text


def make_run(total_steps, source=make_wrapped_env, **settings):
    settings = {"num_envs": 2, "evaluation": NO_EVALUATION} | settings
    experience = fulmen.Experience(source, fulmen.GAEBuffer(3), total_steps=total_steps, **settings)
    return fulmen.PPO(experience.spaces, fulmen.Model(hidden_sizes=(4,)), epochs=1), experience


def fit_with_curriculum(algorithm, experience, save_at_steps=None, **arguments):
    """Raise the level after each iteration. Return each rollout's distinct rewards, and each call's results."""
    history = []

    def raise_level(algorithm, rollout):
        history.append((rollout.steps.reward.unique().tolist(), experience.call_env_method("raise_level")))
        if algorithm.clock.env_steps == save_at_steps:
            algorithm.trainer.save_checkpoint("saved.ckpt")

    fit(algorithm, experience, IterationCallback(raise_level), **arguments)
    return history


@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_calls_before_fit_and_from_a_callback_resume_exactly(vectorization, caplog):
    caplog.set_level("INFO", "fulmen")
    histories, state_dicts = [], []
    for arguments in ({"save_at_steps": 12}, {"ckpt_path": "saved.ckpt"}):
        algorithm, experience = make_run(24, vectorization=vectorization)
        assert experience.call_env_method("raise_level", 9) == [10, 10]
        histories.append(fit_with_curriculum(algorithm, experience, **arguments))
        state_dicts.append(algorithm.state_dict())
        assert experience.call_env_method("get_wrapper_attr", "level") == [14, 14]
    assert histories[0] == [([2 * level], [level + 1] * 2) for level in range(10, 14)]
    assert histories[1] == histories[0][2:] and are_state_dicts_equal(*state_dicts)
    (message,) = [record.getMessage() for record in caplog.records if record.name.startswith("fulmen")]
    assert message.startswith("Replaying 2 logged actions")


def test_a_new_run_gets_only_the_calls_made_outside_training_and_evaluation_gets_none():
    algorithm, experience = make_run(12, evaluation=fulmen.Evaluation(1, every_steps=0))
    experience.call_env_method("raise_level", 9)
    history = fit_with_curriculum(algorithm, experience)
    assert algorithm.reporter.latest["eval/return"] == 2 * 5
    assert fit_with_curriculum(make_run(12)[0], experience) == history


def test_a_call_before_fit_reaches_an_env_object_once():
    algorithm, experience = make_run(3, env := Levels(), num_envs=1)
    experience.call_env_method("raise_level", 9)
    assert fit_with_curriculum(algorithm, experience) == [([10], [11])] and env.level == 11


def test_a_call_that_raises_is_not_replayed(caplog):
    _, experience = make_run(6)
    with pytest.raises(TypeError):
        experience.call_env_method("raise_level", "one")
    assert experience.call_env_method("raise_level") == [2, 2] and not caplog.text
