import functools
import os
import pickle
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from harness import (
    NO_EVALUATION,
    ROLLOUT_SMOKE_TEST,
    ROOT,
    fit,
    get_smoke_test_overrides,
    run_cli,
    run_subprocess,
    train,
)

import fulmen
from fulmen.analysis.export import export_onnx
from fulmen.envs.wrapper_kinds import find_interface_wrappers
from fulmen.nn.actions import ActionDecoder
from fulmen.spaces import Spaces

RELEASED_RUN = ROOT / "tests/released/format-1/ppo"

ROLLOUT_SCRIPT = """
import pickle, sys
sys.modules["torch"] = sys.modules["fulmen"] = None
import gymnasium as gym, numpy as np, onnxruntime

session, env = onnxruntime.InferenceSession("policy.onnx"), gym.make(sys.argv[1])
shapes = {value.name: value.shape for value in session.get_inputs()}
steps = []
for seed in range(2):
    (obs, info), is_done = env.reset(seed=seed), False
    state = {"state": np.zeros((1, shapes["state"][1]), np.float32)} if "state" in shapes else {}
    while not is_done:
        parts = {f"obs.{key}": part for key, part in obs.items()} if isinstance(obs, dict) else {"obs": obs}
        if "action_mask" in shapes:
            parts["action_mask"] = np.hstack(info["action_mask"]) != 0
        action, *next_state = session.run(None, {name: np.asarray(part)[None] for name, part in parts.items()} | state)
        state = dict(zip(state, next_state))
        steps.append((obs, info.get("action_mask"), action[0]))
        obs, _, terminated, truncated, info = env.step(action[0])
        is_done = terminated or truncated
    steps.append(None)
pickle.dump(steps, open("steps.pickle", "wb"))
"""


def assert_onnx_actions_match(env):
    """Export `run`, compare the file's actions in `env` with the policy's, and return the command's output."""
    result = run_cli("export", "run", "--out", "policy.onnx").assert_success()
    assert result.stderr == "" and b"fulmen/nn" not in Path("policy.onnx").read_bytes()
    run_subprocess(sys.executable, "-c", ROLLOUT_SCRIPT, env).assert_success()
    policy, state = fulmen.load_policy("run"), None
    for step in pickle.loads(Path("steps.pickle").read_bytes()):
        if step is None:
            state = None
            continue
        action, state = policy.act(step[0], state, action_mask=step[1])
        np.testing.assert_allclose(step[2], action, atol=1e-5, rtol=0)
    return result.stdout


@pytest.mark.parametrize(
    ("algo", "env"),
    [
        *[("ppo", "Hopper-v5"), ("a2c", "Taxi-v4"), ("impala", "CartPole-v1"), ("dqn", "Taxi-v4")],
        *[("rainbow", "CartPole-v1"), ("apex", "CartPole-v1"), ("r2d2", "CartPole-v1")],
        *[("sac", "Pendulum-v1"), ("td3", "Pendulum-v1")],
    ],
)
def test_onnxruntime_gives_the_policys_actions_without_pytorch(algo, env):
    train(
        *get_smoke_test_overrides(algo), f"env={env}", "collector=local", "model.normalize_obs=true", "eval.episodes=0"
    )
    output = assert_onnx_actions_match(env)
    assert "input   obs " in output and "output  action " in output and "[batch" in output


def test_masked_recurrent_policy_with_dict_observations_is_exported():
    source = Path(__file__).parents[1].joinpath("toy_envs.py").read_text()
    class_source = source[source.index("class Recall") : source.index("class Masked")]
    imports = "import gymnasium as gym, numpy as np\nfrom gymnasium import spaces\n"
    Path("standalone_env.py").write_text(
        f"{imports}{class_source}gym.register('Standalone-v0', Recall, max_episode_steps=3)"
    )
    train(*ROLLOUT_SMOKE_TEST, "env=toy_envs:Recall-v0", "model.memory=gru")
    assert "obs.image  uint8  [batch, 6, 6, 1]" in assert_onnx_actions_match("standalone_env:Standalone-v0")


def test_a_file_that_disagrees_with_the_policy_is_not_written(monkeypatch):
    train(*ROLLOUT_SMOKE_TEST, "env=Pendulum-v1")
    call_indices, forward = iter(range(99)), ActionDecoder.forward
    monkeypatch.setattr(
        ActionDecoder, "forward", lambda self, action: forward(self, action + 0.01 * next(call_indices))
    )
    result = run_cli("export", "run")
    assert result.exit_code == 1 and "differs" in result.stderr and not Path("policy.onnx").exists()


