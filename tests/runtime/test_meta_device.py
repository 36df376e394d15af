"""Collection, statistics, replay and updates on the `meta` device, which checks device placement without a GPU.

Its tensors have no data, so every read from the device raises. `RejectHostTensorsMode` catches stray CPU tensors.
"""

import dataclasses

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fulmen
from fulmen.algorithms.statistics import ObsStatistics, RewardStatistics
from fulmen.algorithms.value_range import ReturnRange
from fulmen.batches import SequenceBatch
from fulmen.config.groups import list_options
from fulmen.context import RunContext
from fulmen.data.sampler import BatchSampler
from fulmen.data.tensor_collector import TensorCollector
from fulmen.envs.make import make_batched_envs
from fulmen.functional.tree import map_leaves
from fulmen.nn.reward_normalizer import RewardNormalizer
from fulmen.protocol import DataRequest, Rollout
from fulmen.runtime.ranks import Ranks

META = torch.device("meta")
NUM_ENVS, LENGTH, GAMMA = 4, 4, 0.9
VECTOR = spaces.Box(-1, 1, (3,))
NESTED = spaces.Dict(image=spaces.Box(0, 255, (1, 36, 36), np.uint8), index=spaces.Discrete(3), vector=VECTOR)
MASKED = spaces.Dict(action_mask=spaces.MultiBinary(2), vector=VECTOR)
DISCRETE = spaces.Discrete(2)
MIXED_ACTIONS = spaces.Tuple([VECTOR, spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)])
CASES = {
    "ppo": (fulmen.PPO, NESTED, MIXED_ACTIONS, lambda: fulmen.GAEBuffer(LENGTH)),
    "a2c": (fulmen.A2C, MASKED, DISCRETE, lambda: fulmen.ReturnsBuffer(LENGTH)),
    "impala": (fulmen.IMPALA, VECTOR, DISCRETE, lambda: fulmen.VTraceBuffer(LENGTH)),
    "dqn": (fulmen.DQN, MASKED, DISCRETE, lambda: fulmen.ReplayBuffer(20)),
    "rainbow": (fulmen.Rainbow, NESTED, DISCRETE, lambda: fulmen.PrioritizedBuffer(20, n_step=3)),
    "apex": (fulmen.ApeX, VECTOR, DISCRETE, lambda: fulmen.PrioritizedBuffer(20, n_step=3)),
    "r2d2": (fulmen.R2D2, VECTOR, DISCRETE, fulmen.TrajectoryBuffer),
    "sac": (fulmen.SAC, VECTOR, VECTOR, lambda: fulmen.ReplayBuffer(20, n_step=2, eviction="random")),
    "td3": (fulmen.TD3, VECTOR, VECTOR, lambda: fulmen.ReplayBuffer(3)),
}


class RejectHostTensorsMode(TorchDispatchMode):
    """Many meta kernels ignore their operands' devices. As on a GPU, a CPU tensor with no dimensions is accepted.

    With `allows_transfers`, copies from the host are accepted too, and `transfers` lists the shapes of their sources.
    """

    def __init__(self, allows_transfers=False):
        super().__init__()
        self.allows_transfers, self.transfers = allows_transfers, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        values = [value for value in tree_leaves((args, kwargs, result)) if isinstance(value, torch.Tensor)]
        if host_tensors := [value for value in values if value.is_cpu and value.ndim]:
            name = func.overloadpacket.__name__
            assert self.allows_transfers and name in ("lift_fresh", "_to_copy", "copy_"), f"CPU tensor in {func}"
            self.transfers += [tuple(host_tensors[0].shape)] * (name != "lift_fresh")
        return result


class OnesEnv(fulmen.TensorEnv):
    max_episode_steps = 3

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def sample_initial_state(self, num_envs):
        return torch.rand(num_envs, device=self.device)

    def compute_observation(self, state):
        def make_part(array):
            return state.new_ones(len(state), *array.shape, dtype=getattr(torch, array.dtype.name))

        return map_leaves(make_part, self.observation_space.sample())

    def compute_transition(self, state, action):
        return state, state, state > 0.5


def make_experience(obs_space, action_space, buffer):
    return fulmen.Experience(OnesEnv(obs_space, action_space), buffer, num_envs=NUM_ENVS)


def make_sampler(algorithm, experience, has_device_steps):
    buffer, context = experience.buffer, RunContext(Ranks(device=META))
    buffer.allocate(experience.spaces)
    buffer.move_to_device(META, has_device_steps)
    context.request = DataRequest(algorithm.policy, seed=0, gamma=GAMMA, batch_size=5)
    return BatchSampler(buffer, buffer, context)


