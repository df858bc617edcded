"""Applies `where`, `exclude`, `max_speakers` and `max_per_speaker`, and edits the `exclude` file.

Nothing is wrong with the clips that these settings remove, so reports count them but do not list
them.
"""

from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from feeder._config.config import NumberRange, StreamConfig
from feeder._core.arrays import Ints, Mask, UInt64s
from feeder._core.errors import DataError, SettingsError
from feeder._corpus.columns import StringColumn, name_hashes
from feeder._corpus.numbers import parse_numbers
from feeder._io.cache_files import write_atomically
from feeder._io.text import read_text
from feeder._sampling.rng import RngPurpose, keyed_uint64s
from feeder._sampling.sorting import occurrences
from feeder._stream.clips import StreamClipTable, StreamCorpus
from feeder._stream.filter_rules import check_column

# Each setting adds a tuple to the fingerprint that starts with one of these tags. Saved states
# depend on the tags and on the order of the values that follow, so neither may change.
_WHERE_TAG, _RANGE_TAG, _EXCLUDE_TAG, _LIMITS_TAG = "where", "range", "exclude", "limits"


class Subset:
    """Selects the clips that a stream asks for with `where`, `exclude` and its speaker limits.

    The constructor applies `where` and `exclude`. `apply_limits` is called later, after the rules
    that leave clips out.
    """

    def __init__(self, table: StreamClipTable, config: StreamConfig) -> None:
        self.chosen = np.ones(len(table), dtype=bool)
        self.not_chosen: dict[str, Mask] = {}  # by cause
        self.warnings: list[str] = []
        self.fingerprint_parts: tuple[object, ...] = ()
        self._table = table
        self._config = config
        not_numbers = {}
        for column, wanted in config.subset.normalized_where().items():
            check_column(table, column, f"{config.place}, `where`")
            if isinstance(wanted, NumberRange):
                not_numbers[column] = self._apply_range(column, wanted)
            else:
                self._apply_where(column, wanted)
        if config.subset.exclude:
            self._apply_exclude(config.subset.exclude)
        # This comes last, so that the other settings can remove such clips.
        for column, clips in not_numbers.items():
            if (clips := clips[self.chosen[clips]]).size:
                raise self._not_a_number_error(column, clips)

    def apply_limits(self, candidates: Mask) -> Mask:
        """Return the `candidates` that stay under `max_speakers` and `max_per_speaker`.

        The choice depends on hashes of names, so new clips change it little.
        """
        config = self._config
        max_speakers, max_per_speaker = config.subset.max_speakers, config.subset.max_per_speaker
        if not (max_speakers or max_per_speaker):
            return candidates
        if max_per_speaker and max_per_speaker < (config.sampling.utterances or 0):
            raise SettingsError(
                f"{config.place}: `max_per_speaker` is below `utterances`. Raise "
                "`max_per_speaker`, or lower `utterances`."
            )
        seed = config.settings.seed
        self.fingerprint_parts += ((_LIMITS_TAG, max_speakers, max_per_speaker, seed),)
        clips = np.flatnonzero(candidates)
        clips = clips[np.argsort(self._random_keys("clip")[clips], kind="stable")]
        speakers = np.unique(self._random_keys("speaker")[clips], return_inverse=True)[1]
        for setting, limit, ranks in (
            ("max_speakers", max_speakers, speakers),
            ("max_per_speaker", max_per_speaker, occurrences(speakers)),
        ):
            over_limit = np.zeros_like(candidates)
            over_limit[clips] = ranks >= (limit or len(clips))
            self._remove(f"beyond `{setting}`", over_limit)
        return candidates & self.chosen

    def _random_keys(self, by: str) -> UInt64s:
        """Return a random number for each clip, from the seed and its id or its speaker."""
        hashes = self._table.hashes(by).view(np.int64)
        return keyed_uint64s(hashes, self._config.settings.seed, 0, RngPurpose.SUBSET.format(by=by))

    def _apply_where(self, column: str, values: list[str]) -> None:
        corpora = (corpus for corpus in self._table.corpora if len(corpus.index))
        matches = np.concatenate([_match_column(corpus, column, values) for corpus in corpora])
        self._remove(f"with a `{column}` that does not match `where`", matches < 0)
        self.fingerprint_parts += ((_WHERE_TAG, column, values),)
        if unmatched := [values[index] for index in np.setdiff1d(np.arange(len(values)), matches)]:
            sample = np.linspace(0, len(matches) - 1, 200, dtype=np.int64).tolist()
            seen = list(dict.fromkeys(repr(self._table.cell(clip, column)) for clip in sample))
            self.warnings.append(
                f"`where`: no clip's `{column}` is {' or '.join(map(repr, unmatched[:5]))}. "
                f"It has values such as {', '.join(seen[:5])}"
            )

    def _apply_range(self, column: str, wanted: NumberRange) -> Ints:
        """Remove the clips outside the range. Returns those with text in place of a number."""
        outside, empty, invalid, ends = [], [], [], []
        for corpus in self._table.corpora:
            if len(corpus.index):
                cells, rows = _cells(corpus, column)
                numbers, is_invalid = parse_numbers(cells)
                outside.append(((numbers < wanted.min) | (numbers > wanted.max))[rows])
                empty.append((np.isnan(numbers) & ~is_invalid)[rows])
                invalid.append(is_invalid[rows])
                ends += [np.fmin.reduce(numbers), np.fmax.reduce(numbers)]
        is_outside, is_empty = np.concatenate(outside), np.concatenate(empty)
        self._remove(f"with `{column}` outside the range in `where`", is_outside)
        self._remove(f"without the `{column}` that `where` asks for", is_empty)
        self.fingerprint_parts += ((_RANGE_TAG, column, wanted.min, wanted.max),)
        if is_outside.any() and (is_outside | is_empty).all():
            self.warnings.append(
                f"`where`: no clip's `{column}` is in the range. "
                f"Its values go from {np.nanmin(ends):g} to {np.nanmax(ends):g}"
            )
        return np.flatnonzero(np.concatenate(invalid))

    def _not_a_number_error(self, column: str, clips: Ints) -> DataError:
        clip = clips.item(0)
        corpus, row = self._table.locate(clip)
        file, line = corpus.index.origin(row)
        place = f"{file}, line {line}" if line else file
        others = (
            f", and neither are the values of {len(clips) - 1:,} more clips"
            if len(clips) > 1
            else ""
        )
        return DataError(
            f"{self._config.place}: `where` gives a range for `{column}`, but "
            f"{self._table.cell(clip, column)[:60]!r}, the value of the clip "
            f"{self._table.id(clip)} ({place}), is not a number{others}. "
            "Write a number like 1234.5, leave the cell empty, or list the clip in `exclude`."
        )

    def _apply_exclude(self, file: str) -> None:
        listed, warnings = _read_exclude_file(file, self._table.corpora, self._config.place)
        self.warnings += warnings
        # Only the file's effect is hashed, so a run can still resume after a change to comments,
        # to the order of lines, or to ids that name no clip.
        if (clips := np.flatnonzero(listed & self.chosen)).size:
            clips_hash = blake2b(clips.astype("<i8").tobytes()).digest()
            self.fingerprint_parts += ((_EXCLUDE_TAG, clips_hash),)
        self._remove("listed in `exclude`", listed)

    def _remove(self, cause: str, clips: Mask) -> None:
        self.not_chosen[cause] = clips & self.chosen
        self.chosen &= ~clips


