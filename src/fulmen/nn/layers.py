"""Stacks of dense layers."""

import itertools
from collections.abc import Callable, Sequence
from typing import Self, override

import torch
from torch import Tensor, nn
from torch.nn import functional

from fulmen.compilation.traceable import traceable

_MINUS_ONE = torch.tensor(-1.0)
_MIN_SIGMOID_SIZE = 8192  # elements. For fewer, the extra eager operations cost more than they save


def compute_tanh(x: Tensor) -> Tensor:
    """Compute `2 * sigmoid(2 * x) - 1` where that is faster than `torch.tanh`: on a CPU, if large or under Dynamo.

    It makes `act_batch` 1.5 times as fast at 1,024 rows. A traced graph has its own tanh: `compilation.activations`.
    """
    if torch.compiler.is_compiling():
        is_faster = torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting()
    else:
        is_faster = x.numel() >= _MIN_SIGMOID_SIZE
    if not is_faster or x.dtype != torch.float32 or x.is_cuda:
        return torch.tanh(x)
    return torch.add(_MINUS_ONE, (x + x).sigmoid_(), alpha=2)


def compute_elu(x: Tensor) -> Tensor:
    """The in-place ELU takes its gradient from its result, with no second exponential. A compiler removes the copy."""
    if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
        return functional.elu(x.clone(), inplace=True)
    return functional.elu(x)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": compute_tanh,
    "relu": torch.relu,
    "elu": compute_elu,
    "silu": functional.silu,
    "gelu": functional.gelu,
}


def initialize_orthogonal[Layer: nn.Module](layer: Layer, gain: float = 2**0.5) -> Layer:
    """Give `layer` orthogonal weights and a zero bias, on which PPO's scores depend (Engstrom et al. 2020)."""
    assert isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None
    with torch.no_grad():
        layer.weight.copy_(nn.init.orthogonal_(torch.empty(layer.weight.shape), gain))
        layer.bias.zero_()
    return layer


@traceable
class MLP(nn.Module):
    """A multilayer perceptron: `MLP([4, 64, 64, 2], "tanh")` maps [batch, 4] to float32 [batch, 2].

    Args:
        sizes: The input size, each hidden layer's size, and the output size.
        activation: A key of `ACTIVATIONS`, applied after each hidden layer. None means "relu".
        layer: Makes one layer from its input and output sizes.
        layer_norm: Whether to apply `nn.LayerNorm` between each hidden layer and its activation (Ba et al. 2016).
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str | None = None,
        layer: Callable[[int, int], nn.Module] = nn.Linear,
        *,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.activation = activation or "relu"
        self.layers = nn.ModuleList(layer(fan_in, fan_out) for fan_in, fan_out in itertools.pairwise(sizes))
        self.norms = nn.ModuleList(nn.LayerNorm(size) for size in sizes[1:-1]) if layer_norm else None

    @override
    def extra_repr(self) -> str:
        return f"activation={self.activation}"

    @override
    def forward(self, x: Tensor, *layer_arguments: bool) -> Tensor:
        *hidden_layers, output_layer = self.layers  # indexing a ModuleList takes longer than a small layer
        hidden = self._apply_hidden_layers(hidden_layers, x, layer_arguments)
        return output_layer(hidden, *layer_arguments).float()  # losses stay in float32 under mixed precision

    def compute_hidden(self, x: Tensor, *layer_arguments: bool) -> Tensor:
        """Return the input of the output layer."""
        *hidden_layers, _ = self.layers
        return self._apply_hidden_layers(hidden_layers, x, layer_arguments)

    def _apply_hidden_layers(self, layers: list[nn.Module], x: Tensor, layer_arguments: tuple[bool, ...]) -> Tensor:
        activation, norms = ACTIVATIONS[self.activation], self.norms
        for index, layer in enumerate(layers):
            x = layer(x, *layer_arguments)
            x = activation(x if norms is None else norms[index](x))
        return x

    def initialize_orthogonal(self, output_gain: float) -> Self:
        *hidden_layers, output_layer = self.layers
        for layer in hidden_layers:
            initialize_orthogonal(layer)
        initialize_orthogonal(output_layer, output_gain)
        return self


@traceable
class NoisyLinear(nn.Linear):
    """Factorised Gaussian noise on the weights (Fortunato et al. 2018), sampled at each call."""

    def __init__(self, fan_in: int, fan_out: int, sigma: float) -> None:
        super().__init__(fan_in, fan_out)
        self.weight_sigma = nn.Parameter(torch.full_like(self.weight, sigma * fan_in**-0.5))
        self.bias_sigma = nn.Parameter(torch.full_like(self.bias, sigma * fan_in**-0.5))

    @override
    def forward(self, x: Tensor, noisy: bool = False) -> Tensor:
        if not noisy:
            return super().forward(x)
        noise = torch.randn(self.in_features + self.out_features, device=x.device)
        input_noise, output_noise = (noise.sign() * noise.abs().sqrt()).split([self.in_features, self.out_features])
        weight = self.weight + self.weight_sigma * torch.outer(output_noise, input_noise)
        return functional.linear(x, weight, self.bias + self.bias_sigma * output_noise)
