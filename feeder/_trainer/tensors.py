"""Arrays -> tensors over the same memory."""

from typing import Any

import numpy as np


def as_tensor(value: Any) -> Any:
    import torch

    # Torch does not know the bfloat16 that ml_dtypes gives NumPy.
    if isinstance(value, np.ndarray) and value.dtype.type.__name__ == "bfloat16":
        return torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else torch.as_tensor(value)
