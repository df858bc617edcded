"""Reading audio gives the correct samples or an error, and never zeros or too few samples."""

import io
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from feeder._codecs import audio, containers, jobs
from feeder._codecs.audio import decode_audio
from feeder._core.errors import DataError
from feeder._core.stopwatch import Stopwatch
from feeder._io import source
from tests.corpus.files import RATE, chirp, chunk, encoded, fmt, noise, riff, write

SAMPLES = noise("a", 20000)
FLOATS = SAMPLES / np.float32(32768)
DATA = SAMPLES.astype("<i2").tobytes()
ID3 = b"ID3\x03\0\0\0\0\x01\x04" + bytes(132)


@pytest.fixture
def indexed(tmp_path, index_of):
    """Indexes one file, which is always named .wav because only the content may count."""
    return lambda data: index_of(write(tmp_path / "a.wav", data).parent)


def without_length(flac):
    return flac[:21] + bytes([flac[21] & 0xF0, 0, 0, 0, 0]) + flac[26:]


def through_ffmpeg(container, codec, samples, **options):
    av = pytest.importorskip("av")
    file = io.BytesIO()
    with av.open(file, "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate=RATE)
        stream.layout = "mono"
        frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
        frame.sample_rate, frame.pts = RATE, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


LOSSLESS = {
    "wav": (encoded(SAMPLES), SAMPLES),
    "24 bits": (encoded(SAMPLES, subtype="PCM_24"), FLOATS),
    "32 bits": (encoded(SAMPLES, subtype="PCM_32"), FLOATS),
    "8 bits": (encoded(SAMPLES & -256, subtype="PCM_U8"), (SAMPLES & -256) / np.float32(32768)),
    "float": (encoded(FLOATS, subtype="FLOAT"), FLOATS),
    "double": (encoded(FLOATS, subtype="DOUBLE"), FLOATS),
    "big-endian": (encoded(SAMPLES, endian="BIG"), SAMPLES),
    "big-endian 24 bits": (encoded(SAMPLES, subtype="PCM_24", endian="BIG"), FLOATS),
    "extensible": (encoded(FLOATS, "WAVEX", "FLOAT"), FLOATS),
    "rf64": (encoded(SAMPLES, "RF64"), SAMPLES),
    "wave64": (encoded(SAMPLES, "W64"), SAMPLES),
    "aiff": (encoded(SAMPLES, "AIFF"), SAMPLES),
    "sphere": (encoded(SAMPLES, "NIST"), SAMPLES),
    "au": (encoded(SAMPLES, "AU"), SAMPLES),
    "caf": (encoded(SAMPLES, "CAF"), SAMPLES),
    "flac": (encoded(SAMPLES, "FLAC"), SAMPLES),
    "flac 24 bits": (encoded(SAMPLES, "FLAC", "PCM_24"), FLOATS),
    "flac after a tag": (ID3 + encoded(SAMPLES, "FLAC"), SAMPLES),
    "stereo": (encoded(np.column_stack([0 * SAMPLES, SAMPLES])), FLOATS / 2),
    "stereo flac": (encoded(np.column_stack([SAMPLES, 0 * SAMPLES]), "FLAC"), FLOATS / 2),
    "wav after a tag": (ID3 + encoded(SAMPLES), SAMPLES),
}
UNUSUAL_HEADERS = {
    "flac of unknown length": without_length(encoded(SAMPLES, "FLAC")),
    "padded chunk": riff(fmt(), chunk(b"LIST", b"data!") + b"\0", chunk(b"data", DATA)),
    "unpadded chunk": riff(fmt(), chunk(b"LIST", b"data!"), chunk(b"data", DATA)),
    "chunk after the samples": riff(fmt(), chunk(b"data", DATA), chunk(b"JUNK", DATA)),
    **{
        f"streamed with size {size:x}": riff(fmt(), chunk(b"data", DATA, size))
        for size in (0, 0x7FFFF000, 0x80000000, 0xFFFFFFFF)
    },
}
READABLE = LOSSLESS | {name: (data, SAMPLES) for name, data in UNUSUAL_HEADERS.items()}


def test_every_container_has_a_codec_and_no_two_codecs_share_an_id():
    assert set(audio.PROBES) == {*containers._SIGNATURES, "mp3"}
    assert list(jobs.CODEC_IDS) == sorted(set(jobs.CODEC_IDS))
    assert {len(each) for each in jobs.CODEC_IDS} == {3}  # a snapshot has room for three bytes


@pytest.mark.parametrize("name", READABLE)
def test_lossless_audio_is_read_exactly(indexed, name):
    data, expected = READABLE[name]
    index = indexed(data)
    assert (index.frames[0], index.sample_rates[0]) == (20000, RATE)
    for start, stop in [(0, None), (7, 8), (5001, 17002), (19999, 20000), (300, 300)]:
        samples = index.read(0, start, stop)
        np.testing.assert_array_equal(samples, expected[start:stop], strict=True)
        assert samples.flags.writeable
        assert samples.flags.aligned
        assert samples.flags.c_contiguous
    samples, rate = decode_audio(data)
    np.testing.assert_array_equal(samples, expected, strict=True)
    assert rate == RATE


@pytest.mark.parametrize("name", LOSSLESS)
def test_a_truncated_file_is_rejected(name):
    data, _ = LOSSLESS[name]
    for size in (len(data) // 2, len(data) - 4):
        with pytest.raises(DataError, match="truncated"):
            decode_audio(data[:size])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty file"),
        (b"<html>Not found</html>", "not audio"),
        (b"#EXTM3U\n#EXTINF:1,\nother.wav\n", "not audio"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (ID3[:50], "truncated"),
        (encoded(SAMPLES)[:30], "truncated"),
        (riff(fmt(), chunk(b"data", b"")), "no samples"),
        (riff(fmt(), chunk(b"data", b""), chunk(b"LIST", b"INFO")), "no samples"),
        (riff(fmt(), chunk(b"data", DATA, 1000)), "states 1,000 bytes of samples, but 40,000"),
        (riff(chunk(b"data", DATA)), "no sample format"),
        (riff(fmt(bits=36), chunk(b"data", DATA)), "unsupported sample format"),
        (riff(fmt(rate=0), chunk(b"data", DATA)), "0 Hz"),
        (riff(fmt(rate=1), chunk(b"data", 5 * DATA)), "longer than 24 hours"),
        (encoded(np.array([0, np.nan], np.float32), subtype="FLOAT"), "non-finite"),
        (encoded(np.array([0, 1e300]), subtype="DOUBLE"), "non-finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_audio_is_found_when_indexing(indexed, data, cause):
    with pytest.raises(DataError, match=rf"a\.wav: .*{cause}"):
        indexed(data)
    with pytest.raises(DataError, match=cause):
        decode_audio(data)


@pytest.mark.parametrize(("format", "subtype"), [("MP3", None), ("OGG", "VORBIS"), ("OGG", "OPUS")])
def test_parts_of_lossy_audio_are_aligned_with_the_whole(indexed, format, subtype):
    sound = chirp(32, 8000)
    data = encoded(sound, format, subtype, 8000)
    index = indexed(data)
    whole = index.read(0)
    assert np.corrcoef(whole, sound)[0, 1] > 0.99
    np.testing.assert_array_equal(index.read(0, 12345, 15000), whole[12345:15000])
    # This far in, the decoder seeks. A shift by one sample would be an error of 0.5.
    np.testing.assert_allclose(index.read(0, 250_001), whole[250_001:], atol=0.01)
    with pytest.raises(DataError, match="truncated"):
        decode_audio(data[: len(data) // 2])


def test_a_codec_that_cannot_seek_still_gives_parts(indexed):
    index = indexed(encoded(chirp(1), subtype="GSM610"))
    np.testing.assert_array_equal(index.read(0, 5000, 6000), index.read(0)[5000:6000])


@pytest.mark.parametrize("rate", [8000, 22050, 44100])
def test_an_mp3_without_a_true_length_header_is_read_to_its_end(rate):
    # Loud first frames make an estimate from their size far too short.
    data = encoded(np.concatenate([FLOATS[:3000], np.zeros(30000, np.float32)]), "MP3", rate=rate)
    bare = data[data.index(data[:2], data.index(b"LAME")) :]
    assert 33000 <= len(decode_audio(bare)[0]) < 33000 + 2 * 1152
    assert len(decode_audio(4 * data)[0]) >= 4 * 33000


@pytest.mark.parametrize(("container", "codec"), [("mp4", "alac"), ("matroska", "pcm_s16le")])
def test_other_containers_go_through_ffmpeg(indexed, container, codec):
    data = through_ffmpeg(container, codec, SAMPLES)
    index = indexed(data)
    np.testing.assert_array_equal(index.read(0), FLOATS, strict=True)
    np.testing.assert_array_equal(index.read(0, 5001, 17002), FLOATS[5001:17002])
    with pytest.raises(DataError, match="truncated"):
        decode_audio(data[: len(data) // 2])


def test_without_ffmpeg_the_extra_is_named_and_installing_it_renews_the_index(
    tmp_path, index_of, monkeypatch
):
    write(tmp_path / "a.m4a", through_ffmpeg("mp4", "alac", SAMPLES))
    write(tmp_path / "b.wav", encoded(SAMPLES))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "av", None)
        (skipped,) = index_of(tmp_path).skipped
    assert "speech-feeder[codecs]" in skipped.cause
    assert list(index_of(tmp_path).ids) == ["a.m4a", "b.wav"]


@pytest.mark.parametrize("name", ["wav", "stereo", "flac"])
def test_reading_needs_nothing_that_only_linux_has(indexed, monkeypatch, name):
    monkeypatch.setattr(source, "_HAS_PREADV", False)
    monkeypatch.setattr(source, "_HAS_MEMORY_FILES", False)
    data, expected = LOSSLESS[name]
    np.testing.assert_array_equal(indexed(data).read(0, 11, 9000), expected[11:9000])
    np.testing.assert_array_equal(decode_audio(data)[0], expected)


FLAC = LOSSLESS["flac"][0]
FLOAT_WAV = LOSSLESS["float"][0]


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (encoded(SAMPLES), encoded(SAMPLES[:-1]), "changed since it was indexed"),
        (encoded(SAMPLES), encoded(SAMPLES, rate=8000), "changed since it was indexed"),
        (encoded(SAMPLES), bytes(44 + len(DATA)), "not audio"),
        (FLOAT_WAV, FLOAT_WAV[:-4] + np.float32("nan").tobytes(), "non-finite"),
        (FLAC, encoded(SAMPLES[:9000], "FLAC").ljust(len(FLAC)), "9,000 samples, not 20,000"),
        (FLAC, FLAC[:15000] + bytes(100) + FLAC[15100:], "damaged"),
        (FLAC, None, "No such file"),
    ],
    ids=["shorter", "rate", "zeroed", "nan", "flac shorter", "flac damaged", "deleted"],
)
def test_a_file_that_changed_after_indexing_is_an_error(tmp_path, indexed, before, after, cause):
    index, path = indexed(before), tmp_path / "a.wav"
    if after is None:
        path.unlink()
    else:
        os.utime(write(path, after), (1, 1))
    with pytest.raises(DataError, match=rf"a\.wav: .*{cause}"):
        index.read(0)


def test_a_file_that_was_only_touched_is_still_read(tmp_path, indexed):
    index = indexed(encoded(SAMPLES))
    os.utime(tmp_path / "a.wav", (1, 1))
    np.testing.assert_array_equal(index.read(0), SAMPLES)


@pytest.mark.parametrize(("start", "stop"), [(-1, 5), (0, 20001), (6, 5)])
def test_a_range_outside_the_clip_is_an_error(indexed, start, stop):
    with pytest.raises(IndexError, match=r"outside a\.wav"):
        indexed(encoded(SAMPLES)).read(0, start, stop)


def test_audio_over_the_limit_can_only_be_read_in_parts(indexed, monkeypatch):
    monkeypatch.setattr(audio, "MAX_SAMPLES_PER_READ", 10000)
    index = indexed(FLAC)
    np.testing.assert_array_equal(index.read(0, 10000), SAMPLES[10000:])
    for read in (lambda: index.read(0), lambda: decode_audio(FLAC)):
        with pytest.raises(DataError, match="too long to read at once"):
            read()


@pytest.mark.parametrize(
    ("name", "stages"),
    [("wav", {"disk"}), ("24 bits", {"disk", "decoding"}), ("flac", {"disk", "decoding"})],
)
def test_time_is_charged_to_disk_and_decoding(indexed, name, stages):
    data, expected = LOSSLESS[name]
    index, stopwatch = indexed(data), Stopwatch()
    np.testing.assert_array_equal(index.read(0, stopwatch=stopwatch), expected)
    assert {stage for stage, seconds in stopwatch.seconds.items() if seconds} == stages


@pytest.mark.parametrize("name", ["wav", "flac"])
def test_threads_can_share_an_index(indexed, name):
    index = indexed(LOSSLESS[name][0])
    starts = np.arange(0, 19000, 100)
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda start: index.read(np.int64(0), start, start + 100), starts))
    np.testing.assert_array_equal(np.concatenate(parts), SAMPLES[:19000])


@pytest.mark.parametrize("name", READABLE)
def test_damaged_headers_give_samples_or_a_data_error(name):
    generator = np.random.default_rng(0)
    original = np.frombuffer(READABLE[name][0], np.uint8)
    errors = 0
    for _ in range(40):
        data = original.copy()
        data[generator.integers(0, 80, 3)] = generator.choice([0, 1, 127, 255], 3)
        try:
            samples, _ = decode_audio(data.tobytes())
        except DataError:
            errors += 1
        else:
            assert len(samples)
            assert np.isfinite(samples).all()
    assert errors
