"""Whether a run under `trainer=auto` is faster on the CPU or on a GPU.

The estimate depends on the settings alone, and never on a timer, so that runs repeat exactly.
"""

from typing import NamedTuple

from torch import nn

from fulmen.algorithms.base import Algorithm
from fulmen.algorithms.footprint import count_trained_weights
from fulmen.compilation.executor import find_capture_obstacle
from fulmen.data.experience import Experience
from fulmen.optim.optimizer import FlatOptimizer


class DeviceChoice(NamedTuple):
    device_type: str
    reason: str


class _Costs(NamedTuple):
    """In seconds. A product is one row of a batch times one weight."""

    optimizer_step: float
    update_product: float
    acting_call: float
    acting_product: float
    memory_factor: float
    """Of `optimizer_step`, for a recurrent policy."""


# These approximate the rates of ppo_cartpole and sac_pendulum on an H200 and on its host's CPU. A GPU's time is that
# of launching kernels, until it is far ahead of the CPU.
_CPU_COSTS = _Costs(1.5e-4, 6e-11, 1.5e-5, 2e-11, memory_factor=4)
_CAPTURED_COSTS = _Costs(4e-4, 0, 8e-5, 0, memory_factor=5)
_EAGER_GPU_COSTS = _Costs(3e-3, 0, 3e-4, 0, memory_factor=5)


def choose_device(algorithm: Algorithm, experience: Experience) -> DeviceChoice:
    if experience.env_device is not None and experience.env_device.type == "cuda":
        return DeviceChoice("cuda", "the simulator is on it")
    if any(isinstance(module, nn.Conv2d | nn.Conv3d) for module in algorithm.modules()):
        return DeviceChoice("cuda", "convolutions are faster on a GPU")
    obstacle = find_capture_obstacle(algorithm, _list_optimizers(algorithm))
    is_captured = algorithm.compilation is not False and obstacle is None
    gpu_seconds = _estimate_step_seconds(algorithm, experience, _CAPTURED_COSTS if is_captured else _EAGER_GPU_COSTS)
    if gpu_seconds < _estimate_step_seconds(algorithm, experience, _CPU_COSTS):
        return DeviceChoice("cuda", "networks and batches of this size are faster on a GPU")
    return DeviceChoice("cpu", "networks and batches this small are faster on the CPU; trainer=gpu takes the GPU")


def _estimate_step_seconds(algorithm: Algorithm, experience: Experience, costs: _Costs) -> float:
    """Return the time of acting and updating per env step. The env's own time is left out."""
    data = experience.get_data_spec()
    fixed_seconds = costs.optimizer_step * len(_list_optimizers(algorithm))
    if algorithm.policy.state_size:
        fixed_seconds *= costs.memory_factor
    product_count = algorithm.make_data_request(data).batch_size * count_trained_weights(algorithm)
    update_seconds = algorithm.count_updates_per_step(data) * (fixed_seconds + costs.update_product * product_count)
    if experience.collector:  # Ray's actors act on their CPUs
        return update_seconds
    acting_seconds = costs.acting_call / data.num_envs + costs.acting_product * count_trained_weights(algorithm.policy)
    return update_seconds + acting_seconds


def _list_optimizers(algorithm: Algorithm) -> list[FlatOptimizer]:
    return [value for value in vars(algorithm).values() if isinstance(value, FlatOptimizer)]
