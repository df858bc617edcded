"""Decodes Ogg Opus (RFC 7845) with libopus, to the same samples as libsndfile gives.

It takes only regular streams. Any other is left to libsndfile, which can also say what is wrong.
Positions count samples at 48 kHz from the start of the stream, as granule positions do.
"""

import numpy as np

from feeder._codecs.file_kernel import File, fetch, little_endian
from feeder._codecs.jobs import MIN_SEEK_SECONDS, PREROLL_SECONDS, DecodeJob
from feeder._codecs.libraries import Libopus
from feeder._codecs.ogg_kernel import HEADER_BYTES, Page, page_before, read_page
from feeder._codecs.pcm_kernel import MIX_SLACK, mix_down
from feeder._core.arrays import Bytes, Floats
from feeder._jit.compiler import native
from feeder._jit.foreign import address_of, bytes_at, call, call_int, move

_RATE = 48_000
_PREROLL = PREROLL_SECONDS * _RATE
_LIBSNDFILE_PREROLL = 660 * 48  # what libsndfile adds at each seek
_FULL_SEGMENT = 255
_FIRST_CELT_BYTE = 128  # A packet that begins with this or more holds CELT alone.
_MAX_EMPTY_BYTES = 2  # A packet so short stands for a gap, which the decoder fills from its state.
# Offsets in the first packet.
_PRE_SKIP, _GAIN, _FAMILY, _STREAMS, _COUPLED, _MAPPING = 10, 16, 18, 19, 20, 21


@native
def decode_opus(
    file: File,
    offset: int,
    job: DecodeJob,
    opus: Libopus,
    packet: Bytes,
    block: Floats,
    out: Floats,
) -> bool:
    """Decode the job's span of a file whose header libsndfile has accepted."""
    head = read_page(file, offset)
    if not head.size:
        return False
    pre_skip = little_endian(file, offset + HEADER_BYTES + head.segments + _PRE_SKIP, 2)
    step = _RATE // job.sample_rate
    start = pre_skip + job.start * step
    is_far = job.start > MIN_SEEK_SECONDS * job.sample_rate
    # SILK never quite forgets where it began, so it begins where it does in libsndfile.
    begin = start - _PREROLL - _LIBSNDFILE_PREROLL if is_far else 0
    tags = read_page(file, offset + head.size)
    page = tags
    if is_far:
        # This checks the first page of audio, which says whether positions begin at 0.
        if not _decode(file, head, tags, 0, 1, False, job, opus, packet, block, out[:0]):
            return False
        page = page_before(file, tags, begin, pre_skip + job.file_frames * step)
    # CELT does forget, and gives the same samples up to rounding.
    if start > _PREROLL and _decode(
        file, head, page, start - _PREROLL, start, True, job, opus, packet, block, out
    ):
        return True
    return _decode(file, head, page, begin, start, False, job, opus, packet, block, out)


@native
def _decode(
    file: File,
    head: Page,
    page: Page,
    begin: int,
    start: int,
    needs_celt: bool,
    job: DecodeJob,
    opus: Libopus,
    packet: Bytes,
    block: Floats,
    out: Floats,
) -> bool:
    """Start a decoder at the position `begin`, and fill `out` from the position `start` on.

    The packets that end on `page`, or on the first page after it on which any end, are not used.
    """
    header = head.offset + HEADER_BYTES + head.segments
    decoder = _create_decoder(file, header, job, opus, packet)
    if not decoder:
        return False
    gain = np.float32(10 ** (np.int16(little_endian(file, header + _GAIN, 2)) / (20 * 256)))
    step, position, length = _RATE // job.sample_rate, -1, 0
    stop = max(start, (start // step + len(out)) * step * bool(len(out)))
    is_regular = True
    while is_regular and position < stop:
        address = fetch(file, page.offset, page.size)
        is_regular = page.size > 0 and address != 0 and page.stream == head.stream
        data, has_ended = address + HEADER_BYTES + page.segments, False
        for segment in bytes_at(address + HEADER_BYTES, page.segments if is_regular else 0):
            if length + segment <= len(packet):
                move(address_of(packet) + length, data, segment)
            data, length = data + segment, length + segment
            if segment == _FULL_SEGMENT:
                continue
            size, length, has_ended = length, 0, True
            if position < 0:
                continue
            samples = 0
            if size <= len(packet):
                arguments = address_of(packet), size, _RATE
                samples = call_int(opus.opus_packet_get_nb_samples, arguments)
            is_regular = samples > 0
            if is_regular and len(out) and begin <= position + samples and position < stop:
                is_celt = packet[0] >= _FIRST_CELT_BYTE and size > _MAX_EMPTY_BYTES
                is_regular = (is_celt or not needs_celt) and _decode_packet(
                    decoder, opus, packet[:size], position // step - start // step, job, block, out
                )
            if not is_regular:
                break
            position += samples
        if has_ended and position < 0:
            position = page.granule
            is_regular = 0 <= position <= begin
        elif has_ended and position != page.granule:  # Only the last page may be cut short.
            is_regular &= page.is_last and position > page.granule
        if is_regular and position < stop:
            previous, page = page, read_page(file, page.offset + page.size)
            is_regular = page.number == previous.number + 1 and not previous.is_last
    call_int(opus.opus_multistream_decoder_destroy, (decoder,))
    if gain != 1:
        for i in range(len(out)):
            out[i] *= gain
    return is_regular


@native
def _create_decoder(file: File, header: int, job: DecodeJob, opus: Libopus, mapping: Bytes) -> int:
    streams, coupled = 1, job.channels - 1
    mapping[0], mapping[1] = 0, 1
    if little_endian(file, header + _FAMILY, 1):
        streams = little_endian(file, header + _STREAMS, 1)
        coupled = little_endian(file, header + _COUPLED, 1)
        for channel in range(job.channels):
            mapping[channel] = little_endian(file, header + _MAPPING + channel, 1)
    arguments = job.sample_rate, job.channels, streams, coupled, address_of(mapping), 0
    return call(opus.opus_multistream_decoder_create, arguments)


@native
def _decode_packet(
    decoder: int, opus: Libopus, packet: Bytes, at: int, job: DecodeJob, block: Floats, out: Floats
) -> bool:
    """Decode a packet whose first frame belongs at `out[at]`, which may lie outside `out`."""
    room = (len(block) - MIX_SLACK) // job.channels
    arguments = decoder, address_of(packet), len(packet), address_of(block), room, 0
    frames = call_int(opus.opus_multistream_decode_float, arguments)
    if frames > 0 and at + frames > 0:
        mix_down(block[max(-at, 0) * job.channels :], job, out[max(at, 0) : at + frames])
    return frames > 0
