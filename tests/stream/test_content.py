"""The sample of a stream's clips by which trainers compare replicas."""

import io
import itertools
import os
import threading

import numpy as np
import pytest
import soundfile

from feeder._corpus.index.index import CorpusIndex
from feeder._stream import content
from feeder._wire.content import UNREAD, UNREADABLE, decode_numbers, differ
from tests.support import streams
from tests.support.corpora import RATE, clip_id, make_corpus, make_shards, shard_members, write_tar
from tests.support.processes import PATIENCE

AUDIO = {"fields": {"audio": {"kind": "waveform", "sample_rate": RATE}}, "batch_size": 2}


def digest_of(stream):
    assert stream.content_digest
    for thread in threading.enumerate():
        if thread.name == "feeder-content":
            thread.join(PATIENCE)
    return stream.content_digest


def differences(first, second):
    """For each clip that both streams could read, whether it differs."""
    assert first.stream_version == second.stream_version
    ours, theirs = (decode_numbers(digest_of(each)) for each in (first, second))
    return [differ(ours[place], theirs[place]) for place in sorted(ours.keys() & theirs.keys())]


def rewrite(path, change):
    soundfile.write(path, change(soundfile.read(path, dtype="int16")[0]), RATE)


def test_the_numbers_never_change(tmp_path):
    stream = streams.stream(make_corpus(tmp_path, 3), **AUDIO)
    expected = {0: 0.0181722, 1: -0.0347489, 2: 0.0894232}
    assert decode_numbers(digest_of(stream)) == pytest.approx(expected, abs=1e-6)


def test_only_a_clip_with_other_samples_differs(tmp_path):
    first, second = (streams.stream(make_corpus(tmp_path / n, 6), **AUDIO) for n in "ab")
    rewrite(tmp_path / "b" / clip_id(1), lambda samples: samples * 0.99 / 32768)
    (tmp_path / "b" / clip_id(4)).unlink()
    (tmp_path / "b" / clip_id(5)).write_bytes(b"damaged")
    assert differences(first, second) == [False, True, False, False]


def test_an_old_reading_is_made_again(tmp_path, monkeypatch):
    stream = streams.stream(make_corpus(tmp_path, 1), **AUDIO)
    before = digest_of(stream)
    rewrite(tmp_path / clip_id(0), np.negative)
    assert digest_of(stream) == before
    with monkeypatch.context() as patch:
        patch.setattr(content, "_MAX_AGE_SECONDS", -1)
        assert stream.content_digest
    assert digest_of(stream) != before


def test_copies_in_another_format_and_in_a_bucket_agree(tmp_path, bucket):
    local = streams.stream(make_shards(tmp_path / "wav", 5), **AUDIO)
    flac = make_shards(tmp_path / "flac", 5, format="FLAC")
    remote = streams.stream(bucket.upload(tmp_path / "wav"), **AUDIO)
    assert differences(local, streams.stream(flac, **AUDIO)) == [False] * 32
    bucket.proxy.reset_counts()
    assert differences(local, remote) == [False] * 32
    assert len(bucket.proxy.requests) == 32


def test_a_clip_that_hangs_holds_up_no_other(tmp_path, monkeypatch):
    stream = streams.stream(make_corpus(tmp_path, 9), **AUDIO)
    read, others, resume = CorpusIndex.read, threading.Semaphore(0), threading.Event()

    def hanging(index, row, *span):
        if row:
            others.release()
        else:
            resume.wait(PATIENCE)
        return read(index, row, *span)

    monkeypatch.setattr(CorpusIndex, "read", hanging)
    assert stream.content_digest.startswith(UNREAD)
    assert all(others.acquire(timeout=PATIENCE) for _ in range(8))
    assert stream.content_digest.startswith(UNREAD)
    resume.set()
    assert len(decode_numbers(digest_of(stream))) == 9


def test_no_read_begins_after_the_time_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(content, "_READ_SECONDS", -1)
    digest = digest_of(streams.stream(make_corpus(tmp_path, 9), **AUDIO))
    assert decode_numbers(digest)
    assert digest.endswith(UNREADABLE * 5)


def test_related_corpora_are_compared(tmp_path):
    noise = {"kind": "waveform", "sample_rate": RATE, "from": "noise"}
    settings = AUDIO | {"corpora": ["speech"], "related": {"noise": {"corpora": ["noise"]}}}
    settings["fields"] = AUDIO["fields"] | {"noise": noise}
    pair = []
    for name in "ab":
        corpora = {each: make_corpus(tmp_path / name / each, 2) for each in ("speech", "noise")}
        pair.append(streams.stream(corpora, **settings))
    rewrite(tmp_path / "b/noise" / clip_id(1), np.negative)
    assert differences(*pair) == [False, False, False, True]


def test_only_the_arrays_that_fields_read_are_compared(tmp_path):
    members, pair = shard_members(0, clips=3), []
    for number, name in enumerate(itertools.product(range(3), ("used", "unused"))):
        np.save(file := io.BytesIO(), np.arange(100_000) + number * 10**6)
        members["clip{:03}.{}.npy".format(*name)] = file.getvalue()
    for name in "ab":
        shard = write_tar(tmp_path / name / "0.tar", members)
        pair.append(streams.stream(shard, fields={"used": {"kind": "array"}}, batch_size=2))
    # One value changes in `used` of the first clip, and one in `unused` of the last.
    data, status = shard.read_bytes(), shard.stat()
    for value in (50_000, 5_050_000):
        data = data.replace(
            np.int64([value, value + 1]).tobytes(), np.int64([7, value + 1]).tobytes()
        )
    shard.write_bytes(data)
    os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert differences(*pair) == [True, False, False]
