"""Presents the text and audio that a client sends to `infer` as a table of clips."""

from collections.abc import Mapping, Sequence

import numpy as np

from feeder._codecs.audio import decode_audio
from feeder._collate.builder import Field
from feeder._core.arrays import Audio, Ints
from feeder._core.errors import DataError
from feeder._core.settings import suggest
from feeder._core.stopwatch import Stopwatch
from feeder._features.audio import ClipAudio
from feeder._features.base import ValueField
from feeder._features.examples import PrecomputedArrayReader, SpecialIds
from feeder._features.kinds.column import ColumnField
from feeder._features.kinds.speaker import SpeakerField
from feeder._features.related import RelatedValueField
from feeder._io.source import ByteSource
from feeder._stream.clips import StreamClipTable
from feeder._stream.tokenizer import Tokenizer
from feeder._wire.frames import Frame
from feeder._wire.messages import InferItem


class InferClipTable:
    """The inputs of one `loader.infer()` call, as a table from which a batch can be built.

    It implements the `ClipTable` protocol, with the symbol and speaker ids of `stream_table`.
    `files` holds the bytes of the audio files that the items refer to.
    """

    is_remote = False

    def __init__(
        self,
        items: Sequence[InferItem],
        files: Sequence[Frame],
        stream_table: StreamClipTable,
        tokenizer: Tokenizer | None,
        needs_speaker_ids: bool,
    ) -> None:
        self.symbols, self.symbol_ids = stream_table.symbols, stream_table.symbol_ids
        self.special_ids = tokenizer.special_ids if tokenizer else SpecialIds()
        self.arrays: Mapping[str, PrecomputedArrayReader] = {}
        self._items = items
        self._given = {key for key in ("text", "audio", "speaker") if _all_have(items, key)}
        self._files = files
        languages = {
            name for corpus in stream_table.corpora for name in corpus.index.languages.names
        }
        self._language = languages.pop() if len(languages) == 1 else ""
        self._tokens = [
            _token_ids(item, tokenizer, self._language, stream_table.symbol_ids)
            for item in items
            if tokenizer and "text" in self._given
        ]
        speakers = [item.speaker for item in items if item.speaker is not None]
        if not needs_speaker_ids:
            speakers = []
        elif not speakers and len(stream_table.speaker_ids) == 1:
            speakers = [*stream_table.speaker_ids] * len(items)
        for speaker in speakers:
            if speaker not in stream_table.speaker_ids:
                hint = suggest(speaker, list(stream_table.speaker_ids)[:50])
                raise DataError(
                    f"The speaker {speaker!r} is not in the stream's speaker table. {hint}"
                )

        # Audio is decoded again when the batch is built, so that a waiting request stays small.
        self.frames = np.zeros(len(items), dtype=np.int64)
        self.sample_rates = np.ones(len(items), dtype=np.int64)
        for clip in range(len(items) if "audio" in self._given else 0):
            samples, self.sample_rates[clip] = self._decode(clip)
            self.frames[clip] = len(samples)
        self.has_audio = self.frames >= 0
        self.token_counts = _integers([len(tokens) for tokens in self._tokens])
        self.speakers = _integers([stream_table.speaker_ids[speaker] for speaker in speakers])

    def can_fill(self, field: Field) -> bool:
        """Return whether the items give everything that the field is made from."""
        if isinstance(field, ColumnField):
            return field.column in self._given - {"audio"} | {"id"}
        if isinstance(field, RelatedValueField):
            return False
        if isinstance(field, ValueField):
            return not isinstance(field, SpeakerField) or len(self.speakers) > 0
        given = {"columns", *self._given, *(["tokens"] if "text" in self._given else [])}
        needs_audio_column = any(
            isinstance(f, ClipAudio) and f.column for f in field.feature.walk()
        )
        return field.feature.dependencies <= given and not needs_audio_column

    def id(self, clip: int) -> str:
        return self._items[clip].id

    def ids(self, clips: Ints) -> list[str]:
        return list(map(self.id, clips.tolist()))

    def tokens(self, clip: int) -> Ints:
        return self._tokens[clip]

    def cell(self, clip: int, column: str) -> str:
        item = self._items[clip]
        cells = {"id": item.id, "text": item.text, "speaker": item.speaker}
        return (cells | {"language": self._language})[column] or ""

    def cells(self, clips: Ints, column: str) -> list[str]:
        return [self.cell(clip, column) for clip in clips.tolist()]

    def read(self, clip: int, start: int, stop: int | None, stopwatch: Stopwatch) -> Audio:
        return self._decode(clip)[0][start:stop]

    def locations(self, clips: Ints) -> None:
        return None

    def open(self, clip: int) -> ByteSource:
        raise AssertionError("no clip has a location")

    def joined_tokens(self, clips: Ints) -> Ints:
        return np.concatenate([self._tokens[clip] for clip in clips.tolist()])

    def _decode(self, clip: int) -> tuple[Audio, int]:
        item = self._items[clip]
        if item.audio is None or item.audio >= len(self._files):
            raise DataError(f"The request lacks the audio of the item {item.id!r}.")
        try:
            return decode_audio(bytes(self._files[item.audio]))
        except DataError as error:
            raise DataError(f"Cannot read the audio of the item {item.id!r}: {error}") from None


def _all_have(items: Sequence[InferItem], key: str) -> bool:
    """Return whether all items have `key`. Raise if only some of them do."""
    missing = [item.id for item in items if getattr(item, key) is None]
    if 0 < len(missing) < len(items):
        raise DataError(f"The item {missing[0]!r} has no `{key}`. Give it for all items or none.")
    return not missing


def _token_ids(
    item: InferItem, tokenizer: Tokenizer, language: str, ids: Mapping[str, int]
) -> Ints:
    symbols = tokenizer.split(item.text or "", language, item.id)
    if unknown := [symbol for symbol in dict.fromkeys(symbols) if symbol not in ids]:
        raise DataError(
            f"The item {item.id!r} has symbols that are not in the stream's symbol table: "
            f"{', '.join(map(repr, unknown[:20]))}. Use only the symbols that `loader.info` lists."
        )
    return _integers([ids[symbol] for symbol in symbols])


def _integers(values: list[int]) -> Ints:
    return np.array(values, dtype=np.int64)
