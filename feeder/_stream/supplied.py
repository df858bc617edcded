"""The clips that a client sends to `infer`: text, and audio as the bytes of a file."""

from collections.abc import Mapping, Sequence

import numpy as np

from feeder._batch.builder import Field
from feeder._batch.items import Audio, ClipArray, Integers
from feeder._batch.tracks.samples import Recording
from feeder._batch.values import Column, Speaker, ValueField
from feeder._corpus import decode_audio
from feeder._errors import DataError
from feeder._settings import suggest
from feeder._stopwatch import Stopwatch
from feeder._stream.clips import StreamClips
from feeder._stream.tokens import Tokenizer
from feeder._wire.codec import Frame
from feeder._wire.messages import InferItem


class SuppliedClips:
    def __init__(
        self,
        items: Sequence[InferItem],
        files: Sequence[Frame],
        stream: StreamClips,
        tokenizer: Tokenizer | None,
        numbers_speakers: bool,
    ) -> None:
        self.symbols, self.symbol_ids = stream.symbols, stream.symbol_ids
        self.arrays: Mapping[str, ClipArray] = {}
        self._items = items
        self._given = {key for key in ("text", "audio", "speaker") if _all_or_none(items, key)}
        self._files = files
        languages = {name for source in stream.sources for name in source.index.languages.names}
        self._language = languages.pop() if len(languages) == 1 else ""
        self._tokens = [
            _token_ids(item, tokenizer, self._language, stream.symbol_ids)
            for item in items
            if tokenizer and "text" in self._given
        ]
        speakers = [item.speaker for item in items if item.speaker is not None]
        if not numbers_speakers:
            speakers = []
        elif not speakers and len(stream.speaker_ids) == 1:
            speakers = [*stream.speaker_ids] * len(items)
        for speaker in speakers:
            if speaker not in stream.speaker_ids:
                hint = suggest(speaker, list(stream.speaker_ids)[:50])
                raise DataError(f"The speaker {speaker!r} is not in the stream's table. {hint}")

        # Audio is decoded again when the batch is built, so that a waiting request stays small.
        self.frames = np.zeros(len(items), dtype=np.int64)
        self.sample_rates = np.ones(len(items), dtype=np.int64)
        for clip in range(len(items) if "audio" in self._given else 0):
            samples, self.sample_rates[clip] = self._decode(clip)
            self.frames[clip] = len(samples)
        self.has_audio = self.frames >= 0
        self.token_counts = _integers([len(tokens) for tokens in self._tokens])
        self.speakers = _integers([stream.speaker_ids[speaker] for speaker in speakers])

    def can_fill(self, field: Field) -> bool:
        if isinstance(field, Column):
            return field.column in self._given - {"audio"} | {"id"}
        if isinstance(field, ValueField):
            return not isinstance(field, Speaker) or len(self.speakers) > 0
        given = {"columns", *self._given, *(["tokens"] if "text" in self._given else [])}
        names_files = any(isinstance(t, Recording) and t.column for t in field.track.walk())
        return field.track.uses <= given and not names_files

    def id(self, clip: int) -> str:
        return self._items[clip].id

    def ids(self, clips: Integers) -> list[str]:
        return list(map(self.id, clips.tolist()))

    def tokens(self, clip: int) -> Integers:
        return self._tokens[clip]

    def cell(self, clip: int, column: str) -> str:
        item = self._items[clip]
        cells = {"id": item.id, "text": item.text, "speaker": item.speaker}
        return (cells | {"language": self._language})[column] or ""

    def cells(self, clips: Integers, column: str) -> list[str]:
        return [self.cell(clip, column) for clip in clips.tolist()]

    def read(self, clip: int, start: int, stop: int | None, stopwatch: Stopwatch) -> Audio:
        return self._decode(clip)[0][start:stop]

    def extents(self, clips: Integers) -> None:
        return None

    def joined_tokens(self, clips: Integers) -> Integers:
        return np.concatenate([self._tokens[clip] for clip in clips.tolist()])

    def _decode(self, clip: int) -> tuple[Audio, int]:
        item = self._items[clip]
        if item.audio is None or item.audio >= len(self._files):
            raise DataError(f"The request lacks the audio of the item {item.id!r}.")
        try:
            return decode_audio(bytes(self._files[item.audio]))
        except DataError as error:
            raise DataError(f"Cannot read the audio of the item {item.id!r}: {error}") from None


def _all_or_none(items: Sequence[InferItem], key: str) -> bool:
    lacking = [item.id for item in items if getattr(item, key) is None]
    if 0 < len(lacking) < len(items):
        raise DataError(f"The item {lacking[0]!r} has no `{key}`. Give it for all items or none.")
    return not lacking


def _token_ids(
    item: InferItem, tokenizer: Tokenizer, language: str, ids: Mapping[str, int]
) -> Integers:
    symbols = tokenizer.split(item.text or "", language, item.id)
    if unknown := [symbol for symbol in dict.fromkeys(symbols) if symbol not in ids]:
        raise DataError(
            f"The item {item.id!r} has symbols that the stream's table lacks: "
            f"{', '.join(map(repr, unknown[:20]))}. Write it with those of `loader.info`."
        )
    return _integers([ids[symbol] for symbol in symbols])


def _integers(values: list[int]) -> Integers:
    return np.array(values, dtype=np.int64)
