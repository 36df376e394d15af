"""A `TensorEnv` from the command line and from Python."""

import functools
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from harness import (
    NO_EVALUATION,
    ROLLOUT_SMOKE_TEST,
    IterationCallback,
    Run,
    are_state_dicts_equal,
    fit,
    get_smoke_test_overrides,
    run_cli,
    train,
)
from toy_envs import SAVE_EACH_RANK, format_signal_override, load_saved_ranks
from toy_tensor_envs import Counter, MaskedCue, Point

import fulmen

POINT = "env=toy_tensor_envs:Point"


def test_ppo_learns_with_memory_and_masks():
    experience = fulmen.Experience(MaskedCue, fulmen.GAEBuffer(6), num_envs=64, total_steps=6000)
    model = fulmen.Model(memory="gru", memory_size=16, hidden_sizes=(16,))
    ppo = fulmen.PPO(experience.spaces, model, lr=0.01, epochs=2, batch_size=384, compile=False)
    assert fit(ppo, experience).callback_metrics["eval/return"] == 1


def test_value_is_bootstrapped_at_the_time_limit():
    class Constant(Point):
        max_episode_steps = 4

        def compute_transition(self, state, action):
            return state, 1.0, False

    experience = fulmen.Experience(
        Constant, fulmen.GAEBuffer(6), num_envs=16, total_steps=4000, evaluation=NO_EVALUATION
    )
    ppo = fulmen.PPO(experience.spaces, gamma=0.5, lr=0.01, epochs=2, normalize_rewards=False, compile=False)
    fit(ppo, experience)
    assert ppo.policy.predict_values({"obs": torch.zeros(1, 2)}, torch.zeros(1, 0)).item() == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(
    ("algo", "overrides"),
    [
        ("ppo", [POINT, "env.randomize_episode_ages=true", "env.frame_stack=2", "total_steps=1024", "algo.epochs=1"]),
        ("a2c", ["env=toy_tensor_envs:MaskedCue", "model.memory=lstm", "total_steps=1024"]),
        ("sac", [POINT, "env.num_envs=4", "buffer.n_step=3", "total_steps=400", "algo.train_every_steps=16"]),
    ],
)
def test_resume_is_exact(algo, overrides):
    overrides = [*get_smoke_test_overrides(algo), *overrides, "eval.every_steps=300"]
    assert run_cli("train", *overrides, "run_dir=run", format_signal_override(200)).exit_code == 130
    assert run_cli("train", "resume=run").assert_success().stderr == ""
    reference = train(*overrides, run_directory="reference")
    assert are_state_dicts_equal(Run().weights, reference.weights)
    for column in ("episode/return", "eval/return"):
        assert Run().read_column(column) == reference.read_column(column) != []


def test_evaluation_does_not_change_training_and_seed_does():
    overrides = [POINT, *ROLLOUT_SMOKE_TEST, "algo.epochs=1"]
    weights = train(*overrides).weights
    assert are_state_dicts_equal(weights, train(*overrides, "eval.every_steps=1", run_directory="evaluated").weights)
    assert not are_state_dicts_equal(weights, train(*overrides, "seed=1", run_directory="other").weights)


def test_two_ranks_share_weights_and_not_episodes():
    run = train(POINT, *ROLLOUT_SMOKE_TEST, "total_steps=1024", "trainer.devices=2", SAVE_EACH_RANK)
    assert are_state_dicts_equal(*(rank["weights"] for rank in load_saved_ranks()))
    first, second = (rank["experience"]["collector"]["obs"]["obs"] for rank in run.read_checkpoint()["fulmen"]["ranks"])
    assert first.shape == (8, 2) and (first != second).all()


def test_run_loads_evaluates_and_exports():
    run = train("env=toy_tensor_envs:point", *ROLLOUT_SMOKE_TEST, "env.kwargs.max_episode_steps=7e0")
    assert (run.config["env"]["id"], run.config["env"]["vectorization"]) == ("toy_tensor_envs:Point", "native")
    policy, env = fulmen.load_policy("run"), fulmen.load_env("run")
    first_obs, _ = env.reset(seed=1)
    assert isinstance(env, gym.Env) and first_obs in env.observation_space
    assert np.array_equal(first_obs, env.reset(seed=1)[0]) and not np.array_equal(first_obs, env.reset()[0])
    assert fulmen.evaluate_policy(policy, env, 3).lengths.max() == 7
    result = fulmen.evaluate_policy(policy, Point, 2, seed=0, kwargs={"max_episode_steps": 7})
    assert result.mean == pytest.approx(run.summary["eval_return_mean"])
    assert "return" in run_cli("eval", "run", "--episodes=2").assert_success().stdout
    run_cli("eval", "run", "--video", "run.gif").assert_usage_error("render_frame")


@pytest.mark.parametrize("source", [Counter(lengths=[4]), functools.partial(Counter, lengths=[4])], ids=type)
def test_object_and_partial_are_stepped_as_a_batch(source):
    experience = fulmen.Experience(source, fulmen.GAEBuffer(8), total_steps=128)
    set_reward = IterationCallback(lambda *_: experience.call_env_method("set_reward", 3.0))
    metrics = fit(fulmen.A2C(experience.spaces), experience, set_reward).callback_metrics
    assert experience.env_config.vectorization == "native"
    assert (metrics["episode/return"], metrics["eval/return"]) == (12, 4)


