import ale_py
import gymnasium as gym
import numpy as np
import pytest
from env_harness import make_config, open_envs
from gymnasium.envs.registration import EnvSpec

from fulmen.envs.make import probe_spaces
from fulmen.envs.registry import resolve_id
from fulmen.errors import UsageError


def register_breakout(monkeypatch, max_episode_steps=None, **kwargs):
    spec = EnvSpec("MyBreakout-v0", "ale_py.env:AtariEnv", kwargs={"game": "breakout", **kwargs})
    spec.max_episode_steps = max_episode_steps
    monkeypatch.setitem(gym.registry, spec.id, spec)
    return spec.id


@pytest.mark.parametrize("sticky_actions", [0.0, 0.25, 0.7])
def test_breakouts_ball_is_served_for_a_policy_that_never_fires(sticky_actions):
    with open_envs("ALE/Breakout-v5", 4, sticky_actions=sticky_actions, life_loss=False, log_info="lives") as envs:
        envs.reset(range(4))
        events = [event for _ in range(330) for event in envs.step()]
    assert all(sum(event.env == env for event in events) >= 2 for env in range(4))
    assert all(event.info == {"lives": 0} for event in events), "the last info is that of the finished game"


def test_observations_match_ales_same_step_autoreset():
    kwargs = {"max_num_frames_per_episode": 120}
    mode = gym.vector.AutoresetMode.SAME_STEP
    reference = ale_py.AtariVectorEnv("pong", 2, repeat_action_probability=0.25, autoreset_mode=mode, **kwargs)
    reference.reset(seed=np.array([3, 4]))
    frame_numbers = []
    with open_envs("ALE/Pong-v5", 2, kwargs=kwargs, log_info="episode_frame_number") as envs:
        envs.reset([3, 4])
        for actions in np.random.default_rng(0).integers(6, size=(100, 2)):
            envs.step_buffers.action["action"][:] = actions
            events, (obs, *_, info) = envs.step(), reference.step(actions)
            assert np.array_equal(envs.step_buffers.obs["obs"], obs)
            assert all(
                np.array_equal(envs.step_buffers.next_obs["obs"][event.env], info["final_obs"][event.env])
                for event in events
            )
            frame_numbers += [event.info["episode_frame_number"] for event in events]
    assert len(frame_numbers) >= 4 and min(frame_numbers) >= 120


def test_the_kwargs_of_a_users_registration_apply(monkeypatch):
    env_id = register_breakout(monkeypatch, obs_type="rgb", frameskip=10, max_num_frames_per_episode=100)
    with open_envs(env_id) as envs:
        envs.reset([0])
        assert envs.spaces.observation.shape == (4, 84, 84, 3)
        assert any(event.truncated for _ in range(10) for event in envs.step())


@pytest.mark.parametrize(
    "setting", [{"obs_type": "ram"}, {"mode": 4}, {"difficulty": 1}, {"frameskip": (2, 5)}, {"max_episode_steps": 9}]
)
def test_a_registration_with_unsupported_arguments_is_refused(setting, monkeypatch):
    with pytest.raises(UsageError, match=f"registered with {next(iter(setting))}.*entry_point=ale_py.AtariEnv"):
        open_envs(register_breakout(monkeypatch, **setting))


def test_the_class_as_entry_point_gives_an_ordinary_env(monkeypatch):
    spec = EnvSpec("RamBreakout-v0", ale_py.AtariEnv, kwargs={"game": "breakout", "obs_type": "ram"})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert probe_spaces(make_config(spec.id)).observation.shape == (128,)


def test_a_games_plain_name_is_its_current_id():
    given_ids = ("pong", "Pong", "pong-v4", "PongNoFrameskip")
    assert [resolve_id(name) for name in given_ids] == ["ALE/Pong-v5", "ALE/Pong-v5", "Pong-v4", "PongNoFrameskip-v4"]
