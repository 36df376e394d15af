"""A change to an algorithm has the effect that it states, or is refused."""

import copy
import functools
import logging

import gymnasium as gym
import pytest
import torch
from harness import NO_EVALUATION, IterationCallback, are_state_dicts_equal, fit, flatten_weights
from pytorch_lightning import Callback
from torch import nn
from toy_envs import Counter, Drift

import fulmen

SMALL = fulmen.Model(hidden_sizes=(8,))


def make_experience(env=Counter, buffer=None, total_steps=32, **settings):
    buffer = fulmen.ReplayBuffer(64) if buffer is None else buffer
    return fulmen.Experience(env, buffer, total_steps=total_steps, evaluation=NO_EVALUATION, **settings)


def make_encoder(observation_space):
    return nn.Sequential(nn.Linear(observation_space.shape[0], 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.5))


def make_frozen_encoder(observation_space):
    return make_encoder(observation_space).requires_grad_(False).eval()


def make_encoder_in_eval_mode(observation_space):
    return make_encoder(observation_space).eval()


class RewardPredictingSAC(fulmen.SAC):
    def __init__(self, spaces, model=None, **settings):
        super().__init__(spaces, model, **settings)
        self.head = nn.Linear(1, 1)

    def critic_loss(self, batch):
        per_sample, metrics = super().critic_loss(batch)
        return fulmen.Loss(per_sample + (self.head(batch.action)[:, 0] - batch.reward) ** 2, metrics)


def test_a_module_that_no_optimizer_trains_is_refused_with_a_fix_that_works():
    experience = make_experience(lambda: Counter(continuous=True))
    sac = RewardPredictingSAC(experience.spaces, SMALL, batch_size=4)
    with pytest.raises(fulmen.UsageError, match=r"head\.weight.*self\.critic_optimizer.*add_modules\(self\.head\)"):
        fit(sac, experience)
    before = sac.head.weight.item()
    sac.critic_optimizer.add_modules(sac.head)
    fit(sac, experience)
    assert sac.head.weight.item() != before


@pytest.mark.parametrize(("reshape", "shape"), [(torch.mean, r"\[\]"), (lambda loss: loss[:, None], r"\[4, 1\]")])
def test_a_loss_that_is_not_one_value_per_sample_is_refused(reshape, shape):
    class ReshapingDQN(fulmen.DQN):
        def loss(self, batch):
            per_sample, metrics = super().loss(batch)
            return fulmen.Loss(reshape(per_sample), metrics)

    experience = make_experience()
    with pytest.raises(fulmen.UsageError, match=rf"shape {shape}, and \[4\] is expected"):
        fit(ReshapingDQN(experience.spaces, SMALL, batch_size=4), experience)


def test_a_partial_trains_like_the_method_that_it_wraps():
    class PartialDQN(fulmen.DQN):
        def update_networks(self, batch):
            return self.minimize(self.optimizer, functools.partial(self.loss), batch)

    weights = []
    for algorithm_class in (fulmen.DQN, PartialDQN):
        experience = make_experience()
        fit(algorithm := algorithm_class(experience.spaces, SMALL), experience)
        weights.append(algorithm.state_dict())
    assert are_state_dicts_equal(*weights)


def test_a_loss_without_td_errors_is_refused_under_prioritized_replay_only():
    class SilentDQN(fulmen.DQN):
        def loss(self, batch):
            return fulmen.Loss(super().loss(batch).per_sample, {})

    experience = make_experience()
    fit(SilentDQN(experience.spaces, SMALL), experience)
    with pytest.raises(fulmen.UsageError, match="train/td_error"):
        fit(SilentDQN(experience.spaces, SMALL), make_experience(buffer=fulmen.PrioritizedBuffer(64)))


def test_dropout_in_a_stock_network_is_active_in_off_policy_updates():
    weights = []
    for probability in (0.0, 0.9):
        experience = make_experience()
        dqn = fulmen.DQN(experience.spaces, SMALL)
        layers = dqn.policy.network.layers.layers
        layers[0].add_module("dropout", dropout := nn.Dropout(probability))
        layers[0].register_forward_hook(lambda _, __, output, dropout=dropout: dropout(output))
        dqn.target = type(dqn.target)(dqn.policy.network)
        fit(dqn, experience)
        weights.append(dqn.state_dict())
        assert not dropout.training
    assert not are_state_dicts_equal(*weights)


def test_the_first_ppo_ratio_is_one_with_batch_norm_and_dropout(caplog):
    logging.getLogger("fulmen").propagate = True
    divergences, experience = [], make_experience(Drift, fulmen.GAEBuffer(8), 64, num_envs=2, log_every_steps=16)
    ppo = fulmen.PPO(experience.spaces, fulmen.Model(encoder=make_encoder), epochs=1, lr=0.01)
    fit(ppo, experience, IterationCallback(lambda *_: divergences.append(ppo.reporter.latest["train/approx_kl"])))
    assert len(divergences) == 4 and max(divergences) < 1e-9
    assert ppo.policy.encoder.module[1].num_batches_tracked == 4
    assert "Dropout has no effect in PPO" in caplog.text


