"""What must be known of an audio file to read any part of it."""

from typing import NamedTuple

from feeder._io.source import BadDataError

MAX_RECORDING_SECONDS = 24 * 3600
MAX_SAMPLES_PER_READ = 1 << 28  # over all channels; 1 GiB as float32
MAX_SAMPLE_RATE = 768_000
MAX_CHANNELS = 255

# Plain samples are named as in NumPy, such as b"<i2". Everything else needs a decoder:
SOUNDFILE = b"snd"
BARE_MP3 = b"mp3"  # soundfile too, once it is given the length header that the file lacks
FFMPEG = b"ffm"
DECODED = frozenset({SOUNDFILE, BARE_MP3, FFMPEG})


class AudioHeader(NamedTuple):
    """What a file's own bytes say."""

    codec: bytes
    sample_rate: int
    channels: int
    frames: int
    header: int = 0
    """The bytes before plain samples begin."""


class AudioInfo(NamedTuple):
    """A `Signal`, and the bytes that it was found in."""

    codec: bytes
    sample_rate: int
    channels: int
    frames: int
    header: int
    offset: int
    length: int
    """With `offset`: the audio's place in the file, which may be an archive."""
    size: int
    modified: int


def check_length(frames: int, sample_rate: int) -> None:
    if frames > MAX_RECORDING_SECONDS * sample_rate:
        raise BadDataError(f"longer than {MAX_RECORDING_SECONDS // 3600} hours; split the file")


FLAC_SLACK_BYTES = 64  # zeros after the stream, which a read of bits may touch before it is checked
