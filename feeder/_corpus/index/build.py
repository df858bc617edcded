"""Decides which entries are usable clips, and makes the index's arrays of them."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._codecs.array_refs import AUDIO, MEL
from feeder._core.arrays import Arrays, Ints
from feeder._core.errors import DataError, SettingsError
from feeder._corpus.columns import StringColumn, name_hashes, split_paths
from feeder._corpus.entry import FrameTiming, SkippedClip
from feeder._corpus.index.array_columns import ArrayColumn, lengths_of, odd_shapes, tabulate
from feeder._corpus.index.listing import Listing
from feeder._corpus.index.probing import Probes
from feeder._corpus.settings import CorpusSettings

# Stated ends are often rounded up, or were measured by another decoder.
MAX_OVERSHOOT_SECONDS = 0.5
# Windows that are not centred, and frames of context, stay well within this.
MAX_FRAMES_OUT_OF_STEP = 16


def build(
    listing: Listing, probes: Probes, settings: CorpusSettings
) -> tuple[Arrays, dict[str, Any]]:
    """The index's arrays, and the notes that go with them."""
    triage = _Triage(listing, probes)
    triage.drop_faulty_audio()
    triage.drop_odd_arrays()
    has_audio = triage.settle_audio()
    if has_audio:
        triage.drop_arrays_out_of_step()
    triage.drop_empty_texts()
    starts, frames = triage.place_spans()
    if not listing.facts.repeats_audio:
        triage.drop_repeated_audio(starts, frames)
    ids = _name_clips(listing, probes, starts, frames, triage.keep)
    triage.drop_repeated_ids(ids)
    if settings.start_sample or settings.stop_sample:
        starts, frames = starts + settings.start_sample, triage.cut_clips(settings, frames)
    keep, skipped = triage.keep, triage.report()
    if not keep.any():
        if not settings.optional:
            raise _nothing_usable(Path(settings.path).absolute(), skipped)
        has_audio = True  # so that no field need refuse it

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
    stored, deciding, placing = tabulate(listing.arrays, listing.facts, keep)
    arrays |= deciding
    facts = {"arrays": stored, "has_audio": has_audio, "symbols": listing.facts.symbols}
    # Left out where they say nothing, so that a corpus of audio files keeps its digest.
    is_plain = has_audio and not stored and listing.facts.symbols is None
    stated = np.frombuffer(json.dumps(facts, sort_keys=True).encode(), np.uint8)
    digest = _digest(arrays if is_plain else arrays | {"facts": stated})

    arrays |= {
        "id_hashes": name_hashes(ids),
        "layouts": probes.layouts[keep],
        **placing,
        **split_paths(probes.paths.select(keep)),
        **listing.manifests.select(keep).to_arrays("manifests"),
        "lines": listing.lines[keep].astype(np.uint32),
        **StringColumn.of(each.file for each in skipped).to_arrays("skipped.files"),
        "skipped.lines": np.array([each.line for each in skipped], np.int64),
        **StringColumn.of(each.cause for each in skipped).to_arrays("skipped.causes"),
    }
    return arrays, {"digest": digest, "extras": extras, **facts}