@pytest.mark.parametrize(
    ("encoder", "should_move"), [(make_encoder, True), (make_frozen_encoder, False), (make_encoder_in_eval_mode, False)]
)
@pytest.mark.parametrize("algorithm_class", [fulmen.DQN, fulmen.A2C])
def test_batch_norm_statistics_move_unless_the_encoder_is_frozen(algorithm_class, encoder, should_move):
    experience = make_experience(buffer=fulmen.GAEBuffer(4) if algorithm_class is fulmen.A2C else None)
    fit(algorithm := algorithm_class(experience.spaces, fulmen.Model(encoder=encoder)), experience)
    batch_norm = next(module for module in algorithm.policy.modules() if isinstance(module, nn.BatchNorm1d))
    assert batch_norm.running_mean.any() == should_move


class HalveLearningRate(Callback):
    def on_train_start(self, trainer, algorithm):
        self.scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizers[0], step_size=1, gamma=0.5)

    def on_train_batch_end(self, *_):
        self.scheduler.step()


def test_a_stock_scheduler_sets_the_learning_rate_unless_there_is_a_schedule():
    experience = make_experience(buffer=fulmen.GAEBuffer(1), log_every_steps=8)
    fit(a2c := fulmen.A2C(experience.spaces, SMALL, lr=0.08), experience, HalveLearningRate())
    assert a2c.reporter.latest["train/lr"] == pytest.approx(0.01)
    with pytest.raises(fulmen.UsageError, match=r"algo\.lr_schedule=constant"):
        fit(fulmen.A2C(experience.spaces, SMALL, lr_schedule="linear"), experience, HalveLearningRate())


def test_skipped_rows_are_in_no_loss_and_no_metric():
    class CorruptingPPO(fulmen.PPO):
        def loss(self, batch):
            is_skipped = batch.weight == 0
            per_sample, metrics = super().loss(batch._replace(log_prob=batch.log_prob - 3.0 * is_skipped))
            return fulmen.Loss(0 * per_sample + torch.where(is_skipped, 100.0, 2.0), metrics)

    envs = gym.vector.SyncVectorEnv([functools.partial(Counter, 3)] * 2)
    experience = make_experience(envs, fulmen.GAEBuffer(16), total_steps=1)
    fit(ppo := CorruptingPPO(experience.spaces, SMALL, lr=0, batch_size=16), experience)
    assert ppo.reporter.latest["train/approx_kl"] < 1e-9
    assert ppo.reporter.latest["loss/total"] == pytest.approx(2)


def run_once(function):
    """Return a callback that calls `function(algorithm)` after the first iteration."""
    pending = [function]
    return IterationCallback(lambda algorithm, _: pending and pending.pop()(algorithm))


def make_a2c_run(algorithm_class=fulmen.A2C, **settings):
    experience = make_experience(Drift, fulmen.GAEBuffer(4), num_envs=2)
    return algorithm_class(experience.spaces, SMALL, **settings), experience


class ReluActorCritic(fulmen.ActorCritic):
    def __init__(self, spaces, model=None):
        super().__init__(spaces, model)
        self.actor.activation = "relu"


def test_a_checkpoint_does_not_load_into_other_layers_than_it_was_trained_with():
    a2c, experience = make_a2c_run(lr=0.1)
    a2c.policy.actor.activation = "relu"
    fit(a2c, experience).save_checkpoint("relu.ckpt")
    for load in (fulmen.load_policy, fulmen.A2C.load_from_checkpoint):
        with pytest.raises(fulmen.UsageError, match=r"policy\.actor was changed to MLP\(activation=relu\)"):
            load("relu.ckpt")
    policy = fulmen.load_policy("relu.ckpt", policy_class=ReluActorCritic)
    assert policy.act([1, 2])[0] == a2c.policy.act([1, 2])[0]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda a2c: a2c.policy.actor.requires_grad_(True), "policy.actor"),
        (lambda a2c: setattr(a2c.policy, "critic", copy.deepcopy(a2c.policy.critic)), "policy.critic"),
        (lambda a2c: setattr(a2c, "head", nn.Linear(1, 1)), "head"),
    ],
)
def test_a_parameter_that_appears_during_fit_is_refused_and_the_next_fit_trains_it(change, name):
    a2c, experience = make_a2c_run(optimizer=functools.partial(torch.optim.SGD, weight_decay=0.1), lr=0.1)
    a2c.policy.actor.requires_grad_(False)
    with pytest.raises(fulmen.UsageError, match=rf"trains {name}\..*between two calls"):
        fit(a2c, experience, run_once(change))
    before = flatten_weights(a2c.get_submodule(name))
    fit(a2c, experience)
    assert not torch.equal(before, flatten_weights(a2c.get_submodule(name)))


