"""Training from a real S3 server: the batches, the requests, the disk cache and faults."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feeder import DataError
from feeder._core.stopwatch import Stopwatch
from feeder._io import disk_cache, source
from tests.support import s3, streams
from tests.support.batches import numpy_loader, run, unbroken
from tests.support.corpora import make_corpus, make_shards, shard_members, write_config
from tests.support.docs import blocks, shell, write
from tests.support.models import contents
from tests.support.processes import PATIENCE, feeder, patched_daemon
from tests.support.wire import await_status, status

TTS = {"recipe": "tts", "batch_size": 4}
CROPS = {"recipe": "vocoder", "batch_size": 4, "crop_samples": 2048}
ARRAYS = {"fields": {"mel": {"kind": "array", "sample_rate": 16000, "hop_length": 160}}}
ARRAYS |= {"batch_size": 4, "crop_frames": 8}
IMPATIENT = "from feeder._io import remote; remote.RETRIES['max_retries'] = 0"


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(disk_cache, "_current", None)


def parquet(compression):
    def make(folder):
        folder.mkdir()
        for number in range(2):
            members = shard_members(number, 12)
            audio = [{"bytes": members[name], "path": name} for name in members if ".wav" in name]
            table = pa.table({"audio": audio, "text": ["Go on."] * len(audio)})
            pq.write_table(table, folder / f"{number}.parquet", compression=compression)

    return make


def arrays(folder):
    folder.mkdir()
    for number in range(12):
        np.savez(folder / f"{number}.npz", mel=np.random.RandomState(number).rand(40 + number, 8))


CORPORA = {
    "WAV in tars": (lambda folder: make_shards(folder, 3), TTS),
    "MP3 in tars": (lambda folder: make_shards(folder, 3, format="MP3"), TTS),
    "crops of tars": (lambda folder: make_shards(folder, 3), CROPS),
    "loose files": (lambda folder: make_corpus(folder, 12), TTS),
    "plain Parquet": (parquet("none"), TTS),
    "Snappy Parquet": (parquet("snappy"), CROPS),
    "zstd Parquet": (parquet("zstd"), TTS),
    "crops of arrays": (arrays, ARRAYS),
}


def open_stream(corpus, train=TTS, **server):
    return streams.catalog(corpus, server=server, train=train).latest["train"]


def epoch(stream, number=0):
    return contents(streams.epoch(stream, number))


@pytest.mark.parametrize("name", CORPORA)
def test_batches_equal_local_ones_and_a_cache_makes_later_epochs_local(tmp_path, bucket, name):
    make, train = CORPORA[name]
    make(folder := tmp_path / "corpus")
    url = bucket.upload(folder)
    local = open_stream(folder, train)
    assert epoch(open_stream(url, train)) == epoch(local)

    cached = open_stream(url, train, data_cache_mb=100)
    assert cached.stream_version == local.stream_version
    assert epoch(cached) == epoch(local)
    bucket.proxy.reset_counts()
    assert epoch(cached, 1) == epoch(local, 1) != epoch(local)
    assert bucket.proxy.requests == []


def test_the_cache_keeps_blocks_of_a_long_recording(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_CACHED_BLOCK_BYTES", 1000)
    disk_cache.use(tmp_path, 10**6)
    url = bucket.put("a", data := np.random.default_rng(0).bytes(9000))
    clip = source.open_source(url, source.stat_file(url).stamp, (500, 7700))
    bucket.proxy.reset_counts()
    kept = clip.prefetch(1400, 1200)
    for start, stop in [(1400, 2600), (500, 3500), (8100, 8200), (7500, 7501)]:
        assert clip.read(start, stop - start) == data[start:stop]
    assert (kept.nbytes, bucket.proxy.bytes) == (3000, 3700)


def test_a_web_server_gives_the_same_batches(tmp_path, bucket):
    bucket.upload(folder := make_shards(tmp_path / "corpus", 3))
    bucket.make_public()
    url = f"{bucket.proxy.url}/{bucket.name}/corpus/{{000..002}}.tar"
    assert epoch(open_stream(url)) == epoch(open_stream(folder))


def test_the_client_for_google_gives_the_same_batches(tmp_path, bucket, monkeypatch):
    """Google's XML API lists and reads as S3 does, so the S3 server can stand in for it."""
    bucket.upload(folder := make_shards(tmp_path / "corpus", 3))
    bucket.make_public()
    account = dict.fromkeys(["private_key", "private_key_id", "client_email"], "")
    account |= {"gcs_base_url": bucket.proxy.url, "disable_oauth": True}
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
    monkeypatch.setenv("GCE_METADATA_HOST", bucket.proxy.url.removeprefix("http://"))
    monkeypatch.setenv("GCE_METADATA_IP", bucket.proxy.url.removeprefix("http://"))
    assert epoch(open_stream(f"gs://{bucket.name}/corpus")) == epoch(open_stream(folder))


def test_an_epoch_asks_once_for_each_clip_and_for_no_other_bytes(tmp_path, bucket):
    stream = open_stream(bucket.upload(make_shards(tmp_path / "corpus", 3, format="MP3")))
    bucket.proxy.reset_counts()
    streams.epoch(stream)
    members = [each for number in range(3) for each in shard_members(number, 8, "MP3").items()]
    assert len(bucket.proxy.requests) == 24
    assert bucket.proxy.bytes == sum(len(data) for name, data in members if ".mp3" in name)


