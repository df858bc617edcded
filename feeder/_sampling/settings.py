"""The settings that decide which clips an epoch holds, and in what order."""

from itertools import pairwise
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from feeder._wire.address import BatchSize, EpochLayout
from feeder._wire.limits import MAX_BATCH_SIZE

Positive = Annotated[float, Meta(gt=0)]
Boundaries = Annotated[tuple[Annotated[int, Meta(ge=0, le=2**40)], ...], Meta(max_length=1024)]


class SamplerSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A stream's settings for shuffling, mixing and batching its clips."""

    shuffle: bool = True
    drop_last: bool = False
    equal_rows: bool = False
    max_batch_size: BatchSize = MAX_BATCH_SIZE
    count_padding: bool = True
    quadratic_seconds: Positive | None = None
    step_multiple: Annotated[int, Meta(ge=1, le=4096)] = 1
    repeat: Annotated[float, Meta(gt=0, le=1e6)] = 1.0
    weights: dict[str, Annotated[float, Meta(gt=0, le=1e12)]] | None = None
    balance: Literal["speaker", "language"] | None = None
    temperature: Annotated[float, Meta(ge=1)] | None = None
    utterances: BatchSize | None = None
    sampler: Literal["length", "random", "sorted", "speaker", "even", "endless", "vits"] = "length"
    buckets: Boundaries = ()
    bucket_by: str | None = None
    repeat_below: Annotated[int, Meta(ge=0, le=10**6)] = 0
    budget_field: str | None = None
    pack_length: Annotated[int, Meta(ge=1, le=2**24)] | None = None

    def __post_init__(self) -> None:
        if self.budget_field and self.quadratic_seconds:
            raise ValueError("`budget_field` does not count seconds; remove `quadratic_seconds`")
        if self.pack_length:
            self._check_packing()
        if self.weights is not None and self.balance is not None:
            raise ValueError("`weights` and `balance` both set the mix; keep one of them")
        if self.temperature is not None and self.balance is None:
            raise ValueError('`temperature` needs `balance = "speaker"` or `"language"`')
        if self.sampler == "even" and (not self.balance or self.temperature):
            raise ValueError(
                '`sampler = "even"` needs `balance = "language"` or `"speaker"`, and no '
                "`temperature`"
            )
        if self.sampler == "vits" and not self.buckets:
            raise ValueError('`sampler = "vits"` needs `buckets`, such as [32, 300, 400]')
        if self.buckets:
            self._check_buckets()
        if self.utterances and (
            self.weights or self.balance or self.buckets or self.sampler not in ("length", "random")
        ):
            raise ValueError(
                "`utterances` visits all speakers alike, in random order; remove `weights`, "
                "`balance`, `buckets` and `sampler`"
            )

    def batch_size(self, layout: EpochLayout) -> int:
        """Return the number of rows in a full batch, for a layout that has a `batch_size`."""
        return min(layout.batch_size or 1, self.max_batch_size)

    def _check_packing(self) -> None:
        if not self.budget_field:
            raise ValueError('`pack_length` needs the field that it counts: budget_field = "NAME"')
        if self.buckets or self.utterances or self.sampler not in ("length", "random"):
            raise ValueError(
                "`pack_length` decides which examples share a batch; remove `sampler`, `buckets` "
                "and `utterances`"
            )

    def _check_buckets(self) -> None:
        if len(self.buckets) < 2 or any(low >= high for low, high in pairwise(self.buckets)):
            raise ValueError("give `buckets` two or more rising boundaries, such as [32, 300, 400]")
        if self.bucket_by is None:
            raise ValueError("`buckets` needs `bucket_by`, the field whose frames they count")
        if self.sampler in ("speaker", "even", "endless"):
            raise ValueError(
                f'`sampler = "{self.sampler}"` mixes lengths; change it, or set `buckets = []`'
            )


class SplitSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `[split]` settings, which divide the clips into a training set and a dev set."""

    dev_fraction: Annotated[float, Meta(gt=0, lt=1)] = 0.02
    by: Literal["clip", "speaker"] = "clip"

    def in_dev(self, hashes: NDArray[np.uint64]) -> NDArray[np.bool_]:
        """Mark the dev clips. Each depends only on its own hash, so new clips move no old one."""
        return hashes < np.uint64(int(self.dev_fraction * 2**64))
