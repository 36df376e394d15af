"""The correspondence between NumPy's dtypes and PyTorch's."""

import numpy as np
import torch


def get_torch_dtype(dtype: type | np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