def add_to_exclude_file(file: Path, causes: Mapping[str, str]) -> int:
    """Append the ids that the file lacks, each below a comment with its cause. Returns how many."""
    text = read_text(file) if file.exists() else ""
    listed = {form for line in text.split("\n") for form in (line, line.strip())}
    new = {id: " ".join(cause.split()) for id, cause in causes.items() if id not in listed}
    for id in new:
        if "\n" in id or "\r" in id:
            raise DataError(f"{file} cannot list {id!r}, which has a line break. Rename the clip.")
    if new:
        text += "\n" if text and not text.endswith("\n") else ""
        text += "".join(f"# {cause}\n{id}\n" for id, cause in new.items())
        write_atomically(file.resolve(), text.encode(errors="backslashreplace"))
    return len(new)


def _read_exclude_file(
    file: str, corpora: Sequence[StreamCorpus], place: str
) -> tuple[Mask, list[str]]:
    """Return the clips that the file lists, and a warning if some of its lines name no clip.

    The file has one id on each line. An id may hold or begin with `#`, so a line is a comment only
    if it is no clip's id.
    """
    try:
        lines = read_text(file).split("\n")
    except DataError as error:
        raise SettingsError(
            f"{place}: `exclude` must name a text file of ids, which may be empty. {error}"
        ) from None
    clips, found = _match_ids(lines, corpora)
    # The other lines are tried again without spaces and byte order marks. Files that were
    # concatenated have such marks in the middle.
    unmatched = np.flatnonzero(~found).tolist()
    stripped = {n: id for n in unmatched if (id := lines[n].strip().strip("\ufeff"))}
    more_clips, found = _match_ids(list(stripped.values()), corpora)
    unknown = [
        (number + 1, id)
        for (number, id), is_found in zip(stripped.items(), found.tolist(), strict=True)
        if not is_found and not id.startswith("#")
    ]
    if not unknown:
        return clips | more_clips, []
    number, id = unknown[0]
    example = next(corpus.index.ids[0] for corpus in corpora if len(corpus.index))
    others = f", nor do {len(unknown) - 1:,} more lines" if len(unknown) > 1 else ""
    warning = f"{file}:{number}: {id!r} names no clip{others}. Ids look like {example!r}"
    return clips | more_clips, [warning]


