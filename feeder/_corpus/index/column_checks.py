"""Settles the meanings of manifest columns that only the audio can tell.

In `a.wav|2000|Go on.`, the number may be speaker 2000, or two seconds. A `stop` of 8000 may count
milliseconds or samples. Channel 1 may be the left one or the right one.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Doubles, Ints
from feeder._core.errors import DataError
from feeder._corpus.columns import CategoryColumn, CategoryColumnBuilder, StringColumn
from feeder._corpus.entry import ColumnUse
from feeder._corpus.formats.folder import folder_speakers
from feeder._corpus.index.build import MAX_OVERSHOOT_SECONDS
from feeder._corpus.index.listing import CorpusListing
from feeder._corpus.index.probing import ProbeResults
from feeder._corpus.parsing.infer_roles import FRAMES, FROM_0, SAMPLES, SECONDS, UNSURE
from feeder._corpus.parsing.schema import IGNORED, columns_setting
from feeder._corpus.settings import CorpusSettings

_ROWS_TO_CHECK = 1000
_UNITS_PER_SECOND = (1000, 8000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)
_MIN_DISTINCT_VALUES = 20  # with fewer, a correlation means little
# A duration that is this close to its file's only restates it, rounded or by another decoder.
_ROUNDING_SECONDS = 0.1
_MIN_SPAN_SECONDS = 0.3

_Uses = Mapping[str, ColumnUse]


def settle_spans_and_channels(
    listing: CorpusListing, probes: ProbeResults, settings: CorpusSettings
) -> None:
    """Each manifest that a pattern matches gets the result that it would have on its own."""
    metadata = listing.metadata
    roles = {
        use.role
        for columns in (metadata.columns, *metadata.columns_by_manifest.values())
        for use in columns.values()
    }
    # A column that has only its default value takes no memory, but cannot be written.
    if roles & {"start", "end"}:
        listing.starts = np.require(listing.starts, requirements="W")
        listing.durations = np.require(listing.durations, requirements="W")
    if "channel" in roles:
        listing.channels = np.require(listing.channels, requirements="W")
    for manifest in _manifests(listing, probes):
        try:
            _settle_spans(manifest, settings)
            _settle_channels(manifest, settings)
        except DataError as error:
            if len(metadata.columns_by_manifest) < 2:
                raise
            raise DataError(
                f"{error} The setting applies to every manifest that the pattern matches. If this "
                "one differs from the others, give it a [corpora.NAME] table of its own."
            ) from None
    metadata.columns |= _merge_columns(metadata.columns_by_manifest)


class _Manifest:
    """One manifest's columns, and views of its rows in the listing and in the probe results."""

    def __init__(
        self, name: str, columns: _Uses, rows: slice, listing: CorpusListing, probes: ProbeResults
    ) -> None:
        self.name, self.columns = name, columns
        self.starts, self.durations = listing.starts[rows], listing.durations[rows]
        self.span_samples, self.channels = listing.span_samples[rows], listing.channels[rows]
        self.has_file, self.file_frames = listing.has_file[rows], probes.frames[rows]
        self.file_rates, self.file_channels = probes.sample_rates[rows], probes.channels[rows]


def _manifests(listing: CorpusListing, probes: ProbeResults) -> Iterator[_Manifest]:
    if not len(listing):
        return
    by_name = listing.metadata.columns_by_manifest
    firsts = (np.flatnonzero(np.diff(listing.manifests.codes)) + 1).tolist() if by_name else []
    for first, end in pairwise([0, *firsts, len(listing)]):
        name = listing.manifests.name_of(first)
        columns = by_name.get(name, listing.metadata.columns)
        yield _Manifest(name, columns, slice(first, end), listing, probes)


def _merge_columns(by_manifest: Mapping[str, _Uses]) -> dict[str, ColumnUse]:
    """Lists a column once for each way in which it was read."""
    merged: dict[str, ColumnUse] = {}
    seen = set()
    for manifest, columns in by_manifest.items():
        for name, use in columns.items():
            if (name, use.role, use.unit) not in seen:
                seen.add((name, use.role, use.unit))
                merged[f"{name} in {Path(manifest).name}" if name in merged else name] = use
    return merged


