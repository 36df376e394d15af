import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from fulmen.compilation.activations import get_activation_decompositions
from fulmen.compilation.loops import get_loop_decompositions
from fulmen.compilation.tracing import compile_without_guards
from fulmen.nn.layers import compute_elu

aten = torch.ops.aten


def trace_decomposed(function, *arguments):
    """Return the graph, and the set of operators that it calls."""
    table = get_activation_decompositions() | get_loop_decompositions()
    graph = make_fx(function, table, tracing_mode="fake")(*arguments)
    return graph, {node.target for node in graph.graph.nodes}


def test_compiled_tanh_and_elu_are_accurate_and_bounded_over_the_whole_float_range():
    near_saturation = torch.arange(7, 8.5, 2**-21, dtype=torch.float64).float()  # every float32 there
    magnitudes = torch.cat([torch.logspace(-30, 38, 100_001), near_saturation, torch.tensor([0, math.inf, math.nan])])
    x = torch.cat([magnitudes, -magnitudes])

    tanh, elu = compile_without_guards(lambda x: [x.tanh(), compute_elu(x)], [x.clone()])([x])

    torch.testing.assert_close(tanh.double(), x.double().tanh(), rtol=4e-7, atol=0, equal_nan=True)
    torch.testing.assert_close(elu.double(), functional.elu(x.double()), rtol=4e-7, atol=0, equal_nan=True)
    assert tanh.nan_to_num().abs().max() == 1


@pytest.mark.parametrize(
    ("activation", "operator"),
    [(torch.tanh, aten.tanh.default), (lambda x: functional.elu(x.clone(), inplace=True), aten.elu_.default)],
)
def test_a_decomposed_activation_keeps_its_gradient(activation, operator):
    def compute_gradient(x):
        return torch.autograd.grad(activation(x).sum(), x)

    x = torch.linspace(-20, 20, 101).requires_grad_()
    graph, operators = trace_decomposed(compute_gradient, x)
    assert operator not in operators
    torch.testing.assert_close(graph(x.detach()), compute_gradient(x), atol=1e-6, rtol=0)


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize(("row_count", "is_blocked"), [(512, True), (513, False), (64, False)])
def test_a_sum_over_many_rows_is_computed_in_blocks(row_count, is_blocked, keepdim):
    matrix = torch.randint(100, (row_count, 3)).float()
    graph, operators = trace_decomposed(lambda matrix: matrix.sum(0, keepdim=keepdim), matrix)
    assert (aten.view.default in operators) == is_blocked
    assert torch.equal(graph(matrix), matrix.sum(0, keepdim=keepdim))


@pytest.mark.parametrize("dim", [2, -1])
@pytest.mark.parametrize(("choice_count", "is_decomposed"), [(3, True), (20, False)])
def test_a_gather_among_few_choices_ignores_the_other_values(choice_count, is_decomposed, dim):
    def gather_with_gradient(values, index):
        selected = values.gather(dim, index)
        return selected, *torch.autograd.grad(selected.square().sum(), values)

    values, index = torch.randn(5, 2, choice_count), torch.randint(1, choice_count, (5, 2, 1))
    values[..., 0] = -math.inf
    graph, operators = trace_decomposed(gather_with_gradient, values.requires_grad_(), index)
    assert operators.isdisjoint({aten.gather.default, aten.scatter_add.default}) == is_decomposed
    torch.testing.assert_close(graph(values.detach(), index), gather_with_gradient(values, index))
