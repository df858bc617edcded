"""A file that was made by joining audio files gives all its parts, or is left out with a cause."""

import functools
import itertools
import struct

import numpy as np
import pytest

from feeder import DataError
from feeder._codecs import audio, joined
from feeder._codecs.audio import decode_audio, probe_source, read_audio
from feeder._codecs.audio_info import JOINED, SOUNDFILE, STATED
from feeder._codecs.pcm import to_float
from feeder._corpus.index import build
from feeder._io.source import BadDataError, MemorySource
from tests.codecs.test_decoder import (
    CountingSource,
    by_ffmpeg,
    ogg_pages,
    voice,
    with_checksum,
    without_first_frame,
)
from tests.corpus.files import RATE, chunk, encoded, fmt, noise, riff, write
from tests.support import streams
from tests.support.corpora import write_tar

PICTURE = np.random.default_rng(0).bytes(20_000)
ID3V1 = b"TAG" + b"title".ljust(125, b"\0")
ID3V2 = b"ID3\3\0\0" + bytes([0, 20_000 >> 14, 20_000 >> 7 & 127, 20_000 & 127]) + PICTURE
APE = PICTURE + b"APETAGEX" + struct.pack("<IIII8x", 2000, len(PICTURE) + 32, 1, 0)


def with_serial(data, serial=7):
    pages = list(ogg_pages(data))
    for page in pages:
        page[14:18] = struct.pack("<I", serial)
    return b"".join(map(with_checksum, pages))


def by_libsndfile(format, subtype=None):
    return lambda sound, rate: encoded(sound, format, subtype, rate)


def in_container(container, codec):
    return lambda sound, rate: by_ffmpeg(container, codec, sound, rate, 32)


def without_segment_size(data):
    at = data.index(b"\x18\x53\x80\x67") + 4
    return data[:at] + b"\x01" + 7 * b"\xff" + data[at + 8 :]


ENCODERS = {
    "opus": by_libsndfile("OGG", "OPUS"),
    "vorbis": by_libsndfile("OGG", "VORBIS"),
    "one serial number": lambda *sound: with_serial(ENCODERS["vorbis"](*sound)),
    "mp3": by_libsndfile("MP3"),
    "mp3 by ffmpeg": in_container("mp3", "libmp3lame"),
    "tagged mp3": lambda *sound: ID3V2 + ENCODERS["mp3"](*sound) + ID3V1,
    "bare mp3": lambda *sound: without_first_frame(ENCODERS["mp3"](*sound)),
    "tagged bare mp3": lambda *sound: ENCODERS["bare mp3"](*sound) + ID3V1,
    "flac": by_libsndfile("FLAC"),
    "tagged flac": lambda *sound: ID3V2 + ENCODERS["flac"](*sound) + ID3V1,
    "wav": by_libsndfile("WAV"),
    "24 bits": by_libsndfile("WAV", "PCM_24"),
    "a-law": by_libsndfile("WAV", "ALAW"),
    **{name: by_libsndfile(name.upper()) for name in ("rf64", "w64", "aiff", "au", "caf", "nist")},
    "m4a": in_container("mp4", "alac"),
    "mka": in_container("matroska", "flac"),
    "live mka": lambda *sound: without_segment_size(ENCODERS["mka"](*sound)),
    "wma": in_container("asf", "wmav2"),
}


@functools.cache
def file_of(kind, seconds, rate=RATE, channels=1):
    return ENCODERS[kind](voice(seconds, rate, channels), rate)


def one_by_one(parts):
    return np.concatenate([to_float(decode_audio(part)[0]) for part in parts])


def assert_gives(data, parts):
    """Reads the file from the middle of an archive: whole, and around each joint."""
    source, expected = MemorySource(b"archive" + data + b"rest"), one_by_one(parts)
    info = probe_source(source, 7, len(data))
    assert (info.codec, info.frames) == (JOINED, len(expected))
    joined._remembered.clear()  # as in another process
    np.testing.assert_array_equal(to_float(read_audio(source, info, 0, info.frames)), expected)
    joint = len(one_by_one(parts[:1]))
    for start, count in (
        (joint - 99, 200),
        (joint - 1, 1),
        (joint, 1),
        (info.frames - 9, 9),
        (5, 0),
    ):
        samples = to_float(read_audio(source, info, start, count))
        np.testing.assert_allclose(samples, expected[start : start + count], atol=1e-6)


