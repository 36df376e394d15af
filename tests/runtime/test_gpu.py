"""Training on CUDA. Each run is a subprocess, so that the pytest process never initialises CUDA."""

import json
import sys
from pathlib import Path

import pytest
from harness import (
    TRAIN_COMMAND,
    Run,
    are_state_dicts_equal,
    compute_max_abs_difference,
    get_smoke_test_overrides,
    run_subprocess,
)
from toy_envs import SAVE_EACH_RANK, format_signal_override, load_saved_ranks

import fulmen

pytestmark = pytest.mark.gpus(1)


def train_on_gpu(*overrides, run_directory="run"):
    result = run_subprocess(*TRAIN_COMMAND, "trainer=gpu", f"run_dir={run_directory}", *overrides).assert_success()
    assert "1 GPU" in result.stdout
    assert "without CUDA graphs" not in result.stdout
    assert result.stderr == ""  # a fallback to eager execution is reported here
    return Run(run_directory)


def resume_run(*overrides, run_directory="run"):
    assert run_subprocess(*TRAIN_COMMAND, f"resume={run_directory}", *overrides).assert_success().stderr == ""
    return Run(run_directory)


def load_rank_weights():
    return [{name: tensor.cpu() for name, tensor in rank["weights"].items()} for rank in load_saved_ranks()]


@pytest.mark.parametrize(
    "setting", ["compile=false", "compile=auto", "compile=true", "trainer.precision=bf16-mixed", "model.memory=lstm"]
)
def test_ppo_learns_on_a_gpu_and_loads_on_the_cpu(setting):
    run = train_on_gpu("total_steps=20000", "eval.every_steps=0", setting)
    assert run.summary["eval_return_mean"] > 100
    assert fulmen.load_policy("run").device.type == "cpu"


@pytest.mark.parametrize("compile", ["false", "auto"])
@pytest.mark.parametrize("algo", ["dqn", "rainbow", "sac", "td3"])
def test_prioritized_replay_runs_on_a_gpu(algo, compile):
    assert (
        train_on_gpu(*get_smoke_test_overrides(algo), "buffer=prioritized", f"compile={compile}").summary["updates"]
        == 38
    )


@pytest.mark.parametrize("algo", ["ppo", "a2c", "dqn", "rainbow", "sac", "td3"])
def test_a_cuda_graph_and_replay_on_the_device_match_the_plain_path_across_a_resume(algo):
    for compile in ("auto", "false"):
        train_on_gpu(*get_smoke_test_overrides(algo), f"compile={compile}", run_directory=f"compile-{compile}")
        resume_run("total_steps=1024", run_directory=f"compile-{compile}")
    captured, eager = (fulmen.load_policy(f"compile-{compile}").state_dict() for compile in ("auto", "false"))
    assert compute_max_abs_difference(captured, eager) < 1e-3


