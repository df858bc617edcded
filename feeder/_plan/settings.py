"""The settings that decide which clips an epoch holds, and in what order."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from feeder._wire.address import BatchSize
from feeder._wire.limits import MAX_BATCH_SIZE

Positive = Annotated[float, Meta(gt=0)]


class PlanSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    shuffle: bool = True
    drop_last: bool = False
    max_batch_size: BatchSize = MAX_BATCH_SIZE
    quadratic_seconds: Positive | None = None
    step_multiple: Annotated[int, Meta(ge=1, le=4096)] = 1
    repeat: Annotated[float, Meta(gt=0, le=1e6)] = 1.0
    weights: dict[str, Annotated[float, Meta(gt=0, le=1e12)]] | None = None
    balance: Literal["speaker", "language"] | None = None
    temperature: Annotated[float, Meta(ge=1)] | None = None
    utterances: BatchSize | None = None

    def __post_init__(self) -> None:
        if self.weights is not None and self.balance is not None:
            raise ValueError("`weights` and `balance` both set the mix; keep one of them")
        if self.temperature is not None and self.balance is None:
            raise ValueError('`temperature` needs `balance = "speaker"` or `"language"`')


class SplitSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    dev_fraction: Annotated[float, Meta(gt=0, lt=1)] = 0.02
    by: Literal["clip", "speaker"] = "clip"

    def in_dev(self, hashes: NDArray[np.uint64]) -> NDArray[np.bool_]:
        """A name's side depends on its own hash alone, so new clips move no old one."""
        return hashes < np.uint64(int(self.dev_fraction * 2**64))
