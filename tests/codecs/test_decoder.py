"""Spans of compressed audio hold the samples that a plain read of the whole file gives."""

import ctypes
import errno
import functools
import inspect
import io
import os
import struct

import av
import numpy as np
import pytest
import soundfile

from feeder._codecs import audio, ffmpeg, libraries, mp3
from feeder._codecs.batch import BatchReader
from feeder._codecs.libraries import Libopus
from feeder._core.errors import DataError
from feeder._core.stopwatch import Stopwatch
from feeder._dsp.arrays import NO_SCRATCH
from feeder._io import batched_source
from feeder._io.source import BadDataError, MemorySource
from tests.corpus.files import encoded

ID3 = b"ID3\x03\0\0\0\0\x01\x04" + bytes(132)
ROUNDING = 1e-6


class CountingSource(MemorySource):
    """Bytes in memory that count how many of them are read."""

    bytes_read = 0

    def read(self, offset, count):
        self.bytes_read += len(data := super().read(offset, count))
        return data

    def read_into(self, array, offset):
        self.bytes_read += array.nbytes
        super().read_into(array, offset)


def voice(seconds, rate, channels=1):
    """Returns a voiced sound with noise and pauses, so that the bit rate varies."""
    time = np.arange(int(seconds * rate)) / rate
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(5 * time)) / rate
    sound = sum(np.sin(n * phase) / n for n in range(1, 6))[:, None] / 5
    sound = sound + np.random.default_rng(0).normal(0, 0.02, (len(time), channels))
    return (sound * np.maximum(np.sin(4 * time) + 0.5, 0)[:, None] / 1.5).astype(np.float32)


