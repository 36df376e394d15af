import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import batch_space, iterate

import fulmen
from fulmen.errors import NonFiniteError

VECTOR, DISCRETE, BOX = spaces.Box(-1, 1, (3,)), spaces.Discrete(4, start=1), spaces.Box(-2, 3, (2,))
NESTED = spaces.Dict(a=VECTOR, b=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)]))
LEAF_SPACES = [
    spaces.Box(0, 1, (), np.float64),
    spaces.Box(1, 7, (2, 2), np.uint16),
    spaces.Box(0, 1, (2,), np.bool_),
    spaces.Discrete(5, start=-2),
    spaces.MultiDiscrete([[2, 3], [4, 2]], np.int32),
    spaces.MultiBinary(3),
]
CALL_COUNT = 5  # a repeated batch size is recorded in the third call, and replayed from the fourth


def make_policy(observation_space=VECTOR, action_space=DISCRETE, algorithm_class=fulmen.PPO, memory="none", **options):
    """Return a policy whose weights are large enough for its actions to depend on the observation."""
    model = fulmen.Model(hidden_sizes=(16,), memory=memory, memory_size=4)
    policy = algorithm_class(fulmen.Spaces(observation_space, action_space, **options), model).policy
    for parameter in policy.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return policy.eval()


def sample_batch(space, batch_size, seed=0):
    batched_space = batch_space(space, batch_size)
    batched_space.seed(seed)
    return batched_space.sample()


def split_batch(space, batch, batch_size):
    return list(iterate(batch_space(space, batch_size), batch))


def map_leaves(function, value):
    if isinstance(value, dict):
        return {key: map_leaves(function, child) for key, child in value.items()}
    return tuple(map_leaves(function, child) for child in value) if isinstance(value, tuple) else function(value)


def assert_actions_close(space, actual, expected):
    np.testing.assert_allclose(spaces.flatten(space, actual), spaces.flatten(space, expected), atol=1e-5)


@pytest.mark.parametrize(
    ("observation_space", "action_space", "algorithm_class", "memory"),
    [
        *((space, space, fulmen.PPO, "none") for space in LEAF_SPACES),
        (NESTED, NESTED, fulmen.PPO, "lstm"),
        (spaces.Tuple([VECTOR, DISCRETE]), spaces.Tuple([BOX, DISCRETE]), fulmen.A2C, "gru"),
        (spaces.Box(0, 255, (8, 8, 3), np.uint8), DISCRETE, fulmen.DQN, "none"),
        (VECTOR, DISCRETE, fulmen.Rainbow, "none"),
        (VECTOR, DISCRETE, fulmen.R2D2, "lstm"),
        (VECTOR, BOX, fulmen.SAC, "none"),
        (VECTOR, BOX, fulmen.TD3, "none"),
    ],
)
def test_each_row_equals_act_on_that_row(observation_space, action_space, algorithm_class, memory):
    policy = make_policy(observation_space, action_space, algorithm_class, memory)
    reference, states, row_states = copy.deepcopy(policy), None, [None] * 3
    for step in range(CALL_COUNT):
        observations = sample_batch(observation_space, 3, seed=step)
        actions, states = policy.act_batch(observations, states)
        assert actions in batch_space(action_space, 3)
        rows = zip(split_batch(observation_space, observations, 3), split_batch(action_space, actions, 3), strict=True)
        for index, (obs, action) in enumerate(rows):
            expected, row_states[index] = reference.act(obs, row_states[index])
            assert_actions_close(action_space, action, expected)
        if memory == "none":
            assert states is None
        else:
            np.testing.assert_allclose(states, row_states, atol=1e-5)


