"""Which clips a stream asks for. The others are at no fault, so they are counted, not listed."""

from hashlib import blake2b

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from feeder._batch.items import Mask
from feeder._corpus import Strings
from feeder._errors import SettingsError
from feeder._plan import keyed_words, occurrences
from feeder._plan.chance import Purpose
from feeder._stream.clips import Source, StreamClips
from feeder._stream.config import StreamConfig
from feeder._stream.exclusion import excluded_clips
from feeder._stream.field_rules import check_column


class Choice:
    """Applies `where` and `exclude` at once. The limits come after every other rule."""

    def __init__(self, table: StreamClips, config: StreamConfig) -> None:
        self.chosen = np.ones(len(table), dtype=bool)
        self.passed_over: dict[str, Mask] = {}  # by cause
        self.warnings: list[str] = []
        self.identity: tuple[object, ...] = ()
        self._table = table
        self._config = config
        for column, values in config.choice.wanted().items():
            self._keep_values(column, values)
        if config.choice.exclude:
            self._exclude(config.choice.exclude)

    def limit(self, candidates: Mask) -> Mask:
        """A fixed subset. It goes by hashes of names, so new clips change it little."""
        config, settings = self._config, self._config.choice
        if not (settings.max_speakers or settings.max_per_speaker):
            return candidates
        if (most := settings.max_per_speaker) and most < (config.plan.utterances or 0):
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
        return keyed_words(hashes, self._config.settings.seed, 0, Purpose.SUBSET.format(by=by))

    def _keep_values(self, column: str, values: list[str]) -> None:
        check_column(self._table, column, f"{self._config.place}, `where`")
        sources = (source for source in self._table.sources if len(source.index))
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
        listed, warnings = excluded_clips(file, self._table.sources, self._config.place)
        self.warnings += warnings
        # Only the effect counts, so comments, order and stray ids do not stop a run from resuming.
        if (rows := np.flatnonzero(listed & self.chosen)).size:
            self.identity += (("exclude", blake2b(rows.astype("<i8").tobytes()).digest()),)
        self._pass_over("listed in `exclude`", listed)

    def _pass_over(self, cause: str, clips: Mask) -> None:
        self.passed_over[cause] = clips & self.chosen
        self.chosen &= ~clips


def _look_up(source: Source, column: str, values: list[str]) -> NDArray[np.intp]:
    index = source.index
    if column == "speaker":
        return _places(Strings.of(source.speaker_names), values)[index.speakers.codes]
    if column == "language":
        return _places(index.languages.names, values)[index.languages.codes]
    return _places({"id": index.ids, "text": index.texts, **index.extras}[column], values)


def _places(cells: Strings, values: list[str]) -> NDArray[np.intp]:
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