def _settle_spans(manifest: _Manifest, settings: CorpusSettings) -> None:
    """Converts the rows' times to seconds in their own files, or raises if that needs a guess."""
    columns, starts, durations = manifest.columns, manifest.starts, manifest.durations
    uses = _with_roles(columns, "start", "end")
    if uses and not _with_roles(columns, "end"):
        uses |= _with_roles(columns, "duration")
    else:  # a duration then only restates the length of a span or a file
        _set_aside(_with_roles(columns, "duration"))
    if not uses:
        return
    rates = np.maximum(manifest.file_rates, 1)
    totals = manifest.file_frames / rates
    if manifest.span_samples.any():
        starts += manifest.span_samples[:, 0] / rates
        durations += manifest.span_samples[:, 1] / rates

    spans = _SpanSample(manifest)
    units = {use.unit for use in uses.values()}
    is_inferred = any(use.is_inferred for use in uses.values())
    may_have_other_unit = units <= {"", FRAMES, UNSURE} and spans.are_whole_numbers
    scales: list[float | Doubles] = [1, 0.001, 1 / spans.rates] if may_have_other_unit else [1]
    fits, *others = map(spans.fit, scales)
    fits &= not (units & {FRAMES, UNSURE} and len(spans.rates))
    if UNSURE in units and is_inferred and any(map(spans.cover_files, scales)):
        starts[:] = np.nan
        _set_aside(uses)
        return
    if (is_inferred or not fits) and any(map(spans.describe_sources, scales)):
        # Only a span that is far shorter than its file cannot be meant as the whole file.
        is_part = (starts + durations <= totals) & (durations < totals / 2)
        starts[~is_part] = np.nan
        if not is_part.any():
            _set_aside(uses)
        return
    if (
        not fits
        and others == [False, True]
        and UNSURE not in units
        and spans.are_plausible_samples()
    ):
        starts /= rates
        durations /= rates
    elif not fits and (is_inferred or any(others)):
        raise _unknown_unit_error(manifest.name, settings, uses)
    for use in uses.values():
        use.unit = (use.unit or SECONDS) if fits else SAMPLES

    # Where other rows have a start, an empty one stands for 0.
    starts[np.isnan(starts) & (durations < totals - _ROUNDING_SECONDS)] = 0


