"""Fast, exact deep reinforcement learning on PyTorch Lightning."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Imported on first use, so that `fulmen --help` does not wait for PyTorch.
_HOMES = {
    "A2C": "algorithms.a2c",
    "Algorithm": "algorithms.base",
    "ApeX": "algorithms.apex",
    "Block": "buffers.blocks",
    "Checkpoints": "callbacks.checkpoints",
    "DQN": "algorithms.dqn",
    "Evaluation": "data.evaluation",
    "Experience": "data.experience",
    "GAEBuffer": "buffers.rollout",
    "IMPALA": "algorithms.impala",
    "Loss": "algorithms.base",
    "MetricsFile": "callbacks.metrics_file",
    "Model": "nn.model",
    "PPO": "algorithms.ppo",
    "Policy": "nn.policy",
    "PrioritizedBuffer": "buffers.replay",
    "Progress": "callbacks.progress",
    "R2D2": "algorithms.r2d2",
    "Rainbow": "algorithms.rainbow",
    "RayCollector": "distributed.collection",
    "ReplayBuffer": "buffers.replay",
    "ReturnsBuffer": "buffers.rollout",
    "SAC": "algorithms.sac",
    "Spaces": "spaces",
    "Stop": "callbacks.stop",
    "TD3": "algorithms.td3",
    "TrajectoryBuffer": "buffers.trajectory",
    "Transitions": "buffers.transitions",
    "UsageError": "errors",
    "VTraceBuffer": "buffers.rollout",
    "load_policy": "analysis.loading",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    pass


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fulmen' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fulmen.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
