"""Decides which entries are usable clips, and builds the columns of the index from them."""

import hashlib
import json
import re
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._codecs.array_refs import AUDIO
from feeder._core.arrays import Arrays
from feeder._core.errors import DataError
from feeder._corpus.columns import StringColumn, name_hashes
from feeder._corpus.entry import FrameTiming, SkippedClip
from feeder._corpus.index.array_columns import (
    ArrayColumns,
    lengths_of,
    mismatched_shapes,
    split_attached,
    to_index_columns,
    without_mismatched,
)
from feeder._corpus.index.large_arrays import RowSelection, find_repeats, row_blocks
from feeder._corpus.index.listing import CorpusListing
from feeder._corpus.index.probing import ProbeResults
from feeder._corpus.index.repeated_keys import with_shard_names
from feeder._corpus.index.sample_range import apply_sample_range
from feeder._corpus.parsing.manifests import AUDIO_SUFFIX, SEVERAL_AUDIO_FILES
from feeder._corpus.settings import CorpusSettings
from feeder._io.urls import as_path

# Stated ends are often rounded up, or were measured by another decoder.
MAX_OVERSHOOT_SECONDS = 0.5
# An array's length may differ from its audio's, because of windows that are not centred or frames
# of context. Such differences are well below this.
MAX_MISALIGNED_FRAMES = 16

_MAX_ARRAY_PROBLEMS = 1000
# Raise the revision when a reader or a probe finds something else in the same files.
_REVISION = 3
_SEVERAL_FILES = re.compile(rf"{AUDIO_SUFFIX}[\s,;+|&'].*{AUDIO_SUFFIX}")
# Such as fairseq's `a.wav:0:16000`. Some tools count samples there, and others bytes or seconds.
_WITH_POSITION = re.compile(rf".*({AUDIO_SUFFIX}|\.(zip|tar|ark))(:|#t=)[\d:.,]*\d")
_POSITION_IN_PATH = (
    "a position after the file name is not supported; "
    "list plain audio files, and give a span in `start` and `end` columns"
)


def is_outdated(metadata: dict[str, Any]) -> bool:
    """Whether an index is from an earlier release, which may have misread the corpus."""
    return bool(metadata.get("revision", 1) < _REVISION)


def build_index_arrays(
    listing: CorpusListing, probes: ProbeResults, settings: CorpusSettings
) -> tuple[Arrays, dict[str, Any]]:
    """Build the arrays of an index, and the metadata that goes with them."""
    listing.arrays, attached = split_attached(listing.arrays)
    rows = _RowFilter(listing, probes)
    rows.drop_unreadable_audio()
    rows.drop_mismatched_shapes()
    has_audio = rows.require_audio_if_usual()
    if has_audio:
        rows.drop_misaligned_arrays()
    rows.drop_empty_texts()
    starts, frames = rows.resolve_spans()
    if not listing.metadata.repeats_audio:
        rows.drop_duplicate_audio(starts, frames)
    ids = _clip_ids(listing, probes, starts, frames, rows.keep)
    ids = with_shard_names(ids, listing, probes, rows.keep)
    id_hashes = listing.id_hashes if ids is listing.ids else name_hashes(ids)
    rows.drop_duplicate_ids(ids, id_hashes)
    if settings.start_sample or settings.stop_sample:
        starts, frames = starts + settings.start_sample, rows.cut_clips(settings, frames)
        attached = attached._replace(columns={})  # they state no timing, so they cannot be cut
    keep, skipped = rows.keep, rows.skipped_clips()
    if not keep.any():
        if not settings.optional:
            path = as_path(settings.path).absolute()
            raise _no_usable_clips_error(path, skipped, bool(attached.columns))
        has_audio = True  # so that no field rejects the empty corpus

    kept = RowSelection(keep, listing.folder)
    channels = np.where(probes.channels > 1, listing.channels.astype(np.int16), np.int16(-1))
    arrays: Arrays = {
        **kept.strings(ids).to_arrays("ids"),
        **kept.strings(listing.texts).to_arrays("texts"),
        **kept.categories(listing.speakers).to_arrays("speakers"),
        **kept.categories(listing.languages).to_arrays("languages"),
        "starts": kept.numbers(starts),
        "frames": kept.numbers(frames),
        "sample_rates": kept.numbers(probes.sample_rates),
        "channels": kept.numbers(channels),
    }
    extras = []
    for name, column in listing.extras.items():
        if len((column := kept.strings(column)).data):
            extras.append(name)
            arrays |= column.to_arrays(f"extras.{name}")
    array_metadata, hashed, unhashed = to_index_columns(
        listing.arrays, listing.metadata, keep, listing.folder
    )
    arrays |= hashed
    metadata = {
        "arrays": array_metadata,
        "has_audio": has_audio,
        "symbols": listing.metadata.symbols,
    }
    # Default metadata is not hashed, so that a corpus of only audio files keeps its older digest.
    is_default = has_audio and not array_metadata and listing.metadata.symbols is None
    encoded = np.frombuffer(json.dumps(metadata, sort_keys=True).encode(), np.uint8)
    digest = _digest(arrays if is_default else arrays | {"facts": encoded})

    attached_metadata, attached_columns, problems = _attach(attached, listing, rows)
    metadata |= {
        "arrays": array_metadata | attached_metadata,
        "array_problems": problems,
        "revision": _REVISION,
    }

    # These columns do not affect batches, so they are not part of the digest.
    arrays |= {
        "id_hashes": kept.numbers(id_hashes),
        "layouts": kept.numbers(probes.audio_infos),
        **({"blocks": kept.numbers(listing.blocks)} if len(listing.blocks) else {}),
        **unhashed,
        **attached_columns,
        **kept.categories(probes.paths.folders).to_arrays("folders"),
        **kept.strings(probes.paths.names).to_arrays("names"),
        **kept.categories(listing.manifests).to_arrays("manifests"),
        "lines": kept.numbers(listing.lines),
        **StringColumn.of(each.file for each in skipped).to_arrays("skipped.files"),
        "skipped.lines": np.array([each.line for each in skipped], np.int64),
        **StringColumn.of(each.cause for each in skipped).to_arrays("skipped.causes"),
    }
    return arrays, {"digest": digest, "extras": extras, **metadata}


