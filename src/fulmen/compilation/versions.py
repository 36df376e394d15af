"""The PyTorch releases on which Fulmen uses private compiler API. On any other it uses only `torch.compile`."""

import torch

TESTED_TORCH_VERSIONS = ("2.11", "2.16")


def is_tested_torch_version() -> bool:
    major, minor, *_ = torch.__version__.split(".")
    return f"{major}.{minor}" in TESTED_TORCH_VERSIONS
