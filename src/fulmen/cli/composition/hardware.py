"""Selecting a run's devices, and the corresponding arguments of Lightning's Trainer."""

import dataclasses
from typing import Self, override

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import ClusterEnvironment
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from fulmen.cli.composition.build import qualify_setting_errors
from fulmen.cli.composition.device_choice import DeviceChoice
from fulmen.config.factories import make_factory
from fulmen.config.tree import Config
from fulmen.errors import UsageError
from fulmen.runtime.lightning import UNUSABLE_CUDA, FlatDDPStrategy
from fulmen.settings import PositiveCount, validate_arguments

_PRECISIONS = {"32": "32-true", "32-true": "32-true", "bf16": "bf16-mixed", "bf16-mixed": "bf16-mixed"}


@dataclasses.dataclass(frozen=True)
class Hardware:
    gpu_indices: list[int]
    """The CUDA devices of each node. Empty on the CPU."""
    ranks_per_node: int
    node_count: int
    other_arguments: Config
    """The rest of `trainer.*`."""
    reason: str | None = None
    """Why `trainer=auto` has chosen these devices."""
    is_gpu_optional: bool = False
    """Whether the settings leave the choice between this one GPU and the CPU to `apply_choice`."""

    @property
    def rank_count(self) -> int:
        return self.ranks_per_node * self.node_count

    @property
    def backend(self) -> str:
        return "nccl" if self.gpu_indices else "gloo"

    def apply_choice(self, choice: DeviceChoice) -> Self:
        gpu_indices = self.gpu_indices if choice.device_type == "cuda" else []
        return dataclasses.replace(self, gpu_indices=gpu_indices, reason=choice.reason, is_gpu_optional=False)

    def get_device(self, local_rank: int) -> torch.device:
        return torch.device("cuda", self.gpu_indices[local_rank]) if self.gpu_indices else torch.device("cpu")

    def check_trainer_arguments(self, cluster: ClusterEnvironment) -> None:
        """Let Lightning validate the user's own arguments, before a run directory is created."""
        if self.other_arguments.keys() - {"precision"}:
            try:
                Trainer(**self.build_trainer_arguments(cluster), logger=False)
            except (MisconfigurationException, TypeError, ValueError) as error:
                raise UsageError(f"trainer: {error}") from None

    def build_trainer_arguments(self, cluster: ClusterEnvironment) -> Config:
        arguments = {key: _build_argument(value, key) for key, value in self.other_arguments.items()}
        plugins = arguments.pop("plugins", None) or []
        plugins = plugins if isinstance(plugins, list) else [plugins]
        return arguments | {
            "accelerator": "cuda" if self.gpu_indices else "cpu",
            "devices": self.gpu_indices or self.ranks_per_node,
            "num_nodes": self.node_count,
            "strategy": FlatDDPStrategy() if self.rank_count > 1 else "auto",
            "plugins": [cluster, *(_build_argument(plugin, "plugins") for plugin in plugins)],
        }

    @override
    def __str__(self) -> str:
        if self.rank_count == 1:
            text = "1 GPU" if self.gpu_indices else "1 CPU"
        else:
            text = f"{self.rank_count} {'GPUs' if self.gpu_indices else 'CPU ranks'}"
        if self.node_count > 1:
            text += f" on {self.node_count} nodes"
        return f"{text} ({self.reason})" if self.reason else text


def choose_hardware(trainer_settings: Config) -> Hardware:
    arguments = dict(trainer_settings)
    accelerator = str(arguments.pop("accelerator", "auto")).lower()
    if accelerator not in ("auto", "cpu", "gpu", "cuda"):
        raise UsageError(f"trainer.accelerator={accelerator} is not supported. Choose from: auto, cpu, gpu.")
    if (strategy := str(arguments.pop("strategy", "auto")).lower()) not in ("auto", "ddp"):
        raise UsageError(f"trainer.strategy={strategy} is not supported. trainer.devices alone sets up the ranks.")
    if (precision := str(arguments.get("precision", "32")).lower()) not in _PRECISIONS:
        raise UsageError(f"trainer.precision={precision} is not supported. Use 32-true or bf16-mixed.")
    arguments["precision"] = _PRECISIONS[precision]

    gpu_count, gpu_status = (0, None) if accelerator == "cpu" else _count_usable_gpus()
    requested_devices = arguments.pop("devices", 1)
    if requested_devices in ("auto", -1):
        requested_devices = max(gpu_count, 1)
    has_indices = isinstance(requested_devices, list)
    with qualify_setting_errors("trainer"):
        ranks_per_node, node_count = _validate_counts(
            len(requested_devices) if has_indices else requested_devices, arguments.pop("num_nodes", 1)
        )
    gpu_indices = requested_devices if has_indices else list(range(ranks_per_node))
    if set(gpu_indices) <= set(range(gpu_count)):
        is_optional = accelerator == "auto" and ranks_per_node * node_count == 1 and not has_indices
        return Hardware(gpu_indices, ranks_per_node, node_count, arguments, is_gpu_optional=is_optional)
    if accelerator in ("gpu", "cuda"):
        raise UsageError(f"trainer=gpu with trainer.devices={requested_devices}, but {gpu_status}. Try trainer=cpu.")
    return Hardware([], ranks_per_node, node_count, arguments, reason=gpu_status)


def _count_usable_gpus() -> tuple[int, str]:
    """Return their number, and a clause that explains it."""
    count = torch.cuda.device_count()
    if count and not torch.cuda.is_available():  # the count comes from NVML, which accepts any driver
        return 0, UNUSABLE_CUDA
    return count, f"CUDA has {count or 'no'} device{'' if count == 1 else 's'}"


@validate_arguments
def _validate_counts(devices: PositiveCount, num_nodes: PositiveCount) -> tuple[int, int]:
    return devices, num_nodes


def _build_argument(node: object, name: str) -> object:
    return make_factory(node, f"trainer.{name}")() if isinstance(node, dict) else node
