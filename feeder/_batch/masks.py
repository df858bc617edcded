"""SpecAugment's masks."""

from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

_Count = Annotated[int, Meta(ge=0, le=2**20)]


class Masks(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    time: _Count = 2
    time_width: _Count = 40
    time_share: Annotated[float, Meta(ge=0, le=1)] = 0.2
    frequency: _Count = 2
    frequency_width: _Count = 15
    value: float | None = None  # None: the clip's mean

    def apply(self, values: NDArray[Any], generator: np.random.Generator) -> None:
        """In place, on one clip's [..., bands, frames]."""
        value = values.mean(dtype=np.float32) if self.value is None else self.value
        widest = min(self.time_width, int(self.time_share * values.shape[-1]))
        axes = [(values, self.time, widest)]
        if values.ndim > 1:
            axes.append((values.swapaxes(-1, -2), self.frequency, self.frequency_width))
        for view, count, most in axes:
            size = view.shape[-1]
            for width in generator.integers(min(most, size) + 1, size=count):
                start = generator.integers(size - width + 1)
                view[..., start : start + width] = value
