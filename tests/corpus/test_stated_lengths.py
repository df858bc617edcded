"""Loose files in a store take their lengths from the manifest, where those are exact."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feeder import DataError
from feeder._corpus.index import stated_lengths
from feeder._corpus.index.cache import open_index
from feeder._corpus.settings import CorpusSettings
from feeder._io import disk_cache, listings
from tests.corpus.files import RATE, encoded, json_lines, noise, write
from tests.support import streams
from tests.support.models import contents

CLIPS = 12
SAMPLE = {0, 5, 11}
EVERY_FILE = set(range(CLIPS))
WHOLE = {"fields": {"audio": {"kind": "waveform", "sample_rate": RATE}}, "batch_size": 4}


@pytest.fixture(autouse=True)
def _small_sample(cache, monkeypatch):
    monkeypatch.setattr(stated_lengths, "SAMPLE_FILES", len(SAMPLE))
    monkeypatch.setenv("FEEDER_CACHE", str(cache))
    monkeypatch.setattr(disk_cache, "_current", None)


def frames(number):
    return 1601 + 88 * number


def audio(number, format="FLAC", subtype=None, channels=1, rate=RATE):
    samples = [noise(f"{number}.{each}", frames(number)) for each in range(channels)]
    loudness = 1 / 30011  # fills the low bits of the wider formats
    return encoded(np.column_stack(samples) * loudness, format, subtype, rate)


def make_rows(folder, format="FLAC", **options):
    """Writes the audio files, and returns the rows of their manifest."""
    rows = []
    for number in range(CLIPS):
        name = f"clips/{number:02}.{format.lower()}"
        write(folder / name, audio(number, format, **options))
        rows.append({"audio_filepath": name, "duration": frames(number) / RATE, "text": "Go."})
    return rows


def probed(bucket):
    """The numbers of the files that were fetched since the last call."""
    found = (re.fullmatch(r"GET \S+/clips/(\d+)\.\w+", each) for each in bucket.proxy.requests)
    numbers = {int(each[1]) for each in found if each}
    bucket.proxy.reset_counts()
    return numbers


def publish(bucket, folder, rows):
    """Returns the manifest's path and its URL."""
    manifest = write(folder / "train.jsonl", json_lines(*rows))
    return manifest, f"{bucket.upload(folder)}/{manifest.name}"


def epoch(corpus, train=WHOLE):
    stream = streams.catalog(corpus, train=train).latest["train"]
    return stream.stream_version, contents(streams.epoch(stream))


@pytest.mark.parametrize(
    ("format", "subtype", "channels"),
    [
        ("WAV", "PCM_16", 1),
        ("WAV", "PCM_16", 2),
        ("WAV", "PCM_24", 1),
        ("WAV", "FLOAT", 2),
        ("FLAC", "PCM_16", 1),
        ("FLAC", "PCM_24", 2),
    ],
)
def test_batches_equal_local_ones(tmp_path, bucket, index_of, format, subtype, channels):
    rows = make_rows(tmp_path, format, subtype=subtype, channels=channels)
    manifest, url = publish(bucket, tmp_path, rows)
    index, local = index_of(url), index_of(manifest)
    assert (probed(bucket), index.digest) == (SAMPLE, local.digest)
    np.testing.assert_array_equal(index.read(3, 7, 900), local.read(3, 7, 900), strict=True)
    bucket.proxy.reset_counts()
    assert epoch(url) == epoch(manifest)
    assert sum("/clips/" in each for each in bucket.proxy.requests) == CLIPS


def test_crops_equal_local_ones(tmp_path, bucket):
    manifest, url = publish(bucket, tmp_path, make_rows(tmp_path, "WAV"))
    crops = WHOLE | {"crop_samples": 512}
    assert epoch(url, crops) == epoch(manifest, crops)


def test_indexing_takes_far_fewer_requests_than_clips(tmp_path, bucket, cache):
    rows = [{"audio": f"clips/{number}.wav", "duration": 0.1} for number in range(150)]
    for row in rows:
        write(tmp_path / row["audio"], encoded(noise("a")))
    settings = CorpusSettings(path=publish(bucket, tmp_path, rows)[1])
    for _ in range(2):  # as `feeder index` does
        assert len(open_index(settings, cache, workers=1, verify=True, share=True)) == 150
        assert len(bucket.proxy.requests) < 50
        bucket.proxy.reset_counts()


def test_lhotse_states_each_header(tmp_path, bucket, index_of):
    cuts = []
    for number in range(CLIPS):
        rate, channels = (RATE, 22050)[number % 2], [0, 1][: 1 + number % 3]
        name, seconds = f"clips/{number:02}.flac", round(frames(number) / rate, 2)
        write(tmp_path / name, audio(number, channels=len(channels), rate=rate))
        recording = {"sources": [{"type": "file", "channels": channels, "source": name}]}
        recording |= {"sampling_rate": rate, "num_samples": frames(number)}
        cut = {"id": name, "start": 0.01, "duration": seconds - 0.02, "channel": channels[-1]}
        cuts.append(cut | {"supervisions": [], "recording": recording})
    cuts[1]["recording"] |= {"sampling_rate": 8000, "transforms": [{"name": "Resample"}]}
    cuts[2]["recording"]["num_samples"] = -1
    cuts.append(cuts[3] | {"id": "second", "start": 0})
    manifest, url = publish(bucket, tmp_path, cuts)
    assert len(index_of(url)) == CLIPS + 1
    assert probed(bucket) == {0, 7, 11} | {1, 2, 3}
    assert epoch(url) == epoch(manifest)


