"""Which clips a stream asks for. The others are at no fault, so they are counted, not listed."""

from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from feeder._config.config import StreamConfig
from feeder._core.arrays import Mask
from feeder._core.errors import DataError, SettingsError
from feeder._corpus.columns import StringColumn, name_hashes
from feeder._io.cache_files import write_atomically
from feeder._io.text import read_text
from feeder._sampling.rng import Purpose, keyed_uint64s
from feeder._sampling.selection import occurrences
from feeder._stream.clips import StreamClipTable, StreamCorpus
from feeder._stream.filter_rules import check_column


class Subset:
    """Applies `where` and `exclude` at once. The limits come after every other rule."""

    def __init__(self, table: StreamClipTable, config: StreamConfig) -> None:
        self.chosen = np.ones(len(table), dtype=bool)
        self.passed_over: dict[str, Mask] = {}  # by cause
        self.warnings: list[str] = []
        self.identity: tuple[object, ...] = ()
        self._table = table
        self._config = config
        for column, values in config.subset.wanted().items():
            self._keep_values(column, values)
        if config.subset.exclude:
            self._exclude(config.subset.exclude)

    def limit(self, candidates: Mask) -> Mask:
        """A fixed subset. It goes by hashes of names, so new clips change it little."""
        config, settings = self._config, self._config.subset
        if not (settings.max_speakers or settings.max_per_speaker):
            return candidates
        if (most := settings.max_per_speaker) and most < (config.sampling.utterances or 0):
            raise SettingsError(
                f"{config.place}: `max_per_speaker` is below `utterances`. Raise it."
            )
        self.identity += (("limits", settings.max_speakers, most, config.settings.seed),)
        clips = np.flatnonzero(candidates)
        clips = clips[np.argsort(self._lots("clip")[clips], kind="stable")]
        speakers = np.unique(self._lots("speaker")[clips], return_inverse=True)[1]
        for setting, limit, places in (
            ("max_speakers", settings.max_speakers, speakers),
            ("max_per_speaker", most, occurrences(speakers)),
        ):
            beyond = np.zeros_like(candidates)
            beyond[clips] = places >= (limit or len(clips))
            self._pass_over(f"beyond `{setting}`", beyond)
        return candidates & self.chosen

    def _lots(self, by: str) -> NDArray[np.uint64]:
        hashes = self._table.hashes(by).view(np.int64)
        return keyed_uint64s(hashes, self._config.settings.seed, 0, Purpose.SUBSET.format(by=by))

    def _keep_values(self, column: str, values: list[str]) -> None:
        check_column(self._table, column, f"{self._config.place}, `where`")
        sources = (source for source in self._table.corpora if len(source.index))
        found = np.concatenate([_look_up(source, column, values) for source in sources])
        self._pass_over(f"with another `{column}` than `where` names", found < 0)
        self.identity += (("where", column, values),)
        if missing := [values[place] for place in np.setdiff1d(np.arange(len(values)), found)]:
            some = np.linspace(0, len(found) - 1, 200, dtype=np.int64).tolist()
            seen = list(dict.fromkeys(repr(self._table.cell(clip, column)) for clip in some))
            self.warnings.append(
                f"`where`: no clip's `{column}` is {' or '.join(map(repr, missing[:5]))}. "
                f"It has values such as {', '.join(seen[:5])}"
            )

    def _exclude(self, file: str) -> None:
        listed, warnings = excluded_clips(file, self._table.corpora, self._config.place)
        self.warnings += warnings
        # Only the effect counts, so comments, order and stray ids do not stop a run from resuming.
        if (rows := np.flatnonzero(listed & self.chosen)).size:
            self.identity += (("exclude", blake2b(rows.astype("<i8").tobytes()).digest()),)
        self._pass_over("listed in `exclude`", listed)

    def _pass_over(self, cause: str, clips: Mask) -> None:
        self.passed_over[cause] = clips & self.chosen
        self.chosen &= ~clips


