import pytest
import torch
from gymnasium import spaces
from harness import NO_EVALUATION, fit, train
from toy_envs import Constant

import fulmen
from fulmen.batches import SequenceBatch
from fulmen.functional.n_step import compute_n_step_returns
from fulmen.functional.targets import invert_value_rescaling, rescale_value


def test_rescaling_and_its_inverse():
    assert rescale_value(torch.tensor([-8.0, 0, 3])).tolist() == pytest.approx([-2.008, 0, 1.003])
    values = torch.tensor([-1e4, -0.5, 0, 0.01, 7, 1e6])
    torch.testing.assert_close(invert_value_rescaling(rescale_value(values)), values, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("terminates", "discounts"), [(False, [1 / 8, 1 / 4, 1 / 2]), (True, [0, 0, 0])])
def test_n_step_sums_stop_at_the_episodes_end(terminates, discounts):
    reward, valid = torch.tensor([[1.0], [2], [4], [1000], [1000]]), torch.arange(5)[:, None] < 3
    sums, discount, later = compute_n_step_returns(reward, (torch.arange(5)[:, None] == 2) & terminates, valid, 3, 0.5)
    assert (sums.ravel().tolist(), discount.ravel().tolist(), later.ravel().tolist()) == ([3, 4, 4], discounts, [3] * 3)


def test_burn_in_moves_the_stored_state_and_the_priority_mixes_maximum_and_mean():
    agent_spaces = fulmen.Spaces(spaces.Box(0, 1, (1,)), spaces.Discrete(2))
    r2d2 = fulmen.R2D2(agent_spaces, gamma=0.0, rescale_values=False, priority_mix=0.75)
    obs, state = torch.randn(5, 1, 1), torch.randn(1, r2d2.policy.state_size)
    valid, reward = torch.tensor([[False], [True], [True], [True]]), torch.tensor([[0.0], [0], [3], [7]])
    batch = SequenceBatch(
        {"obs": obs}, torch.zeros(4, 1, 1), reward, valid & False, valid, state, torch.ones(1), burn_in=2, n_step=1
    )
    values = r2d2.policy.network({"obs": obs[1:4, 0]}, state)[0][1:, 0, 0]
    errors = (values - reward[2:, 0]).abs()
    per_sequence, metrics = r2d2.loss(batch)
    torch.testing.assert_close(per_sequence[0], 0.5 * errors.square().mean())
    torch.testing.assert_close(metrics["train/td_error"][0], 0.75 * errors.max() + 0.25 * errors.mean())
    obs.requires_grad_()
    assert not torch.autograd.grad(r2d2.loss(batch).per_sample, obs)[0][:2].any()


def test_the_value_under_a_time_limit_is_that_of_an_endless_episode():
    buffer = fulmen.TrajectoryBuffer(1000, block_length=3, sequence_length=2, burn_in=1, n_step=2)
    experience = fulmen.Experience(Constant, buffer, total_steps=400, evaluation=NO_EVALUATION)
    settings = {"warmup_steps": 20, "train_every_steps": 1, "target_every_steps": 10, "lr_schedule": "linear"}
    model = fulmen.Model(hidden_sizes=(), memory="gru", memory_size=8)
    fit(r2d2 := fulmen.R2D2(experience.spaces, model, gamma=0.5, lr=0.03, batch_size=32, **settings), experience)
    assert r2d2.reporter.latest["train/q_value"] == pytest.approx(2, abs=0.1)


def test_r2d2_solves_a_memory_task_that_dqn_cannot():
    task = ("env=toy_envs:Cue-v0", "total_steps=6000", "eval.episodes=100", "eval.every_steps=0", "algo.lr=3e-3")
    assert train("algo=r2d2", *task, "buffer.sequence_length=4").summary["eval_return_mean"] == 1
    assert train("algo=dqn", *task, run_directory="dqn").summary["eval_return_mean"] < 0.4


def test_a_model_that_does_not_mention_memory_gets_one():
    agent_spaces = fulmen.Experience("CartPole-v1", fulmen.TrajectoryBuffer(100)).spaces
    assert fulmen.R2D2(agent_spaces, fulmen.Model(normalize_obs=True)).policy.state_size == 128
    assert fulmen.R2D2(agent_spaces, fulmen.Model(memory="none")).policy.state_size == 0
