"""The Loader's plain arguments, checked like settings."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from feeder._settings import parse
from feeder._wire.address import BatchSeconds, BatchSize, Count, Name, Seed, WorldSize
from feeder._wire.limits import MAX_PREFETCH

Output = Literal["torch", "numpy", "tuple"]
OnMismatch = Literal["raise", "restart_epoch"]


class Arguments(Struct, frozen=True):
    stream: Name
    rank: Count | None
    world_size: WorldSize | None
    seed: Seed | None
    batch_size: BatchSize | None
    batch_seconds: BatchSeconds | None
    output: Output
    prefetch: Annotated[int, Meta(ge=1, le=MAX_PREFETCH)]
    timeout: Annotated[float, Meta(gt=0)] | None
    on_mismatch: OnMismatch

    def __post_init__(self) -> None:
        if self.batch_size and self.batch_seconds:
            raise ValueError("`batch_size` and `batch_seconds` are both given; keep one")


def check_arguments(**given: object) -> Arguments:
    plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in given.items()}
    return parse(plain, "Loader", Arguments)
