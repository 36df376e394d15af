import shlex

import gymnasium as gym
import numpy as np
import pytest
from env_harness import make_config
from gymnasium import spaces
from harness import NO_EVALUATION, ROLLOUT_SMOKE_TEST, fit, run_cli, train
from toy_envs import Counter

import fulmen
from fulmen.data.experience import Experience
from fulmen.envs.make import make_env
from fulmen.envs.running_statistics import find_running_statistics, find_saved_running_statistics

COUNTER = (*ROLLOUT_SMOKE_TEST, "env=toy_envs:Counter-v0", "total_steps=256", "algo.epochs=1")
NORMALIZE = "{_target_:gymnasium.wrappers.NormalizeObservation}"


def train_a2c(source, model=None, step_count=260):
    settings = {"total_steps": step_count, "evaluation": NO_EVALUATION}
    settings |= {} if isinstance(source, gym.vector.VectorEnv) else {"num_envs": 1}
    experience = fulmen.Experience(source, fulmen.GAEBuffer(step_count), **settings)
    fit(fulmen.A2C(experience.spaces, model), experience)


class ResetWithoutSeed(Counter):
    def reset(self):
        return super().reset()


class ResetWithoutInfo(Counter):
    def reset(self, **options):
        return super().reset(**options)[0]


class StepWithDone(Counter):
    def step(self, action):
        obs, reward, done, _, info = super().step(action)
        return obs, reward, done, info


class NotGymnasium:
    step = reset = print


