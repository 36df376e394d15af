"""Refusing sizes that cannot fit in memory, before anything of that size is allocated. Estimates are lower bounds."""

import itertools

from torch import nn

from fulmen.buffers.ram import check_memory_fits, get_usable_bytes
from fulmen.buffers.rollout import RolloutBuffer
from fulmen.errors import UsageError
from fulmen.nn.encoders import estimate_feature_count
from fulmen.nn.model import Model
from fulmen.nn.policy import Policy
from fulmen.protocol import DataSpec
from fulmen.spaces import Spaces

_BYTES_PER_WEIGHT = 4 * 5  # the float32 weight, its gradient before and after flattening, and Adam's two moments
_GATE_COUNTS = {"lstm": 4, "gru": 3}


def check_networks_fit(
    spaces: Spaces, model: Model, output_size: int, network_count: int = 1, **other_settings: int
) -> None:
    """For `network_count` networks of this shape. `other_settings` are the `algo` keys that the sizes include."""
    input_size, hidden_sizes, memory_weights = estimate_feature_count(spaces, model), model.hidden_sizes or (), 0
    settings = [f"model.hidden_sizes={list(hidden_sizes)}"]
    settings += [f"algo.{key}={value}" for key, value in other_settings.items()]
    sizes = [input_size, *hidden_sizes, output_size]
    if model.memory in _GATE_COUNTS:
        memory_weights = _GATE_COUNTS[model.memory] * model.memory_size * (input_size + model.memory_size)
        sizes[0] = model.memory_size
        settings.append(f"model.memory_size={model.memory_size}")
    weights = memory_weights + sum((fan_in + 1) * fan_out for fan_in, fan_out in itertools.pairwise(sizes))
    description = f"{', '.join(settings)}, with {input_size:,} inputs and {output_size:,} outputs"
    _check_weights_fit(network_count * weights, description)


def _check_weights_fit(weight_count: int, description: str) -> None:
    if (byte_count := weight_count * _BYTES_PER_WEIGHT) > (available := get_usable_bytes()):
        raise UsageError(
            f"The networks do not fit in memory: {description}. Their {weight_count:,} weights need "
            f"{byte_count / 1e9:,.1f} GB with gradients and optimizer state, "
            f"and {available / 1e9:,.1f} GB is available."
        )


def count_trained_weights(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


def check_run_fits(algorithm: nn.Module, policy: Policy, data: DataSpec, local_rank_count: int) -> None:
    """Check the networks of all local ranks, a rollout and a minibatch. A replay checks its own capacity."""
    spaces, buffer = data.spaces, data.buffer
    obs_bytes = sum(part.size * part.dtype.itemsize for part in spaces.stored_parts)

    description = f"model.hidden_sizes={list(policy.model.hidden_sizes or ())}, on {local_rank_count} rank(s)"
    _check_weights_fit(local_rank_count * count_trained_weights(algorithm), description)

    if isinstance(buffer, RolloutBuffer):
        buffer.check_size(spaces, data.num_envs, policy.state_size, local_rank_count)
    if batch_size := getattr(algorithm, "batch_size", None):
        activations = sum(module.out_features for module in policy.modules() if isinstance(module, nn.Linear))
        check_memory_fits("algo.batch_size", batch_size, obs_bytes + 2 * 4 * activations, local_rank_count)