def test_a_cuda_graph_with_stacked_frames_on_the_device_matches_the_plain_path(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")  # cuDNN would round the convolutions to 10 mantissa bits
    overrides = (
        *get_smoke_test_overrides("dqn"),
        "env=toy_envs:FrameCounter-v0",
        "env.frame_stack=2",
        "buffer.capacity=100",
    )
    for compile in ("auto", "false"):
        train_on_gpu(*overrides, f"compile={compile}", run_directory=f"compile-{compile}")
    captured, eager = (fulmen.load_policy(f"compile-{compile}").state_dict() for compile in ("auto", "false"))
    assert compute_max_abs_difference(captured, eager) < 1e-3


@pytest.mark.parametrize(
    "overrides",
    [
        "ppo model.memory=lstm",
        "ppo env=toy_envs:Recall-v0 model.memory=gru",
        "ppo env=fulmen/CartPole-v1",
        "ppo env=fulmen/Pendulum-v1 algo.lr_schedule=adaptive algo.critic_lr=2e-3",
        "r2d2 algo.batch_size=128 total_steps=1000",
        "sac env=fulmen/Pendulum-v1 env.num_envs=4",
    ],
)
def test_cuda_graphs_match_the_plain_path_with_memory_masks_and_tensor_envs(overrides):
    algo, *overrides = overrides.split()
    captured, eager = (
        train_on_gpu(*get_smoke_test_overrides(algo), *overrides, f"compile={compile}", run_directory=f"run-{compile}")
        for compile in ("auto", "false")
    )
    assert captured.summary["updates"] > 0
    policies = (fulmen.load_policy(run.directory).state_dict() for run in (captured, eager))
    assert compute_max_abs_difference(*policies) < 1e-3


@pytest.mark.parametrize(
    ("algo", "setting"),
    [
        ("ppo", "compile=false"),
        ("ppo", "compile=auto"),
        ("ppo", "env=fulmen/CartPole-v1"),
        ("sac", "compile=false"),
        ("sac", "compile=auto"),
        ("sac", "compile=true"),
        ("td3", "env=fulmen/Pendulum-v1"),
    ],
)
def test_an_interrupted_gpu_run_resumes_to_identical_weights(algo, setting):
    overrides = (*get_smoke_test_overrides(algo), setting)
    expected = train_on_gpu(*overrides, run_directory="uninterrupted")
    assert (
        run_subprocess(*TRAIN_COMMAND, *overrides, "trainer=gpu", "run_dir=run", format_signal_override(100)).exit_code
        == 130
    )
    assert Run().summary["env_steps"] < expected.summary["env_steps"]
    assert are_state_dicts_equal(resume_run("trust=true").weights, expected.weights)


def test_a_run_moves_between_the_gpu_and_the_cpu():
    train_on_gpu(*get_smoke_test_overrides("sac"))
    assert resume_run("trainer=cpu", "compile=false", "total_steps=300").summary["updates"] == 63
    assert resume_run("trainer=gpu", "compile=auto", "total_steps=400").summary["updates"] == 88


def test_a_gpu_run_is_evaluated_without_a_gpu(monkeypatch):
    train_on_gpu(*get_smoke_test_overrides("ppo"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    output = (
        run_subprocess(sys.executable, "-m", "fulmen", "eval", "run", "--episodes=3", "--json").assert_success().stdout
    )
    assert json.loads(output)["episodes"] == 3


@pytest.mark.parametrize(("algo", "expected"), [("ppo", "1 CPU (networks"), ("sac", "1 GPU (networks")])
def test_auto_takes_the_device_that_suits_the_workload_and_keeps_it_on_resume(algo, expected):
    overrides = (f"algo={algo}", "preset=none", "total_steps=200", "eval.episodes=0", "run_dir=run")
    assert expected in run_subprocess(*TRAIN_COMMAND, *overrides).assert_success().stdout
    resumed = run_subprocess(*TRAIN_COMMAND, "resume=run", "total_steps=1200", "compile=false").assert_success()
    assert f"{expected[:5]} (as before" in resumed.stdout


FAILED_CAPTURE_SCRIPT = """
import itertools, sys, torch
from fulmen.compilation.cuda_graph import CudaGraph

device, call_indices, failures = torch.device("cuda", 0), itertools.count(), []
total = torch.zeros(4, device=device)

def add_noise(first_reading_call):
    total.add_(torch.rand(4, device=device))
    if next(call_indices) >= first_reading_call:
        total.sum().item()

torch.manual_seed(0)
expected = sum(torch.rand(4, device=device) for _ in range(3))
torch.manual_seed(0)
CudaGraph(add_noise, failures.append, device)(int(sys.argv[1]))
assert torch.cuda.current_stream() == torch.cuda.default_stream()
torch.cuda.empty_cache()
graph = CudaGraph(add_noise, failures.append, device)
graph(100), graph(100)
assert len(failures) == 1 and graph.enabled, failures
assert torch.equal(total, expected)
"""


@pytest.mark.parametrize("first_reading_call", [0, 1], ids=["before the capture", "during the capture"])
def test_a_read_from_the_device_leaves_the_generator_and_the_stream_usable(first_reading_call):
    run_subprocess(sys.executable, "-c", FAILED_CAPTURE_SCRIPT, first_reading_call).assert_success()


def test_a_simulator_on_the_gpu_trains_between_two_graphs():
    assert (
        train_on_gpu(*get_smoke_test_overrides("ppo"), "env=simulator_envs:IsaacPoint-v0", "env.num_envs=8").summary[
            "updates"
        ]
        > 0
    )


@pytest.mark.parametrize("algo", ["apex", "impala"])
def test_a_gpu_learner_trains_from_ray_actors(algo):
    assert train_on_gpu(*get_smoke_test_overrides(algo), "collector.actors=1").summary["updates"] > 0


@pytest.mark.parametrize("env", ["CartPole-v1", "cuda_envs:CudaCounter-v0"])
def test_async_envs_start_after_cuda_and_match_sync_envs(env):
    asynchronous, synchronous = (
        train_on_gpu(
            *get_smoke_test_overrides("ppo"),
            f"env={env}",
            "env.num_envs=2",
            f"env.vectorization={mode}",
            run_directory=mode,
        )
        for mode in ("async", "sync")
    )
    assert are_state_dicts_equal(asynchronous.weights, synchronous.weights)
    assert asynchronous.summary["eval_return_mean"] == synchronous.summary["eval_return_mean"]


DDP_SCRIPT = """
import sys, torch, fulmen, toy_envs
from pytorch_lightning import Trainer
from pytorch_lightning.strategies import DDPStrategy

algo, backend, rank_count = sys.argv[1], sys.argv[2], int(sys.argv[3])
if algo == "ppo":
    experience = fulmen.Experience("CartPole-v1", fulmen.GAEBuffer(16), total_steps=1024)
    algorithm = fulmen.PPO(experience.spaces, target_kl=0.02)
else:
    experience = fulmen.Experience("Pendulum-v1", fulmen.PrioritizedBuffer(1000), total_steps=200)
    algorithm = fulmen.SAC(experience.spaces, fulmen.Model([16]), warmup_steps=50, batch_size=16)
strategy = DDPStrategy(parallel_devices=[torch.device("cuda", 0)] * rank_count, process_group_backend=backend)
trainer = Trainer(max_epochs=-1, strategy=strategy, logger=False, callbacks=toy_envs.SaveEachRank())
trainer.fit(algorithm, experience)
assert torch.distributed.get_backend() == backend
executor = algorithm.context.executor
assert executor.mode.name == "CAPTURED" and all(graph.enabled for graph in executor.graphs)
"""


def run_ddp_script(monkeypatch, algo, backend, rank_count):
    monkeypatch.setenv(f"{backend.upper()}_SOCKET_IFNAME", "lo")
    Path("script.py").write_text(DDP_SCRIPT)
    run_subprocess(sys.executable, "script.py", algo, backend, rank_count).assert_success()
    ranks = load_saved_ranks()
    assert len(ranks) == rank_count
    assert all(tensor.is_cuda for rank in ranks for name, tensor in rank["weights"].items() if name.endswith("weight"))
    return ranks


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_two_ranks_that_share_a_gpu_over_gloo_stay_identical(algo, monkeypatch):
    first, second = run_ddp_script(monkeypatch, algo, "gloo", rank_count=2)
    assert first["updates"] == second["updates"] > 0
    assert are_state_dicts_equal(*load_rank_weights())
    assert not are_state_dicts_equal(first["obs"], second["obs"])


def test_one_rank_trains_in_an_nccl_process_group(monkeypatch):
    (rank,) = run_ddp_script(monkeypatch, "ppo", "nccl", rank_count=1)
    assert rank["updates"] > 0


NCCL_COLLECTIVES_SCRIPT = """
import dataclasses, os, torch
from fulmen.cli.composition.hardware import choose_hardware
from fulmen.cli.launch.ranks import join_process_group
from fulmen.compilation.cuda_graph import CudaGraph

with join_process_group(choose_hardware({"accelerator": "gpu"}), 0, 0, f"file://{os.getcwd()}/store") as ranks:
    assert "nccl" in torch.distributed.get_backend()
    # With size=1, Ranks skips every collective. With size=2 it calls NCCL, whose group still has one rank.
    ranks = dataclasses.replace(ranks, size=2)
    assert ranks.reduce_any(True, False) == [True, False]
    assert ranks.reduce_mean(torch.tensor([4.0], device="cuda")).tolist() == [2.0]
    for dtype in (torch.float64, torch.int64, torch.uint8):
        rows = ranks.gather_tensors(torch.tensor([1, 2], dtype=dtype))
        assert (rows.tolist(), rows.device.type) == ([[1, 2]], "cpu")
    failures = []
    graph = CudaGraph(lambda x: ranks.reduce_mean(ranks.reduce_sum(x + 1) * 3), failures.append, ranks.device)
    assert [graph(torch.tensor(value, device="cuda")).item() for value in (1.0, 3.0)] == [3, 6]
    assert not failures, failures
"""


def test_nccl_takes_host_and_device_tensors_and_sums_between_cuda_graphs(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    run_subprocess(sys.executable, "-c", NCCL_COLLECTIVES_SCRIPT).assert_success()


@pytest.mark.gpus(2)
def test_two_gpus_stay_identical():
    run_subprocess(
        *TRAIN_COMMAND, "trainer=gpu", "trainer.devices=2", "algo.target_kl=0.02", "total_steps=4096", SAVE_EACH_RANK
    ).assert_success()
    assert are_state_dicts_equal(*load_rank_weights())