def collect_steps(algorithm, experience):
    """Move `algorithm` to the device. Return two collections' last steps, after their checks and statistics."""
    obs_statistics = ObsStatistics(algorithm.policy.normalizer, Ranks())
    reward_statistics = RewardStatistics(RewardNormalizer(per_step=True), Ranks(), 1, NUM_ENVS)
    return_range = ReturnRange(Ranks(), 1)
    envs = make_batched_envs(experience.env_config, experience.spaces, META)
    envs.construct_envs([0])
    collector = TensorCollector(envs, algorithm.to(META).policy, LENGTH)
    collector.reset([0])
    reward_statistics.add_steps(collector.steps, 0, GAMMA)  # the first call sends its state to the device
    with RejectHostTensorsMode():
        for length in (1, LENGTH):
            steps = collector.fill_steps(length)
            assert collector.checker.compute_fault_flag(steps).is_meta
            obs_statistics.add_steps(steps)
            reward_statistics.add_steps(steps, 0, GAMMA)
            return_range.add_steps(steps, 0)
    return steps


def update_from_rollout(algorithm, experience, steps):
    """Return the results of the updates. V-trace needs the log-probabilities that an actor would have recorded."""
    results, update_parameters = [], algorithm.update_parameters

    def update_and_record(*args):
        results.append(update_parameters(*args))
        return results[-1]

    algorithm.update_parameters = update_and_record
    with RejectHostTensorsMode():
        steps = dataclasses.replace(steps, log_prob=steps.reward)
        algorithm.update_from_rollout(Rollout(steps, experience.buffer, may_skip=True))
    return results


def update_from_sequences(algorithm, steps):
    """A `TrajectoryBuffer` stays on the host, so the batch is made from the steps."""
    head = steps.head(steps.length - 1)
    fields = (head.action, head.reward, head.terminated, ~head.skipped, steps.state[0], steps.reward[0])
    with RejectHostTensorsMode():
        return [algorithm.update_parameters(SequenceBatch(steps.obs, *fields, burn_in=1, n_step=2))]


def update_from_replay(algorithm, experience, steps):
    sampler = make_sampler(algorithm, experience, has_device_steps=True)
    builder = experience.buffer.make_item_builder(GAMMA, NUM_ENVS, has_device_steps=True, may_skip=False)
    results = []
    for _ in range(3):  # the ring wraps, and TD3 alternates between two kinds of update
        with RejectHostTensorsMode(allows_transfers=True) as mode:
            experience.buffer.add(builder.build_items(steps))
            batch = sampler.sample_batch()
        assert all(len(shape) == 1 for shape in mode.transfers), "only indices and weights come from the host"
        with RejectHostTensorsMode():
            results.append(algorithm.update_parameters(batch))
    return results


def run_iteration(algorithm_class, obs_space, action_space, make_buffer, **model_settings):
    """Return the device types of all results."""
    experience = make_experience(obs_space, action_space, make_buffer())
    algorithm = algorithm_class(experience.spaces, fulmen.Model([8], normalize_obs=True, **model_settings))
    steps = collect_steps(algorithm, experience)
    if isinstance(algorithm, fulmen.OnPolicy):
        results = update_from_rollout(algorithm, experience, steps)
    elif isinstance(algorithm, fulmen.R2D2):
        results = update_from_sequences(algorithm, steps)
    else:
        results = update_from_replay(algorithm, experience, steps)
    return {value.device.type for value in tree_leaves(results) if isinstance(value, torch.Tensor)}


@pytest.mark.parametrize("algo", list_options("algo"))
def test_an_iteration_stays_on_the_device(algo):
    assert run_iteration(*CASES[algo]) == {"meta"}


def test_a_row_from_a_host_env_and_a_batch_take_one_transfer_each():
    experience = make_experience(VECTOR, VECTOR, buffer := fulmen.ReplayBuffer(8))
    sampler = make_sampler(fulmen.SAC(experience.spaces, fulmen.Model([8])), experience, has_device_steps=False)
    obs, scalar = experience.spaces.allocate_arrays(1), np.zeros(1, np.float32)
    with RejectHostTensorsMode(allows_transfers=True) as mode:
        buffer.add(fulmen.Transitions(obs, np.zeros((1, 3), np.float32), scalar, obs, scalar))
        batch = sampler.sample_batch()
    assert mode.transfers == [(1, 11 * 4), (5,)] and batch.reward.is_meta


@pytest.mark.parametrize(
    ("transform_target", "expected_message"),
    [
        (lambda target: target[torch.arange(len(target))], "CPU tensor in"),
        (lambda target: target / target.max().item(), "cannot be called on meta tensors"),
    ],
    ids=["CPU tensor", "device read"],
)
def test_a_misplaced_tensor_or_a_device_read_is_detected(transform_target, expected_message):
    class FaultyA2C(fulmen.A2C):
        def loss(self, batch):
            return super().loss(batch._replace(target=transform_target(batch.target)))

    with pytest.raises((AssertionError, RuntimeError), match=expected_message):
        run_iteration(FaultyA2C, *CASES["a2c"][1:])


def test_an_iteration_with_memory_stays_on_the_device():
    assert run_iteration(fulmen.PPO, MASKED, DISCRETE, CASES["ppo"][3], memory="gru") == {"meta"}
