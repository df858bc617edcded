"""A corpus in a bucket gives the same index and the same samples as its local copy."""

import shutil
import tarfile

import numpy as np
import pytest

from feeder import DataError
from feeder._core.errors import StorageUnavailableError
from tests.corpus.files import clips, json_lines, write, write_clips

NAMES = ["a", "b", "c", "d"]


def loose(folder):
    write_clips(folder, *(f"{name}/{name}.wav" for name in NAMES))
    for name in NAMES:
        write(folder / f"{name}/{name}.txt", f"Text {name}.")


def listed(folder):
    write_clips(folder, *(f"wavs/{name}.flac" for name in NAMES))
    write(folder / "list.txt", "".join(f"wavs/{name}.flac|ann|Text {name}.\n" for name in NAMES))


def in_json(folder):
    write_clips(folder, *(f"wavs/{name}.wav" for name in NAMES))
    for number, name in enumerate(NAMES):
        row = {"audio_filepath": f"../wavs/{name}.wav", "text": f"Text {name}.", "duration": 0.1}
        write(folder / f"lists/part_{number}.json", json_lines(row))


def in_tars(folder):
    loose(source := folder.with_name("loose"))
    folder.mkdir()
    for number, name in enumerate(NAMES):
        with tarfile.open(folder / f"shard-{number:03}.tar", "w") as tar:
            tar.add(source / name, name)


def assert_same(remote, local):
    assert (remote.format, remote.digest) == (local.format, local.digest)
    assert clips(remote) == clips(local)
    for row in range(len(local)):
        np.testing.assert_array_equal(remote.read(row), local.read(row), strict=True)


@pytest.mark.parametrize(
    ("make", "path", "names"),
    [
        (loose, "", "abcd"),
        (loose, "[ab]", "ab"),
        (loose, "{a,c}/*.wav", "ac"),
        (loose, "**/{a,d}.wav", "ad"),
        (listed, "", "abcd"),
        (listed, "list.txt", "abcd"),
        (in_json, "lists/part_1.json", "b"),
        (in_json, "lists/part__OP_1..3_CL_.json", "bcd"),
        (in_tars, "", "abcd"),
        (in_tars, "shard-002.tar", "c"),
        (in_tars, "shard-{000..002}.tar", "abc"),
        (in_tars, "*[13].tar", "bd"),
    ],
)
def test_a_url_gives_what_the_local_path_gives(tmp_path, bucket, index_of, make, path, names):
    make(folder := tmp_path / "corpus")
    url = f"{bucket.upload(folder)}/{path}".rstrip("/")
    local = index_of(folder / path)
    assert list(local.texts) == [f"Text {name}." for name in names]
    assert_same(index_of(url), local)


@pytest.mark.parametrize(
    "sample",
    [
        *("emilia", "hf-parquet-libritts-r", "hf-parquet-mls", "hf-save-to-disk", "f5-raw-arrow"),
        *("cosyvoice-parquet", "lhotse-shar", "nemo-tarred", "gigaspeech", "libriheavy"),
    ],
)
def test_shared_samples(shared, tmp_path, bucket, index_of, sample):
    ignore = shutil.ignore_patterns("expected.json")
    folder = shutil.copytree(shared / "corpora/large-scale" / sample, tmp_path / "a", ignore=ignore)
    assert_same(index_of(bucket.upload(folder)), index_of(folder))


@pytest.mark.parametrize("path", ["list.txt", "shard-001.tar", "shard-{000..003}.tar"])
def test_a_web_server_needs_no_listing(tmp_path, bucket, index_of, path):
    (listed if path == "list.txt" else in_tars)(folder := tmp_path / "corpus")
    bucket.upload(folder)
    url = f"{bucket.proxy.url}/{bucket.name}/corpus/{path}"
    with pytest.raises(DataError, match="access was refused"):
        index_of(url)
    bucket.make_public()
    assert_same(index_of(url), index_of(folder / path))


def test_an_outage_stops_indexing_instead_of_leaving_clips_out(tmp_path, bucket, index_of):
    listed(tmp_path)
    url = f"{bucket.upload(tmp_path)}/list.txt"
    bucket.proxy.fault_of = lambda request: 503 if "c.flac" in request else None
    with pytest.raises(StorageUnavailableError, match=r"wavs/c\.flac: .*throttling"):
        index_of(url)
    bucket.proxy.fault_of = lambda request: 403 if "c.flac" in request else None
    with pytest.raises(DataError, match=r"wavs/c\.flac: access was refused"):
        index_of(url)
    bucket.proxy.fault_of = lambda _: None
    assert len(index_of(url)) == 4
