"""Images of any dtype get a CNN, and other arrays do not."""

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from harness import NO_EVALUATION, ROLLOUT_SMOKE_TEST, Run, fit, run_cli
from units_envs import Spot

import fulmen
from fulmen.nn.encoders import describe_encoders

SHORT_RUN_OVERRIDES = (
    "buffer.rollout_length=8",
    "total_steps=192",
    "algo.epochs=5",
    "eval.episodes=20",
    "threads=1",
    "run_dir=run",
)


def describe_encoder_for_space(space, frame_stack=1, **model_settings):
    env_spaces = fulmen.Spaces(space, spaces.Discrete(2), frame_stack=frame_stack)
    return describe_encoders(fulmen.DQN(env_spaces, fulmen.Model(hidden_sizes=(), **model_settings)).policy)


@pytest.mark.parametrize(
    ("space", "frame_stack", "expected"),
    [
        (spaces.Box(0, 255, (48, 48, 3)), 1, "CNN"),
        (spaces.Box(0, 255, (48, 48, 3), np.int64), 1, "CNN"),
        (spaces.Box(-1, 1, (3, 24, 32), np.float64), 1, "CNN"),
        (spaces.Box(0, 1, (4, 20, 20)), 4, "CNN"),
        (spaces.Box(0, 1, (10, 10, 7), np.bool_), 1, "CNN"),
        (spaces.MultiBinary([10, 10, 4]), 1, "CNN"),
        (spaces.Box(0, np.inf, (32, 32)), 1, "CNN (standardised)"),
        (spaces.Box(0, 1, (16, 17)), 16, "flattened (standardised)"),  # stacked vectors
        (spaces.Box(0, 255, (16, 32), np.uint8), 16, "flattened (standardised)"),
        (spaces.Box(0, 255, (4, 128), np.uint8), 1, "flattened (standardised)"),  # RAM, stacked by a wrapper
        (spaces.Box(0, 1, (5, 5)), 1, "flattened (standardised)"),  # a table of vehicles
        (spaces.Box(-1, 1, (4, 15, 7)), 4, "flattened (standardised)"),
        (spaces.Box(-np.inf, np.inf, (64, 40)), 1, "flattened (standardised)"),  # a window of prices
        (spaces.Box(0, np.arange(1.0, 401).reshape(20, 20), dtype=float), 1, "flattened (standardised)"),
        (spaces.Box(0, 1, (30, 4), np.bool_), 1, "flattened"),
        (spaces.MultiDiscrete(np.full((8, 8), 3)), 1, "one-hot"),
    ],
)
def test_the_encoder_follows_dtype_shape_and_bounds(space, frame_stack, expected):
    assert describe_encoder_for_space(space, frame_stack) == f"obs: {expected}"


def test_detection_can_be_turned_off():
    assert "CNN" not in describe_encoder_for_space(spaces.Box(0, 255, (8, 8, 3), np.uint8), image_detection="none")


def test_a_float_image_gives_the_features_of_its_bytes():
    pixels = torch.randint(256, (2, 18, 18, 2))

    def encode_images(high, dtype, values):
        env_spaces = fulmen.Spaces(spaces.Box(0, high, (18, 18, 2), dtype), spaces.Discrete(2))
        policy = fulmen.PPO(env_spaces).policy
        return policy.encoder(policy.normalize({"obs": values}))

    expected = encode_images(255, np.uint8, pixels.byte())
    torch.testing.assert_close(encode_images(255, np.float64, pixels.double()), expected)
    torch.testing.assert_close(encode_images(1, np.float32, pixels / 255), expected)


@pytest.mark.parametrize(
    ("kwargs", "description"),
    [
        ({"dtype": "bool", "low": 0, "high": 1}, "obs: CNN\n"),
        ({"high": 1e6, "obs_offset": 3e5, "obs_scale": 0.25}, "obs: CNN (standardised)\n"),
    ],
)
def test_images_are_learned_logged_and_exported(kwargs, description):
    overrides = [f"env.kwargs.{key}={value}" for key, value in kwargs.items()]
    result = run_cli(
        "train", *ROLLOUT_SMOKE_TEST, "env=units_envs:Spot-v0", *overrides, *SHORT_RUN_OVERRIDES
    ).assert_success()
    assert description in result.stdout and Run().summary["eval_return_mean"] == 1
    run_cli("export", "run", "--out", "policy.onnx").assert_success()
    images = np.stack([Spot(**kwargs).make_observation(sign) for sign in (-1, 1)])
    assert onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": images})[0].tolist() == [0, 1]


def test_a_float_image_that_format_1_flattened_stays_flattened():
    experience = fulmen.Experience(Spot, fulmen.GAEBuffer(2), total_steps=1, evaluation=NO_EVALUATION)
    algorithm = fulmen.A2C(experience.spaces, fulmen.Model(image_detection="uint8"))
    fit(algorithm, experience).save_checkpoint("old.ckpt")
    checkpoint = torch.load("old.ckpt")
    del checkpoint["fulmen"]["policy"]["model"]["image_detection"]
    torch.save(checkpoint, "old.ckpt")

    assert "flattened" in describe_encoders(fulmen.load_policy("old.ckpt"))
    result = run_cli("train", *ROLLOUT_SMOKE_TEST, "env=units_envs:Spot-v0", "init_from=old.ckpt").assert_success()
    assert "obs: flattened" in result.stdout
    with pytest.raises(fulmen.UsageError, match='image_detection="uint8"'):
        fit(fulmen.A2C(experience.spaces), experience, ckpt_path="old.ckpt")