def _look_up(source: StreamCorpus, column: str, values: list[str]) -> NDArray[np.intp]:
    index = source.index
    if column == "speaker":
        return _places(StringColumn.of(source.speaker_names), values)[index.speakers.codes]
    if column == "language":
        return _places(index.languages.names, values)[index.languages.codes]
    return _places({"id": index.ids, "text": index.texts, **index.extras}[column], values)


def _places(cells: StringColumn, values: list[str]) -> NDArray[np.intp]:
    """Each cell's place among the sorted `values`, or -1. No cell becomes a Python object."""
    places = np.full(len(cells), -1, dtype=np.intp)
    sizes = np.diff(cells.offsets)
    by_size: dict[int, dict[bytes, int]] = {}
    for place, value in enumerate(values):
        encoded = value.encode(errors="surrogatepass")
        by_size.setdefault(len(encoded), {})[encoded] = place
    for size, wanted in by_size.items():
        rows = np.flatnonzero(sizes == size)
        if not size:
            places[rows] = wanted[b""]
        elif len(rows):
            windows = sliding_window_view(cells.data, size)[cells.offsets[rows]]
            texts = windows.view(f"S{size}")[:, 0]
            names = np.array(list(wanted), dtype=f"S{size}")
            nearest = names.searchsorted(texts).clip(max=len(names) - 1)
            own = np.array(list(wanted.values()))[nearest]
            places[rows] = np.where(names[nearest] == texts, own, -1)
    return places


# MERGED: The `exclude` file: an id on each line.


def excluded_clips(
    file: str, sources: Sequence[StreamCorpus], place: str
) -> tuple[Mask, list[str]]:
    """The clips that the file lists, and a warning if some of its lines name none.

    An id may hold or begin with `#`, so a line is a comment only if it is no clip's id.
    """
    try:
        lines = read_text(file).split("\n")
    except DataError as error:
        raise SettingsError(
            f"{place}: `exclude` must name a text file of ids, which may be empty. {error}"
        ) from None
    clips, found = _find(lines, sources)
    unfound = np.flatnonzero(~found).tolist()
    # Joined files have byte order marks in the middle.
    tidied = {n: id for n in unfound if (id := lines[n].strip().strip("\ufeff"))}
    more, found = _find(list(tidied.values()), sources)
    strays = [
        (number + 1, id)
        for (number, id), is_found in zip(tidied.items(), found.tolist(), strict=True)
        if not is_found and not id.startswith("#")
    ]
    if not strays:
        return clips | more, []
    number, id = strays[0]
    example = next(source.index.ids[0] for source in sources if len(source.index))
    others = f", nor do {len(strays) - 1:,} more lines" if len(strays) > 1 else ""
    warning = f"{file}:{number}: {id!r} names no clip{others}. Ids look like {example!r}"
    return clips | more, [warning]


def add_to_exclude_file(file: Path, causes: Mapping[str, str]) -> int:
    """Append the ids that the file lacks, each under its cause. Returns how many."""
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


def _find(ids: Sequence[str], sources: Iterable[StreamCorpus]) -> tuple[Mask, Mask]:
    """The clips that `ids` name, and the ids that name one.

    A plain id is the first corpus's that has it, as in batches; "corpus:id" always works.
    """
    plain = name_hashes(ids)
    found = np.zeros(len(ids), dtype=bool)
    clips = []
    for source in sources:
        prefix, known = f"{source.name}:", source.index.id_hashes
        prefixed = np.flatnonzero([id.startswith(prefix) for id in ids])
        prefixed = prefixed[~np.isin(plain[prefixed], known)]
        hashes = plain.copy()
        hashes[prefixed] = name_hashes(ids[n].removeprefix(prefix) for n in prefixed.tolist())
        clips.append(np.isin(known, hashes[~found]))
        found |= np.isin(hashes, known)
    return np.concatenate(clips), found
