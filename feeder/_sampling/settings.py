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
    """Whether each epoch has a new random order. With `false`, the stream serves the clips in the
    order of the corpus, with the same crops in every epoch."""
    drop_last: bool = False
    """Drops a few clips from each epoch, so that every batch is full. Each shuffle drops other
    clips. A stream that is too small for one full step keeps all its clips."""
    equal_rows: bool = False
    """Gives all ranks the same number of rows at each step, as `all_gather` requires. Feeder fills
    the smaller batches with copies of other clips of that step, within the batch limit, and marks
    the copies in `batch.repeated`. Apart from these copies, each clip still appears once."""
    max_batch_size: BatchSize = MAX_BATCH_SIZE
    """The largest number of rows in a batch. It is mainly useful with `batch_seconds` or
    `batch_tokens`."""
    count_padding: bool = True
    """Whether padding counts towards `batch_seconds` or `batch_tokens`. With `false`, the limit
    applies to the [sum of the clips' lengths](sampling.md#a-budget-without-padding)."""
    quadratic_seconds: Positive | None = None
    """Makes batches of long clips smaller, for models with attention. A clip of L seconds counts as
    `L + L² / quadratic_seconds` towards `batch_seconds`."""
    step_multiple: Annotated[int, Meta(ge=1, le=4096)] = 1
    """Makes the number of steps in an epoch a multiple of this number, for gradient
    accumulation."""
    repeat: Annotated[float, Meta(gt=0, le=1e6)] = 1.0
    """The size of an epoch, as a multiple of the stream's number of clips. It may be a fraction."""
    weights: dict[str, Annotated[float, Meta(gt=0, le=1e12)]] | None = None
    """Each corpus's share of the clips in an epoch, such as `{ lj = 3, mine = 1 }`."""
    balance: Literal["speaker", "language"] | None = None
    """Gives every speaker, or every language, an equal share of an epoch. Use it in place of
    `weights`."""
    temperature: Annotated[float, Meta(ge=1)] | None = None
    """Weakens `balance`. A speaker or language with n clips gets a share in proportion to
    `n ** (1 / temperature)`, so a temperature of 1 keeps the natural shares."""
    utterances: BatchSize | None = None
    """The number of clips for each speaker in a batch, for the GE2E loss of speaker encoders. A
    batch has `batch_size / utterances` speakers, and each speaker's clips are different and in
    adjacent rows. An epoch uses each speaker once (or `repeat` times), with a new random choice of
    clips. Speakers with too few clips are left out and reported."""
    sampler: Literal["length", "random", "sorted", "speaker", "even", "endless", "vits"] = "length"
    """Decides which clips share a batch. [Samplers](sampling.md#samplers) describes each choice."""
    buckets: Boundaries = ()
    """Increasing length boundaries, such as `[32, 300, 400]`, in frames of the field that
    `bucket_by` must name. A bucket holds the lengths above one boundary, up to and including the
    next. At each step, all ranks get clips from the same bucket. Clips outside all buckets are left
    out and reported. `[]` removes a recipe's buckets."""
    bucket_by: str | None = None
    """The field whose length `buckets` and `sampler = "sorted"` use. The length is counted before
    any crop. For a `function` field, it is the length of [the function's
    output](../guides/token-models.md#token-budgets)."""
    repeat_below: Annotated[int, Meta(ge=0, le=10**6)] = 0
    """Repeats small data sets, as GPT-SoVITS does. If the stream's corpora have n clips in total
    and n is below this number, an epoch uses each clip `max(2, repeat_below // n)` times. Feeder
    counts n before the stream's filters, but without the clips that lack an array which the stream
    needs."""
    budget_field: str | None = None
    """The field whose length `batch_tokens` and `pack_length` count. With `batch_size`, it only
    decides which clips have a similar length."""
    pack_length: Annotated[int, Meta(ge=1, le=2**24)] | None = None
    """[Packs](../guides/token-models.md#packing) several examples into each row, and makes the rows
    this wide. It needs `budget_field`."""

    def __post_init__(self) -> None:
        if self.budget_field and self.quadratic_seconds:
            raise ValueError("`budget_field` does not count seconds; remove `quadratic_seconds`")
        if self.pack_length:
            self._check_packing()
        if self.weights is not None and self.balance is not None:
            raise ValueError("`weights` and `balance` cannot be used together; keep one of them")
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
                "`utterances` samples all speakers equally often, in random order; remove "
                "`weights`, `balance`, `buckets` and `sampler`"
            )

    def batch_size(self, layout: EpochLayout) -> int:
        """Return the number of rows in a full batch, for a layout that has a `batch_size`."""
        return min(layout.batch_size or 1, self.max_batch_size)

    def _check_packing(self) -> None:
        if not self.budget_field:
            raise ValueError(
                '`pack_length` needs the name of the field to pack; add budget_field = "NAME"'
            )
        if self.buckets or self.utterances or self.sampler not in ("length", "random"):
            raise ValueError(
                "`pack_length` decides which examples share a batch; remove `sampler`, `buckets` "
                "and `utterances`"
            )

    def _check_buckets(self) -> None:
        if len(self.buckets) < 2 or any(low >= high for low, high in pairwise(self.buckets)):
            raise ValueError(
                "give `buckets` two or more increasing boundaries, such as [32, 300, 400]"
            )
        if self.bucket_by is None:
            raise ValueError(
                "`buckets` needs `bucket_by`, the name of the field whose frames are counted"
            )
        if self.sampler in ("speaker", "even", "endless"):
            raise ValueError(
                f'`sampler = "{self.sampler}"` does not work with buckets; choose another sampler, '
                "or set `buckets = []`"
            )


class SplitSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `[split]` settings, which divide the clips into a training set and a dev set."""

    dev_fraction: Annotated[float, Meta(gt=0, lt=1)] = 0.02
    """The fraction of the clips, or of the speakers, that goes to the dev split."""
    by: Literal["clip", "speaker"] = "clip"
    """With `"clip"`, each clip is assigned to a split by itself. With `"speaker"`, all clips of a
    speaker go to the same split."""

    def in_dev(self, hashes: NDArray[np.uint64]) -> NDArray[np.bool_]:
        """Mark the dev clips. Each depends only on its own hash, so new clips move no old one."""
        return hashes < np.uint64(int(self.dev_fraction * 2**64))