@pytest.mark.parametrize("space", [*LEAF_SPACES, NESTED])
def test_tensors_give_tensors_with_the_values_of_arrays(space):
    policy, observations = make_policy(space, space, memory="gru"), sample_batch(space, 3)
    states = torch.rand(3, policy.state_size, requires_grad=True)
    expected_actions, expected_states = policy.act_batch(observations, states.detach().numpy())
    actions, next_states = policy.act_batch(map_leaves(torch.as_tensor, observations), states)
    np.testing.assert_equal(map_leaves(torch.Tensor.numpy, actions), expected_actions)
    np.testing.assert_equal(next_states.numpy(), expected_states)
    assert not next_states.is_inference()  # the caller resets rows in place


@pytest.mark.parametrize("batch_size", [0, 1, 1024, 5000])
def test_any_batch_size_gives_the_actions_of_the_forward_pass(batch_size):
    policy = make_policy(action_space=BOX)
    for observations in torch.rand(CALL_COUNT, batch_size, 3):
        _, expected, _ = policy({"obs": observations}, torch.zeros(batch_size, 0), True)
        assert torch.equal(policy.act_batch(observations)[0], expected["action"])


def test_inputs_and_earlier_results_are_never_overwritten():
    policy, states, history = make_policy(action_space=BOX, memory="lstm"), None, []
    for step in range(CALL_COUNT):
        observations = sample_batch(VECTOR, 2, seed=step)
        actions, states = policy.act_batch(observations, states)
        history.append(((observations, actions, states), copy.deepcopy((observations, actions, states))))
    assert all(data_equivalence(arrays, copies, exact=True) for arrays, copies in history)


def test_zeroed_state_row_starts_an_episode():
    policy, observations = make_policy(action_space=BOX, memory="lstm"), sample_batch(VECTOR, 2)
    first_actions, states = policy.act_batch(observations)
    states[0] = 0
    actions, _ = policy.act_batch(observations, states)
    assert (actions == first_actions).all(axis=1).tolist() == [True, False]


def test_sampled_actions_differ_between_rows_and_calls():
    policy, observations = make_policy(action_space=spaces.Box(-np.inf, np.inf)), np.zeros((4, 3))
    actions = [policy.act_batch(observations, deterministic=False)[0] for _ in range(CALL_COUNT)]
    assert len(np.unique(actions)) == 4 * CALL_COUNT


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor, list, np.ndarray.tolist])
@pytest.mark.parametrize("algorithm_class", [fulmen.PPO, fulmen.DQN])
def test_each_row_obeys_its_mask(algorithm_class, convert):
    policy = make_policy(algorithm_class=algorithm_class, mask_in_info=True)
    for step in range(2 * CALL_COUNT):
        indices = (np.arange(3) + step) % 4
        masks = convert(np.eye(4, dtype=np.int8)[indices])
        actions, _ = policy.act_batch(np.zeros((3, 3)), action_mask=masks, deterministic=step % 2)
        assert actions.tolist() == (indices + 1).tolist()


def test_masks_of_a_nested_action_space_are_read_by_part():
    action_space = spaces.Dict(a=spaces.MultiDiscrete([2, 3]), b=spaces.MultiBinary(2), c=BOX)
    masks = {"a": (np.eye(2), np.eye(3)[[2, 0]]), "b": np.array([[1, 0], [0, 1]])}
    actions, _ = make_policy(action_space=action_space).act_batch(np.zeros((2, 3)), action_mask=masks)
    assert (actions["a"].tolist(), actions["b"].tolist()) == ([[0, 2], [1, 0]], [[1, 0], [0, 1]])


@pytest.mark.parametrize("frame_stack", [1, 2])
def test_mask_in_the_observation_is_read_from_the_newest_frame(frame_stack):
    stack_shape = (2,) if frame_stack > 1 else ()
    space = spaces.Dict(x=spaces.Box(-1, 1, (*stack_shape, 3)), action_mask=spaces.MultiBinary([*stack_shape, 4]))
    masks = np.eye(4, dtype=np.int8)[[[0, 3], [1, 2], [3, 0]]]
    observations = sample_batch(space, 3) | {"action_mask": masks if stack_shape else masks[:, -1]}
    assert make_policy(space, frame_stack=frame_stack).act_batch(observations)[0].tolist() == [4, 3, 1]