@pytest.mark.parametrize(("queue_mb", "steps_ahead"), [(100, 4), (0.001, 0)])
def test_steps_are_fetched_ahead_within_the_memory_budget(tmp_path, bucket, queue_mb, steps_ahead):
    stream = open_stream(bucket.upload(make_shards(tmp_path / "corpus", 5)), queue_mb=queue_mb)
    jobs = streams.jobs(stream)
    bucket.proxy.reset_counts()
    for job in jobs[:3]:
        job.build(Stopwatch())
    bucket.proxy.wait_for_requests(4 * (3 + steps_ahead), PATIENCE)
    bucket.proxy.outage = 500
    for job in jobs[3 : 3 + steps_ahead]:
        job.build(Stopwatch())
    with pytest.raises(DataError, match="the object store failed"):
        jobs[3 + steps_ahead].build(Stopwatch())


def test_an_outage_loses_and_changes_nothing(tmp_path, bucket):
    config = write_config(tmp_path, bucket.upload(folder := make_shards(tmp_path / "corpus", 3)))
    with patched_daemon(config, IMPATIENT) as daemon, ThreadPoolExecutor(1) as trainer:
        bucket.proxy.outage = 503
        with numpy_loader(daemon.address) as loader:
            seen = trainer.submit(run, loader, 2)
            await_status(daemon.address, lambda status: status["storage_errors"])
            assert bucket.url in status(daemon.address)["storage_errors"][0]
            bucket.proxy.faults += ["reset", None, "short", 500, None, 429] * 3
            bucket.proxy.outage = None
            assert seen.result() == unbroken(write_config(tmp_path, folder, "b.toml"), epochs=2)
            state = json.dumps(loader.state_dict())
        assert status(daemon.address)["bad_clips"] == []
    saved = [path.read_bytes() for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    for text in (daemon.log.encode(), state.encode(), *saved):
        assert s3.KEY.encode() not in text
        assert s3.SECRET.encode() not in text


def test_a_missing_or_changed_object_is_named(tmp_path, bucket):
    stream = open_stream(url := bucket.upload(folder := make_shards(tmp_path / "corpus", 2)))
    bucket.put("corpus/000.tar", (folder / "000.tar").read_bytes()[::-1])
    bucket.delete("corpus/001.tar")
    with pytest.raises(DataError, match=f"{url}/000.tar: changed since it was indexed"):
        streams.fetch(stream, "clip000", "clip001")
    with pytest.raises(DataError, match=f"{url}/001.tar: no such object"):
        streams.fetch(stream, "clip008", "clip009")


def test_refused_credentials_stop_training_and_replace_no_clip(tmp_path, bucket):
    stream = open_stream(url := bucket.upload(make_shards(tmp_path / "corpus", 2)))
    bucket.proxy.fault_of = lambda request: (400, "ExpiredToken") if "001.tar" in request else None
    with pytest.raises(DataError, match=f"{url}/001.tar: access was refused.*AWS_ACCESS_KEY_ID"):
        streams.epoch(stream)
    assert not stream.unreadable_clips.causes()


def test_the_guide_trains_on_two_ranks(tmp_path, bucket, monkeypatch):
    bucket.upload(make_shards(tmp_path / "corpus", 3), "speech")
    monkeypatch.chdir(tmp_path)
    (config,), (exports, commands), (trainer,) = (
        blocks("guides/bucket.md", x) for x in ("toml", "sh", "python")
    )
    write("config.toml", config.replace("s3://my-bucket", bucket.url))
    write("train.py", trainer)
    # The guide's variables alone must lead to the server.
    names = re.findall(r"export (\w+)=", exports)
    assert "AWS_ENDPOINT_URL" in names
    exports = "".join(f"export {name}={bucket.environment[name]}\n" for name in names)
    for name in (*names, "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name)
    preparing, _, training = commands.partition("torchrun")
    shell(exports + preparing)

    shutil.rmtree(tmp_path / "cache")  # as on another node
    bucket.proxy.reset_counts()
    log = shell(f"{exports}torchrun --standalone --local-addr 127.0.0.1{training}")
    for number in range(2):
        served = [
            re.findall(
                r"clip(\d+)", "".join(re.findall(rf"rank {rank}, epoch {number}: .*?]", log))
            )
            for rank in range(2)
        ]
        assert all(served)
        assert sorted(map(int, served[0] + served[1])) == list(range(24))
    assert any(re.fullmatch(r"GET [^?]*/\.index/.*", x) for x in bucket.proxy.requests)


def test_bench_knows_that_it_reads_from_a_bucket(tmp_path, bucket):
    make_corpus(tmp_path / "corpus", 12)
    server = {"workers": 1, "shared_memory": False, "queue_mb": 200}
    config = write_config(tmp_path, bucket.upload(tmp_path / "corpus"), server=server, train=TTS)
    result = feeder("bench", config, "--json", "--seconds", "0.01", "--step-seconds", "100")
    report = json.loads(result.stdout)
    assert report["is_remote"]
    assert report["trials"][0]["stage_seconds"]["disk"] > 0
    assert report["sizing"]["same_host"]["queue_mb"] == 256