def _attach(
    attached: ArrayColumns, listing: CorpusListing, rows: "_RowFilter"
) -> tuple[dict[str, Any], Arrays, list[SkippedClip]]:
    """Return the attached arrays' metadata and columns, and the first of their problems.

    Each gets a digest of its own, for the fingerprints of the streams that use it.
    """
    attached = without_mismatched(attached, rows.keep)
    metadata, hashed, unhashed = to_index_columns(
        attached, listing.metadata, rows.keep, listing.folder
    )
    for name, own in metadata.items():
        facts = np.frombuffer(json.dumps(own, sort_keys=True).encode(), np.uint8)
        columns = {part: hashed[f"arrays.{name}.{part}"] for part in ("lengths", "checksums")}
        own["digest"] = _digest(columns | {"facts": facts})
    problems = sorted(each for column in attached.columns.values() for each in column.problems)
    kept = [(row, cause) for row, cause in problems if rows.keep[row]][:_MAX_ARRAY_PROBLEMS]
    return metadata, hashed | unhashed, [rows.report(row, cause) for row, cause in kept]


class _RowFilter:
    """Drops the unusable rows of a corpus listing, and records the first reason for each."""

    def __init__(self, listing: CorpusListing, probes: ProbeResults) -> None:
        self.keep = np.ones(len(listing), bool)
        self._listing = listing
        self._probes = probes
        self._causes: dict[int, str] = {}

    def drop_unreadable_audio(self) -> None:
        for row, cause in self._probes.errors.items():
            path = self._probes.paths[row]
            if "not found" in cause and _SEVERAL_FILES.search(path):
                cause = SEVERAL_AUDIO_FILES
            elif "not found" in cause and (match := _WITH_POSITION.match(path)):
                cause, path = _POSITION_IN_PATH, match[0]
            self._drop(row, f"{cause}: {path}" if self._line(row) else cause)
        for row in self._kept_rows(self._listing.channels >= self._probes.channels):
            self._drop(row, f"the audio has no channel {self._listing.channels[row]}")

    def drop_mismatched_shapes(self) -> None:
        for row, cause in mismatched_shapes(self._listing.arrays, self.keep):
            self._drop(row, cause)

    def require_audio_if_usual(self) -> bool:
        """Whether most clips have audio at a known rate. If so, drop the clips that have none."""
        listing = self._listing
        if listing.has_file.any():
            for row in self._kept_rows(~listing.has_file):
                self._drop(row, "no audio file, though other clips have one")
            return True
        column = listing.arrays.columns.get(AUDIO)
        if column is None:
            return False
        is_mono = np.array([shape == () for shape in column.inner_shapes])[column.shape_codes]
        for row in set(column.rows[~is_mono].tolist()).intersection(self._kept_rows(self.keep)):
            self._drop(row, f"its array `{AUDIO}` has more than one axis")
        lacks_audio = lengths_of(column, len(listing)) < 0
        has_rate = (
            listing.metadata.sample_rate
            or listing.metadata.timing
            or listing.sample_rates.max() > 0
        )
        if not has_rate or 2 * len(self._kept_rows(lacks_audio)) >= self.keep.sum():
            return False
        for row in self._kept_rows(lacks_audio):
            self._drop(row, f"no array `{AUDIO}`, though most clips have one")
        rates = np.unique(self._probes.sample_rates[self.keep])
        if len(rates) == 1:
            listing.metadata.timing[AUDIO] = FrameTiming(rates.item(), 1)
        return True

    def drop_misaligned_arrays(self) -> None:
        """Drop clips whose array is longer or shorter than their audio.

        A crop would pair such frames with the wrong samples. But if most clips differ, that is
        intended, and all are kept.
        """
        listing, probes = self._listing, self._probes
        seconds = probes.frames / np.maximum(probes.sample_rates, 1)
        seconds = np.where(np.isnan(listing.starts + listing.durations), seconds, listing.durations)
        for name, (rate, hop) in listing.metadata.timing.items():
            if column := listing.arrays.columns.get(name):
                lengths, expected = lengths_of(column, len(listing)), seconds * rate / hop
                misaligned = self._kept_rows(
                    (lengths >= 0) & (abs(lengths - expected) > MAX_MISALIGNED_FRAMES)
                )
                for row in (
                    misaligned if 2 * len(misaligned) < len(self._kept_rows(lengths >= 0)) else ()
                ):
                    counts = f"{lengths[row]:,} frames, not about {expected[row]:,.0f}"
                    self._drop(
                        row, f"its array `{name}` does not match the length of its audio: {counts}"
                    )

    def drop_empty_texts(self) -> None:
        is_empty, has_file = np.diff(self._listing.texts.offsets) == 0, self._listing.has_file
        # Beside clips with audio, the rows without any are not clips, and their texts do not count.
        if not (is_empty[has_file] if has_file.any() else is_empty).all():
            for row in self._kept_rows(is_empty):
                self._drop(row, "empty text" if self._line(row) else "empty text or no transcript")

    def resolve_spans(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Convert times to a first frame and a frame count, and drop spans outside the audio."""
        files, totals = self._probes.files, self._probes.frames
        # A duration alone only restates the file's length, unless other rows cut the same file.
        is_cut = np.zeros(len(files), bool)
        is_cut[files[~np.isnan(self._listing.starts)]] = True
        starts = np.zeros(len(files), np.int64)
        if not is_cut.any():
            return starts, totals
        frames = np.empty_like(starts)
        for block in row_blocks(len(files)):
            starts[block], frames[block] = self._resolve_block(block, is_cut[files[block]])
        return starts, frames

    def _resolve_block(
        self, block: slice, is_cut: NDArray[np.bool_]
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        rates, totals = self._probes.sample_rates[block], self._probes.frames[block]
        begins = np.nan_to_num(self._listing.starts[block])
        ends = np.where(is_cut, begins + self._listing.durations[block], np.nan)
        starts = np.clip(np.rint(begins * rates), 0, totals)
        stops = np.fmin(np.rint(ends * rates), totals)
        seconds = totals / np.maximum(rates, 1)
        outside = (begins < 0) | (ends > seconds + MAX_OVERSHOOT_SECONDS) | (begins >= seconds)
        for at in np.flatnonzero((outside | (stops <= starts)) & self.keep[block]).tolist():
            end = seconds[at] if np.isnan(ends[at]) else ends[at]
            times = f"from {begins[at]:g} to {end:g} s"
            if outside[at]:
                cause = f"the span is outside its audio: {times}, in a file of {seconds[at]:g} s"
            else:
                cause = f"the span {'is reversed' if end < begins[at] else 'is empty'}: {times}"
            self._drop(block.start + at, cause)
        return starts, np.maximum(stops - starts, 0)

    def drop_duplicate_audio(self, starts: NDArray[np.int64], frames: NDArray[np.int64]) -> None:
        files = self._probes.files
        is_shared = self.keep & (np.bincount(files) > 1)[files]
        repeats = find_repeats(is_shared, files, starts, frames, self._listing.channels)
        for row, earlier in zip(*(each.data for each in repeats), strict=True):
            self._drop(row, f"duplicate audio: {self._describe(earlier)} has the same audio")

    def drop_duplicate_ids(self, ids: StringColumn, hashes: NDArray[np.uint64]) -> None:
        first: dict[str, int] = {}
        for row in np.union1d(*find_repeats(self.keep, hashes)).data:
            if (earlier := first.setdefault(ids[row], row)) != row:
                self._drop(row, f"duplicate id: {self._describe(earlier)} has {ids[row]} already")

    def cut_clips(self, settings: CorpusSettings, frames: NDArray[np.int64]) -> NDArray[np.int64]:
        rates = self._probes.sample_rates
        left = apply_sample_range(self._listing, settings, frames, rates, self.keep)
        for row in self._kept_rows(left == 0):
            self._drop(row, f"nothing is left after `start_sample`: it has {frames[row]:,} samples")
        return left

    def skipped_clips(self) -> list[SkippedClip]:
        """All clips that were dropped here or by the format's reader, in the corpus's order."""
        dropped = [
            (row, SkippedClip(self._file(row), self._line(row), cause))
            for row, cause in self._causes.items()
        ]
        return [each for _, each in sorted(self._listing.skipped + dropped, key=lambda x: x[0])]

    def report(self, row: int, cause: str) -> SkippedClip:
        """Says where the row is listed, for a `cause` that does not drop it."""
        return SkippedClip(self._file(row), self._line(row), self._with_id(row, cause))

    def _kept_rows(self, condition: NDArray[np.bool_]) -> list[int]:
        rows: list[int] = np.flatnonzero(condition & self.keep).tolist()
        return rows

    def _drop(self, row: int, cause: str) -> None:
        self._causes[row] = self._with_id(row, cause)
        self.keep[row] = False

    def _with_id(self, row: int, cause: str) -> str:
        is_in_tar = not self._line(row) and self._file(row).lower().endswith(".tar")
        in_archive = is_in_tar or self._probes.offsets[row] > 0
        return f"{cause}: {self._listing.ids[row]}" if in_archive else cause

    def _file(self, row: int) -> str:
        return self._listing.manifests.name_of(row) or self._probes.paths[row]

    def _line(self, row: int) -> int:
        return int(self._listing.lines[row])

    def _describe(self, row: int) -> str:
        return f"line {self._line(row)}" if self._line(row) else self._file(row)


def _clip_ids(
    listing: CorpusListing,
    probes: ProbeResults,
    starts: NDArray[np.int64],
    frames: NDArray[np.int64],
    keep: NDArray[np.bool_],
) -> StringColumn:
    """Give each row an id.

    Without its own id, a part of a file gets one like "a.wav@1.5-3.25", and a channel that a column
    chooses gets one like "a.wav#1".
    """
    is_part = keep & ~listing.has_own_id & (frames != probes.frames)
    is_channel = keep & ~listing.has_own_id & (listing.channels >= 0) & (probes.channels > 1)
    is_channel &= any(use.role == "channel" for use in listing.metadata.columns.values())
    if not is_part.any() and not is_channel.any():
        return listing.ids

    def seconds(frame: int, row: int) -> str:
        return f"{frame / probes.sample_rates.item(row):.4f}".rstrip("0").rstrip(".")

    def full_id(row: int, name: str) -> str:
        if is_part[row]:
            name += f"@{seconds(starts.item(row), row)}-{seconds(stops.item(row), row)}"
        return f"{name}#{listing.channels[row]}" if is_channel[row] else name

    stops = starts + frames
    return StringColumn.of(starmap(full_id, enumerate(listing.ids)))


def _digest(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for name, array in arrays.items():
        digest.update(f"{name}\0{array.nbytes}\0".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:32]


def _no_usable_clips_error(corpus: Path, skipped: list[SkippedClip], has_arrays: bool) -> DataError:
    if not skipped:
        return DataError(f"{corpus} holds no clips. Check the corpus's `path` and `format`.")
    lines = [f"{corpus} has no usable clip. {len(skipped):,} left out, such as:"]
    lines += [
        f"  {file}, line {line}: {cause}" if line else f"  {file}: {cause}"
        for file, line, cause in skipped[:3]
    ]
    if any("not found" in each.cause for each in skipped):
        lines.append("If the audio is elsewhere, set the corpus's `audio_root` to its folder.")
        if has_arrays:
            lines.append('To serve only the arrays, ignore the audio: columns = ["-=audio"].')
    if any("transcript file" in each.cause for each in skipped):
        lines.append("To train without the transcripts, ignore their column with `columns`.")
    return DataError("\n".join(lines))
