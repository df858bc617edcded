"""Reads and decodes the audio of many clips in a few native calls."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress

import numpy as np
from numpy.typing import NDArray

from feeder._codecs import decoder, jobs, pcm
from feeder._codecs.audio_info import AUDIO_INFO_DTYPE, MAX_SAMPLES_PER_READ, SAMPLE_BYTES
from feeder._core.arrays import Bytes, Ints
from feeder._core.stopwatch import Stopwatch
from feeder._dsp.arrays import PackedClips, Scratch
from feeder._io import batched_source
from feeder._io.source import BadDataError, ByteSource, Prefetched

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

_ALIGNMENT = 64
_DTYPES = {jobs.INT16: "int16", jobs.FLOAT32: "float32"}
_IS_POSITION = np.array([name.endswith("_at") for name in jobs.DecodeJob._fields], np.int64)
_SAMPLE_BYTES = np.array([SAMPLE_BYTES.get(each, 0) for each in jobs.CODEC_IDS])


class BatchReader:
    """Reads frames [start, stop) of many clips as mono samples, a chunk of rows at a time.

    It plans all rows at once, because NumPy takes hardly longer for 500 rows than for 10. In
    memory, each row has room for its samples, followed by the bytes that they are decoded from.
    """

    def __init__(
        self,
        locations: AudioLocations,
        starts: Ints,
        stops: Ints,
        open_row: Callable[[int], ByteSource],
    ) -> None:
        self._open_row = open_row
        self._info = info = locations["info"]
        codecs, channels = jobs.codec_numbers(info["codec"]), info["channels"].astype(np.int64)
        starts, frames = starts + locations["start"], stops - starts
        frame_bytes = _SAMPLE_BYTES[codecs] * channels
        is_ready = (info["codec"] == pcm.INT16) & (channels == 1)
        offsets, counts = info["offset"] + info["header_bytes"], frames * frame_bytes
        offsets += starts * frame_bytes
        if (is_compressed := codecs > jobs.FFMPEG_CODEC).any():
            is_compressed &= decoder.is_read_whole(info["length"], info["frames"], frames)
            counts += is_compressed * info["length"]
        counts *= frames * channels <= MAX_SAMPLES_PER_READ

        is_decoded = (counts > 0) & ~is_ready
        out_bytes = _aligned(4 * frames) * is_decoded
        room = out_bytes + _aligned(counts + is_decoded * jobs.SLACK_BYTES)
        ends = room.cumsum()
        out_at = ends - room
        data_at = out_at + out_bytes
        self.nbytes: Ints = np.where(counts > 0, room, 4 * frames)
        """The memory that each row takes."""
        self._edges: list[int] = [0, *ends.tolist()]
        self._requests = batched_source.make_requests(locations["file"], offsets, counts, data_at)
        rates, numbers = info["sample_rate"], np.arange(len(frames))
        self._rates: list[int] = rates.tolist()
        # The most common audio needs no decoding at all.
        self._is_ready = bool(is_ready.all() and (rates == rates[0]).all())
        # For each size of a sample, the spans that `PackedClips` takes.
        self._spans = {
            size: np.column_stack([out_at // size, out_at // size + frames, numbers])
            for size in ((jobs.INT16,) if self._is_ready else _DTYPES)
        }
        if not self._is_ready:
            self._jobs = np.zeros((len(frames), len(jobs.DecodeJob._fields)), np.int64)
            self._jobs.T[: jobs.READER] = (
                *(data_at, counts, out_at, frames, rates, channels, locations["channel"]),
                *(codecs, starts, info["frames"]),
            )

    def read(
        self, rows: slice, first_row: int, scratch: Scratch, stopwatch: Stopwatch
    ) -> tuple[DecodedClips, list[int]]:
        """Return the samples of these rows, which are numbered from `first_row` in the result.

        Also return the rows that are left for `read_audio`. That reads a long compressed file in
        blocks and a joined file in parts, uses FFmpeg, and says what is wrong with a damaged file.
        """
        origin = self._edges[rows.start]
        memory = scratch.bytes(self._edges[rows.stop] - origin)
        is_read = batched_source.read_all(self._requests[rows], memory, origin)
        if not (is_all_read := all(is_read.tolist())):
            # In an outage, each further row would wait through all its retries too.
            with suppress(OSError):
                for at in np.flatnonzero(~is_read).tolist():
                    is_read[at] = self._read_from_source(rows.start + at, memory, origin)
            is_all_read = all(is_read.tolist())
        stopwatch.lap("disk")

        def clips(size: int) -> PackedClips:
            first = origin // size, origin // size, rows.start - first_row
            return PackedClips(memory.view(_DTYPES[size]), self._spans[size][rows] - first)

        if self._is_ready and is_all_read:
            return [(self._rates[0], clips(jobs.INT16))], []
        if self._is_ready:
            statuses = (jobs.INT16 * is_read).tolist()
        else:
            table = self._jobs[rows] - origin * _IS_POSITION
            if not is_all_read:
                table[~is_read, jobs.STATUS] = jobs.READ_FAILED
            decoder.decode_all(memory, table)
            statuses = table[:, jobs.STATUS].tolist()
            stopwatch.lap("decoding")

        kinds = list(zip(self._rates[rows], statuses, strict=True))
        distinct, decoded = sorted(set(kinds)), []
        for rate, size in distinct:
            if size > 0:
                own = clips(size)
                if len(distinct) > 1:
                    own = own.select(np.array([kind == (rate, size) for kind in kinds]))
                decoded.append((rate, own))
        return decoded, [row for row, status in enumerate(statuses, first_row) if status <= 0]

    def prefetch(self, rows: slice) -> Iterator[Prefetched | None]:
        for row, (offset, count, _) in enumerate(self._requests[rows, -3:].tolist(), rows.start):
            if count:
                with suppress(OSError), closing(self._open_row(row)) as source:
                    yield source.prefetch(offset, count)

    def _read_from_source(self, row: int, memory: Bytes, origin: int) -> bool:
        """Read what the native reader cannot, such as an object or a compressed Parquet cell."""
        offset, count, position = self._requests[row, -3:].tolist()
        if not count:
            return False
        try:
            with closing(self._open_row(row)) as source:
                source.read_into(memory[position - origin :][:count], offset)
                return source.stamp() == tuple(self._info[row].item()[-2:])
        except BadDataError:
            return False


def _aligned(nbytes: Ints) -> Ints:
    return nbytes + -nbytes % _ALIGNMENT