def _match_ids(ids: Sequence[str], corpora: Iterable[StreamCorpus]) -> tuple[Mask, Mask]:
    """Mark the clips that `ids` name, and the ids that name a clip.

    As in batches, a plain id belongs to the first corpus that has it. "corpus:id" always works.
    """
    plain = name_hashes(ids)
    found = np.zeros(len(ids), dtype=bool)
    clips = []
    for corpus in corpora:
        prefix, known = f"{corpus.name}:", corpus.index.id_hashes
        prefixed = np.flatnonzero([id.startswith(prefix) for id in ids])
        prefixed = prefixed[~np.isin(plain[prefixed], known)]
        hashes = plain.copy()
        hashes[prefixed] = name_hashes(ids[n].removeprefix(prefix) for n in prefixed.tolist())
        clips.append(np.isin(known, hashes[~found]))
        found |= np.isin(hashes, known)
    return np.concatenate(clips), found


def _cells(corpus: StreamCorpus, column: str) -> tuple[StringColumn, NDArray[np.int32] | slice]:
    """Return a column's strings, and the index that gives each clip's position among them."""
    index = corpus.index
    if column == "speaker":
        return StringColumn.of(corpus.speaker_names), index.speakers.codes
    if column == "language":
        return index.languages.names, index.languages.codes
    return {"id": index.ids, "text": index.texts, **index.extras}[column], slice(None)


def _match_column(corpus: StreamCorpus, column: str, values: list[str]) -> NDArray[np.intp]:
    """For each clip, return the position of its value in the sorted `values`, or -1."""
    cells, rows = _cells(corpus, column)
    return _match_strings(cells, values)[rows]


def _match_strings(cells: StringColumn, values: list[str]) -> NDArray[np.intp]:
    """Compare the bytes of the cells with NumPy, so that no cell becomes a Python object."""
    matches = np.full(len(cells), -1, dtype=np.intp)
    sizes = np.diff(cells.offsets)
    by_size: dict[int, dict[bytes, int]] = {}
    for position, value in enumerate(values):
        encoded = value.encode(errors="surrogatepass")
        by_size.setdefault(len(encoded), {})[encoded] = position
    for size, wanted in by_size.items():
        rows = np.flatnonzero(sizes == size)
        if not size:
            matches[rows] = wanted[b""]
        elif len(rows):
            windows = sliding_window_view(cells.data, size)[cells.offsets[rows]]
            texts = windows.view(f"S{size}")[:, 0]
            names = np.array(list(wanted), dtype=f"S{size}")
            nearest = names.searchsorted(texts).clip(max=len(names) - 1)
            positions = np.array(list(wanted.values()))[nearest]
            matches[rows] = np.where(names[nearest] == texts, positions, -1)
    return matches
