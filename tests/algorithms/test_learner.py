"""An algorithm on its own, with no env and no Trainer."""

import copy
import inspect
import itertools
import pydoc

import pytest
import torch
from gymnasium import spaces
from harness import NO_EVALUATION, are_state_dicts_equal, fit, flatten_weights
from toy_envs import Counter

import fulmen

DISCRETE = fulmen.Spaces(spaces.Box(-5, 5, (1,)), spaces.Discrete(2))
CONTINUOUS = fulmen.Spaces(spaces.Box(-5, 5, (1,)), spaces.Box(-1, 1, (1,)))
SMALL = fulmen.Model(hidden_sizes=(8,))
OBS = {"obs": torch.linspace(-1, 1, 4)[:, None]}
ZEROS, ONES = torch.zeros(4), torch.ones(4)
REPLAY_BATCH = fulmen.ReplayBatch(OBS, ZEROS[:, None], ONES, OBS, discount=ZEROS)
ROLLOUT_BATCH = fulmen.RolloutBatch(
    OBS, ZEROS[:, None], ZEROS, ZEROS, advantage=ZEROS, target=ONES, state=torch.zeros(4, 0)
)
CASES = {
    fulmen.PPO: (DISCRETE, ROLLOUT_BATCH, "loss/value"),
    fulmen.A2C: (CONTINUOUS, ROLLOUT_BATCH, "loss/value"),
    fulmen.DQN: (DISCRETE, REPLAY_BATCH, "train/td_error"),
    fulmen.Rainbow: (DISCRETE, REPLAY_BATCH, "train/td_error"),
    fulmen.SAC: (CONTINUOUS, REPLAY_BATCH, "train/td_error"),
    fulmen.TD3: (CONTINUOUS, REPLAY_BATCH, "train/td_error"),
}


@pytest.mark.parametrize("algorithm_class", CASES)
def test_updates_on_one_batch_reduce_its_error(algorithm_class):
    agent_spaces, batch, metric = CASES[algorithm_class]
    algorithm = algorithm_class(agent_spaces, SMALL, lr=0.02)
    results = [algorithm.update_parameters(batch) for _ in range(60)]
    assert results[-1].metrics[metric] < 0.25 * results[0].metrics[metric]
    assert algorithm.clock.updates == 60
    assert (results[0].priorities is None) if batch is ROLLOUT_BATCH else (results[0].priorities.shape == (4,))


def test_the_ppo_policy_loss_is_clipped_only_in_the_direction_of_the_advantage():
    ppo = fulmen.PPO(DISCRETE, SMALL, normalize_advantages=False)
    log_prob = ppo.policy.evaluate(OBS, ROLLOUT_BATCH.state)[0].assess(ROLLOUT_BATCH.action)[0].detach()
    old_log_prob = (log_prob - torch.tensor([1.5, 1.5, 0.5, 0.5]).log()).requires_grad_()
    batch = ROLLOUT_BATCH._replace(log_prob=old_log_prob, advantage=torch.tensor([2.0, -2, 2, -2]))
    policy_loss = ppo.loss(batch).metrics["loss/policy"]
    assert policy_loss.tolist() == pytest.approx([-2.4, 3, -1, 1.6])
    assert torch.autograd.grad(policy_loss.sum(), old_log_prob)[0].tolist() == pytest.approx([0, -3, 1, 0])


def test_the_dqn_target_is_copied_after_the_updates_that_its_period_stands_for():
    dqn, targets = fulmen.DQN(DISCRETE, SMALL, target_every_steps=12, train_every_steps=4), []
    for _ in range(8):
        online = flatten_weights(dqn.policy.network)
        dqn.update_parameters(REPLAY_BATCH)
        targets.append(torch.equal(flatten_weights(dqn.target), online))
    assert targets == [True, False, False] * 2 + [True, False]


def test_the_td3_actor_is_updated_every_third_time():
    td3 = fulmen.TD3(CONTINUOUS, SMALL, actor_every_updates=3)
    weights = [flatten_weights(td3.policy)]
    for _ in range(5):
        td3.update_parameters(REPLAY_BATCH)
        weights.append(flatten_weights(td3.policy))
    assert [not torch.equal(*pair) for pair in itertools.pairwise(weights)] == [True, False, False, True, False]


@pytest.mark.parametrize("algorithm_class", [fulmen.PPO, fulmen.SAC, fulmen.TD3])
def test_critic_lr_applies_to_the_critic_alone(algorithm_class):
    """Adam's first step moves each weight that has a gradient by the learning rate."""
    agent_spaces, batch, _ = CASES[algorithm_class]
    algorithm = algorithm_class(agent_spaces, SMALL, lr=0.001, critic_lr=0.1, optimizer="adam", max_grad_norm=None)
    modules = (algorithm.policy.actor, algorithm.policy.critic if batch is ROLLOUT_BATCH else algorithm.critics)
    before = [flatten_weights(module) for module in modules]
    algorithm.update_parameters(batch._replace(advantage=OBS["obs"][:, 0]) if batch is ROLLOUT_BATCH else batch)
    steps = [float((flatten_weights(module) - old).abs().max()) for module, old in zip(modules, before, strict=True)]
    assert steps == pytest.approx([0.001, 0.1], rel=0.01)


def test_a_copy_keeps_its_optimizer_state_and_learns_separately():
    dqn = fulmen.DQN(DISCRETE, SMALL)
    dqn.update_parameters(REPLAY_BATCH)
    duplicate = copy.deepcopy(dqn)
    duplicate.update_parameters(REPLAY_BATCH)
    assert not are_state_dicts_equal(dqn.state_dict(), duplicate.state_dict())
    dqn.update_parameters(REPLAY_BATCH)
    assert are_state_dicts_equal(dqn.state_dict(), duplicate.state_dict())


def test_after_fit_the_learner_updates_and_neither_side_holds_the_other():
    experience = fulmen.Experience(Counter, fulmen.ReplayBuffer(64), total_steps=16, evaluation=NO_EVALUATION)
    fit(dqn := fulmen.DQN(experience.spaces, SMALL, lr_schedule="linear"), experience)
    before = flatten_weights(dqn.policy)
    dqn.update_parameters(REPLAY_BATCH)
    assert not torch.equal(before, flatten_weights(dqn.policy))
    assert not any(value is experience for value in vars(dqn).values())
    assert not any(value is dqn for holder in (experience, experience.source) for value in vars(holder).values())


@pytest.mark.parametrize("algorithm_class", [*CASES, fulmen.IMPALA, fulmen.ApeX, fulmen.R2D2])
def test_help_shows_and_describes_every_setting(algorithm_class):
    text, parameters = pydoc.plaintext.docclass(algorithm_class), inspect.signature(algorithm_class).parameters
    assert {"lr", "gamma", "batch_size", "seed"} <= parameters.keys()
    assert f"lr={parameters['lr'].default}" in text
    assert [name for name in list(parameters)[2:] if f" {name}: " not in algorithm_class.__doc__] == []


def test_changes_between_two_updates_take_effect():
    ppo = fulmen.PPO(DISCRETE, SMALL)
    ppo.policy.critic.requires_grad_(False)
    ppo.update_parameters(ROLLOUT_BATCH)
    before = flatten_weights(ppo.policy.critic.requires_grad_(True))
    ppo.clip_range = 0.75  # the batch's probability ratios are near 0.5
    assert ppo.update_parameters(ROLLOUT_BATCH).metrics["train/clip_fraction"] == 0
    assert not torch.equal(before, flatten_weights(ppo.policy.critic))
