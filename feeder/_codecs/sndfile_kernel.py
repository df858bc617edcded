"""The kernel of sndfile.py: it decodes spans of compressed files to mono, through libsndfile."""

from typing import NamedTuple

import numpy as np

from feeder._codecs.file_kernel import (
    BUFFER_BYTES,
    FILE_INTEGERS,
    FLAC_FORMAT,
    HAS_FAILED,
    OTHER_FLAC_FORMAT,
    big_endian,
    open_file,
    set_view,
    skip_tags,
)
from feeder._codecs.flac_frames import FORMAT_AT
from feeder._codecs.jobs import (
    BARE_MP3_CODEC,
    DETAIL,
    FLOAT32,
    FORMAT_CHANGES,
    INT16,
    LIBRARY_ERROR,
    MIN_SEEK_SECONDS,
    NOT_FINITE,
    OTHER_FORMAT,
    OTHER_LENGTH,
    PENDING,
    PREROLL_SECONDS,
    READ_FAILED,
    STATUS,
    TOO_SHORT,
    DecodeJob,
)
from feeder._codecs.libraries import Libopus, Libsndfile
from feeder._codecs.mp3_kernel import set_mp3_view
from feeder._codecs.ogg_kernel import vorbis_seek_limit
from feeder._codecs.opus_kernel import decode_opus
from feeder._codecs.pcm_kernel import MIX_SLACK, is_finite, is_one_channel, mix_down, pick_int16
from feeder._core.arrays import Bytes, Floats, Ints, Ints2D
from feeder._jit.compiler import native
from feeder._jit.foreign import address_of, as_record, call, call_int

# These come from sndfile.h.
_READ_MODE = 0x10
_PCM_16, _ULAW, _ALAW, _VORBIS, _OPUS, _MP3 = 0x02, 0x10, 0x11, 0x60, 0x64, 0x82
_SUBTYPE_BITS = 0xFFFF
_RATE, _CHANNELS, _FORMAT, _IS_SEEKABLE = 2, 3, 4, 6  # in SF_INFO, viewed as int32
_UNKNOWN_LENGTH = 2**63 - 1

_FLAC, _LARGEST_FLAC_FRAME_AT = int.from_bytes(b"fLaC", "big"), 10


class SndfileBuffers(NamedTuple):
    """One thread's scratch memory for decoding compressed audio."""

    virtual_io: Ints  # libsndfile's SF_VIRTUAL_IO
    info: Ints  # libsndfile's SF_INFO
    file: Ints
    file_block: Bytes
    packet: Bytes  # an Opus packet, or the frames that are put before an MP3 file
    block: Floats  # interleaved samples


def make_buffers(callbacks: list[int]) -> SndfileBuffers:
    return SndfileBuffers(
        virtual_io=np.array(callbacks, np.int64),
        info=np.empty(4, np.int64),
        file=np.empty(FILE_INTEGERS, np.int64),
        file_block=np.empty(BUFFER_BYTES, np.uint8),
        packet=np.empty(1 << 16, np.uint8),
        block=np.empty(1 << 15, np.float32),
    )


def decode_all(
    memory: Bytes, jobs: Ints2D, sndfile: Libsndfile, opus: Libopus, buffers: SndfileBuffers
) -> None:
    """Decode all pending jobs, or record why that failed."""
    for i in range(len(jobs)):
        job = as_record(DecodeJob, jobs[i])
        if job.status == PENDING:
            open_file(buffers.file, job, memory, buffers.file_block)
            out = memory[job.out_at :][: 4 * job.frames].view(np.float32)
            status, jobs[i, DETAIL] = _decode(job, sndfile, opus, buffers, out)
            if buffers.file[OTHER_FLAC_FORMAT]:
                status, jobs[i, DETAIL] = FORMAT_CHANGES, buffers.file[OTHER_FLAC_FORMAT]
            jobs[i, STATUS] = READ_FAILED if buffers.file[HAS_FAILED] else status