class _SpanSample:
    """The times of some rows from all over a manifest, and the lengths of their audio."""

    def __init__(self, manifest: _Manifest) -> None:
        starts, durations = manifest.starts, manifest.durations
        is_span = (starts > 0) | ((starts == 0) & (durations > 0))
        rows = np.flatnonzero(is_span & (manifest.file_frames > 0) & manifest.has_file)
        rows = rows[:: len(rows) // _ROWS_TO_CHECK + 1]
        self.rates = manifest.file_rates[rows].astype(np.float64)
        self._totals = manifest.file_frames[rows] / self.rates
        self._starts, self._lengths = starts[rows], np.nan_to_num(durations[rows])
        self.are_whole_numbers = not (self._starts % 1).any() and not (self._lengths % 1).any()

    def fit(self, scale: float | Doubles) -> bool:
        """Whether at least half of the spans lie in their audio, with `scale` seconds a unit."""
        starts, ends = self._starts * scale, (self._starts + self._lengths) * scale
        is_inside = (starts < self._totals) & (ends <= self._totals + MAX_OVERSHOOT_SECONDS)
        return bool(2 * is_inside.sum() >= len(is_inside))

    def describe_sources(self, scale: float | Doubles) -> bool:
        """Whether the files are cut already, and the times say where in a longer recording.

        Most spans are then as long as their files, and so they would end beyond them.
        """
        starts, lengths = self._starts * scale / self._totals, self._lengths * scale / self._totals
        is_whole_file = abs(lengths - 1) < 0.1
        ends_beyond = is_whole_file & (starts + lengths > 1.1)
        return bool(
            2 * is_whole_file.sum() > len(starts) and 2 * ends_beyond.sum() > np.sum(starts > 0)
        )

    def cover_files(self, scale: float | Doubles) -> bool:
        """Whether most spans have about the length of their files, as voice activity does."""
        lengths = self._lengths * scale / self._totals
        return bool(2 * np.sum((lengths > 0.5) & (lengths < 2)) >= len(lengths))

    def are_plausible_samples(self) -> bool:
        """Small numbers fit any file as samples, so the spans must not be too short for speech."""
        is_too_short = self._lengths / self.rates < _MIN_SPAN_SECONDS
        could_be_milliseconds = self._lengths / 1000 < 2 * self._totals
        return bool(np.mean(is_too_short & could_be_milliseconds & (self._lengths > 0)) < 0.5)


def _unknown_unit_error(file: str, settings: CorpusSettings, uses: _Uses) -> DataError:
    def setting(unit: str) -> str:
        return columns_setting(settings.columns, {x: f"{uses[x].role}_{unit}" for x in uses})

    names = " and ".join(f'"{name}"' for name in uses)
    has_pairs = all("=" in each for each in settings.columns or ())
    unused = {x: x if has_pairs and use.is_inferred else IGNORED for x, use in uses.items()}
    return DataError(
        f"Cannot tell the unit of {names} in {file}. If they are "
        f"milliseconds, set {setting('ms')}. If they are samples, set {setting('samples')}. "
        f"If they are seconds, set {setting('seconds')}. To use the whole files, set "
        f"{columns_setting(settings.columns, unused)}."
    )


def _settle_channels(manifest: _Manifest, settings: CorpusSettings) -> None:
    """Checks a column with a vague name such as `channel` against the files' channels."""
    uses, channels = _with_roles(manifest.columns, "channel"), manifest.channels
    if all(use.unit.startswith("counted") for use in uses.values()):
        return
    # A mono file is the channel that its row names, already taken out of the recording.
    has_choice = (manifest.file_channels > 1) & (channels >= 0)
    if not has_choice.any():
        channels[:] = -1
        _set_aside(uses)
        return
    for name, use in uses.items():
        if not use.unit and not (channels == 0).any():
            zero, one, neither = (
                columns_setting(settings.columns, {name: new})
                for new in ("channel_index", "channel_from_1", IGNORED)
            )
            raise DataError(
                f'Cannot tell which channels "{name}" in {manifest.name} chooses, '
                f"because no row has channel 0. If it counts from 0, set {zero}. If it counts "
                f"from 1, set {one}. To average all channels, set {neither}."
            )
        use.unit = use.unit or FROM_0
    channels[~has_choice] = -1


def clear_length_columns(
    listing: CorpusListing, probes: ProbeResults, default_speaker: str
) -> None:
    """Clears the speakers or the texts, if that column really holds the clips' lengths."""
    rows = len(listing)
    if _holds_lengths(listing.speakers.name_of, probes.frames, probes.sample_rates):
        listing.speakers = CategoryColumn(
            np.zeros(rows, np.int32), StringColumn.of([default_speaker])
        )
        _set_aside(_with_roles(listing.metadata.columns, "speaker"))
    if _holds_lengths(listing.texts.__getitem__, probes.frames, probes.sample_rates):
        listing.texts = StringColumn(np.empty(0, np.uint8), np.zeros(rows + 1, np.int64))
        _set_aside(_with_roles(listing.metadata.columns, "text"))


def take_speakers_from_folders(listing: CorpusListing, probes: ProbeResults) -> None:
    """Gives a list of bare names the speakers that its tree would have without the list."""
    codes, names = probes.paths.folders
    used = np.unique(codes[probes.frames > 0]).tolist()
    if len(used) > 1 and not _with_roles(listing.metadata.columns, "speaker"):
        folders = [Path(name).parts for name in names]
        speakers = folder_speakers([folders[code] for code in used])
        builder = CategoryColumnBuilder()
        for folder in folders:
            builder.append(speakers.get(folder, ""))
        by_folder = builder.finish()
        listing.speakers = CategoryColumn(by_folder.codes[codes], by_folder.names)
        listing.metadata.columns["(folder)"] = ColumnUse(
            "speaker", example=listing.speakers.name_of(0)
        )


def _holds_lengths(
    cell_of: Callable[[int], str], frames: Ints, sample_rates: NDArray[np.int32]
) -> bool:
    """Whether a column's cells are whole numbers that follow the lengths of the audio."""
    rows = np.flatnonzero(frames > 0)[:_ROWS_TO_CHECK]
    cells = list(map(cell_of, rows.tolist()))
    if not cells or not all(cell.isdecimal() and len(cell) < 16 for cell in cells):
        return False
    numbers = np.array(list(map(float, cells)))
    rates = sample_rates[rows]
    seconds = frames[rows] / rates
    for unit in (rates, *_UNITS_PER_SECOND):
        if np.isclose(numbers, seconds * unit, rtol=0.005, atol=1).mean() > 0.8:
            return True
    # The lengths may be in another unit, or from before the audio was trimmed.
    varied = min(len(np.unique(each)) for each in (numbers, seconds)) >= _MIN_DISTINCT_VALUES
    return bool(varied and np.median(numbers) >= 100 and np.corrcoef(numbers, seconds)[0, 1] > 0.95)


def _with_roles(columns: _Uses, *roles: str) -> dict[str, ColumnUse]:
    return {name: use for name, use in columns.items() if use.role in roles}


def _set_aside(uses: _Uses) -> None:
    for use in uses.values():
        use.role, use.unit = "extra" if use.is_inferred else "ignored", ""
