"""Reads a little of a few of a stream's clips, so that trainers can compare replicas.

A fingerprint covers names, lengths and texts, which the clean and the noisy copy of a corpus share.
The clips are decoded, so a copy in another lossless format, or in another storage, still agrees.
"""

import hashlib
import logging
import math
import threading
import time
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from feeder._codecs.pcm import to_float
from feeder._core.arrays import Ints
from feeder._corpus.index.index import CorpusIndex
from feeder._features.base import Feature
from feeder._features.kinds.array import CorpusArray
from feeder._features.related import RelatedFeature
from feeder._stream.clips import StreamClipTable
from feeder._wire.content import MAX_CLIPS, UNREAD, UNREADABLE, encode_number

log = logging.getLogger("feeder")

_WINDOW = 16_384  # audio samples or array values, from the middle of a clip
_THREADS = 4
# One clip can cost a whole shard or a large compressed page. So a thread goes on for only this
# long after its first read, which may include compiling a decoder.
_READ_SECONDS = 10.0
# Files may be rewritten, and then an old reading would differ from a newer one of the same files.
_MAX_AGE_SECONDS = 10.0
_SIGNS = np.unpackbits(np.frombuffer(hashlib.shake_128().digest(_WINDOW // 8), np.uint8)) * 2.0 - 1


class _SampledClip(NamedTuple):
    corpus: CorpusIndex
    row: int
    uses_audio: bool
    arrays: list[str]


class ContentSample:
    """Up to `MAX_CLIPS` evenly spaced clips of a stream, which are read in the background."""

    def __init__(self, table: StreamClipTable, served: Ints, features: Iterable[Feature]) -> None:
        self._clips = _choose_clips(table, served, features)
        self._parts: list[str] = []
        self._read_at = -math.inf

    def digest(self) -> str | None:
        """Return what has been read so far, as _wire/content.py describes. This never waits."""
        if UNREAD not in self._parts and time.monotonic() > self._read_at + _MAX_AGE_SECONDS:
            self._start_reading()
        return "".join(self._parts) or None

    def _start_reading(self) -> None:
        self._parts = [UNREAD] * len(self._clips)
        clips = deque(enumerate(self._clips))
        for number in range(min(_THREADS, len(self._clips))):
            thread = threading.Thread(
                target=self._read, args=[clips], name="feeder-content", daemon=True
            )
            try:
                thread.start()
            except RuntimeError:  # the system has no more threads
                if not number:
                    self._parts = [UNREADABLE] * len(self._clips)
                return

    def _read(self, clips: deque[tuple[int, _SampledClip]]) -> None:
        deadline = math.inf
        with suppress(IndexError):
            while True:
                place, clip = clips.popleft()
                part = UNREADABLE
                try:
                    if time.monotonic() < deadline:
                        part = encode_number(_measure(clip))
                except Exception as error:  # a batch with this clip will report it
                    log.debug("A clip is left out of the comparison of replicas: %s", error)
                self._read_at, self._parts[place] = time.monotonic(), part
                deadline = min(deadline, self._read_at + _READ_SECONDS)


def _choose_clips(
    table: StreamClipTable, served: Ints, features: Iterable[Feature]
) -> list[_SampledClip]:
    """Give each corpus equally many places, and look only at what the stream's fields read."""
    uses: dict[str, tuple[CorpusIndex, Ints | range, int, set[str | None]]] = {}
    for own_table, array in _sources(table, features):
        start = 0
        for corpus in own_table.corpora:
            index, stop = corpus.index, start + len(corpus.index)
            clips: Ints | range = range(start, stop)
            if own_table is table:
                clips = served[served.searchsorted(start) : served.searchsorted(stop)]
            # The fingerprint already covers the arrays that the index itself holds.
            stored = index.arrays.get(array or "")
            if len(clips) and (stored and not stored.is_inline if array else index.has_audio):
                uses.setdefault(corpus.name, (index, clips, start, set()))[3].add(array)
            start = stop
    chosen = []
    for number, (index, clips, start, used) in enumerate(list(uses.values())[:MAX_CLIPS]):
        count = min(max(MAX_CLIPS // len(uses), 1), len(clips))
        for turn in range(count):
            row = int(clips[len(clips) * (2 * turn + 1) // (2 * count)]) - start
            clip = _SampledClip(index, row, None in used, sorted(filter(None, used)))
            chosen.append((turn, number, clip))
    # The corpora take turns, so that all are read even if the time runs out.
    return [clip for *_, clip in sorted(chosen)]


def _sources(
    table: StreamClipTable, features: Iterable[Feature]
) -> Iterator[tuple[StreamClipTable, str | None]]:
    """Yield each table that the features read, with the name of an array, or None for audio."""
    for feature in (each for field in features for each in field.walk()):
        if isinstance(feature, RelatedFeature):
            related = feature.relation.table
            assert isinstance(related, StreamClipTable)
            yield from _sources(related, feature.required_inputs)
        elif isinstance(feature, CorpusArray):
            yield table, feature.name
        elif "audio" in feature.own_dependencies:
            yield table, None


def _measure(clip: _SampledClip) -> float:
    """Add up a checksum of the arrays, and a projection of the audio, which tolerates rounding."""
    checksum = 0
    for array in filter(None, map(clip.corpus.arrays.get, clip.arrays)):
        if (length := array.lengths.item(clip.row)) > 0:
            frames = max(_WINDOW // max(math.prod(array.inner_shape), 1), 1)
            values = array.read(clip.row, *_middle(length, frames))
            checksum = zlib.crc32(values.astype(array.dtype).tobytes(), checksum)
    number = checksum / 2**28
    if clip.uses_audio:
        window = _middle(clip.corpus.frames.item(clip.row), _WINDOW)
        samples = to_float(clip.corpus.read(clip.row, *window))
        number += float((samples * _SIGNS[: len(samples)]).sum()) / math.sqrt(len(samples))
    return number


def _middle(length: int, count: int) -> tuple[int, int]:
    start = max(length - count, 0) // 2
    return start, min(start + count, length)
