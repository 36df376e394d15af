import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fulmen.compilation import products
from fulmen.runtime.threads import use_threads

STOCK_PRODUCTS = {torch.ops.aten.mm.default, torch.ops.aten.addmm.default}
ONEDNN_PRODUCT = torch.ops.fulmen.product.default
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def prefer_onednn(monkeypatch):
    monkeypatch.setattr(products, "_should_use_onednn", lambda *shape: True)


def trace_with_rewrites(function, *arguments):
    """Return the rewritten graph, and the set of operators that it calls."""
    graph = make_fx(function, products.get_product_decompositions(), tracing_mode="fake")(*arguments)
    return graph, {node.target for node in graph.graph.nodes}


def make_matrix(row_count, column_count, transposed):
    return torch.randn(column_count, row_count).t() if transposed else torch.randn(row_count, column_count)


def assert_matches_naive_product(shape, transposed, with_bias):
    """Compare with a float64 sum of outer products. Return the operators of the rewritten graph."""
    torch.manual_seed(0)
    row_count, inner_size, column_count = shape
    left, right = (
        make_matrix(row_count, inner_size, transposed[0]),
        make_matrix(inner_size, column_count, transposed[1]),
    )
    bias = torch.randn(column_count)
    expected = sum(torch.outer(column, row) for column, row in zip(left.double().t(), right.double(), strict=True))

    def multiply_matrices(left, right, bias):
        return torch.addmm(bias, left, right) if with_bias else left.mm(right)

    graph, operators = trace_with_rewrites(multiply_matrices, left, right, bias)
    torch.testing.assert_close(graph(left, right, bias), (expected + with_bias * bias).float(), atol=2e-4, rtol=1e-5)
    return operators


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("transposed", [(False, False), (True, True)])
@pytest.mark.parametrize(
    "shape", [(5, 1, 3), (5, 4, 1), (4, 4, 1), (5, 1, 1), (1, 1, 3), (1, 4, 1), (8, 4, 64), (8, 64, 2)]
)
def test_a_tiny_product_or_one_with_a_vector_is_rewritten_elementwise(shape, transposed, with_bias):
    assert not assert_matches_naive_product(shape, transposed, with_bias) & STOCK_PRODUCTS


@needs_onednn
@pytest.mark.usefixtures("prefer_onednn")
@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("shape", [(170, 170, 170), (300, 96, 160)])
def test_a_large_product_is_rewritten_to_onednn(shape, transposed, with_bias):
    assert ONEDNN_PRODUCT in assert_matches_naive_product(shape, transposed, with_bias)


@pytest.mark.usefixtures("prefer_onednn")
@pytest.mark.parametrize("shape", [(64, 64, 64), (4096, 8, 256)])
def test_a_small_product_or_one_with_few_inputs_stays_in_blas(shape):
    with use_threads(1):
        assert assert_matches_naive_product(shape, (False, True), with_bias=True) & STOCK_PRODUCTS


@pytest.mark.parametrize("transposed", [(False, True), (True, False)])
@pytest.mark.parametrize(
    ("shape", "thread_count"),
    [
        ((256, 24, 20), 2),  # blocks of rows
        ((24, 256, 20), 2),  # blocks of the inner dimension
        ((256, 24, 3), 1),  # thin
        ((256, 24, 3), 4),
        ((24, 256, 3), 2),
        ((257, 24, 3), 2),  # thin, and not divisible
    ],
)
def test_a_thin_product_or_one_for_several_threads_is_rewritten_in_blocks(shape, thread_count, transposed):
    with use_threads(thread_count):
        assert torch.ops.aten.bmm.default in assert_matches_naive_product(shape, transposed, with_bias=True)


def test_a_bfloat16_product_is_not_rewritten():
    left, right = torch.ones(5, 4, dtype=torch.bfloat16), torch.ones(4, 1, dtype=torch.bfloat16)
    assert trace_with_rewrites(torch.mm, left, right)[1] & STOCK_PRODUCTS


@needs_onednn
@pytest.mark.usefixtures("prefer_onednn")
def test_gradients_through_rewritten_products_match_autograd():
    torch.manual_seed(0)
    shapes = [(256, 1), (128, 1), (128,), (160, 128), (160,), (1, 160), (1,)]
    tensors = [(torch.randn(shape) * shape[-1] ** -0.5).requires_grad_() for shape in shapes]

    def compute_gradients(features, *parameters):
        for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
            features = torch.nn.functional.linear(features, weight, bias).tanh()
        return torch.autograd.grad(features.square().mean(), parameters)

    graph, operators = trace_with_rewrites(compute_gradients, *tensors)
    assert ONEDNN_PRODUCT in operators
    with torch.no_grad():
        actual = graph(*tensors)
    torch.testing.assert_close(actual, compute_gradients(*tensors))