@pytest.mark.parametrize("kind", [kind for kind in ENCODERS if kind != "bare mp3"])
@pytest.mark.parametrize("seconds", [(1, 0.2), (0.2, 1), (1, 1), (0.2, 1, 0.2)], ids=str)
def test_a_joined_file_gives_its_parts_one_after_another(kind, seconds):
    parts = [file_of(kind, each) for each in seconds]
    assert_gives(b"".join(parts), parts)


@pytest.mark.parametrize(
    "kinds",
    [
        *itertools.permutations(["opus", "mp3", "flac", "wav"], 2),
        *[("mp3", "bare mp3"), ("bare mp3", "mp3"), ("opus", "vorbis"), ("wav", "24 bits")],
    ],
    ids=str,
)
def test_the_parts_may_be_of_different_kinds(kinds):
    parts = [file_of(kinds[0], 1), file_of(kinds[1], 0.2)]
    assert_gives(b"".join(parts), parts)


@pytest.mark.parametrize("kind", ["mp3", "bare mp3", "flac", "opus"])
def test_tags_and_padding_between_the_parts_are_passed_over(kind):
    parts = [file_of(kind, 1), file_of(kind, 0.2), file_of(kind, 1)]
    assert_gives(parts[0] + APE + ID3V1 + parts[1] + bytes(5000) + parts[2] + APE, parts)


@pytest.mark.parametrize(
    ("kind", "seconds"),
    [("one serial number", (40, 25)), ("one serial number", (1, 40)), ("flac", (25, 25))],
    ids=str,
)
def test_a_joint_is_found_in_a_file_of_which_only_the_ends_are_checked(kind, seconds):
    parts = [file_of(kind, each) for each in seconds]
    assert len(data := b"".join(parts)) > 100_000
    assert probe_source(MemorySource(data), 0, -1).frames == sum(seconds) * RATE


def test_joined_adts_is_one_stream_that_is_read_to_its_end():
    parts = [by_ffmpeg("adts", "aac", voice(each, RATE), RATE, 32) for each in (1, 0.2)]
    for tags in (b"", ID3V2, ID3V1, ID3V1 + ID3V2):
        assert len(decode_audio(tags.join(parts))[0]) == len(one_by_one(parts))


@pytest.mark.parametrize("kind", ["opus", "vorbis", "mp3", "bare mp3", "flac", "wav"])
@pytest.mark.parametrize(("rate", "channels"), [(24000, 1), (RATE, 2)])
def test_parts_that_differ_in_rate_or_channels_are_refused(kind, rate, channels):
    first, cause = file_of(kind, 1), f"{channels} channel.s. at {rate:,} Hz from byte"
    with pytest.raises(DataError, match=rf"joined from .* {cause} {len(first):,} on; list the"):
        decode_audio(first + file_of(kind, 0.2, rate, channels))


@pytest.mark.parametrize("kind", ["opus", "mp3", "flac", "wav"])
def test_a_truncated_part_is_named(kind):
    first = file_of(kind, 0.2)
    with pytest.raises(DataError, match=rf"number 2 \(from byte {len(first):,} on\).*truncated"):
        decode_audio(first + file_of(kind, 1)[:-300])


@pytest.mark.parametrize("kind", ENCODERS)
def test_an_ordinary_file_is_not_taken_for_a_joined_one(kind):
    data = file_of(kind, 1)
    for trailer in (b"", ID3V1, APE[-2000:] + ID3V1, ID3V2, bytes(9000)):
        assert len(joined.split(data + trailer)) == 1


def test_audio_inside_a_tag_or_a_chunk_is_no_part():
    inner, samples = file_of("wav", 0.2) + file_of("mp3", 0.2), noise("a")
    flac = encoded(samples, "FLAC")
    block = b"\2" + len(inner).to_bytes(3, "big") + inner
    for data in (
        riff(fmt(), chunk(b"data", samples.tobytes()), chunk(b"JUNK", inner)) + APE,
        flac[:42] + block + flac[42:] + APE,
    ):
        np.testing.assert_array_equal(decode_audio(data)[0], samples, strict=True)


