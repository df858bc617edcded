"""Reads and decodes the audio of many clips in a few native calls."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from feeder._codecs import flac, pcm
from feeder._codecs.audio_info import AUDIO_INFO_DTYPE, MAX_SAMPLES_PER_READ, SOUNDFILE
from feeder._core.arrays import Bytes, Ints, Ints2D
from feeder._core.stopwatch import Stopwatch
from feeder._dsp.arrays import PackedClips, Scratch
from feeder._io import batched_source

# Where one clip is stored: its file, what the index knows of it, the clip's first frame in it, and
# the channel to read (-1 for the mean of all). It is all zeros for a clip without an audio file.
AUDIO_LOCATION = np.dtype(
    [
        ("file", np.int64, batched_source.FILE_COLUMNS),
        ("info", AUDIO_INFO_DTYPE),
        ("start", np.int64),
        ("channel", np.int64),
    ]
)
AudioLocations = NDArray[np.void]

# Clips that have one sample rate, after that rate.
DecodedClips = list[tuple[int, PackedClips]]

# A decoder takes the memory and a table of jobs. A row of it has the position of the bytes, the
# position for the samples, the number of bytes, the number of frames, the sample rate, the number
# of channels, the channel to read, and the number of the PCM format. For each job it returns the
# size of one sample of the result: 2 for int16, 4 for float32, and 0 if it gave none.
_Decoder = Callable[[Bytes, Ints2D], Ints]

_ALIGNMENT = 64
_MAX_COMPRESSED_BYTES = 2**26


class BatchReader:
    """Reads frames [start, stop) of many clips as mono samples, a chunk of rows at a time.

    It plans all rows at once, because NumPy takes hardly longer for 500 rows than for 10. In
    memory, each row has room for its samples, followed by the bytes that they are decoded from.
    """

    def __init__(self, locations: AudioLocations, starts: Ints, stops: Ints) -> None:
        info = locations["info"]
        codecs, channels = info["codec"], info["channels"].astype(np.int64)
        starts, frames = starts + locations["start"], stops - starts
        formats = pcm.format_numbers(codecs)
        frame_bytes = pcm.FORMAT_BYTES[formats] * channels
        is_pcm, is_ready = formats >= 0, (codecs == pcm.INT16) & (channels == 1)
        is_whole = (codecs == SOUNDFILE) & (frames == info["frames"]) & (channels == 1)
        is_whole &= info["length"] <= _MAX_COMPRESSED_BYTES
        offsets = info["offset"] + is_pcm * (info["header_bytes"] + starts * frame_bytes)
        counts = np.where(is_pcm, frames * frame_bytes, is_whole * info["length"])
        counts *= frames * channels <= MAX_SAMPLES_PER_READ

        is_decoded = (counts > 0) & ~is_ready
        out_bytes = _aligned(4 * frames) * is_decoded
        room = out_bytes + _aligned(counts + is_decoded * pcm.SLACK_BYTES)
        ends = room.cumsum()
        out_at = ends - room
        data_at = out_at + out_bytes
        self.nbytes: Ints = np.where(counts > 0, room, 4 * frames)
        """The memory that each row takes."""
        self._edges: list[int] = [0, *ends.tolist()]
        self._requests = batched_source.make_requests(locations["file"], offsets, counts, data_at)
        self._rates = rates = info["sample_rate"].astype(np.int64)
        self._spans = np.column_stack([out_at // 2, out_at // 2 + frames, np.arange(len(frames))])
        # The most common audio needs no decoding at all.
        self._is_ready = bool(is_ready.all() and (rates == rates[0]).all())
        if not self._is_ready:
            self._jobs = np.column_stack(
                [data_at, out_at, counts, frames, rates, channels, locations["channel"], formats]
            )
            decoders = [(pcm.decode_all, is_pcm), (flac.decode_all, is_whole)]
            self._decoders: list[tuple[_Decoder, NDArray[np.bool_]]] = [
                (decode, rows) for decode, rows in decoders if rows.any()
            ]

    def read(
        self, rows: slice, first_row: int, scratch: Scratch, stopwatch: Stopwatch
    ) -> tuple[DecodedClips, list[int]]:
        """Return the samples of these rows, which are numbered from `first_row` in the result.

        Also return the rows that are left for `read_audio`. That can read any file on any system,
        and says what is wrong with a damaged one.
        """
        origin = self._edges[rows.start]
        memory = scratch.bytes(self._edges[rows.stop] - origin)
        is_read = batched_source.read_all(self._requests[rows], memory, origin)
        stopwatch.lap("disk")
        spans = self._spans[rows] - (origin // 2, origin // 2, rows.start - first_row)
        if self._is_ready:
            clips = PackedClips(memory.view(np.int16), spans)
            if all(is_read.tolist()):
                return [(self._rates.item(0), clips)], []
            sizes = 2 * is_read
        else:
            jobs, sizes = self._jobs[rows].copy(), np.zeros(len(spans), np.int64)
            jobs[:, :2] -= origin
            for decode, is_own in self._decoders:
                is_own = is_own[rows] & is_read
                sizes[is_own] = decode(memory, jobs[is_own])
            stopwatch.lap("decoding")
        return _group(memory, spans, self._rates[rows], sizes), spans[sizes == 0, 2].tolist()


def _group(memory: Bytes, spans: Ints2D, rates: Ints, sizes: Ints) -> DecodedClips:
    """Group the rows by their rate and the size of their samples. `spans` counts in int16."""
    groups = []
    for rate, size in sorted(set(zip(rates.tolist(), sizes.tolist(), strict=True))):
        own = spans[(rates == rate) & (sizes == size)]
        if size == 4:
            own[:, :2] -= own[:, :1] // 2
        if size:
            groups.append(
                (rate, PackedClips(memory.view(np.float32 if size == 4 else np.int16), own))
            )
    return groups


def _aligned(nbytes: Ints) -> Ints:
    return nbytes + -nbytes % _ALIGNMENT