@pytest.mark.parametrize("name", ["train.csv", "train.parquet"])
def test_tables_with_fewer_digits(tmp_path, bucket, index_of, name):
    rows = make_rows(tmp_path)
    if name.endswith(".csv"):
        lines = (f"{row['audio_filepath']},{row['duration']:.6f},Go.\n" for row in rows)
        write(tmp_path / name, "path,duration,text\n" + "".join(lines))
    else:
        types = {"audio_filepath": pa.string(), "duration": pa.float32(), "text": pa.string()}
        pq.write_table(pa.Table.from_pylist(rows, pa.schema(types)), tmp_path / name)
    assert index_of(f"{bucket.upload(tmp_path)}/{name}").digest == index_of(tmp_path / name).digest
    assert probed(bucket) == SAMPLE


@pytest.mark.parametrize("doubt", ["rounded", "offsets", "stereo", "damaged", "piped", "MP3"])
def test_any_doubt_has_every_file_probed(tmp_path, bucket, index_of, doubt):
    rows = make_rows(tmp_path, "MP3" if doubt == "MP3" else "FLAC")
    sampled = tmp_path / rows[5]["audio_filepath"]
    if doubt == "rounded":
        rows = [row | {"duration": round(row["duration"], 2)} for row in rows]
    elif doubt == "offsets":
        rows = [row | {"offset": 0} for row in rows]
    elif doubt == "piped":
        write(sampled, audio(5)[:22] + bytes(4) + audio(5)[26:])
    elif doubt != "MP3":
        write(sampled, audio(5, channels=2) if doubt == "stereo" else audio(5)[:-500])
    manifest, url = publish(bucket, tmp_path, rows)
    assert index_of(url).digest == index_of(manifest).digest
    assert probed(bucket) == EVERY_FILE


@pytest.mark.parametrize("format", ["WAV", "FLAC"])
def test_a_row_that_is_not_exact_is_probed_by_itself(tmp_path, bucket, index_of, format):
    rows = make_rows(tmp_path, format)
    rows[2]["duration"] = round(rows[2]["duration"], 2)
    rows[3]["duration"] += 0.7 / RATE
    rows[4]["duration"] = 1e11
    manifest, url = publish(bucket, tmp_path, rows)
    assert index_of(url).digest == index_of(manifest).digest
    assert probed(bucket) == SAMPLE | {2, 3, 4}


def test_missing_and_empty_objects_are_skipped(tmp_path, bucket, index_of):
    rows = make_rows(tmp_path)
    for number in (5, 7):
        (tmp_path / rows[number]["audio_filepath"]).unlink()
    write(tmp_path / rows[8]["audio_filepath"], b"")
    manifest, url = publish(bucket, tmp_path, rows)
    index = index_of(url)
    assert (probed(bucket), index.digest) == (SAMPLE | {7}, index_of(manifest).digest)
    causes = [(each.line, each.cause.partition(":")[0]) for each in index.skipped]
    assert causes == [(6, "audio file not found"), (8, "audio file not found"), (9, "empty file")]


def test_wrong_rows_are_caught_at_read_and_stay_corrected(tmp_path, bucket, index_of, cache):
    rows = make_rows(tmp_path)
    rows[2]["duration"] -= 2 / RATE
    write(tmp_path / rows[3]["audio_filepath"], audio(3, channels=2))
    write(tmp_path / rows[4]["audio_filepath"], audio(4)[:-500])
    manifest, url = publish(bucket, tmp_path, rows)
    stream = streams.catalog(url, train=WHOLE).latest["train"]
    for number, cause in [
        (2, "it has 1,777 samples at 16,000 Hz .* with 1,775 samples .*`feeder check`"),
        (3, "it has .* in 2 channel.* in 1 channel"),
        (4, "truncated"),
    ]:
        with pytest.raises(DataError, match=f"{bucket.url}/corpus/clips/0{number}.flac: {cause}"):
            streams.fetch(stream, rows[number]["audio_filepath"])

    assert index_of(url).digest != index_of(manifest).digest
    assert index_of(url, verify=True).digest == index_of(manifest).digest
    stored = open_index(CorpusSettings(path=url), cache, workers=1, verify=True, share=True)
    assert stored.digest == index_of(manifest).digest
    publish(bucket, tmp_path, rows[1:])
    assert index_of(url).digest == index_of(manifest).digest


def test_files_are_probed_without_a_listing(tmp_path, bucket, index_of):
    manifest, url = publish(bucket, tmp_path, make_rows(tmp_path))
    bucket.proxy.fault_of = lambda request: 403 if re.search(r"\?.*clips", request) else None
    bucket.make_public()
    for path in (url, url.replace("s3:/", bucket.proxy.url)):
        assert index_of(path).digest == index_of(manifest).digest
        assert probed(bucket) == EVERY_FILE


def test_a_large_folder_is_not_listed_to_its_end(tmp_path, bucket, index_of, monkeypatch):
    monkeypatch.setattr(listings, "_PAGE_KEYS", 8)
    manifest, url = publish(bucket, tmp_path, make_rows(tmp_path))
    assert index_of(url).digest == index_of(manifest).digest
    assert probed(bucket) == SAMPLE | {8, 9, 10}