def test_vector_env_takes_the_actions_and_gives_the_masks():
    envs = gym.make_vec("Taxi-v4", 3)
    policy = make_policy(envs.single_observation_space, envs.single_action_space, mask_in_info=True)
    observations, info = envs.reset(seed=0)
    for _ in range(10):
        actions, _ = policy.act_batch(observations, action_mask=info["action_mask"], deterministic=False)
        assert info["action_mask"][range(3), actions].all()
        observations, _, _, _, info = envs.step(actions)


ROWS = np.zeros((2, 3), np.float32)
NESTED_ROWS = sample_batch(NESTED, 2)


@pytest.mark.parametrize(
    ("space", "observations", "arguments", "message"),
    [
        (VECTOR, ROWS[0], {}, r"shape \(3,\), and \[batch, 3\] is expected.*use `act`"),
        (VECTOR, ROWS.T, {}, r"shape \(3, 2\), and \[batch, 3\] is expected"),
        (VECTOR, ROWS[None], {}, r"shape \(1, 2, 3\), and \[batch, 3\] is expected"),
        (VECTOR, [[0, 0, 0], [0, 0]], {}, "rows of different lengths"),
        (VECTOR, {"obs": ROWS}, {}, "but its space is Box"),
        (DISCRETE, 1, {}, r"\[batch\] is expected.*use `act`"),
        (DISCRETE, [1, 5], {}, r"is \[1 5\], but its space is Discrete"),
        (NESTED, NESTED_ROWS | {"a": ROWS[:1]}, {}, r"different batch sizes: \{'a': 1, 'b.0': 2"),
        (NESTED, {"a": ROWS}, {}, "lacks 'b.0'"),
        (NESTED, [NESTED.sample()], {}, "dict of arrays with a leading batch axis"),
        (VECTOR, ROWS, {"states": np.zeros((3, 8))}, r"shape \(3, 8\), and \(2, 8\) is expected"),
        (VECTOR, ROWS, {"states": np.zeros(8)}, r"shape \(8,\), and \(2, 8\) is expected"),
        (VECTOR, ROWS, {"states": [None, None]}, r"shape \(2,\), and \(2, 8\) is expected"),
        (VECTOR, ROWS, {"states": [np.zeros(8), None]}, r"state has rows of different lengths"),
        (VECTOR, ROWS, {"action_mask": np.ones((3, 4))}, "has 3 rows, but the batch has 2"),
        (VECTOR, ROWS, {"action_mask": np.ones((2, 5))}, "has 5 entries, but the action space has 4"),
        (VECTOR, ROWS, {"action_mask": np.array([[1, 0, 0, 0], [0, 0, 0, 0]])}, "allows no action"),
    ],
)
def test_invalid_input_is_refused(space, observations, arguments, message):
    with pytest.raises(fulmen.UsageError, match=message):
        make_policy(space, memory="gru").act_batch(observations, **arguments)


def test_act_refers_a_batch_to_act_batch():
    with pytest.raises(fulmen.UsageError, match=r"has shape \(2, 3\).*use `act_batch`"):
        make_policy().act(ROWS)


def test_missing_mask_is_refused():
    with pytest.raises(fulmen.UsageError, match="Pass action_mask"):
        make_policy(mask_in_info=True).act_batch(ROWS)


def test_non_finite_row_is_named_and_leaves_the_policy_usable():
    act_batch = make_policy(action_space=BOX).act_batch
    expected, *_ = (act_batch(ROWS)[0] for _ in range(CALL_COUNT))
    with pytest.raises(NonFiniteError, match="'obs' is not finite in row 1"):
        act_batch([[0, 0, 0], [0, np.inf, 0]])
    assert np.array_equal(act_batch(ROWS)[0], expected)