def test_a_row_that_is_not_finite_gives_actions_outside_the_space():
    observation_space = spaces.Dict(half=spaces.Box(-1, 1, (), np.float16), wide=spaces.Box(-1, 1, (2, 2), np.float64))
    parts = {
        "box": (spaces.Box(-2, 2, (2, 1)), np.nan, np.float32),
        "byte": (spaces.Box(0, 255, (1,), np.uint8), -1, np.int64),
        "count": (spaces.Box(0, 9, (1,), np.uint8), 10, np.uint8),
        "discrete": (spaces.Discrete(3), -1, np.int64),
        "flags": (spaces.MultiBinary(2), -1, np.int64),
        "shifted": (spaces.MultiDiscrete([3, 3], start=[-1, 5]), -2, np.int64),
    }
    action_space = spaces.Dict({name: space for name, (space, *_) in parts.items()})
    algorithm = fulmen.PPO(Spaces(observation_space, action_space), fulmen.Model(hidden_sizes=(4,), memory="gru"))
    session = export_onnx(algorithm.policy.requires_grad_(False), Path("policy.onnx"))
    half, wide = np.zeros(4, np.float16), np.zeros((4, 2, 2))
    state = np.zeros((4, algorithm.policy.state_size), np.float32)
    half[1], wide[2, 1, 1], state[3, -1] = np.nan, -np.inf, np.nan
    *actions, next_state = session.run(None, {"obs.half": half, "obs.wide": wide, "state": state})

    assert [output.name for output in session.get_outputs()] == [*(f"action.{name}" for name in parts), "next_state"]
    for action, (space, expected_value, expected_dtype) in zip(actions, parts.values(), strict=True):
        assert action.dtype == expected_dtype and action[0].astype(space.dtype) in space
        np.testing.assert_equal(action[1:], expected_value)
    assert np.isfinite(next_state[0]).all() and np.isnan(next_state[1:]).all()


class ScaledReward(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class NegatedAction(gym.Wrapper):
    def step(self, action):
        return self.env.step(-action)


def test_interface_wrappers_are_those_that_may_change_observations_or_actions():
    time_limit = functools.partial(gym.wrappers.TimeLimit, max_episode_steps=5)
    assert find_interface_wrappers([ScaledReward, time_limit, "gymnasium.wrappers.ClipReward"]) == []
    wrappers = [NegatedAction, gym.wrappers.ClipAction, lambda env: env, "mine.TimeLimit"]
    assert find_interface_wrappers(wrappers) == ["NegatedAction", "ClipAction", "<lambda>", "TimeLimit"]


def test_a_run_with_an_action_wrapper_is_exported_only_for_the_wrapped_env():
    rescale = functools.partial(gym.wrappers.RescaleAction, min_action=np.float32(10), max_action=np.float32(20))
    settings = {"total_steps": 64, "evaluation": NO_EVALUATION, "wrappers": [ScaledReward, rescale]}
    experience = fulmen.Experience("Pendulum-v1", fulmen.GAEBuffer(rollout_length=8), **settings)
    checkpoints = fulmen.Checkpoints("run/checkpoints")
    fit(fulmen.A2C(experience.spaces, compile=False), experience, checkpoints, enable_checkpointing=True)
    run_cli("export", "run").assert_usage_error(": RescaleAction.", "--wrapped")
    assert not Path("policy.onnx").exists()
    assert "wrapped in RescaleAction." in run_cli("export", "run", "--wrapped").assert_success().stdout


def test_the_wrappers_of_a_format_1_run_are_read_from_its_config():
    path = Path(shutil.copytree(RELEASED_RUN, "run"), "checkpoints/last.ckpt")
    checkpoint = torch.load(path)
    stock_wrappers = [{"_target_": f"gymnasium.wrappers.{name}"} for name in ("ClipReward", "NormalizeObservation")]
    checkpoint["fulmen"]["config"]["env"]["wrappers"] = [*stock_wrappers, "mine.Blur"]
    torch.save(checkpoint, path)
    run_cli("export", "run").assert_usage_error(": NormalizeObservation, Blur.", "statistics were not saved")


def test_an_unwritable_output_names_the_cause():
    Path("file").touch()
    Path("directory.onnx").mkdir()
    run_cli("export", RELEASED_RUN, "--out", "file/policy.onnx").assert_usage_error("file is not a directory")
    run_cli("export", RELEASED_RUN, "--out", "directory.onnx").assert_usage_error("it is a directory")
    run_cli("eval", RELEASED_RUN, "--video", "file/episode.mp4").assert_usage_error("file is not a directory")


EXPORT_WITH_IMPORT_CHECK = """
import os, sys

def check_import(event, arguments):
    if event == "import" and arguments[0].startswith("onnxruntime") and os.environ.get("ORT_DISABLE_TELEMETRY") != "1":
        os._exit(9)

sys.addaudithook(check_import)
from fulmen.cli.main import main
main()
"""


def test_the_command_disables_telemetry_before_importing_onnxruntime_and_prints_only_its_own_lines():
    variables = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    run_directory = RELEASED_RUN.with_name("a2c-lstm")
    result = run_subprocess(
        sys.executable, "-c", EXPORT_WITH_IMPORT_CHECK, "export", run_directory, env=variables
    ).assert_success()
    assert result.stderr == ""
    expected_words = ["Wrote", "input", "input", "output", "output", "state", "An"]
    assert [line.split()[0] for line in result.stdout.splitlines()] == expected_words
