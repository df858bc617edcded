"""Arrays -> tensors over the same memory."""

from typing import Any

import numpy as np


def as_tensor(value: Any) -> Any:
    import torch

    if not isinstance(value, np.ndarray):
        return torch.as_tensor(value)
    # Torch does not know the bfloat16 that ml_dtypes gives NumPy.
    if value.dtype.kind == "V" and value.dtype.name == "bfloat16":
        return torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(value)