@pytest.mark.parametrize("max_episode_steps", [None, 5])
@pytest.mark.parametrize("env_class", [ResetWithoutSeed, ResetWithoutInfo, StepWithDone, NotGymnasium])
def test_old_gyms_api_is_refused_with_the_change_to_make(env_class, max_episode_steps, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Old-v0", env_class, max_episode_steps=max_episode_steps)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    wrappers = "env.wrappers=[{_target_:gymnasium.wrappers.RecordEpisodeStatistics}]"
    run_cli("train", *ROLLOUT_SMOKE_TEST, "env=Old-v0", wrappers).assert_usage_error(
        "def reset(self, *, seed=None, options=None)", "truncated"
    )


def test_running_statistics_are_refused_with_an_override_that_works():
    other_wrapper = "{_target_:gymnasium.wrappers.ClipReward,max_reward:0.5}"
    result = run_cli(
        "train", *COUNTER, f"env.wrappers=[{NORMALIZE},{other_wrapper},{{_target_:gymnasium.wrappers.NormalizeReward}}]"
    )
    result.assert_usage_error(
        "NormalizeObservation and NormalizeReward", "model.normalize_obs=true algo.normalize_rewards=true"
    )
    assert train(*COUNTER, *shlex.split(result.stderr.splitlines()[-1])).summary["eval_return_mean"] == 1.5


def test_running_statistics_are_found_in_factories_and_vector_envs():
    def make_normalized_env():
        return gym.wrappers.NormalizeObservation(Counter())

    vector_env = gym.wrappers.vector.NormalizeReward(gym.vector.SyncVectorEnv([make_normalized_env]))
    assert find_running_statistics(vector_env) == ("NormalizeObservation", "NormalizeReward")
    with pytest.raises(fulmen.UsageError, match="Remove NormalizeObservation from the env"):
        train_a2c(make_normalized_env)
    frozen_env = make_normalized_env()
    frozen_env.update_running_mean = False
    assert find_running_statistics(frozen_env) == ()


def test_a_run_saved_with_running_statistics_opens_with_a_warning(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Experience, "check_new_run", lambda _: None)
        run = train(*COUNTER, f"env.wrappers=[{NORMALIZE}]")
    assert find_saved_running_statistics(run.config["env"]["wrappers"]) == ("NormalizeObservation",)
    for command in (("train", "resume=run", "total_steps=512"), ("eval", "run", "--trust")):
        assert (
            "NormalizeObservation, whose running statistics were not saved" in run_cli(*command).assert_success().stderr
        )


class TimestampEnv(Counter):
    def __init__(self, dtype, start=1.7e9, increment=1.0, returned_dtype=np.float64):
        super().__init__(10**9)
        self.start, self.increment, self.returned_dtype = start, increment, returned_dtype
        self.observation_space = spaces.Dict(t=Counter.observation_space, time=spaces.Box(0, np.inf, (2,), dtype))

    def get_observation(self):
        return {
            "t": super().get_observation(),
            "time": np.array([self.start, self.start + self.increment * self.t], self.returned_dtype),
        }


@pytest.mark.parametrize(
    ("make_source", "normalize_obs", "advice"),
    [
        (lambda: lambda: TimestampEnv(np.float32), True, "dtype=np.float64"),
        (lambda: lambda: TimestampEnv(np.float32, increment=60), True, "dtype=np.float64"),
        (lambda: lambda: TimestampEnv(np.float32, returned_dtype=np.float32), True, "dtype=np.float64"),
        (lambda: lambda: TimestampEnv(np.float64), False, "set model.normalize_obs=true"),
        (lambda: gym.vector.SyncVectorEnv([lambda: TimestampEnv(np.float64)]), False, "set model.normalize_obs=true"),
    ],
)
def test_changes_that_float32_cannot_hold_are_refused_by_part(make_source, normalize_obs, advice):
    with pytest.raises(fulmen.UsageError, match=f"Element 1 of the observation 'time'.*{advice}"):
        train_a2c(make_source(), fulmen.Model(normalize_obs=normalize_obs))


@pytest.mark.parametrize(
    "arguments", [(np.float64,), (np.float32, 1.7e9, 3600), (np.float32, 3e5, 0.5), (np.float32, 1.0, 1e-12)]
)
def test_large_values_and_numerical_noise_are_accepted(arguments):
    train_a2c(lambda: TimestampEnv(*arguments), fulmen.Model(normalize_obs=True))


def test_max_episode_steps_is_converted_to_an_int_or_refused():
    def get_time_limit(value):
        return make_env(make_config("CartPole-v1", kwargs={"max_episode_steps": value})).spec.max_episode_steps

    assert [get_time_limit(value) for value in (1e3, "1500", -1, None)] == [1000, 1500, None, 500]
    for value in (0, 2.5, "long"):
        with pytest.raises(fulmen.UsageError, match=f"max_episode_steps={value!r} is not valid"):
            get_time_limit(value)


def test_an_unknown_id_names_the_package_that_registers_it():
    run_cli("train", "env=highway-fast-v0").assert_usage_error("env=highway_env:highway-fast-v0")
    run_cli("train", "env=Unheard-v3").assert_usage_error("env=MODULE:Unheard-v3")


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_too_many_envs_are_refused_by_key(algo):
    run_cli("train", f"algo={algo}", "env.num_envs=1e9").assert_usage_error("env.num_envs=1000000000 needs")


def test_messages_on_mismatched_spaces_are_short():
    frame, action = spaces.Box(-np.arange(1.0, 41), np.arange(1.0, 41), dtype=np.float64), spaces.Box(-1, 1, (30,))
    stacked = fulmen.Spaces(gym.vector.utils.batch_space(frame, 4), action, frame_stack=4)
    wider_action = spaces.Box(-1, 1 + np.eye(30, dtype=np.float32)[7])
    cases = {
        r"FrameStackObservation\(env, 4\)": lambda: fulmen.PPO(stacked).policy.act(frame.sample()),
        r"shape=\(40,\).*env.frame_stack=4": lambda: stacked.check_interchangeable(fulmen.Spaces(frame, action), "It"),
        "element 7 of its action": lambda: fulmen.Spaces(frame, action).check_interchangeable(
            fulmen.Spaces(frame, wider_action), "It"
        ),
    }
    for pattern, call in cases.items():
        with pytest.raises(fulmen.UsageError, match=pattern) as caught:
            call()
        assert len(str(caught.value)) < 300
