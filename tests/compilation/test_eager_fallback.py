"""No built-in algorithm falls back to eager execution, and eager training imports no private compiler API."""

import sys

import pytest
from harness import get_smoke_test_overrides, run_cli, run_subprocess

from fulmen.compilation.executor import ExecutionMode, Executor
from fulmen.config.groups import list_options

VARIANTS = [(algo,) for algo in list_options("algo")]
VARIANTS += [("ppo", "env=Pendulum-v1"), ("ppo", "model.memory=lstm"), ("a2c", "model.memory=gru")]
VARIANTS += [("dqn", "env=toy_envs:Quadrant-v0")]


@pytest.fixture
def executors(monkeypatch):
    """The `Executor` objects that the test creates."""
    instances, initialize = [], Executor.__init__

    def record_instance(executor, *arguments, **options):
        instances.append(executor)
        initialize(executor, *arguments, **options)

    monkeypatch.setattr(Executor, "__init__", record_instance)
    return instances


@pytest.mark.usefixtures("interpret_graphs")
@pytest.mark.parametrize("variant", VARIANTS, ids=" ".join)
def test_acting_and_updates_run_as_whole_graphs(variant, executors):
    algo, *overrides = variant
    overrides += ["collector=local", "compile=true", "eval.episodes=0", "model.hidden_sizes=[8]", "threads=1"]
    assert run_cli("train", *get_smoke_test_overrides(algo), *overrides).assert_success().stderr == ""
    executor = executors[-1]
    assert executor.mode is ExecutionMode.TRACED
    assert not executor.tapes, "acting is replayed eagerly"
    assert all(graph.enabled and graph.variants for graph in executor.graphs)
    # R2D2's updates are eager by design: tracing would unroll its burn-in.
    assert any(graph.function.__name__ == "_run_update" for graph in executor.graphs) == (algo != "r2d2")


EAGER_TRAINING_SCRIPT = """
import sys
from harness import get_smoke_test_overrides, train

train(*get_smoke_test_overrides("ppo"), "model.memory=lstm", "compile=false", run_directory="ppo")
train(*get_smoke_test_overrides("sac"), "compile=false", run_directory="sac")
print(*sys.modules)
"""


def test_eager_training_imports_no_private_compiler_api():
    """test_architecture.py confines that API to two modules. `torch.optim` itself imports `torch._dynamo`."""
    modules = set(run_subprocess(sys.executable, "-c", EAGER_TRAINING_SCRIPT).assert_success().stdout.split())
    assert "fulmen.compilation.executor" in modules
    assert not modules & {"fulmen.compilation.inductor", "fulmen.compilation.tracing", "torch._inductor.compile_fx"}