class _Triage:
    """Leaves rows out, each for the first cause that is found."""

    def __init__(self, listing: Listing, probes: Probes) -> None:
        self.keep = np.ones(len(listing), bool)
        self._listing = listing
        self._probes = probes
        self._causes: dict[int, str] = {}

    def drop_faulty_audio(self) -> None:
        for row, fault in self._probes.faults.items():
            self._drop(row, f"{fault}: {self._probes.paths[row]}" if self._line(row) else fault)
        for row in self._kept(self._listing.channels >= self._probes.channels):
            self._drop(row, f"the audio has no channel {self._listing.channels[row]}")

    def drop_odd_arrays(self) -> None:
        for row, cause in odd_shapes(self._listing.arrays, self.keep):
            self._drop(row, cause)

    def settle_audio(self) -> bool:
        """Whether most clips have audio at a known rate. Then all of them must."""
        listing = self._listing
        if listing.has_file.any():
            for row in self._kept(~listing.has_file):
                self._drop(row, "no audio file, though other clips have one")
            return True
        column = listing.arrays.columns.get(AUDIO)
        if column is None:
            return False
        is_mono = np.array([shape == () for shape in column.inner_shapes])[column.shape_codes]
        for row in set(column.rows[~is_mono].tolist()).intersection(self._kept(self.keep)):
            self._drop(row, f"its array `{AUDIO}` has more than one axis")
        is_silent = lengths_of(column, len(listing)) < 0
        has_rate = (
            listing.facts.sample_rate or listing.facts.timing or listing.sample_rates.max() > 0
        )
        if not has_rate or 2 * len(self._kept(is_silent)) >= self.keep.sum():
            return False
        for row in self._kept(is_silent):
            self._drop(row, f"no array `{AUDIO}`, though most clips have one")
        rates = np.unique(self._probes.sample_rates[self.keep])
        if len(rates) == 1:
            listing.facts.timing[AUDIO] = FrameTiming(rates.item(), 1)
        return True

    def drop_arrays_out_of_step(self) -> None:
        """A crop would pair such frames with the wrong samples. If most differ, it is by design."""
        listing, probes = self._listing, self._probes
        seconds = probes.frames / np.maximum(probes.sample_rates, 1)
        for name, (rate, hop) in listing.facts.timing.items():
            if column := listing.arrays.columns.get(name):
                lengths, due = lengths_of(column, len(listing)), seconds * rate / hop
                odd = self._kept((lengths >= 0) & (abs(lengths - due) > MAX_FRAMES_OUT_OF_STEP))
                for row in odd if 2 * len(odd) < len(self._kept(lengths >= 0)) else ():
                    counts = f"{lengths[row]:,} frames, not about {due[row]:,.0f}"
                    self._drop(row, f"its array `{name}` does not last as its audio does: {counts}")

    def drop_empty_texts(self) -> None:
        if len(self._listing.texts.data):
            for row in self._kept(np.diff(self._listing.texts.offsets) == 0):
                self._drop(row, "empty text" if self._line(row) else "empty text or no transcript")

    def place_spans(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The first frame and the frame count of each row."""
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
        for row in self._kept(outside | (stops <= starts)):
            end = seconds[row] if np.isnan(ends[row]) else ends[row]
            fault = f"is outside the {seconds[row]:g} s of audio" if outside[row] else "is empty"
            self._drop(row, f"the span from {begins[row]:g} to {end:g} s {fault}")
        return starts.astype(np.int64), np.maximum(stops - starts, 0).astype(np.int64)

    def drop_repeated_audio(self, starts: NDArray[np.int64], frames: NDArray[np.int64]) -> None:
        files = self._probes.files
        spans = np.column_stack((files, starts, frames, self._listing.channels))
        first: dict[bytes, int] = {}
        for row in self._kept(np.bincount(files)[files] > 1):
            if (earlier := first.setdefault(spans[row].tobytes(), row)) != row:
                self._drop(row, f"duplicate audio: {self._describe(earlier)} has it already")

    def drop_repeated_ids(self, ids: StringColumn) -> None:
        _, groups, counts = np.unique(name_hashes(ids), return_inverse=True, return_counts=True)
        first: dict[str, int] = {}
        for row in self._kept(counts[groups] > 1):
            if (earlier := first.setdefault(ids[row], row)) != row:
                self._drop(row, f"duplicate id: {self._describe(earlier)} has {ids[row]} already")

    def cut_clips(self, settings: CorpusSettings, frames: NDArray[np.int64]) -> NDArray[np.int64]:
        left = cut(self._listing, settings, frames, self._probes.sample_rates, self.keep)
        for row in self._kept(left == 0):
            self._drop(row, f"nothing is left after `start_sample`: it has {frames[row]:,} samples")
        return left

    def report(self) -> list[SkippedClip]:
        """All that is left out, here or by the reader, in the corpus's order."""
        placed = [
            (row, SkippedClip(self._file(row), self._line(row), cause))
            for row, cause in self._causes.items()
        ]
        return [each for _, each in sorted(self._listing.skipped + placed, key=lambda x: x[0])]

    def _kept(self, condition: NDArray[np.bool_]) -> list[int]:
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


def _name_clips(
    listing: Listing,
    probes: Probes,
    starts: NDArray[np.int64],
    frames: NDArray[np.int64],
    keep: NDArray[np.bool_],
) -> StringColumn:
    """A part of a file that has no id of its own is named like "talk.wav@1.5-3.25"."""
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


def _nothing_usable(corpus: Path, skipped: list[SkippedClip]) -> DataError:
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


# MERGED: Narrows every clip to the samples from `start_sample` to `stop_sample`.


def cut(
    listing: Listing,
    settings: CorpusSettings,
    frames: Ints,
    rates: Ints,
    keep: NDArray[np.bool_],
) -> Ints:
    """Narrows the listing's timed arrays. Gives each row's new length: 0 if any part is empty."""
    _refuse_untimed(listing, settings)
    start, stop = settings.start_sample, settings.stop_sample
    frames = np.maximum((frames if stop is None else np.minimum(frames, stop)) - start, 0)
    for name, column in listing.arrays.columns.items():
        timing = listing.facts.timing.get(name)
        if timing is None and name != AUDIO:
            continue
        kept = keep[column.rows]
        for rate in np.unique(rates[column.rows[kept]]).tolist():
            first, last = (
                _frame(settings, setting, name, rate, timing or FrameTiming(rate, 1))
                for setting in ("start_sample", "stop_sample")
            )
            _narrow(column, kept & (rates[column.rows] == rate), first or 0, last)
        frames[column.rows[column.lengths == 0]] = 0
    return frames


def _narrow(column: ArrayColumn, chosen: NDArray[np.bool_], first: int, last: int | None) -> None:
    lengths = column.lengths[chosen]
    column.places["offset"][chosen] += np.minimum(lengths, first) * column.places["step"][chosen]
    if last is not None:
        lengths = np.minimum(lengths, last)
    column.lengths[chosen] = np.maximum(lengths - first, 0)


def _frame(
    settings: CorpusSettings, setting: str, name: str, rate: int, timing: FrameTiming
) -> int | None:
    """The frame of the array `name` that begins at the sample which `setting` gives."""
    if (sample := getattr(settings, setting)) is None:
        return None
    frame, rest = divmod(sample * timing.sample_rate, rate * timing.hop_length)
    if rest:
        step = rate * timing.hop_length / timing.sample_rate
        raise SettingsError(
            f"`{setting} = {sample}` falls inside a frame of the array `{name}` in "
            f"{settings.path}. Choose a multiple of {step:g}."
        )
    return int(frame)


def _refuse_untimed(listing: Listing, settings: CorpusSettings) -> None:
    """Cutting the audio and not its mel would put them out of step unnoticed."""
    columns, timing = listing.arrays.columns, listing.facts.timing
    can_cut = timing or AUDIO in columns or listing.has_file.any()
    for name, column in columns.items():
        has_frames = any(column.inner_shapes) and column.lengths.min() < column.lengths.max()
        if name not in timing and name != AUDIO and (has_frames or name == MEL or not can_cut):
            raise SettingsError(
                f"{settings.path} does not say how its array `{name}` runs along the audio, so "
                "that cannot be cut. Remove `start_sample` and `stop_sample`, or save "
                "`sample_rate` and `hop_length` with the arrays."
            )
