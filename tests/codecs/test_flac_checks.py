"""FLAC files whose format changes midway, or whose samples do not match their MD5."""

import io
import re

import numpy as np
import pytest
import soundfile

from feeder import DataError
from feeder._codecs import decoder, flac_checks, flac_frames
from feeder._codecs.audio import decode_audio, probe_source, read_audio
from feeder._codecs.sndfile import verify_flac
from feeder._io.source import BadDataError, MemorySource
from tests.codecs.test_flac import by_ffmpeg, by_libsndfile, crc_by_bits
from tests.support import streams

RATE, BLOCK, FRAMES = 16_000, 4096, 40
ID3_TAG = b"ID3\4\0\0\0\0\0\x0a" + b"x" * 10
CHANGES = {
    "sample rate changes midway, from 16,000 Hz to 8,000 Hz": {"rate": 8000},
    "sample rate changes midway, from 16,000 Hz to 11,027 Hz": {"rate": 11_027},
    "sample rate changes midway, from 16,000 Hz to 12,000 Hz": {"rate": 12_000},
    "sample rate changes midway, from 16,000 Hz to 70,010 Hz": {"rate": 70_010},
    "channel count changes midway, from 1 to 2": {"channels": 2},
    "bit depth changes midway, from 16 to 24": {"subtype": "PCM_24"},
}


def noise_file(rate=RATE, channels=1, subtype="PCM_16", samples=BLOCK * FRAMES):
    noise = np.random.RandomState(0).uniform(-0.1, 0.1, (samples, channels))
    return by_libsndfile(noise, rate, subtype)


def split(file):
    """Returns a file's metadata and its frames, which are numbered by one byte."""
    first = file.index(b"\xff\xf8", 42)
    starts = [first]
    for number in range(1, FRAMES):
        header = re.escape(file[first : first + 3]) + b"." + re.escape(bytes([number]))
        starts.append(re.compile(header, re.DOTALL).search(file, starts[-1]).start())
    return file[:first], [file[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]


def spliced(part, **change):
    """A file with correct checksums and frame numbers, whose frames in `part` are of another."""
    metadata, frames = split(noise_file())
    frames[part] = split(noise_file(**change))[1][part]
    return metadata + b"".join(frames)


@pytest.mark.parametrize("cause", CHANGES)
def test_a_file_that_ends_in_another_format_is_refused_at_indexing(cause):
    change = CHANGES[cause]
    half, last = spliced(slice(20, None), **change), spliced(slice(-1, None), **change)
    for file in (half, last, ID3_TAG + half, half + b"TAG" + bytes(125)):
        with pytest.raises(BadDataError, match=cause):
            probe_source(MemorySource(b"archive" + file + b"rest"), 7, len(file))


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("cause", CHANGES)
def test_one_frame_of_another_format_is_refused_by_any_read_of_it(cause, in_blocks, monkeypatch):
    monkeypatch.setattr(decoder, "is_read_whole", lambda *_: not in_blocks)
    intact = decode_audio(noise_file())[0]
    for frame, tag in ((1, b""), (15, ID3_TAG), (27, b"")):
        source = MemorySource(tag + spliced(slice(frame, frame + 1), **CHANGES[cause]))
        info = probe_source(MemorySource(noise_file()), 0, -1)
        info = info._replace(length=source.size, file_size=source.size)
        for start, count in ((0, info.frames), (frame * BLOCK + 9, 9), (frame * BLOCK - 9, 99)):
            with pytest.raises(BadDataError, match=cause):
                read_audio(source, info, start, count)
    np.testing.assert_array_equal(read_audio(source, info, 0, 99), intact[:99])


def test_a_stream_refuses_such_a_clip(tmp_path):
    (tmp_path / "a.flac").write_bytes(spliced(slice(5, 9), rate=8000))
    (tmp_path / "list.txt").write_text("a.flac|Text.\n")
    stream = streams.stream(tmp_path / "list.txt", recipe="tts", batch_size=1)
    with pytest.raises(DataError, match=r"a\.flac: its sample rate changes midway"):
        streams.fetch(stream, "a.flac")


def test_samples_that_look_like_a_frame_header_are_served():
    header = b"\xff\xf8\xc4\x08\x00"  # of 8 kHz
    header += crc_by_bits(header, 0x07, 8)
    samples = np.random.RandomState(0).randint(-32768, 32768, (2 * BLOCK, 1), np.int16)
    samples[100:103, 0] = samples[-9:-6, 0] = np.frombuffer(header, ">i2")
    file = by_libsndfile(samples)  # full-scale noise is stored as it is
    assert file.count(header) == 2
    info = probe_source(source := MemorySource(file), 0, -1)
    np.testing.assert_array_equal(read_audio(source, info, 1, 2 * BLOCK - 1), samples[1:, 0])


@pytest.mark.parametrize("size", [37, 192, 576, 4096, 5000])
def test_headers_of_every_block_size_and_number_are_read(size):
    file = by_ffmpeg(np.zeros(size * 200, np.int16), frame_size=str(size))
    stream_format = flac_checks.read_format(MemorySource(file), 0)
    starts = [match.start() for match in re.finditer(b"\xff\xf8", file)]
    headers = [flac_frames.read_header(file, at, stream_format) for at in starts]
    assert [each for each in headers if each[0]] == [(stream_format, n, n + 1) for n in range(200)]


@pytest.mark.parametrize("subtype", ["PCM_S8", "PCM_16", "PCM_24"])
@pytest.mark.parametrize("channels", [1, 2, 8])
def test_the_md5_is_verified_where_a_file_has_one(channels, subtype):
    file = noise_file(channels=channels, subtype=subtype, samples=70_001)
    wrong, absent = (file[:26] + md5 + file[42:] for md5 in (b"\1" * 16, bytes(16)))
    unknown_length = file[:22] + bytes(4) + file[26:]
    soundfile.write(wav := io.BytesIO(), np.ones(99), RATE, format="WAV")
    for sound in (file, ID3_TAG + file, absent, unknown_length, wav.getvalue()):
        verify_flac(MemorySource(sound))
    for damaged in (wrong, ID3_TAG + wrong):
        with pytest.raises(BadDataError, match="do not match the MD5"):
            verify_flac(MemorySource(damaged))
