"""Decides which entries are usable clips, and builds the columns of the index from them."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._codecs.array_refs import AUDIO
from feeder._core.arrays import Arrays
from feeder._core.errors import DataError
from feeder._corpus.columns import StringColumn, name_hashes, split_paths
from feeder._corpus.entry import FrameTiming, SkippedClip
from feeder._corpus.index.array_columns import lengths_of, mismatched_shapes, to_index_columns
from feeder._corpus.index.listing import CorpusListing
from feeder._corpus.index.probing import ProbeResults
from feeder._corpus.index.sample_range import apply_sample_range
from feeder._corpus.settings import CorpusSettings
from feeder._io.urls import as_path

# Stated ends are often rounded up, or were measured by another decoder.
MAX_OVERSHOOT_SECONDS = 0.5
# An array's length may differ from its audio's, because of windows that are not centred or frames
# of context. Such differences are well below this.
MAX_MISALIGNED_FRAMES = 16


def build_index_arrays(
    listing: CorpusListing, probes: ProbeResults, settings: CorpusSettings
) -> tuple[Arrays, dict[str, Any]]:
    """Build the arrays of an index, and the metadata that goes with them."""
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
    rows.drop_duplicate_ids(ids)
    if settings.start_sample or settings.stop_sample:
        starts, frames = starts + settings.start_sample, rows.cut_clips(settings, frames)
    keep, skipped = rows.keep, rows.skipped_clips()
    if not keep.any():
        if not settings.optional:
            raise _no_usable_clips_error(as_path(settings.path).absolute(), skipped)
        has_audio = True  # so that no field rejects the empty corpus

    ids = ids.select(keep)
    arrays: Arrays = {
        **ids.to_arrays("ids"),
        **listing.texts.select(keep).to_arrays("texts"),
        **listing.speakers.select(keep).to_arrays("speakers"),
        **listing.languages.select(keep).to_arrays("languages"),
        "starts": starts[keep],
        "frames": frames[keep],
        "sample_rates": probes.sample_rates[keep].astype(np.int32),
        "channels": np.where(probes.channels > 1, listing.channels, -1)[keep].astype(np.int16),
    }
    extras = []
    for name, column in listing.extras.items():
        if len((column := column.select(keep)).data):
            extras.append(name)
            arrays |= column.to_arrays(f"extras.{name}")
    array_metadata, hashed, unhashed = to_index_columns(listing.arrays, listing.metadata, keep)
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

    # These columns do not affect batches, so they are not part of the digest.
    arrays |= {
        "id_hashes": name_hashes(ids),
        "layouts": probes.audio_infos[keep],
        **({"blocks": listing.blocks[keep]} if len(listing.blocks) else {}),
        **unhashed,
        **split_paths(probes.paths.select(keep)),
        **listing.manifests.select(keep).to_arrays("manifests"),
        "lines": listing.lines[keep].astype(np.uint32),
        **StringColumn.of(each.file for each in skipped).to_arrays("skipped.files"),
        "skipped.lines": np.array([each.line for each in skipped], np.int64),
        **StringColumn.of(each.cause for each in skipped).to_arrays("skipped.causes"),
    }
    return arrays, {"digest": digest, "extras": extras, **metadata}


class _RowFilter:
    """Drops the unusable rows of a corpus listing, and records the first reason for each."""

    def __init__(self, listing: CorpusListing, probes: ProbeResults) -> None:
        self.keep = np.ones(len(listing), bool)
        self._listing = listing
        self._probes = probes
        self._causes: dict[int, str] = {}

    def drop_unreadable_audio(self) -> None:
        for row, cause in self._probes.errors.items():
            self._drop(row, f"{cause}: {self._probes.paths[row]}" if self._line(row) else cause)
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
                    self._drop(row, f"its array `{name}` does not last as its audio does: {counts}")

    def drop_empty_texts(self) -> None:
        if len(self._listing.texts.data):
            for row in self._kept_rows(np.diff(self._listing.texts.offsets) == 0):
                self._drop(row, "empty text" if self._line(row) else "empty text or no transcript")

    def resolve_spans(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Convert times to a first frame and a frame count, and drop spans outside the audio."""
        listing, probes = self._listing, self._probes
        rates, totals = probes.sample_rates, probes.frames
        # A duration alone only restates the file's length, unless other rows cut the same file.
        is_cut = np.isin(probes.files, probes.files[~np.isnan(listing.starts)])
        begins = np.nan_to_num(listing.starts)
        ends = np.where(is_cut, begins + listing.durations, np.nan)
        starts = np.clip(np.rint(begins * rates), 0, totals)
        stops = np.fmin(np.rint(ends * rates), totals)
        seconds = totals / np.maximum(rates, 1)
        outside = (begins < 0) | (ends > seconds + MAX_OVERSHOOT_SECONDS) | (begins >= seconds)
        for row in self._kept_rows(outside | (stops <= starts)):
            end = seconds[row] if np.isnan(ends[row]) else ends[row]
            cause = f"is outside the {seconds[row]:g} s of audio" if outside[row] else "is empty"
            self._drop(row, f"the span from {begins[row]:g} to {end:g} s {cause}")
        return starts.astype(np.int64), np.maximum(stops - starts, 0).astype(np.int64)

    def drop_duplicate_audio(self, starts: NDArray[np.int64], frames: NDArray[np.int64]) -> None:
        files = self._probes.files
        spans = np.column_stack((files, starts, frames, self._listing.channels))
        first: dict[bytes, int] = {}
        for row in self._kept_rows(np.bincount(files)[files] > 1):
            if (earlier := first.setdefault(spans[row].tobytes(), row)) != row:
                self._drop(row, f"duplicate audio: {self._describe(earlier)} has it already")

    def drop_duplicate_ids(self, ids: StringColumn) -> None:
        _, groups, counts = np.unique(name_hashes(ids), return_inverse=True, return_counts=True)
        first: dict[str, int] = {}
        for row in self._kept_rows(counts[groups] > 1):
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

    def _kept_rows(self, condition: NDArray[np.bool_]) -> list[int]:
        rows: list[int] = np.flatnonzero(condition & self.keep).tolist()
        return rows

    def _drop(self, row: int, cause: str) -> None:
        in_archive = self._listing.members[row, 0] > 0
        self._causes[row] = f"{cause}: {self._listing.ids[row]}" if in_archive else cause
        self.keep[row] = False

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
    """Give each row an id. A part of a file without its own id gets one like "a.wav@1.5-3.25"."""
    is_part = keep & ~listing.has_own_id & (frames != probes.frames)
    if not is_part.any():
        return listing.ids

    def seconds(frame: int, row: int) -> str:
        return f"{frame / probes.sample_rates.item(row):.4f}".rstrip("0").rstrip(".")

    stops = starts + frames
    return StringColumn.of(
        f"{name}@{seconds(starts.item(row), row)}-{seconds(stops.item(row), row)}"
        if is_part[row]
        else name
        for row, name in enumerate(listing.ids)
    )


def _digest(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for name, array in arrays.items():
        digest.update(f"{name}\0{array.nbytes}\0".encode())
        digest.update(array.data)
    return digest.hexdigest()[:32]


def _no_usable_clips_error(corpus: Path, skipped: list[SkippedClip]) -> DataError:
    if not skipped:
        return DataError(f"{corpus} holds no clips. Check the corpus's `path` and `format`.")
    lines = [f"{corpus} has no usable clip. {len(skipped):,} left out, such as:"]
    lines += [
        f"  {file}, line {line}: {cause}" if line else f"  {file}: {cause}"
        for file, line, cause in skipped[:3]
    ]
    if any("not found" in each.cause for each in skipped):
        lines.append("If the audio is elsewhere, set the corpus's `audio_root` to its folder.")
    return DataError("\n".join(lines))
