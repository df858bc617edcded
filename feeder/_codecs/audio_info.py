"""What the index records about an audio file, and the limits on audio."""

import struct
from typing import NamedTuple

import numpy as np

from feeder._io.source import BadDataError

MAX_RECORDING_SECONDS = 24 * 3600
MAX_SAMPLES_PER_READ = 1 << 28  # over all channels; 1 GiB as float32
MAX_SAMPLE_RATE = 768_000
MAX_CHANNELS = 255
TOO_LONG = f"longer than {MAX_RECORDING_SECONDS // 3600} hours; split the file"

# Codec ids have three bytes. Snapshots store them, so their values must never change.
# The ids of uncompressed samples are spelt like NumPy dtypes, such as b"<i2".
SOUNDFILE = b"snd"
BARE_MP3 = b"mp3"  # an MP3 file without a correct length header
FFMPEG = b"ffm"
JOINED = b"cat"  # several files in a row, which joined.py finds
STATED = b"shd"  # a header that a manifest states, which every read compares with the file's own

SAMPLE_BYTES = {
    order + kind: int(kind[1:])
    for order in (b"<", b">")
    for kind in (b"f4", b"f8", b"i2", b"i3", b"i4", b"i8", b"u1")
}
"""The size of one sample, for each codec id of uncompressed audio, in sorted order."""


class AudioHeader(NamedTuple):
    """The codec, sample rate, channels and length that a codec finds when it probes audio."""

    codec: bytes
    sample_rate: int
    channels: int
    frames: int
    """The number of samples in each channel."""
    header_bytes: int = 0
    """For uncompressed audio, the number of bytes before the first sample.

    For a joined file, a hash of the headers and positions of its parts.
    """


class AudioInfo(NamedTuple):
    """An audio file's header, its byte range (if in an archive), and its size and mtime.

    The first five fields are those of `AudioHeader`.
    """

    codec: bytes
    sample_rate: int
    channels: int
    frames: int
    header_bytes: int
    offset: int
    """Where the audio begins in the file, in bytes. It is 0 unless the file is an archive."""
    length: int
    """The size of the audio in bytes."""
    file_size: int
    """The size of the whole file when it was probed, in bytes."""
    modified_ns: int
    """The modification time of the file when it was probed."""


PACKED_AUDIO_INFO = struct.Struct("<3sIBqqqqqq")
"""An `AudioInfo` as snapshots store it: one record, which the hot path unpacks in one call."""

AUDIO_INFO_DTYPE = np.dtype(
    list(zip(AudioInfo._fields, ("S3", "<u4", "u1", *["<i8"] * 6), strict=True))
)
"""The same record, for many clips at once."""


def check_length(frames: int, sample_rate: int) -> None:
    if frames > MAX_RECORDING_SECONDS * sample_rate:
        raise BadDataError(TOO_LONG)