@pytest.mark.parametrize("kind", ["one serial number", "tagged mp3", "tagged flac", "wav", "m4a"])
def test_an_ordinary_file_is_not_searched(kind):
    source = CountingSource(file_of(kind, 40))
    assert joined.ends_as_stated(source, audio.containers.identify(source))
    assert source.bytes_read < (110_000 if kind == "one serial number" else 25_000) < source.size


@pytest.mark.parametrize(
    ("kind", "trailer", "requests"),
    [("opus", b"", 3), ("mp3", APE[-500:] + ID3V1, 2), ("flac", b"", 3), ("wav", ID3V1, 1)],
    ids=["opus", "mp3", "flac", "wav"],
)
def test_an_ordinary_object_takes_few_requests(bucket, kind, trailer, requests):
    info = audio.probe_audio(bucket.put("a", file_of(kind, 25) + trailer))
    assert info.frames == 25 * RATE
    assert 0 < len(bucket.proxy.requests) <= requests


def test_a_file_whose_parts_have_changed_is_an_error():
    a, b = file_of("wav", 1), file_of("wav", 0.2)
    info = probe_source(MemorySource(a + b), 0, -1)
    joined._remembered.clear()
    with pytest.raises(BadDataError, match="changed since it was indexed"):
        read_audio(MemorySource(b + a), info, 0, 9)


def test_flac_that_was_indexed_by_its_first_part_is_an_error():
    first = file_of("flac", 1)
    source = MemorySource(first + ID3V1 + file_of("flac", 0.2))
    info = probe_source(MemorySource(first), 0, -1)
    info = info._replace(length=source.size, file_size=source.size)
    for codec, cause in ((SOUNDFILE, "only the first was indexed"), (STATED, "has 19,200 samples")):
        with pytest.raises(BadDataError, match=cause):
            read_audio(source, info._replace(codec=codec), 0, info.frames)


def corpus_files():
    """Returns the files of a corpus, and their samples."""
    kinds = {"a.opus": "opus", "b.mp3": "tagged mp3", "c.flac": "flac", "d.wav": "wav"}
    parts = {name: [file_of(kind, 1), file_of(kind, 0.2)] for name, kind in kinds.items()}
    parts["e.wav"] = [file_of("wav", 1)]
    return {name: b"".join(each) for name, each in parts.items()}, map(one_by_one, parts.values())


@pytest.mark.parametrize("layout", ["folder", "tar", "parquet", "bucket"])
def test_batches_hold_all_of_a_joined_file(tmp_path, request, layout):
    (files, expected), path = corpus_files(), tmp_path / "corpus"
    if layout == "tar":
        write_tar(path / "0.tar", files)
    elif layout == "parquet":
        pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        path.mkdir()
        pq.write_table(pa.table({"audio": list(files.values())}), path / "0.parquet")
    else:
        for name, data in files.items():
            write(path / name, data)
    if layout == "bucket":
        path = request.getfixturevalue("bucket").upload(path)
    train = {"fields": {"audio": {"kind": "waveform", "sample_rate": RATE}}, "batch_size": 4}
    stream = streams.catalog(path, tmp_path, train=train).latest["train"]
    joined._remembered.clear()
    batch = streams.fetch(stream, *streams.ids(stream))["audio"]
    for row, samples in zip(batch, expected, strict=True):
        np.testing.assert_array_equal(row[: len(samples)], samples)
        assert not row[len(samples) :].any()


def test_a_short_length_in_an_earlier_index_is_corrected(tmp_path, index_of, monkeypatch):
    for name, data in corpus_files()[0].items():
        write(tmp_path / "corpus" / name, data)
    monkeypatch.setattr("feeder._io.source.FileStatus.is_older_than", lambda *_: True)
    with monkeypatch.context() as earlier:
        earlier.setattr(joined, "ends_as_stated", lambda *_: True)
        earlier.setattr(build, "_REVISION", 2)
        assert index_of(tmp_path / "corpus").frames[0] == 16000
    assert list(index_of(tmp_path / "corpus", verify=True).frames) == [19200] * 4 + [16000]