def test_registered_class_takes_the_registrations_arguments(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Registered-v0", Counter, max_episode_steps=6, kwargs={"lengths": [9]})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert set(train("env=Registered-v0", *ROLLOUT_SMOKE_TEST).read_column("episode/length")) == {6}


def test_endless_episodes_are_cut_in_evaluation():
    run = train(
        "env=toy_tensor_envs:Counter", "env.kwargs.lengths=[-1]", *ROLLOUT_SMOKE_TEST, "eval.max_episode_steps=9"
    )
    assert (run.read_column("eval/return"), run.read_column("eval/cut_fraction")) == ([9], [1])


def test_wrappers_apply_to_separate_envs():
    wrapper = "env.wrappers=[{_target_:gymnasium.wrappers.ClipReward,max_reward:0.5}]"
    result = run_cli("train", "env=toy_tensor_envs:Counter", *ROLLOUT_SMOKE_TEST, wrapper, "run_dir=run")
    assert "one by one" in result.assert_success().stderr and Run().summary["eval_return_mean"] == 1.5


def test_random_constants_are_equal_in_every_instance():
    class RandomTask(Point):
        def __init__(self):
            self.goal = torch.tensor([torch.rand(()), np.random.random(), random.random()])

    assert torch.equal(*(RandomTask.make_gymnasium_env().unwrapped.goal for _ in range(2)))


def test_trial_step_obeys_the_mask():
    class Strict(MaskedCue):
        action_space = gym.spaces.MultiDiscrete([2, 3], start=[5, 0])
        observation_space = gym.spaces.Dict(cue=gym.spaces.Discrete(3), action_mask=gym.spaces.MultiBinary(5))

        def compute_observation(self, state):
            return {"cue": state["cue"], "action_mask": torch.tensor([0, 1, 0, 0, 1]).expand(len(state["cue"]), 5)}

        def compute_transition(self, state, action):
            actions.extend(action.tolist())
            return state, 0.0, True

    actions = []
    fulmen.Experience(Strict, fulmen.GAEBuffer())
    assert set(map(tuple, actions)) == {(6, 2)}


def test_nan_in_one_env_is_named_and_the_run_is_saved():
    settings = ("env.num_envs=4096", "buffer.rollout_length=2", "total_steps=1e5", "eval.episodes=0")
    result = run_cli("train", "env=toy_tensor_envs:Faulty", "algo=a2c", *settings, "compile=false", "run_dir=run")
    assert result.exit_code == 1 and "Traceback" not in result.stderr
    assert "The reward is not finite (nan) in env 2718 of toy_tensor_envs:Faulty, at its step 5." in result.stderr
    assert Run().summary["env_steps"] == 4 * 4096
    assert all(weight.isfinite().all() for name, weight in Run().weights.items() if name.startswith("policy."))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"compute_observation": lambda _, state: state[:, 0]}, r"observation 'obs' of Bad has the shape \[7\]"),
        ({"compute_observation": lambda _, state: state.numpy()}, "observation 'obs' of Bad is a ndarray"),
        ({"compute_observation": lambda _, state: state.to("meta")}, "is on the device meta, but the env is on cpu"),
        ({"observation_space": gym.spaces.MultiDiscrete([3, 3])}, "has the dtype torch.float32, but its space"),
        ({"observation_space": gym.spaces.Dict(goal=Point.action_space)}, "observation 'goal' of Bad"),
        (
            {"compute_transition": lambda _, state, action: (state, state.sum(), False)},
            r"reward of Bad has the shape \[\]",
        ),
        ({"compute_transition": lambda _, state, action: (state, 0, state[:, 0])}, "and not torch.bool"),
        ({"compute_transition": lambda _, state, action: (state[:1], 0, False)}, "next state of Bad has the shape"),
        ({"compute_transition": lambda _, state, action: (state, 0, False, False, {})}, "returned 5 values"),
        (
            {
                "sample_initial_state": lambda _, count: torch.zeros(count, 2, dtype=int),
                "compute_transition": lambda _, state, action: (state + action, 0, False),
            },
            "next state of Bad has the dtype torch.float32, but its initial state has torch.int64",
        ),
        ({"sample_initial_state": lambda _, count: torch.zeros(2)}, "initial state of Bad has the shape"),
        ({"compute_transition": fulmen.TensorEnv.compute_transition}, "must define compute_transition"),
        ({"action_space": None}, "needs the attribute action_space"),
        ({"max_episode_steps": 0}, "max_episode_steps"),
    ],
)
def test_faulty_definition_is_refused_before_training(attributes, message):
    with pytest.raises(fulmen.UsageError, match=message):
        fulmen.Experience(type("Bad", (Point,), attributes), fulmen.GAEBuffer())


@pytest.mark.parametrize(
    ("overrides", "phrase"),
    [
        (["env=toy_tensor_envs:Counter", "env.log_info=sucess"], "Did you mean is_success?"),
        (["env=toy_tensor_envs:Counter", "env.kwargs.length=3"], "Did you mean lengths?"),
        (["env=toy_tensor_envs:Counter", "env.randomize_episode_ages=true"], "has no max_episode_steps"),
        (["env=CartPole-v1", "env.randomize_episode_ages=true"], "needs a TensorEnv or a simulator"),
        (["env=toy_tensor_envs:Piont"], "Did you mean Point?"),
        ([POINT, "env.reset_options.goal=1"], "env.reset_options has no effect"),
    ],
)
def test_bad_settings_are_refused(overrides, phrase):
    run_cli("train", *overrides).assert_usage_error(phrase)