def by_ffmpeg(container, codec, samples, rate, kilobits=None, gap_at=None, **options):
    file = io.BytesIO()
    layout = {1: "mono", 2: "stereo"}[samples.shape[1]]
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout, options=options)
        stream.bit_rate = 1000 * (kilobits or 0)
        frame = av.AudioFrame.from_ndarray(samples.T.copy(), format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        for packet in [*stream.encode(frame), *stream.encode(None)]:
            if gap_at and packet.pts * packet.time_base > gap_at:
                packet.dts = packet.pts = packet.pts + 2 * stream.frame_size
            output.mux(packet)
    return file.getvalue()


@functools.cache
def opus(seconds, rate, kilobits, channels=1, container="ogg", **options):
    options.setdefault("compression_level", "0")
    return by_ffmpeg(
        container, "libopus", voice(seconds, rate, channels), rate, kilobits, **options
    )


def opened(data):
    """Returns a source for the file, and a function that reads a span of it."""
    source = CountingSource(data)
    info = audio.probe_source(source, 0, -1)
    source.bytes_read = 0
    return source, info, functools.partial(audio.read_audio, source, info)


def spans(frames, count=12, length=3000):
    starts = np.random.default_rng(1).integers(0, frames - length, count).tolist()
    return [*((start, length) for start in starts), (1, 1), (frames - 900, 900), (frames - 1, 1)]


def mean(samples):
    return functools.reduce(np.add, samples.T) / np.float32(samples.shape[1])


def whole(data):
    # soundfile.read would first seek to the start, which changes the samples of some files.
    with soundfile.SoundFile(io.BytesIO(data)) as sound:
        return sound.read(min(sound.frames, 2**20), dtype="float32", always_2d=True)


def without_first_frame(data):
    return data[data.index(data[:2], data.index(b"LAME")) :]


def lame(seconds, rate, channels=1, **options):
    file = io.BytesIO()
    soundfile.write(file, voice(seconds, rate, channels), rate, format="MP3", **options)
    return file.getvalue()


def constant_mp3(seconds, rate, kilobits, channels=1):
    sound = voice(seconds, rate, channels)
    return by_ffmpeg("mp3", "libmp3lame", sound, rate, kilobits, compression_level="9")


EXACT = {
    "mp3": lambda: lame(4, 22050),
    "mp3, MPEG 1 stereo": lambda: lame(2, 44100, 2),
    "mp3, MPEG 2.5": lambda: lame(35, 8000),
    "mp3, constant rate": lambda: constant_mp3(3, 44100, 64),
    "mp3, smallest frames": lambda: constant_mp3(4, 24000, 8),
    "vorbis": lambda: encoded(voice(12, 16000), "OGG", "VORBIS"),
    "vorbis, 3 channels": lambda: encoded(voice(5, 16000, 3), "OGG", "VORBIS"),
    "vorbis by ffmpeg": lambda: by_ffmpeg(
        "ogg", "vorbis", voice(5, 22050, 2), 22050, strict="experimental"
    ),
    "flac, 24-bit stereo": lambda: encoded(voice(9, 16000, 2), "FLAC", "PCM_24"),
    "aiff, float": lambda: encoded(voice(9, 16000, 3), "AIFF", "FLOAT"),
    "adpcm": lambda: encoded(voice(2, 16000, 2), "WAV", "IMA_ADPCM"),
}


@pytest.mark.parametrize("name", EXACT)
def test_spans_are_exactly_those_of_the_whole_file(name, capfd):
    data = EXACT[name]()
    expected = whole(data)
    _, info, read = opened(data)
    np.testing.assert_array_equal(read(0, info.frames), mean(expected), strict=True)
    for start, count in spans(info.frames):
        part = expected[start : start + count]
        np.testing.assert_array_equal(read(start, count), mean(part), strict=True)
        np.testing.assert_array_equal(read(start, count, info.channels - 1), part[:, -1])
    assert not capfd.readouterr().err  # The MP3 decoder prints each fault that it finds.


@pytest.mark.parametrize(("format", "subtype"), [("FLAC", "PCM_16"), ("AU", "ULAW")])
def test_one_channel_of_16_bit_audio_stays_int16(format, subtype):
    data = encoded(voice(3, 16000, 2), format, subtype)
    expected = soundfile.read(io.BytesIO(data), dtype="int16")[0][700:40_000]
    read = opened(data)[2]
    np.testing.assert_array_equal(read(700, len(expected), 1), expected[:, 1], strict=True)
    np.testing.assert_array_equal(read(700, len(expected)), mean(whole(data))[700:40_000])


@pytest.mark.parametrize("shape", ["bare", "bare after a tag", "junk inside"])
def test_an_mp3_without_a_length_header_keeps_its_alignment(shape):
    data = lame(3, 22050)
    bare = without_first_frame(data)
    middle = bare.index(bare[:2], len(bare) // 2)  # This frame needs data from those before it.
    frames = bare[:middle] + ID3 + bare[middle:] if shape == "junk inside" else bare
    expected = mean(whole(mp3._with_length_header(MemorySource(frames), 0).read(0, 2**20)))
    _, info, read = opened(ID3 + bytes(7) + frames if "tag" in shape else frames)
    np.testing.assert_array_equal(read(0, info.frames), expected)
    for start, count in spans(info.frames):
        np.testing.assert_array_equal(read(start, count), expected[start : start + count])
    if (
        shape == "bare"
    ):  # The decoder's delay of 529 samples is dropped. The encoder's is not known.
        sound = mean(whole(data))
        np.testing.assert_allclose(read(576, len(sound)), sound, atol=ROUNDING)


def test_a_tagged_mp3_whose_length_header_libsndfile_ignores_is_read_as_it_was_indexed():
    data = bytearray(constant_mp3(3, 44100, 64))
    data[data.index(b"Info") - 1] = 1
    assert data.startswith(b"ID3")
    read = opened(bytes(data))[2]
    np.testing.assert_array_equal(read(50_000, 900), mean(whole(data))[50_000:50_900])


def ogg_pages(data):
    at = 0
    while at < len(data):
        size = 27 + data[at + 26] + sum(data[at + 27 :][: data[at + 26]])
        yield bytearray(data[at : at + size])
        at += size


def with_checksum(page):
    page[22:26], crc = bytes(4), 0
    for byte in page:
        crc ^= byte << 24
        for _ in range(8):
            crc = crc << 1 ^ (crc >> 31) * 0x104C11DB7
    return page[:22] + crc.to_bytes(4, "little") + page[26:]


def with_opus_header(data, pre_skip=312, rate=24000, gain=0):
    head, *others = ogg_pages(data)
    struct.pack_into("<HIh", head, 28 + 10, pre_skip, rate, gain)
    return b"".join([with_checksum(head), *others])


def with_later_positions(data):
    head, tags, *others = ogg_pages(data)
    for page in others:
        struct.pack_into("<q", page, 6, struct.unpack_from("<q", page, 6)[0] + 4800)
    return b"".join([head, tags, *map(with_checksum, others)])


OPUS = {
    "silk": lambda: opus(3, 16000, 12, application="voip"),
    "hybrid": lambda: opus(3, 24000, 24, application="voip"),
    "celt, stereo": lambda: opus(4, 48000, 96, 2),
    "short packets": lambda: opus(3, 48000, 64, frame_duration="2.5"),
    "long packets": lambda: opus(3, 48000, 200, frame_duration="120"),
    "gaps": lambda: opus(5, 16000, 12, application="voip", dtx="1"),
    "by libsndfile, 3 channels": lambda: encoded(voice(1, 12000, 3), "OGG", "OPUS", 12000),
    "gain and odd pre-skip": lambda: with_opus_header(opus(2, 24000, 32), 3841, 11025, -1500),
    "long silk": lambda: opus(45, 8000, 12, application="voip"),
    "long celt": lambda: opus(40, 8000, 80, application="lowdelay"),
    "later positions": lambda: with_later_positions(opus(3, 16000, 12)),
}


@pytest.fixture
def without_libopus(monkeypatch):
    """Returns a function that calls another as if PyAV were not installed."""
    if not any(libraries.load_libopus()):
        pytest.skip("this build of PyAV holds no libopus")

    def call(function, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(libraries, "load_libopus", Libopus)
            return function(*arguments)

    return call


@pytest.mark.parametrize("name", OPUS)
def test_both_opus_decoders_give_the_same_samples(name, without_libopus):
    data = OPUS[name]()
    _, info, read = opened(data)
    expected = mean(whole(data))
    np.testing.assert_allclose(read(0, info.frames), expected, atol=ROUNDING, rtol=0)
    for start, count in spans(info.frames, 5):
        found, channel = read(start, count), info.channels - 1
        tolerance = ROUNDING if start <= 30 * info.sample_rate else 0.01
        np.testing.assert_allclose(found, expected[start:][:count], atol=tolerance, rtol=0)
        other = without_libopus(read, start, count, channel)
        np.testing.assert_allclose(read(start, count, channel), other, atol=ROUNDING, rtol=0)


@pytest.mark.usefixtures("without_libopus")
@pytest.mark.parametrize("name", sorted(set(OPUS) - {"later positions"}))
def test_libopus_decodes_regular_opus_and_little_more_than_a_span(name, monkeypatch):
    _, info, read = opened(OPUS[name]())
    real, decoded = libraries.load_libopus(), []

    @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 6)
    def counting(*arguments):
        decoded.append(type(counting)(real.opus_multistream_decode_float)(*arguments))
        return decoded[-1]

    counted = real._replace(opus_multistream_decode_float=libraries.function_address(counting))
    monkeypatch.setattr(libraries, "load_libopus", lambda: counted)
    read(0, info.frames)
    assert sum(decoded) >= info.frames
    if name in ("celt, stereo", "long celt", "long silk"):
        decoded.clear()
        read(info.frames - 100, 100)
        assert 0 < sum(decoded) < 2 * info.sample_rate


@pytest.mark.parametrize("name", ["hybrid", "mp3", "vorbis"])
def test_damage_gives_what_libsndfile_makes_of_it(name, without_libopus):
    intact = (OPUS | EXACT)[name]()
    info, rng, errors = opened(intact)[1], np.random.default_rng(2), 0

    def outcome(data, start):
        try:
            return audio.read_audio(MemorySource(data), info, start, info.frames - start)
        except BadDataError as error:
            return str(error)

    for _ in range(25):
        data, at = bytearray(intact), rng.integers(len(intact) // rng.choice([1, 50]))
        count = min(rng.choice([1, 2000]), len(data) - at)
        data[at : at + count] = rng.bytes(count)
        start = int(rng.choice([0, info.frames // 2]))
        found, expected = outcome(bytes(data), start), without_libopus(outcome, bytes(data), start)
        if isinstance(expected, str):
            errors += 1
            assert found == expected
        else:
            assert len(found) == info.frames - start
            np.testing.assert_allclose(found, expected, atol=ROUNDING, rtol=0)
    assert errors


def test_a_span_of_vorbis_with_invalid_codebooks_is_an_error():
    head, setup, *others = ogg_pages(EXACT["vorbis"]())
    setup[setup.index(b"BCV") + 155] = 255
    _, info, read = opened(b"".join([head, with_checksum(setup), *others]))
    with pytest.raises(BadDataError, match="damaged"):
        read(info.frames // 2, 100)


LONG = {
    "flac": lambda: encoded(voice(100, 8000), "FLAC", "PCM_24", 8000),
    "mp3, constant rate": lambda: constant_mp3(60, 22050, 160),
    "opus": lambda: opus(100, 8000, 200, application="lowdelay"),
    "alac": lambda: by_ffmpeg("mp4", "alac", voice(100, 8000), 8000),
}


@pytest.mark.parametrize("name", LONG)
def test_a_span_of_a_long_file_reads_little_of_it_and_reports_a_failed_read(name, monkeypatch):
    source, info, read = opened(LONG[name]())
    expected = read(0, info.frames)
    for start in (info.frames * 3 // 4, info.frames - 10):
        source.bytes_read = 0
        np.testing.assert_allclose(read(start, 10), expected[start:][:10], atol=ROUNDING, rtol=0)
        assert source.bytes_read < source.size / 3

    def fail_later(method):
        def read_or_fail(*arguments):
            if source.bytes_read > 1000:
                raise OSError(errno.EIO, "Input/output error")
            return method(*arguments)

        return read_or_fail

    source.bytes_read = 0
    for method in ("read", "read_into"):
        monkeypatch.setattr(source, method, fail_later(getattr(source, method)))
    with pytest.raises(OSError, match="Input/output error"):
        read(info.frames // 2, 10)


def test_a_libopus_that_cannot_be_loaded_is_passed_over(tmp_path, monkeypatch):
    real = libraries.load_libopus()
    (broken := tmp_path / "libopus.so").write_bytes(b"for another processor")
    names = [str(tmp_path / "missing"), str(broken), np.random.mtrand.__file__]
    for others, expected in (([], Libopus()), (list(libraries._libopus_names()), real)):
        monkeypatch.setattr(libraries, "_libopus_names", (names + others).copy)
        assert inspect.unwrap(libraries.load_libopus)() == expected


@pytest.mark.parametrize("is_whole", [True, False])
def test_one_read_decodes_a_mix_of_codecs_and_leaves_the_damaged_files(
    tmp_path, index_of, is_whole
):
    if not batched_source.load_kernel():
        pytest.skip("this platform reads one file at a time")
    sound = voice(2, 16000, 2)
    files = {
        "bare.mp3": without_first_frame(lame(3, 22050)),
        "damaged.flac": encoded(sound[:, 0], "FLAC"),
        "damaged.opus": OPUS["hybrid"](),
        "ffmpeg.m4a": by_ffmpeg("mp4", "alac", sound, 16000),
        "lame.mp3": lame(2, 44100, 2),
        "mono.flac": encoded(sound[:, 0], "FLAC"),
        "mono.wav": encoded(sound[:, 0]),
        "stereo.flac": encoded(sound, "FLAC"),
        "stereo.opus": OPUS["celt, stereo"](),
        "stereo.wav": encoded(sound, "WAV", "PCM_24"),
        "vorbis.ogg": encoded(sound, "OGG", "VORBIS"),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    index = index_of(tmp_path)
    assert list(index.ids) == list(files)
    for path in tmp_path.glob("damaged.*"):
        data, status = bytearray(files[path.name]), path.stat()
        data[len(data) // 3 : -100] = bytes(len(data) - len(data) // 3 - 100)
        path.write_bytes(data)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    rows, stops = np.arange(len(files)), np.asarray(index.frames, np.int64)
    starts = stops // 2 * (not is_whole)
    reader = BatchReader(index.locator.locations(rows), starts, stops, index.open)
    groups, left = reader.read(slice(1, len(rows)), 1, NO_SCRATCH, Stopwatch())
    groups += reader.read(slice(0, 1), 0, NO_SCRATCH, Stopwatch())[0]
    assert left == [1, 2, 3]
    found = {row: (rate, clip) for rate, clips in groups for clip, row in clips.clips()}
    assert sorted(found) == [0, *rows[4:]]
    for row, (rate, clip) in found.items():
        assert rate == index.sample_rates[row]
        np.testing.assert_array_equal(clip, index.read(row)[starts[row] :], strict=True)
    for row in (1, 2):
        with pytest.raises(DataError, match=r"damaged\.\w+: .*(damaged|changed)"):
            index.read(row, starts[row])


def aac(container, rate, kilobits=16, **options):
    return by_ffmpeg(container, "aac", voice(34, rate), rate, kilobits, aac_coder="fast", **options)


SEEKABLE = {
    "aac": lambda: aac("mp4", 8000, aac_pns="0"),
    "aac in matroska": lambda: aac("matroska", 7350, aac_pns="0"),
    "webm": lambda: opus(34, 8000, 12, container="webm"),
}
NOT_SEEKABLE = {
    "aac with noise bands": lambda: aac("mp4", 22050, 24),
    "aac with a gap in its times": lambda: aac("mp4", 8000, aac_pns="0", gap_at=10),
    "webm with a gap in its times": lambda: opus(34, 8000, 12, container="webm", gap_at=10),
}


@pytest.mark.parametrize("name", SEEKABLE | NOT_SEEKABLE)
def test_ffmpeg_seeks_only_where_that_gives_the_right_samples(name, monkeypatch):
    _, info, read = opened((SEEKABLE | NOT_SEEKABLE)[name]())
    expected, results, seek_and_read = read(0, info.frames), [], ffmpeg._seek_and_read

    def recording(*arguments):
        results.append(seek_and_read(*arguments))
        return results[-1]

    monkeypatch.setattr(ffmpeg, "_seek_and_read", recording)
    for start in (31 * info.sample_rate + 5, info.frames - 16000):
        tolerance = 0.01 if name == "webm" else 0
        np.testing.assert_allclose(read(start, 16000), expected[start:][:16000], atol=tolerance)
    assert [each is not None for each in results] == [name in SEEKABLE] * 2
