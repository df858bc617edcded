"""Byte sources, files and listings on a real S3 server."""

import io
import sys
import tarfile

import numpy as np
import pytest

from feeder._core.errors import DataError, StorageUnavailableError
from feeder._io import listings
from feeder._io.source import BadDataError, open_file, open_source, stat_file
from tests.support import s3

DATA = np.random.default_rng(0).bytes(3_000_000)


def test_a_clip_costs_one_request_for_exactly_its_bytes(bucket):
    url = bucket.put("a b/é%20#[1].bin", DATA)
    stamp = stat_file(url).stamp
    bucket.proxy.reset_counts()
    source, samples = open_source(url, stamp), np.empty(500, np.int16)
    assert (source.stamp(), source.size) == (stamp, len(DATA))
    source.read_into(samples, 70_001)
    assert samples.tobytes() == DATA[70_001:71_001]
    assert (len(bucket.proxy.requests), bucket.proxy.bytes) == (1, 1000)


def test_any_reads_equal_those_of_the_bytes(bucket):
    url, rng = bucket.put("a.bin", DATA[:400_000]), np.random.default_rng(1)
    expected = io.BytesIO(DATA[:400_000])
    with open_file(url) as file:
        for _ in range(60):
            seek = [(rng.integers(410_000), 0), (0, 1), (-rng.integers(9000), 2)][rng.integers(3)]
            assert file.seek(*seek) == expected.seek(*seek)
            count = rng.choice([-1, 0, 1, 512, 70_000, 150_000])
            assert file.read(count) == expected.read(count)


def test_reads_past_the_end(bucket):
    assert open_file(bucket.put("empty", b"")).read() == b""
    source = open_source(bucket.put("short", b"abc"))
    assert (source.read(5, 2), source.read(1, 9), source.size) == (b"", b"bc", 3)
    with pytest.raises(BadDataError, match="truncated"):
        source.read_into(np.empty(4, np.uint8), 0)


def test_a_file_is_read_in_large_requests_but_seeks_cheaply(bucket):
    with open_file(bucket.put("a.bin", DATA)) as file:
        assert b"".join(iter(lambda: file.read(100), b"")) == DATA
    assert len(bucket.proxy.requests) <= 6
    assert bucket.proxy.bytes == len(DATA)

    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name in "abc":
            member = tarfile.TarInfo(name)
            member.size = len(DATA)
            tar.addfile(member, io.BytesIO(DATA))
    url = bucket.put("a.tar", archive.getvalue())
    bucket.proxy.reset_counts()
    with open_file(url) as file, tarfile.open(fileobj=file, mode="r:") as tar:
        assert tar.getnames() == list("abc")
    assert bucket.proxy.bytes < len(DATA) / 10


@pytest.mark.parametrize("fault", [408, 429, 500, 502, 503, 504, "reset", "short"])
def test_temporary_faults_are_retried(bucket, fault):
    url = bucket.put("folder/a.bin", DATA[:50_000])
    bucket.proxy.faults.extend([fault] * 3)
    assert open_file(url).read() == DATA[:50_000]
    bucket.proxy.faults.extend([fault] * 3)
    assert list(listings.list_folder(f"{bucket.url}/folder")) == ["a.bin"]
    assert not bucket.proxy.faults

    bucket.proxy.outage = fault
    with pytest.raises(StorageUnavailableError, match=url):
        open_file(url).read()


@pytest.mark.parametrize(
    ("fault", "kind", "cause"),
    [
        (404, FileNotFoundError, "no such object"),
        ((404, "NoSuchBucket"), FileNotFoundError, "no such bucket"),
        ((403, "InvalidAccessKeyId"), PermissionError, "InvalidAccessKeyId.*AWS_ACCESS_KEY_ID"),
        ((400, "ExpiredToken"), PermissionError, "refused .HTTP 400 ExpiredToken"),
        ((403, "InvalidObjectState"), OSError, "archived"),
        ((301, "PermanentRedirect"), OSError, "set AWS_REGION"),
    ],
)
def test_lasting_faults_give_their_cause_at_once(bucket, fault, kind, cause):
    bucket.proxy.outage = fault
    with pytest.raises(kind, match=cause) as error:
        open_source(f"{bucket.url}/a", (1, 1)).read(0, 1)
    assert f"{bucket.url}/a" in str(error.value)
    assert s3.KEY not in str(error.value)
    assert len(bucket.proxy.requests) == 1


@pytest.mark.parametrize(("data", "cause"), [(b"abd", "a new ETag"), (b"a", "1 bytes, not 3")])
def test_a_changed_object_is_noticed(bucket, data, cause):
    stamp = stat_file(bucket.put("a", b"abc")).stamp
    with pytest.raises(BadDataError, match=f"changed since it was indexed.*{cause}"):
        open_source(bucket.put("a", data), stamp).read(1, 2)


@listings.fresh_listings()
def test_one_listing_serves_all_folders_and_stats(bucket):
    urls = [bucket.put(f"c/{speaker}/{take}/a.wav", b"abc") for speaker in "xy" for take in "12"]
    bucket.put("c/x/", b"")  # how a console marks a folder
    bucket.put("cc/other.wav", b"")
    stamp = stat_file(urls[0]).stamp
    bucket.proxy.reset_counts()
    listings.list_tree(f"{bucket.url}/c")
    assert listings.list_folder(f"{bucket.url}/c") == {"x": None, "y": None}
    assert listings.list_folder(f"{bucket.url}/c/x") == {"1": None, "2": None}
    assert {stat_file(url).stamp for url in urls} == {stamp}
    assert not stat_file(f"{bucket.url}/c/y/2").is_regular
    with pytest.raises(FileNotFoundError):
        stat_file(f"{bucket.url}/c/y/3")
    assert len(bucket.proxy.requests) == 2


def test_without_the_extra_the_error_says_what_to_install(bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(DataError, match=r"speech-feeder\[remote\]"):
        stat_file(f"{bucket.url}/a")
