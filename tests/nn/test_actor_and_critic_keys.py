"""`model.actor_keys` and `model.critic_keys`."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from harness import NO_EVALUATION, ROLLOUT_SMOKE_TEST, fit, get_smoke_test_overrides, run_cli, train
from robot_envs import VECTOR, HiddenGoal
from torch import nn

import fulmen
from fulmen.analysis.export import export_onnx

KEYS = {"actor_keys": "policy", "critic_keys": "critic"}
KEY_OVERRIDES = ("model.actor_keys=policy", "model.critic_keys=critic")
ENV = "env=robot_envs:HiddenGoal-v0"


class ConcatenatingEncoder(nn.Module):
    def __init__(self, observation_space):
        super().__init__()
        self.names = list(observation_space)
        self.layer = nn.Linear(len(self.names), 3)

    def forward(self, obs):
        assert list(obs) == self.names
        return self.layer(torch.cat(list(obs.values()), dim=1))


def make_probe_observations():
    return {"policy": torch.zeros(2, 1), "critic": torch.tensor([[-1.0], [1.0]])}


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_ppo_values_use_the_critic_key_and_actions_do_not(memory):
    experience = fulmen.Experience(
        HiddenGoal, fulmen.GAEBuffer(rollout_length=16), num_envs=4, total_steps=512, evaluation=NO_EVALUATION
    )
    model = fulmen.Model(hidden_sizes=(16,), memory=memory, memory_size=8, **KEYS)
    ppo = fulmen.PPO(experience.spaces, model, lr=0.01, normalize_rewards=False, compile=False)
    fit(ppo, experience)
    policy, obs = ppo.policy.requires_grad_(False), make_probe_observations()
    values = policy.predict_values(obs, torch.zeros(2, policy.state_size))
    assert values.tolist() == pytest.approx([-1, 1], abs=0.25)
    actions, _ = policy.act_batch(obs)
    assert actions[0] == actions[1]
    assert policy.act({"policy": [0.0]})[0] == pytest.approx(actions[0].numpy(), abs=1e-6)
    assert policy.act({"policy": [0.0], "critic": [np.nan]})[0] == pytest.approx(actions[0].numpy(), abs=1e-6)

    if memory == "gru":  # an export takes seconds, and this one covers the other
        session = export_onnx(policy, Path("policy.onnx"))
        assert [value.name for value in session.get_inputs()] == ["obs.policy", "state"]
        inputs = {"obs.policy": np.zeros((1, 1), np.float32), "state": np.zeros((1, policy.state_size), np.float32)}
        assert session.run(None, inputs)[0][0] == pytest.approx(actions[0].numpy(), abs=1e-5)


@pytest.mark.parametrize("algorithm_class", [fulmen.SAC, fulmen.TD3])
def test_action_values_use_the_critic_key_and_actions_do_not(algorithm_class):
    experience = fulmen.Experience(HiddenGoal, fulmen.ReplayBuffer(200), total_steps=150, evaluation=NO_EVALUATION)
    settings = {"lr": 0.01, "warmup_steps": 50, "batch_size": 32, "normalize_rewards": False, "compile": False}
    algorithm = algorithm_class(experience.spaces, fulmen.Model(hidden_sizes=(16,), **KEYS), **settings)
    fit(algorithm, experience)
    policy, obs = algorithm.policy, make_probe_observations()
    q_values = algorithm.critics(policy.normalize(obs), torch.zeros(2, 1))
    assert q_values[0].tolist() == pytest.approx([-1, 1], abs=0.25)
    actions, _ = policy.act_batch(obs)
    assert actions[0] == actions[1]
    assert torch.equal(policy.act_batch({"policy": obs["policy"]})[0], actions)


def test_the_critic_state_advances_in_training_and_not_in_act():
    env = HiddenGoal()
    model = fulmen.Model(memory="gru", memory_size=4, **KEYS)
    policy = fulmen.ActorCritic(fulmen.Spaces(env.observation_space, env.action_space), model)
    obs, state = make_probe_observations(), torch.zeros(2, 8)
    _, training_state = policy.select_action(obs, state, deterministic=True)
    _, acting_state = policy.act_batch(obs)
    assert torch.equal(acting_state[:, :4], training_state[:, :4]) and not acting_state[:, 4:].any()

    sequence = {name: part.repeat(2, 1) for name, part in obs.items()}
    second_values = policy.evaluate(sequence, state)[1][2:]
    torch.testing.assert_close(policy.predict_values(obs, training_state), second_values)


def test_keys_select_nested_parts_images_and_keep_the_mask():
    observation_space = spaces.Dict(
        robot=spaces.Dict(joints=VECTOR, contacts=spaces.Discrete(3)),
        map=spaces.Box(0, 255, (8, 8, 1), np.uint8),
        action_mask=spaces.MultiBinary(3),
    )
    model = fulmen.Model(actor_keys="robot.joints", critic_keys=["robot", "map"])
    ppo = fulmen.PPO(fulmen.Spaces(observation_space, spaces.Discrete(3)), model, critic_lr=0.0)
    policy = ppo.policy
    assert policy.encoder.names == ("robot.joints",)
    assert set(policy.critic_encoder.names) == {"robot.joints", "robot.contacts", "map"}
    assert policy.critic_encoder in ppo.get_critic_modules()

    policy.critic_encoder.register_forward_pre_hook(lambda *_: pytest.fail("Acting ran the critic's encoder."))
    for action in range(3):
        obs = {"robot": {"joints": [0.5]}, "action_mask": np.arange(3) == action}
        assert policy.act(obs, deterministic=False)[0] == action
    all_parts = {name: torch.from_numpy(rows) for name, rows in policy.spaces.allocate_arrays(1).items()}
    policy.select_action(all_parts, torch.zeros(1, 0), deterministic=True)


def test_each_side_gets_its_own_user_encoder_unless_both_read_the_same_parts():
    env = HiddenGoal(["policy", "critic", "other"])
    make_model = functools.partial(fulmen.Model, encoder=ConcatenatingEncoder, actor_keys="policy")
    env_spaces = fulmen.Spaces(env.observation_space, env.action_space)
    policy = fulmen.ActorCritic(env_spaces, make_model(critic_keys=["critic", "other"]))
    assert (policy.encoder.module.names, policy.critic_encoder.module.names) == (["policy"], ["critic", "other"])
    assert fulmen.ActorCritic(env_spaces, make_model(critic_keys="policy")).critic_encoder is None


@pytest.mark.parametrize(("algo", "algorithm_class"), [("a2c", fulmen.A2C), ("sac", fulmen.SAC)])
def test_a_saved_run_keeps_its_keys(algo, algorithm_class):
    arguments = (*get_smoke_test_overrides(algo), "compile=false")
    result = run_cli("train", "run_dir=run", *arguments, ENV, *KEY_OVERRIDES).assert_success()
    assert "policy: flattened (standardised); the critic reads critic" in result.stdout and result.stderr == ""
    train("resume=run", "total_steps=640" if algo == "a2c" else "total_steps=220")
    train(*arguments, "init_from=run", run_directory="continued")
    for policy in (fulmen.load_policy("continued"), algorithm_class.load_from_checkpoint("run").policy):
        assert (policy.model.actor_keys, policy.model.critic_keys) == (("policy",), ("critic",))
        assert policy.act({"policy": [0.0]})[0].shape == (1,)
    swapped_model = fulmen.Model(actor_keys="critic", critic_keys="policy")
    with pytest.raises(fulmen.UsageError, match=r"trained with model\.actor_keys=\[policy\]"):
        algorithm_class.load_from_checkpoint("run", model=swapped_model)


def test_evaluation_needs_only_the_actor_keys_and_a_warm_start_needs_the_same_keys():
    train(*ROLLOUT_SMOKE_TEST, ENV, *KEY_OVERRIDES, "model.memory=gru", "algo.epochs=1")
    policy = fulmen.load_policy("run")
    expected = fulmen.evaluate_policy(policy, HiddenGoal, 4).returns
    assert fulmen.evaluate_policy(policy, HiddenGoal(["policy"]), 4).returns == pytest.approx(expected)
    run_cli("eval", "run", "--episodes", "2", "--env-kwargs", "names=[policy]").assert_success()
    with pytest.raises(fulmen.UsageError, match="'policy', which the observation lacks"):
        fulmen.evaluate_policy(policy, HiddenGoal(["critic"]))
    result = run_cli("train", "init_from=run", "model.actor_keys=critic", "model.critic_keys=policy")
    result.assert_usage_error("trained with model.actor_keys=[policy]")


@pytest.mark.parametrize(
    ("overrides", "phrases"),
    [
        ((ENV, "model.actor_keys=polcy"), ("model.actor_keys names 'polcy'", "Did you mean policy?")),
        ((ENV, "algo=td3", "model.critic_keys=critc"), ("model.critic_keys names 'critc'", "Did you mean critic?")),
        ((ENV, "env.obs_keys=policy", "model.critic_keys=critic"), ("env.obs_keys leaves out",)),
        (("algo=dqn", "model.actor_keys=obs"), ("separate actor and critic", "env.obs_keys")),
    ],
)
def test_invalid_keys_are_refused(overrides, phrases):
    run_cli("train", *overrides).assert_usage_error(*phrases)


def test_a_run_whose_actor_reads_the_critic_group_says_so():
    result = run_cli("train", *ROLLOUT_SMOKE_TEST, ENV, "algo.epochs=1").assert_success()
    assert (result.stdout + result.stderr).count("pass model.actor_keys=policy model.critic_keys=critic") == 1


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["policy", "critic", "teacher"], (("policy",), ("critic",))),
        (["actor", "critic"], (("actor",), ("critic",))),
        (["state", "privileged_state"], (("state",), ("privileged_state",))),
        (["state", "goal"], ((), ())),
    ],
)
def test_auto_selects_the_groups_of_known_simulators(names, expected):
    env = HiddenGoal(names)
    model = fulmen.Model(actor_keys="auto", critic_keys="auto")
    policy = fulmen.ActorCritic(fulmen.Spaces(env.observation_space, env.action_space), model)
    assert (policy.model.actor_keys, policy.model.critic_keys) == expected
