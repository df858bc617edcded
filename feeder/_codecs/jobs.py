"""The table of jobs that all native decoders work on.

A decoder is a function `decode_all(memory, jobs)`, where each row of `jobs` is a `DecodeJob`. It
takes those `PENDING` jobs that it can decode, writes their mono samples to `memory`, and sets their
status. It needs no file or path, and it does not hold the GIL.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._codecs.audio_info import BARE_MP3, FFMPEG, JOINED, SAMPLE_BYTES, SOUNDFILE, STATED
from feeder._core.arrays import Ints


class DecodeJob(NamedTuple):
    """One span of one audio file. Positions count bytes of the memory."""

    data_at: int
    """The position of the span's bytes if they are PCM, and else of the whole file's."""
    size: int
    """The number of those bytes. They are followed by `SLACK_BYTES` that may be overwritten."""
    out_at: int
    """The position for the samples, with room for `frames` float32 values."""
    frames: int
    sample_rate: int
    channels: int
    channel: int
    """The channel to read, or -1 for the mean of all."""
    codec: int
    """The position of the codec id in `CODEC_IDS`."""
    start: int
    """The span's first frame in the file."""
    file_frames: int
    reader: int = 0
    """For a file that is not in memory, the address of the reader that file_kernel.py describes."""
    status: int = 0
    detail: int = 0


DATA_AT, OUT_AT, CODEC, READER, STATUS, DETAIL = map(
    DecodeJob._fields.index, ("data_at", "out_at", "codec", "reader", "status", "detail")
)
"""Columns of the table."""

# The statuses. The positive ones are the size of one sample of the result.
PENDING, INT16, FLOAT32 = 0, 2, 4
READ_FAILED, OTHER_FORMAT, NOT_FINITE = -1, -2, -3
# The `detail` of these is libsndfile's error code, the file's frames, and the frames decoded.
LIBRARY_ERROR, OTHER_LENGTH, TOO_SHORT = -4, -5, -6
FORMAT_CHANGES = -7  # The `detail` is a FLAC frame's format, as flac_frames.py describes it.
MORE_STREAMS = -8  # Another FLAC file follows the one that was indexed.

CODEC_IDS = (*SAMPLE_BYTES, JOINED, FFMPEG, BARE_MP3, SOUNDFILE)
"""These are in sorted order. No native decoder takes `JOINED` or `FFMPEG`."""
PCM_CODECS = len(SAMPLE_BYTES)
FFMPEG_CODEC, BARE_MP3_CODEC, SOUNDFILE_CODEC = map(CODEC_IDS.index, (FFMPEG, BARE_MP3, SOUNDFILE))

SLACK_BYTES = 128
"""Decoders read in whole vectors, and may check their position only afterwards."""

# After a seek, Opus gives only nearly the samples of a read that began at the start, even after
# some pre-roll. So such a seek is made only far into a recording.
MIN_SEEK_SECONDS = 30
PREROLL_SECONDS = 1

_SORTED_IDS = np.array(CODEC_IDS)


def codec_numbers(codec_ids: NDArray[np.bytes_]) -> Ints:
    """Return the position of each id in `CODEC_IDS`. An empty id gives 0."""
    return _SORTED_IDS.searchsorted(np.where(codec_ids == STATED, SOUNDFILE, codec_ids))
