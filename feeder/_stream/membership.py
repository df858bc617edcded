"""Which clips a stream uses, and why it leaves out the others."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from feeder._batch.items import Integers, Items
from feeder._batch.kinds import Column, Speaker, Tokens
from feeder._corpus import Skipped
from feeder._errors import DataError, SettingsError
from feeder._plan import SplitSettings
from feeder._settings import suggest
from feeder._stream.clips import BUILT_IN_COLUMNS, UNKNOWN, StreamClips
from feeder._stream.config import StreamConfig
from feeder._stream.tables import remember

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class LeftOut:
    """The clips that one rule leaves out, and what there is to say about each."""

    cause: str
    clips: Integers
    detail: Callable[[int], str]

    def report(self, table: StreamClips) -> Iterator[Skipped]:
        for clip in self.clips.tolist():
            source, row = table.locate(clip)
            yield Skipped(*source.index.origin(row), f"{self.cause}: {self.detail(clip)}")


@dataclass(frozen=True)
class Membership:
    clips: Integers
    left_out: list[LeftOut]
    held_out: list[str]  # hashes that are in dev only so that dev is not empty

    def counts(self, table: StreamClips) -> Counter[str]:
        """Left-out clips by cause, with those that the corpora's indexes left out."""
        counts = Counter({rule.cause: len(rule.clips) for rule in self.left_out})
        counts["unusable in the corpus"] = sum(len(s.index.skipped) for s in table.sources)
        return +counts


class NoClipsError(DataError):
    """A stream's rules leave it nothing. `feeder check` still reports what they leave out."""

    def __init__(self, message: str, table: StreamClips, left_out: list[LeftOut]) -> None:
        super().__init__(message)
        self.table = table
        self.left_out = left_out


def decide_membership(
    table: StreamClips, config: StreamConfig, split: SplitSettings, held_out_file: Path
) -> Membership:
    usable = np.ones(len(table), dtype=bool)
    rules = []
    for cause, refused, detail in _rules(table, config):
        rules.append((cause, refused & usable, detail))
        usable &= ~refused

    side = np.ones(len(table), dtype=bool)
    held_out: list[str] = []
    if config.settings.split:
        is_dev = config.settings.split == "dev"
        dev, held_out = _dev_side(table.hashes(split.by), usable & is_dev, split, held_out_file)
        side = dev == is_dev
    left_out = [
        LeftOut(cause, np.flatnonzero(refused & side), detail)
        for cause, refused, detail in rules
        if (refused & side).any()
    ]
    membership = Membership(np.flatnonzero(usable & side), left_out, held_out)
    if not len(membership.clips):
        causes = [
            f"{len(rule.clips):,} {rule.cause} (such as {rule.detail(int(rule.clips[0]))})"
            for rule in left_out
        ]
        if not side.all():
            causes.append(f"{np.count_nonzero(~side):,} on the other side of [split]")
        message = f"{config.place} has no clips to serve. Of {len(table):,}: {'; '.join(causes)}."
        raise NoClipsError(f"{message} Loosen those settings, or add clips.", table, left_out)
    return membership


def _rules(
    table: StreamClips, config: StreamConfig
) -> Iterator[tuple[str, Mask, Callable[[int], str]]]:
    settings, builder = config.settings, config.builder
    seconds = table.frames / table.sample_rates

    def length(clip: int) -> str:
        return f"{seconds[clip]:.3g} s"

    if settings.min_seconds:
        yield "shorter than min_seconds", seconds < settings.min_seconds, length
    if settings.max_seconds:
        yield "longer than max_seconds", seconds > settings.max_seconds, length
    if builder.has(Tokens):
        yield "without text", table.token_counts == 0, table.id
        yield (
            "with symbols that the table lacks",
            table.with_unknown_symbols(),
            lambda clip: ", ".join(map(repr, table.unknown_symbols(clip))),
        )
    if builder.has(Speaker):
        yield (
            "with a speaker that the table lacks",
            table.speakers == UNKNOWN,
            lambda clip: repr(table.cell(clip, "speaker")),
        )
    everything = Items(table, np.arange(len(table)), builder.crop)
    for name, field in builder.fields.items():
        if name in builder.padded:
            empty = builder.padded[name].lengths(everything) == 0
            yield f"too short for one frame of `{name}`", empty, length
        elif isinstance(field, Column):
            yield _column_rule(table, field, config.place)


def _column_rule(
    table: StreamClips, field: Column, place: str
) -> tuple[str, Mask, Callable[[int], str]]:
    for source in table.sources:
        if field.column not in (known := [*BUILT_IN_COLUMNS, *source.index.extras]):
            raise SettingsError(
                f"{place}: the corpus `{source.name}` has no column `{field.column}`. "
                f"{suggest(field.column, known)}"
            )
    refused = np.zeros(len(table), dtype=bool)
    for clip in range(0 if field.dtype is None else len(table)):
        try:
            field.parse(table.cell(clip, field.column))
        except ValueError:
            refused[clip] = True
    cause = f"without a plain number in `{field.column}`"
    return cause, refused, lambda clip: repr(table.cell(clip, field.column))


def _dev_side(
    hashes: NDArray[np.uint64], candidates: Mask, split: SplitSettings, file: Path
) -> tuple[Mask, list[str]]:
    """If no candidate falls to dev, one is moved there, and remembered so that it stays."""

    def with_held_out(held_out: list[str]) -> tuple[Mask, list[str]]:
        held = np.isin(hashes, np.array([int(hash, 16) for hash in held_out], dtype=np.uint64))
        return split.in_dev(hashes) | held, [f"{hash:x}" for hash in np.unique(hashes[held])]

    dev, held_out = with_held_out(remember(file))
    if candidates.any() and not (dev & candidates).any():
        dev, held_out = with_held_out(remember(file, [f"{hashes[candidates].min():x}"]))
    return dev, held_out