def test_layers_that_are_frozen_at_the_start_of_training_can_be_unfrozen():
    class FreezeActor(Callback):
        def on_train_start(self, trainer, algorithm):
            algorithm.policy.actor.requires_grad_(False)

    def unfreeze_actor(algorithm):
        assert torch.equal(before, flatten_weights(algorithm.policy.actor))
        algorithm.policy.actor.requires_grad_(True)

    a2c, experience = make_a2c_run()
    before = flatten_weights(a2c.policy.actor)
    fit(a2c, experience, FreezeActor(), run_once(unfreeze_actor))
    assert not torch.equal(before, flatten_weights(a2c.policy.actor))


def test_a_critic_lr_that_is_set_during_fit_applies_or_is_refused():
    def stop_critic(algorithm):
        algorithm.critic_lr = 0.0
        weights.append(flatten_weights(nn.ModuleList(algorithm.get_critic_modules())))

    weights, experience = [], make_experience(lambda: Counter(continuous=True), log_every_steps=16)
    fit(sac := fulmen.SAC(experience.spaces, SMALL, batch_size=4, warmup_steps=4), experience, run_once(stop_critic))
    assert sac.clock.updates > 16 and torch.equal(weights[0], flatten_weights(sac.critics))
    with pytest.raises(fulmen.UsageError, match="critic_lr was None"):
        fit(*make_a2c_run(), run_once(stop_critic))


@pytest.mark.parametrize("method", ["update_parameters", "backward", "mark_warm_start"])
def test_a_pretrained_policy_keeps_its_input_scaling(method):
    experience = make_experience(lambda: Drift(offset=3))
    td3 = fulmen.TD3(experience.spaces, SMALL, lr=0, batch_size=4)
    obs, zeros = {"obs": torch.tensor([[2.0, 3], [4, 5]])}, torch.zeros(2)
    if method == "update_parameters":
        td3.update_parameters(fulmen.ReplayBatch(obs, torch.zeros(2, experience.spaces.action_size), zeros, obs, zeros))
    elif method == "backward":
        td3.policy.actor(td3.policy.normalize(obs)).sum().backward()
    else:
        td3.mark_warm_start()
    expected, _ = td3.policy.act_batch(obs["obs"])
    fit(td3, experience)
    assert expected[0] != expected[1] and torch.equal(td3.policy.act_batch(obs["obs"])[0], expected)


class TwoOptimizerA2C(fulmen.A2C):
    def __init__(self, spaces, model=None, **settings):
        super().__init__(spaces, model, **settings)
        self.estimate = nn.Parameter(torch.zeros(()))
        self.estimate_optimizer = torch.optim.Adam([self.estimate], lr=0.1)

    def update_from_rollout(self, rollout):
        self.estimate_optimizer.zero_grad()
        (self.estimate - 5).square().backward()
        self.estimate_optimizer.step()


def test_a_plain_torch_optimizer_resumes_with_its_state():
    fit(*(uninterrupted_run := make_a2c_run(TwoOptimizerA2C)))
    stop = run_once(lambda algorithm: setattr(algorithm.trainer, "should_stop", True))
    fit(*make_a2c_run(TwoOptimizerA2C), stop).save_checkpoint("stopped.ckpt")
    fit(*(resumed_run := make_a2c_run(TwoOptimizerA2C)), ckpt_path="stopped.ckpt")
    assert resumed_run[0].estimate == uninterrupted_run[0].estimate


def test_a_single_parameter_joins_an_optimizer_and_a_number_is_a_metric():
    class OffsetSAC(fulmen.SAC):
        def actor_loss(self, batch):
            per_sample, metrics = super().actor_loss(batch)
            return fulmen.Loss(per_sample + self.offset, metrics | {"train/tau": self.tau})

    experience = make_experience(lambda: Counter(continuous=True))
    sac = OffsetSAC(experience.spaces, SMALL, batch_size=4, tau=0.25)
    sac.offset = nn.Parameter(torch.zeros(()))
    sac.actor_optimizer.add_modules(sac.offset)
    fit(sac, experience)
    assert sac.offset < 0 and sac.reporter.latest["train/tau"] == 0.25


def test_extras_with_swapped_axes_are_refused():
    class TransposingA2C(fulmen.A2C):
        def compute_extras(self, rollout):
            return {"reward": rollout.steps.reward.T}

    with pytest.raises(fulmen.UsageError, match=r"'reward' with the shape \[2, 4\].*\[4, 2\]"):
        fit(*make_a2c_run(TransposingA2C))


def test_lightning_ways_to_replace_the_optimizer_are_refused_and_its_gradient_hooks_are_reported(caplog):
    class ConfiguringA2C(fulmen.A2C):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    class GradientMonitor(Callback):
        def on_after_backward(self, *_):
            pass

    with pytest.raises(fulmen.UsageError, match="configure_optimizers must return"):
        fit(*make_a2c_run(ConfiguringA2C))
    logging.getLogger("fulmen").propagate = True
    a2c, experience = make_a2c_run()
    a2c.optimizer = torch.optim.SGD(a2c.parameters())
    with pytest.raises(fulmen.UsageError, match="minimize got a SGD"):
        fit(a2c, experience, GradientMonitor())
    assert "GradientMonitor.on_after_backward is never called" in caplog.text
