import concurrent.futures
import copy
import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from harness import fit

import fulmen
from fulmen.errors import NonFiniteError

VECTOR = spaces.Box(-1, 1, (3,))
MIXED_SPACES = fulmen.Spaces(VECTOR, spaces.Dict(a=spaces.MultiDiscrete([2, 3]), b=spaces.Box(-2, 2, (2,))))
BOX_SPACES = fulmen.Spaces(VECTOR, spaces.Box(-2, 2, (2,)))
OBS = np.array([0.5, -0.25, 1], np.float32)
CALL_COUNT = 5  # `act` records a tape in its third call, and replays it from the fourth


@pytest.mark.parametrize("memory", ["none", "lstm", "gru"])
def test_replayed_act_is_bit_identical_to_the_forward_pass_with_current_weights(memory):
    policy = fulmen.PPO(MIXED_SPACES, fulmen.Model(memory=memory, normalize_obs=True)).policy
    state, expected_state = None, torch.zeros(1, policy.state_size)
    for seed, obs in enumerate(torch.randn(CALL_COUNT, 1, 3)):
        policy.actor.layers[-1].weight.data.normal_()
        torch.manual_seed(seed)
        action, state = policy.act(obs[0].numpy(), state, deterministic=False)
        torch.manual_seed(seed)
        _, expected, expected_state = policy({"obs": obs}, expected_state, False)
        assert {key: part.tolist() for key, part in action.items()} == {
            key: part[0].tolist() for key, part in expected.items()
        }


def double_weights(policy, assign):
    policy.load_state_dict({name: 2 * tensor for name, tensor in policy.state_dict().items()}, assign=assign)


def replace_weight_data(policy):
    weight = policy.actor.layers.layers[0].weight
    weight.data = -weight.data


POLICY_CHANGES = {
    "number": lambda policy: setattr(policy, "exploration_noise", 0.0),
    "string": lambda policy: setattr(policy.actor.layers, "activation", "tanh"),
    "layer": lambda policy: policy.actor.layers.layers.__setitem__(1, torch.nn.Linear(8, 2)),
    "removed module": lambda policy: setattr(policy.actor.layers, "norms", None),
    "buffer": lambda policy: setattr(policy, "epsilon", torch.ones(())),
    "buffer value": lambda policy: policy.epsilon.fill_(1),
    "weights in place": functools.partial(double_weights, assign=False),
    "weights assigned": functools.partial(double_weights, assign=True),
    "weight data": replace_weight_data,
    "hook": lambda policy: policy.actor.register_forward_hook(lambda module, inputs, output: -output),
    "pre-hook": lambda policy: policy.actor.register_forward_pre_hook(lambda *_: {"obs": torch.zeros(1, 3)}),
    "method": lambda policy: setattr(policy, "mix_random_actions", torch.neg),
}


@pytest.mark.parametrize("change_policy", POLICY_CHANGES.values(), ids=POLICY_CHANGES)
def test_act_follows_a_change_made_after_earlier_calls(change_policy):
    def sample_action(policy):
        torch.manual_seed(0)
        return policy.act(OBS, deterministic=False)[0].tolist()

    policy = fulmen.TD3(BOX_SPACES, fulmen.Model(hidden_sizes=(8,), layer_norm=True)).policy.eval()
    *_, previous_action = (sample_action(policy) for _ in range(CALL_COUNT))
    change_policy(policy)
    expected = sample_action(copy.deepcopy(policy))
    assert expected != previous_action
    assert [sample_action(policy) for _ in range(CALL_COUNT)] == [expected] * CALL_COUNT


def test_act_uses_evaluation_mode_and_restores_each_modules_mode():
    policy = fulmen.PPO(BOX_SPACES, fulmen.Model(encoder=torch.nn.Dropout)).policy.train()
    policy.critic.eval()
    modes = [module.training for module in policy.modules()]
    expected, _ = copy.deepcopy(policy).eval().act(OBS)
    assert all(np.array_equal(policy.act(OBS)[0], expected) for _ in range(CALL_COUNT))
    assert [module.training for module in policy.modules()] == modes


def test_concurrent_calls_get_the_actions_for_their_own_observations():
    policy, observations = fulmen.PPO(BOX_SPACES).policy.eval(), torch.randn(200, 3).numpy()
    expected = [policy.act(obs) for obs in observations]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(policy.act, observations)), expected)


def test_mask_applies_to_a_policy_that_was_trained_without_one():
    policy = fulmen.PPO(MIXED_SPACES).policy
    for _ in range(CALL_COUNT):
        policy.act(OBS)
    actions = [policy.act(OBS, action_mask=mask)[0]["a"].tolist() for mask in ([0, 1, 0, 0, 1], [1, 0, 0, 1, 0])]
    assert actions == [[1, 2], [0, 1]]


def test_hook_runs_in_every_call():
    policy, hook_calls = fulmen.PPO(MIXED_SPACES).policy, []
    policy.actor.register_forward_hook(lambda *_: hook_calls.append(1))
    for _ in range(CALL_COUNT):
        policy.act(OBS)
    assert len(hook_calls) == CALL_COUNT


def test_non_finite_observation_is_refused():
    with pytest.raises(NonFiniteError):
        fulmen.PPO(MIXED_SPACES).policy.act([np.nan, 0, 0])


@pytest.mark.parametrize(("args", "kwargs"), [((1,), {}), ((), {"act": torch.nn.ReLU})])
def test_encoder_that_a_checkpoint_cannot_record_is_refused_before_training(args, kwargs):
    encoder = functools.partial(torch.nn.Identity, *args, **kwargs)
    experience = fulmen.Experience("CartPole-v1", fulmen.GAEBuffer(8), total_steps=64)
    with pytest.raises(fulmen.UsageError):
        fit(fulmen.A2C(experience.spaces, fulmen.Model(encoder=encoder)), experience)
    assert not experience.has_started


def test_act_takes_tensors_that_require_grad():
    observation_space = spaces.Dict(a=VECTOR, b=spaces.Tuple([spaces.Box(-1, 1, (1,))]))
    policy = fulmen.PPO(fulmen.Spaces(observation_space, spaces.Box(-1, 1)), fulmen.Model(memory="gru")).policy
    a, b, state = (torch.rand(size, requires_grad=True) for size in (3, 1, policy.state_size))
    expected = policy.act({"a": a.tolist(), "b": (b.tolist(),)}, state.detach().numpy())
    np.testing.assert_equal(policy.act({"a": a, "b": (b,)}, state), expected)


def test_act_names_a_missing_frame_stack():
    low = -np.arange(40, dtype=np.float32).reshape(4, 10)
    stacked_spaces = fulmen.Spaces(spaces.Box(low, 1), spaces.Discrete(2), frame_stack=4)
    with pytest.raises(fulmen.UsageError, match=r"FrameStackObservation\(env, 4\)") as error:
        fulmen.PPO(stacked_spaces).policy.act(np.zeros(10))
    assert len(str(error.value)) < 200
