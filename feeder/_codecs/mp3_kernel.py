"""Makes an MP3 file begin shortly before a span, so that libsndfile decodes little else.

MP3 frames are not independent. A frame's data begins up to 511 bytes before its header, in the *bit
reservoir*, and its samples overlap with those of the two granules before it. So the view that
libsndfile gets has the length header, then a silent frame that holds the reservoir, and then the
file from two granules before the span. It gives exactly the samples of a read from the start.

A `header` is the first four bytes of a frame, as a number.
"""

import numpy as np

from feeder._codecs.file_kernel import SIZE, File, big_endian, fetch, set_view
from feeder._codecs.jobs import BARE_MP3_CODEC, DecodeJob
from feeder._core.arrays import Bytes
from feeder._jit.compiler import native
from feeder._jit.foreign import address_of, move

_MPEG1 = 3
_MPEG1_RATES = (44100, 48000, 32000)
_KILOBITS = (  # by the index in the header: MPEG 2 and 2.5, and MPEG 1
    (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
    (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
)
_SYNC_AND_LAYER, _LAYER_3 = 0xFFE60000, 0xFFE20000
_FORMAT_BITS = 0xFFFE0C00  # the sync word, the version, the layer and the sample rate
_NO_CHECKSUM, _BIT_RATE, _HIGHEST_BIT_RATE, _PADDING = 0x10000, 0xF000, 0xE000, 0x200
_MIN_FRAME_BYTES = 24

_XING, _INFO = int.from_bytes(b"Xing", "big"), int.from_bytes(b"Info", "big")
_HAS_FRAMES, _HAS_BYTES, _HAS_TABLE, _HAS_QUALITY = 1, 2, 4, 8  # flags of the length header
_ID3V1_BYTES = 128

_GRANULE = 576
_DECODER_DELAY = 529  # libsndfile drops this many samples from a file with a length header.
_FILTER_CYCLE = 8 * _GRANULE  # The rounding in the decoder's filter repeats after these samples.
_RESERVOIR_FRAMES = 32


@native
def set_mp3_view(file: File, offset: int, job: DecodeJob, prefix: Bytes) -> int:
    """Set the view of a file whose audio begins at `offset`. Return how many samples it omits.

    It omits none if the file is not MP3, or is irregular before the span.
    """
    header = big_endian(file, offset, 4)
    set_view(file, prefix[:0], offset)
    if not _is_frame(header):
        return 0
    if job.codec == BARE_MP3_CODEC:
        # As in mp3.py, a header that states too many frames makes libsndfile read to the end.
        length = _write_silent_frame(prefix, header)
        tag = prefix[_data_start(header | _NO_CHECKSUM) :]
        _write(tag, _XING)
        _write(tag[4:], _HAS_FRAMES)
        _write(tag[8:], (file[SIZE] - offset) // _MIN_FRAME_BYTES + 1)
        set_view(file, prefix[:length], offset)
        first, frames = offset, (job.file_frames + _DECODER_DELAY) // _frame_samples(header)
    else:
        # libsndfile may guess the length from the size, so it gets the tags too, as at indexing.
        set_view(file, prefix[:0], 0)
        length = _frame_bytes(header)
        first, frames = offset + length, _stated_frames(file, offset, header)
        if not frames or not fetch(file, offset, length):
            return 0
        move(address_of(prefix), fetch(file, offset, length), length)

    samples = _frame_samples(header)
    omitted = (job.start - samples - 2 * _GRANULE) // _FILTER_CYCLE * _FILTER_CYCLE
    if omitted <= 0:
        return 0
    silent = prefix[length:][: _write_silent_frame(prefix[length:], header)]
    body = _find_frame(file, first, frames, omitted // samples + 1, header, silent)
    if not body:
        return 0
    view, tag = prefix[: length + len(silent)], prefix[_data_start(header | _NO_CHECKSUM) :]
    if tag[7] & _HAS_BYTES:  # The decoder prints a warning if this is wrong.
        _write(tag[12:], len(view) + file[SIZE] - body)
    set_view(file, view, body)
    return omitted


@native
def _stated_frames(file: File, offset: int, header: int) -> int:
    """Return the number of frames in the length header, or 0 if that header is not a usual one."""
    tag = offset + _data_start(header | _NO_CHECKSUM)
    name, flags = big_endian(file, tag, 4), big_endian(file, tag + 4, 4)
    if (name != _XING and name != _INFO) or not flags & _HAS_FRAMES:
        return 0
    for at in range(offset + 6, tag):
        if big_endian(file, at, 1):
            return 0
    # If the encoder's delay fills two frames, the decoder may skip the one with the reservoir.
    lame = tag + 12 + 4 * bool(flags & _HAS_BYTES) + 100 * bool(flags & _HAS_TABLE)
    delay = big_endian(file, lame + 4 * bool(flags & _HAS_QUALITY) + 21, 2) >> 4
    is_usual = delay + _DECODER_DELAY < 2 * _frame_samples(header)
    return big_endian(file, tag + 8, 4) if is_usual else 0


@native
def _find_frame(file: File, first: int, frames: int, wanted: int, like: int, silent: Bytes) -> int:
    """Return the offset of frame number `wanted`, or 0, and put its reservoir into `silent`."""
    reservoir, filled = silent[_data_start(like | _NO_CHECKSUM) :], 0
    number = max(wanted - _RESERVOIR_FRAMES, 0)
    offset = _constant_rate_offset(file, first, frames, number)
    if not offset:  # Only the headers say where a frame is.
        offset, number = first, 0
    while True:
        header = big_endian(file, offset, 4)
        if (header ^ like) & _FORMAT_BITS or _is_mono(header) != _is_mono(like):
            return 0
        size = _frame_bytes(header)
        if size <= _data_start(header):
            return 0
        if number == wanted:
            side_info = big_endian(file, offset + (4 if header & _NO_CHECKSUM else 6), 2)
            return offset if side_info >> (7 if _is_mpeg1(header) else 8) <= filled else 0
        if number >= wanted - _RESERVOIR_FRAMES:
            count = min(size - _data_start(header), len(reservoir))
            data, kept = fetch(file, offset + size - count, count), len(reservoir) - count
            if not data:
                return 0
            move(address_of(reservoir), address_of(reservoir) + count, kept)
            move(address_of(reservoir) + kept, data, count)
            filled += count
        offset, number = offset + size, number + 1


@native
def _constant_rate_offset(file: File, first: int, frames: int, number: int) -> int:
    """Return the offset of a frame if the file's size shows a constant bit rate, and else 0."""
    header = big_endian(file, first, 4)
    if not _is_frame(header):
        return 0
    rest = file[SIZE] - first - _stream_bytes(header, frames)
    if min(abs(rest), abs(rest - _ID3V1_BYTES)) > 2:
        return 0
    # Encoders round the sizes of frames in different ways.
    estimate = first + _stream_bytes(header, number)
    for offset in range(estimate - 1, estimate + 3):
        if not (big_endian(file, offset, 4) ^ header) & (_FORMAT_BITS | _BIT_RATE):
            return offset
    return 0


@native
def _write_silent_frame(out: Bytes, like: int) -> int:
    """Write the largest frame of this format, without any data. Return its size."""
    header = like & ~(_BIT_RATE | _PADDING) | _HIGHEST_BIT_RATE | _NO_CHECKSUM
    size = _frame_bytes(header)
    for i in range(size):
        out[i] = 0
    _write(out, header)
    return size


@native
def _write(out: Bytes, number: int) -> None:
    for i in range(4):
        out[i] = np.uint8(number >> 24 - 8 * i & 0xFF)


@native
def _is_frame(header: int) -> bool:
    # The version, the bit rate and the sample rate each have one invalid value.
    return (
        header & _SYNC_AND_LAYER == _LAYER_3
        and header >> 19 & 3 != 1
        and header & _BIT_RATE != _BIT_RATE
        and header >> 10 & 3 != 3
    )


@native
def _is_mpeg1(header: int) -> bool:
    return header >> 19 & 3 == _MPEG1


@native
def _is_mono(header: int) -> bool:
    return header >> 6 & 3 == 3


@native
def _frame_samples(header: int) -> int:
    return 2 * _GRANULE if _is_mpeg1(header) else _GRANULE


@native
def _data_start(header: int) -> int:
    """Return the size of the header, the checksum and the side information."""
    mono, stereo = (17, 32) if _is_mpeg1(header) else (9, 17)
    return (4 if header & _NO_CHECKSUM else 6) + (mono if _is_mono(header) else stereo)


@native
def _frame_bytes(header: int) -> int:
    return _stream_bytes(header, 1) + (header >> 9 & 1)


@native
def _stream_bytes(header: int, frames: int) -> int:
    """Return the size of so many frames at this header's bit rate, rounded down."""
    version = header >> 19 & 3
    rate = _MPEG1_RATES[header >> 10 & 3] >> (0 if version == _MPEG1 else 1 if version else 2)
    kilobits = _KILOBITS[int(version == _MPEG1)][header >> 12 & 15]
    return frames * _frame_samples(header) * 125 * kilobits // rate
