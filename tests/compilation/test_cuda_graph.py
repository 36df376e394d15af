"""The logic around CUDA graphs, with the graphs emulated on the CPU. `tests/runtime/test_gpu.py` has the real ones."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from emulated_cuda import EmulatedGraph, assert_all_graphs_captured, emulate_cuda_graphs
from harness import (
    NO_EVALUATION,
    ROLLOUT_SMOKE_TEST,
    TRAIN_COMMAND,
    Run,
    are_state_dicts_equal,
    assert_weights_close,
    fit,
    run_cli,
    run_subprocess,
    train,
)
from torch import nn
from toy_envs import SAVE_EACH_RANK, format_signal_override, load_saved_ranks

import fulmen
from fulmen.compilation import fusion
from fulmen.compilation.cuda_graph import CudaGraph
from fulmen.compilation.executor import ExecutionMode
from fulmen.compilation.tape import Tape
from fulmen.compilation.write_log import WriteLog
from fulmen.data.device_acting import DeviceActing
from fulmen.nn.memory import Memory

CPU = torch.device("cpu")
SHORT_SEQUENCES = {"block_length": 4, "sequence_length": 2, "burn_in": 1, "n_step": 2}


@pytest.fixture
def failures(monkeypatch):
    """The errors that made a graph fall back to eager execution."""
    emulate_cuda_graphs(monkeypatch)
    return []


def test_each_call_takes_effect_once_with_the_random_numbers_of_eager_execution(failures):
    def accumulate_noise(total):
        total.add_(torch.rand(3))
        total[:2].mul_(2)  # an overlapping view

    totals = []
    for is_captured in (False, True):
        torch.manual_seed(0)
        total = torch.zeros(3)
        graph = CudaGraph(lambda total=total: accumulate_noise(total), failures.append, CPU)
        graph.enabled = is_captured
        for _ in range(3):
            graph()
        totals.append(torch.cat([total, torch.rand(1)]))
    assert torch.equal(*totals)
    assert (failures, EmulatedGraph.replay_count) == ([], 4)  # the check, and the three calls


def test_the_check_leaves_batch_norm_statistics_unchanged(failures):
    layer, x = nn.BatchNorm1d(1), torch.tensor([[1.0], [3.0]])
    CudaGraph(layer, failures.append, CPU)(x)
    assert not failures
    assert (layer.running_mean.item(), layer.num_batches_tracked.item()) == (pytest.approx(0.2), 1)


def test_a_write_to_an_argument_reaches_the_caller_and_results_stay_valid(failures):
    graph, x = CudaGraph(lambda x: x.add_(1) * 2, failures.append, CPU), torch.zeros(1)
    assert torch.cat([graph(x), graph(x), x]).tolist() == [2, 4, 2]


def test_an_unchanged_rollout_is_copied_once(failures, monkeypatch):
    copied_sizes, copy_tensors = [], torch._foreach_copy_

    def record_copy(destinations, sources):
        copied_sizes.append([len(source) for source in sources])
        copy_tensors(destinations, sources)

    monkeypatch.setattr(torch, "_foreach_copy_", record_copy)
    graph, rollout = CudaGraph(torch.take, failures.append, CPU), torch.arange(5.0)
    assert [graph(rollout, torch.tensor([index])).item() for index in (1, 2, 3)] == [1, 2, 3]
    assert copied_sizes == [[5, 1], [1], [1]]

    rollout.neg_()
    assert graph(rollout, torch.tensor([1])).item() == -1
    CudaGraph(lambda: rollout.mul_(2), failures.append, CPU)()  # a replay, which increments no version counter
    assert graph(rollout, torch.tensor([1])).item() == -2


def test_a_tensor_that_a_simulator_overwrites_is_copied_each_time(failures):
    graph, obs = CudaGraph(torch.add, failures.append, CPU), np.zeros(1, np.float32)
    obs_tensor = torch.from_numpy(obs)
    for value in (1, 2, 3):
        obs[0] = value
        assert graph(torch.zeros(1), obs_tensor).item() == value


def test_a_graph_that_differs_from_eager_execution_is_not_used(failures):
    factors, total = itertools.count(1), torch.zeros(1)
    graph = CudaGraph(lambda: total.add_(next(factors)), failures.append, CPU)
    graph(), graph()
    assert total.item() == 3 + 4  # the check and the capture took the first two factors, and were undone
    (failure,) = failures
    assert "differ" in str(failure)


@pytest.mark.parametrize(("first_reading_call", "expected_message"), [(0, "synchronizing"), (1, "during capture")])
def test_a_read_from_the_device_falls_back_with_the_state_intact(first_reading_call, expected_message, failures):
    call_indices, total = itertools.count(), torch.zeros(1)

    def add_noise():
        total.add_(torch.rand(1))
        if next(call_indices) >= first_reading_call:
            total.item()

    expected = torch.rand(1, generator=torch.manual_seed(0))
    torch.manual_seed(0)
    CudaGraph(add_noise, failures.append, CPU)()
    assert torch.equal(total, expected)
    (failure,) = failures
    assert expected_message in str(failure)


@pytest.mark.parametrize(
    ("operation", "expected_message"),
    [
        (lambda host_tensor: host_tensor.add_(1), "writes to a tensor on cpu"),
        (lambda host_tensor: host_tensor.to("meta", non_blocking=True), "not pinned"),
        (lambda _: torch.rand(()), "draws random numbers on cpu"),
        (lambda _: torch.rand(1, device="meta", generator=torch.Generator()), "default generator"),
    ],
)
def test_host_operations_that_a_replay_would_skip_are_rejected(operation, expected_message):
    host_tensor = torch.zeros(2)
    with pytest.raises(RuntimeError, match=expected_message), WriteLog(torch.device("meta")):
        operation(host_tensor)
    assert not host_tensor.any()


@fulmen.traceable
class ScaledPPO(fulmen.PPO):
    def loss(self, batch):
        per_sample, metrics = super().loss(batch)
        return fulmen.Loss(2 * per_sample, metrics)


class UndeclaredPPO(ScaledPPO):
    pass


def train_algorithm(algorithm_class, env, compile, memory=None, **settings):
    if issubclass(algorithm_class, fulmen.OnPolicy):
        buffer, settings = fulmen.GAEBuffer(4), {"epochs": 2, "batch_size": 4} | settings
    else:
        buffer = fulmen.TrajectoryBuffer(100, **SHORT_SEQUENCES) if memory else fulmen.PrioritizedBuffer(100)
        settings = {"warmup_steps": 8, "batch_size": 4, "train_every_steps": 4} | settings
    experience = fulmen.Experience(env, buffer, total_steps=32, num_envs=2, evaluation=NO_EVALUATION)
    model = fulmen.Model([4], memory=memory, memory_size=4)
    algorithm = algorithm_class(experience.spaces, model, compile=compile, lr_schedule="linear", **settings)
    fit(algorithm, experience)
    return algorithm


@pytest.mark.parametrize(
    ("algorithm_class", "env", "memory"),
    [
        (ScaledPPO, "toy_envs:Recall-v0", "gru"),
        (fulmen.PPO, "fulmen/Pendulum-v1", None),
        (fulmen.Rainbow, "CartPole-v1", None),
        (fulmen.R2D2, "CartPole-v1", "lstm"),
        (fulmen.SAC, "fulmen/Pendulum-v1", None),
        (fulmen.TD3, "Pendulum-v1", None),  # its actor's optimizer creates its state in the second update
    ],
)
@pytest.mark.usefixtures("failures")
def test_a_captured_run_has_the_weights_of_an_eager_one(algorithm_class, env, memory):
    eager, captured = (train_algorithm(algorithm_class, env, compile, memory) for compile in (False, "auto"))
    assert_all_graphs_captured(captured)
    assert are_state_dicts_equal(eager.state_dict(), captured.state_dict())


@pytest.mark.parametrize("output_factor", [1, 2], ids=["correct", "wrong"])
@pytest.mark.usefixtures("failures")
def test_fused_kernels_are_used_only_if_they_match_eager_execution(output_factor, monkeypatch):
    def interpret_graph(module, inputs, options):
        return lambda *tensors: [output_factor * output for output in module(*tensors)]

    monkeypatch.setattr(fusion.torch._inductor, "compile", interpret_graph)
    eager, fused = (train_algorithm(fulmen.PPO, "CartPole-v1", compile) for compile in (False, True))
    assert_all_graphs_captured(fused)
    assert fused.context.executor.graphs[0].should_fuse == (output_factor == 1)
    assert_weights_close(eager.state_dict(), fused.state_dict(), 1e-5)


@pytest.mark.parametrize(("algorithm_class", "optimizer"), [(UndeclaredPPO, "Adam"), (fulmen.PPO, "SGD")])
@pytest.mark.usefixtures("failures")
def test_code_that_cannot_be_captured_runs_eagerly(algorithm_class, optimizer):
    algorithm = train_algorithm(algorithm_class, "CartPole-v1", "auto", optimizer=optimizer)
    assert algorithm.context.executor.mode is ExecutionMode.EAGER


@pytest.mark.usefixtures("failures")
def test_a_captured_run_on_a_tensor_env_evaluates_and_resumes_as_an_eager_one():
    overrides = (*ROLLOUT_SMOKE_TEST, "env=fulmen/CartPole-v1", "buffer.rollout_length=4", "algo.epochs=1")
    overrides += ("total_steps=128", "eval.every_steps=32", "model.hidden_sizes=[4]")
    eager = train(*overrides, "compile=false", run_directory="eager")
    assert run_cli("train", *overrides, "run_dir=run", format_signal_override(96)).exit_code == 130
    assert run_cli("train", "resume=run", "trust=true").assert_success().stderr == ""
    assert EmulatedGraph.replay_count > 0
    assert are_state_dicts_equal(Run().weights, eager.weights)
    assert Run().read_column("eval/return") == eager.read_column("eval/return")


def test_two_ranks_stay_identical_if_only_one_of_them_replays_graphs():
    overrides = "algo=td3 env=Pendulum-v1 preset=none total_steps=40 algo.warmup_steps=10 model.hidden_sizes=[4]"
    overrides += (
        " trainer=cpu trainer.devices=2 eval.episodes=0 callbacks.cuda._target_=emulated_cuda.EmulateCudaGraphs"
    )
    result = run_subprocess(*TRAIN_COMMAND, *overrides.split(), SAVE_EACH_RANK).assert_success()
    assert "differ from those of eager execution" in result.stderr
    first, second = load_saved_ranks()
    assert first["updates"] == second["updates"] > 4
    assert are_state_dicts_equal(first["weights"], second["weights"])


@pytest.mark.parametrize("is_captured", [True, False], ids=["graph", "tape"])
@pytest.mark.usefixtures("failures")
def test_acting_through_pinned_memory_matches_acting_on_the_arrays(is_captured):
    def compile_acting(function):
        return CudaGraph(function, pytest.fail, CPU) if is_captured else Tape(function, policy)

    action_space = gym.spaces.Dict(index=gym.spaces.Discrete(3), force=gym.spaces.Box(-2, 2, (2,), np.float64))
    spaces = fulmen.Spaces(gym.spaces.Box(-1, 1, (3,)), action_space)
    policy, results = fulmen.ActorCritic(spaces, fulmen.Model([4], memory="gru", memory_size=4)), []
    for is_pinned in (False, True):
        obs, state = {"obs": np.zeros((2, 3), np.float32)}, np.zeros((2, policy.state_size), np.float32)
        env_action = {part.name: np.zeros((2, *part.shape), part.dtype) for part in spaces.action_parts}
        arguments = (obs, state, action := np.zeros((2, 3), np.float32), env_action, False)
        act = DeviceActing(policy, *arguments, compile_acting) if is_pinned else policy.make_action_function(*arguments)
        torch.manual_seed(0)
        for step in range(3):
            obs["obs"][:], state[0] = step, 0
            with torch.inference_mode():
                act()
        results.append((state, action, env_action))
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_unrolling_step_by_step_matches_the_fused_kernels(kind):
    memory, x, restarts = Memory(kind, 3, 4), torch.randn(5, 2, 3), torch.zeros(5, 2, dtype=torch.bool)
    state, restarts[2, 0], restarts[4, 1] = torch.randn(2, memory.state_size), True, True
    outputs = memory.unroll_stepwise(x, state, restarts)[0]
    torch.testing.assert_close(outputs, memory(x.flatten(0, 1), state, restarts.flatten())[0])
    torch.testing.assert_close(memory.unroll_stepwise(x, state, None), memory(x.flatten(0, 1), state))
