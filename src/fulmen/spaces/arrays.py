"""NumPy arrays from the values that envs return."""

from typing import Any

import numpy as np


def convert_to_array(value: Any) -> np.ndarray:
    """Like `np.asarray`, and also for tensors that require gradients, are on a device or are in bfloat16."""
    try:
        return np.asarray(value)
    except (RuntimeError, TypeError):
        if isinstance(value, list | tuple):
            return np.asarray([convert_to_array(item) for item in value])
        if not hasattr(value, "detach"):
            raise
    tensor = value.detach().cpu()
    return np.asarray(tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor)
