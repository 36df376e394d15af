"""Traced updates of a small learner, compared with eager ones."""

import dataclasses

import pytest
import torch
from torch import nn

import fulmen
from fulmen.compilation import versions
from fulmen.compilation.executor import ExecutionMode, Executor
from fulmen.optim.optimizer import FlatOptimizer, get_optimizer_class
from fulmen.runtime.ranks import Ranks

CPU = torch.device("cpu")


def compute_gradient(optimizer, network, inputs, target):
    return optimizer.compute_gradient((network(inputs) - target).square().mean())


@fulmen.traceable
class Learner(nn.Module):
    """Two optimizers share the first layer, and the last layer has a rate of its own."""

    def __init__(self, momentum=0.1, optimizer_class=torch.optim.Adam):
        super().__init__()
        torch.manual_seed(0)
        layers = [nn.Linear(3, 8, bias=False), nn.BatchNorm1d(8, momentum=momentum), nn.Dropout(0.5), nn.Linear(8, 2)]
        self.network = nn.Sequential(*layers).eval()
        self.target = 1.0
        self.optimizers = [FlatOptimizer([module], optimizer_class, 1.0) for module in (self.network, layers[0])]
        for optimizer in self.optimizers:
            optimizer.bind_parameters(Ranks(), 0.01, critic_parameters=layers[-1].parameters(), critic_lr=0.03)
        self.compute_gradient = compute_gradient

    def update_networks(self, inputs, *, optimizer_count):
        self.network.train()
        for optimizer in self.optimizers[:optimizer_count]:
            norm = optimizer.step(self.compute_gradient(optimizer, self.network, inputs, self.target))
        self.network.eval()
        return {"norm": norm}


def train_learner(learner, enabled, optimizer_counts=(2,) * 6, on_update=lambda index: None):
    executor = Executor(learner, learner.optimizers, CPU, enabled)
    learner.compute_gradient = executor.compile_guarded_function(compute_gradient)
    update = executor.compile_graph(learner.update_networks)
    scheduler = torch.optim.lr_scheduler.StepLR(learner.optimizers[0].optimizer, step_size=2, gamma=0.5)
    for index, optimizer_count in enumerate(optimizer_counts):
        on_update(index)
        executor.invalidate_stale_graphs()
        update(torch.randn(16, 3), optimizer_count=optimizer_count)
        scheduler.step()
    return executor


def assert_matches_eager(learner, **options):
    train_learner(reference := Learner(learner.network[1].momentum, learner.optimizers[0].factory), False, **options)
    torch.testing.assert_close(learner.state_dict(), reference.state_dict())


def test_dropout_batch_norm_shared_parameters_and_schedulers_compile_correctly(get_fallback_warnings):
    executor = train_learner(learner := Learner(), enabled=True)
    assert executor.mode is ExecutionMode.TRACED
    assert [len(graph.variants) for graph in executor.graphs] == [1]
    assert not get_fallback_warnings()
    assert learner.network[1].num_batches_tracked == 12
    assert_matches_eager(learner)


@pytest.mark.usefixtures("interpret_graphs")
@pytest.mark.parametrize(
    "name", ["SGD", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta", "RMSpropTF"]
)
@pytest.mark.filterwarnings("ignore:Detected call of")  # SGD has no state, so here even its first step is traced
def test_each_elementwise_optimizer_is_traced(name, get_fallback_warnings):
    optimizer_counts = [1] * 8
    learner = Learner(optimizer_class=get_optimizer_class(name))
    train_learner(learner, enabled=True, optimizer_counts=optimizer_counts)
    assert not get_fallback_warnings()
    assert_matches_eager(learner, optimizer_counts=optimizer_counts)


@pytest.mark.usefixtures("interpret_graphs")
def test_an_optimizer_whose_first_step_is_late_is_initialized_eagerly(get_fallback_warnings):
    optimizer_counts = [1, 1, 2, 2, 1, 2]
    executor = train_learner(learner := Learner(), enabled=True, optimizer_counts=optimizer_counts)
    assert [len(graph.variants) for graph in executor.graphs] == [2]
    assert not get_fallback_warnings()
    assert_matches_eager(learner, optimizer_counts=optimizer_counts)


@pytest.mark.usefixtures("interpret_graphs")
def test_a_tensor_read_as_a_number_is_not_frozen_into_the_graph(get_fallback_warnings):
    train_learner(learner := Learner(momentum=None), enabled=True)  # batch norm reads `num_batches_tracked`
    assert len(set(get_fallback_warnings())) == 1
    assert_matches_eager(learner)


@pytest.mark.usefixtures("interpret_graphs")
def test_an_attribute_that_keeps_changing_causes_an_eager_fallback(get_fallback_warnings):
    def train_with_changing_target(enabled):
        learner = Learner()
        executor = train_learner(learner, enabled, on_update=lambda index: setattr(learner, "target", -float(index)))
        assert executor.mode is ExecutionMode.EAGER
        return learner.state_dict()

    torch.testing.assert_close(train_with_changing_target(True), train_with_changing_target(False))
    assert "register_buffer" in get_fallback_warnings()[0]


def test_an_untested_torch_version_uses_only_torch_compile(monkeypatch, get_fallback_warnings):
    compile_options, compile_function = [], torch.compile

    def compile_without_inductor(function, **options):
        compile_options.append(options.pop("options"))
        return compile_function(function, backend="aot_eager", **options)

    monkeypatch.setattr(versions, "TESTED_TORCH_VERSIONS", ())
    monkeypatch.setattr(torch, "compile", compile_without_inductor)
    executor = train_learner(learner := Learner(), enabled=True)
    assert executor.mode is ExecutionMode.GUARDED
    assert compile_options == [{"fallback_random": True}]
    assert not get_fallback_warnings()
    assert_matches_eager(learner)


def test_the_installed_torch_version_is_listed_as_tested():
    assert versions.is_tested_torch_version()


@dataclasses.dataclass
class Record:
    values: dict[str, torch.Tensor]
    scale: int


@pytest.mark.usefixtures("interpret_graphs")
def test_each_layout_dtype_key_and_constant_gets_its_own_variant():
    def scale_values(record):
        return Record({key: value * record.scale for key, value in record.values.items()}, 1)

    graph = Executor(nn.Identity(), [], CPU, enabled=True).compile_graph(scale_values)
    matrix = torch.arange(4.0).view(2, 2)
    records = [Record({"a": tensor}, 2) for tensor in (matrix, matrix.t(), matrix.double(), matrix[0])]
    records += [Record({"b": matrix}, 2), Record({"a": matrix}, 3)]
    for record in 2 * records:
        torch.testing.assert_close(vars(graph(record)), vars(scale_values(record)))
    assert len(graph.variants) == len(records)