@native
def _decode(
    job: DecodeJob, sndfile: Libsndfile, opus: Libopus, buffers: SndfileBuffers, out: Floats
) -> tuple[int, int]:
    file, info = buffers.file, buffers.info.view(np.int32)
    offset = skip_tags(file)
    if big_endian(file, offset, 4) == _FLAC:
        file[FLAC_FORMAT] = big_endian(file, offset + FORMAT_AT, 4) >> 4
    omitted = set_mp3_view(file, offset, job, buffers.packet)
    sound, can_seek = _open(sndfile, buffers), True
    if sound and job.start and info[_FORMAT] & _SUBTYPE_BITS == _VORBIS:
        # If the codebooks are invalid, a read gives nothing, but a seek would crash. And a seek
        # after a read is not exact, so the file is opened again.
        can_seek = call(sndfile.sf_readf_float, (sound, address_of(buffers.block), 1)) == 1
        call_int(sndfile.sf_close, (sound,))
        set_view(file, buffers.packet[:0], offset)
        sound = _open(sndfile, buffers)
    if not sound:
        return LIBRARY_ERROR, call_int(sndfile.sf_error, (sound,))
    frames, subtype = buffers.info[0], info[_FORMAT] & _SUBTYPE_BITS
    if info[_RATE] != job.sample_rate or info[_CHANNELS] != job.channels:
        status, number = OTHER_FORMAT, 0
    elif frames != job.file_frames and frames != _UNKNOWN_LENGTH and job.codec != BARE_MP3_CODEC:
        status, number = OTHER_LENGTH, frames
    elif (
        subtype == _OPUS
        and opus.opus_multistream_decoder_create
        and decode_opus(file, offset, job, opus, buffers.packet, buffers.block, out)
    ):
        status, number = FLOAT32, 0
    else:
        start = job.start - omitted
        can_seek &= info[_IS_SEEKABLE] != 0
        position = _seek_position(file, offset, job, start, subtype) if can_seek else 0
        is_int16 = subtype in (_PCM_16, _ULAW, _ALAW)
        status = INT16 if is_int16 and is_one_channel(job) else FLOAT32
        if position:
            call(sndfile.sf_seek, (sound, position, 0))
        number = 0
        if not call_int(sndfile.sf_error, (sound,)):
            number = _read(sound, sndfile, job, start - position, status, buffers.block, out)
        error = call_int(sndfile.sf_error, (sound,))
        if error:
            status, number = LIBRARY_ERROR, error
        elif number < job.frames:
            status = TOO_SHORT
    call_int(sndfile.sf_close, (sound,))
    return NOT_FINITE if status == FLOAT32 and not is_finite(out) else status, number


@native
def _open(sndfile: Libsndfile, buffers: SndfileBuffers) -> int:
    """Open the file's view, and fill `buffers.info`. Return libsndfile's handle, or 0."""
    for i in range(len(buffers.info)):
        buffers.info[i] = 0
    io, info, file = buffers.virtual_io, buffers.info, buffers.file
    arguments = address_of(io), _READ_MODE, address_of(info), address_of(file)
    return call(sndfile.sf_open_virtual, arguments)


@native
def _seek_position(file: Ints, offset: int, job: DecodeJob, start: int, subtype: int) -> int:
    """Return the frame at which decoding must begin, to get correct samples from `start` on."""
    if start and big_endian(file, offset, 4) == _FLAC:
        # To seek into the last frame, libFLAC may decode the whole file.
        largest_frame = big_endian(file, offset + _LARGEST_FLAC_FRAME_AT, 2)
        return max(min(start, job.file_frames - largest_frame - 1), 0)
    if not start or subtype not in (_VORBIS, _OPUS, _MP3):
        return start
    limit = vorbis_seek_limit(file, offset, job.file_frames) if subtype == _VORBIS else -1
    if limit >= 0:
        return min(start, limit)
    is_far = start > MIN_SEEK_SECONDS * job.sample_rate
    return start - PREROLL_SECONDS * job.sample_rate if is_far else 0


@native
def _read(
    sound: int,
    sndfile: Libsndfile,
    job: DecodeJob,
    skip: int,
    size: int,
    block: Floats,
    out: Floats,
) -> int:
    """Skip some frames, and then fill `out` with samples of `size` bytes. Return how many."""
    done, step = -skip, (len(block) - MIX_SLACK) // job.channels
    while done < job.frames:
        count = min(step, -done if done < 0 else job.frames - done)
        read = sndfile.sf_readf_short if size == INT16 else sndfile.sf_readf_float
        if done >= 0 and job.channels == 1:
            found = call(read, (sound, address_of(out) + size * done, count))
        else:
            found = call(read, (sound, address_of(block), count))
            if done >= 0 and size == FLOAT32:
                mix_down(block, job, out[done : done + found])
            elif done >= 0:
                mono = out.view(np.uint8)[2 * done : 2 * (done + found)]
                pick_int16(block.view(np.uint8), job, 0, mono)
        done += found
        if found < count or call_int(sndfile.sf_error, (sound,)):
            break
    return max(done, 0)
