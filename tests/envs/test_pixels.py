import numpy as np
import pytest
import torch
from env_harness import make_config
from gymnasium import spaces
from harness import IterationCallback, fit, get_smoke_test_overrides, run_cli, train
from toy_envs import Lives

import fulmen
from fulmen.envs.make import make_envs, probe_spaces
from fulmen.nn.encoders import ImageEncoder


def test_clipping_and_life_loss_affect_learning_only():
    recorded = []
    experience = fulmen.Experience(
        Lives, fulmen.GAEBuffer(6), total_steps=6, num_envs=1, clip_rewards=True, life_loss=True
    )
    fit(
        ppo := fulmen.PPO(experience.spaces),
        experience,
        IterationCallback(lambda _, rollout: recorded.append(rollout.steps)),
    )
    assert recorded[0].reward.ravel().tolist() == [1] * 6
    assert recorded[0].terminated.ravel().tolist() == [False, True] * 3
    assert (ppo.reporter.latest["episode/return"], ppo.reporter.latest["eval/return"]) == (30, 30)


def test_an_ale_game_reports_whole_unclipped_games():
    recorded = []
    evaluation = fulmen.Evaluation(episodes=0)
    experience = fulmen.Experience("spaceinvaders", fulmen.ReplayBuffer(2000), total_steps=1200, evaluation=evaluation)
    fit(
        dqn := fulmen.DQN(experience.spaces, warmup_steps=1199),
        experience,
        IterationCallback(lambda dqn, _: recorded.append(dqn.reporter.latest.get("episode/length"))),
    )
    length, score = dqn.reporter.latest["episode/length"], dqn.reporter.latest["episode/return"]
    rows, game_count = experience.buffer.table.rows[:1200], len(set(recorded) - {None})
    assert experience.spaces.observation.shape == (4, 84, 84)
    assert set(rows["reward"]) == {0, 1} and score % 5 == 0 and score > rows["reward"].sum()
    assert length > 250 and (rows["discount"] == 0).sum() >= 3 * game_count


def test_sticky_actions_follow_the_id_and_can_be_set():
    def get_last_frames(**settings):
        config = make_config("ALE/Pong-v5", **settings)
        envs = make_envs(config, probe_spaces(config))
        envs.reset([1])
        for step in range(60):
            envs.step_buffers.action["action"][:] = 2 + step % 2
            envs.step()
        return envs.step_buffers.obs["obs"].copy()

    assert np.array_equal(get_last_frames(), get_last_frames(sticky_actions=0.25))
    assert not np.array_equal(get_last_frames(), get_last_frames(sticky_actions=0.0))


def test_ale_settings_that_would_falsify_scores_are_refused():
    run_cli("train", "env=ALE/Pong-v5", "env.kwargs.episodic_life=true").assert_usage_error("env.life_loss")


def test_a2c_trains_on_an_ale_game_with_the_nature_cnn():
    run = train("algo=a2c", "env=ALE/Pong-v5", "env.num_envs=2", "total_steps=20", "eval.episodes=0")
    shapes = [tuple(weight.shape) for name, weight in run.weights.items() if name.endswith("weight")]
    assert shapes == [(32, 4, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3), (512, 3136), (6, 512), (1, 512)]


@pytest.mark.parametrize(
    ("shape", "stack", "image"),
    [
        ((3, 64, 48), 1, (3, 64, 48)),
        ((210, 160, 3), 1, (3, 210, 160)),
        ((7, 7, 3), 1, (3, 7, 7)),
        ((5, 5, 12), 1, (12, 5, 5)),
        ((12, 5, 5), 1, (12, 5, 5)),
        ((40, 4), 1, (1, 40, 4)),
        ((4, 9, 4), 4, (4, 9, 4)),
        ((2, 36, 36, 3), 2, (6, 36, 36)),
        ((480, 640, 1), 1, (1, 480, 640)),
    ],
)
def test_any_image_shape_gets_a_cnn_of_bounded_size(shape, stack, image):
    (part,) = fulmen.Spaces(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2)).input_parts
    encoder = ImageEncoder(part, stack)
    assert part.is_image and encoder.image_shape == image
    assert encoder(torch.zeros(2, *shape, dtype=torch.uint8)).shape == (2, encoder.size)
    assert encoder.dense.in_features <= 6400


@pytest.mark.parametrize(("algo", "shape", "steps"), [("ppo", "[12,12,3]", 1536), ("dqn", "[1,12,12]", 600)])
def test_training_reaches_the_optimal_return_on_a_small_image_env(algo, shape, steps):
    env = ("env=toy_envs:Quadrant-v0", f"env.kwargs.shape={shape}")
    assert (
        train(*get_smoke_test_overrides(algo), *env, f"total_steps={steps}", "eval.episodes=40").summary[
            "eval_return_mean"
        ]
        == 1
    )
