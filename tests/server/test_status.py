"""`feeder status`, the metrics, and whether each cause of waiting is correctly reported."""

import itertools
import json
import sys
import time
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from feeder._client import session
from feeder._wire import messages
from tests.support.batches import numpy_loader, run
from tests.support.corpora import STREAMS, clip_id, make_corpus, write_config
from tests.support.processes import Process, error_of, feeder, free_address, patched_daemon
from tests.support.wire import Relay, await_status, status, status_command

# Each slows one library call in a daemon, far beyond what a busy host adds to the others.
SLOWED = {
    "disk": "os.open = slowed(os.open, when=lambda path, *_: str(path).endswith('.wav'))\n"
    "from feeder._io import batched_source as b; b.read_all = slowed(b.read_all, 0.08)",
    "decoding": "from feeder._dsp.resampling import soxr_hq; "
    "soxr_hq.resample_with_kernel = slowed(soxr_hq.resample_with_kernel, 0.1)",
    "features": "from feeder._dsp.arrays import PackedClips as C; "
    "C.run_kernel = slowed(C.run_kernel, 0.05)",
}


def verdicts(address, daemon_address=None, stream="train"):
    with numpy_loader(address, stream) as loader:
        loader.fetch([clip_id(0)])  # compiling kernels on a busy host would outlast the slow stage
        run(loader)
        trainers = status(daemon_address or address)["trainers"]
        return loader.stats()["verdict"], trainers[-1]["verdict"]


@pytest.mark.parametrize(
    ("cause", "queue_mb", "words"),
    [
        ("disk", 1024, "mostly on the disk. Move the corpus to a faster disk"),
        ("decoding", 1024, "mostly on decoding audio. Set `store = true`"),
        (
            "features",
            1024,
            "mostly on computing features. To build more batches in parallel, raise `workers`",
        ),
        ("features", 0.01, "mostly on free space in the daemon's queue. Raise `queue_mb`"),
    ],
)
def test_a_slow_stage(tmp_path, corpus, cause, queue_mb, words):
    train = STREAMS["train"] | {"fields": {"mel": {"sample_rate": 16_000}}}
    config = write_config(tmp_path, corpus, server={"queue_mb": queue_mb}, train=train)
    with patched_daemon(config, SLOWED[cause]) as served:
        for verdict in verdicts(served.address):
            assert words in verdict


def test_the_storage_verdict_also_suits_a_private_daemon():
    text = messages.verdict(0.5, "storage")
    assert all(f"`{name}`" in text for name in ("data_cache_mb", "queue_mb", "prefetch"))
    assert "feeder status" not in text


def test_slow_planning(config):
    with (
        patched_daemon(config, "Stream.plan = slowed(Stream.plan, 0.5)") as served,
        numpy_loader(served.address, prefetch=1) as loader,
    ):
        run(loader, 4)
        assert "mostly on the planning of new epochs" in loader.stats()["verdict"]


def test_a_slow_network(config, start, by_socket):
    served = start(config)
    with Relay(served.address, bytes_per_second=1e6) as relay:
        for verdict in verdicts(relay.address, served.address):
            assert "mostly on the network" in verdict


def test_a_slow_copy(config, start, monkeypatch):
    def copier(arrays):
        time.sleep(0.05)  # the copy
        return [array.copy() for array in arrays].copy

    monkeypatch.setattr(session, "make_copier", lambda device: copier)
    for verdict in verdicts(start(config).address):
        assert "mostly on the copy to the device" in verdict


def test_a_trainer_that_does_not_wait(daemon):
    with numpy_loader(daemon.address, batch_size=60) as loader:
        for _ in itertools.chain(loader, loader, loader):
            time.sleep(1)  # the training step
        stats = loader.stats()
    assert "not held up by data" in stats["verdict"]
    assert stats["batches"] == 3
    assert stats["waited_seconds"] == pytest.approx(sum(stats["waited_on"].values()))


def test_status_and_metrics_show_the_same(tmp_path, start):
    config = write_config(tmp_path, make_corpus(tmp_path, 16), server={"metrics": 0})
    served = start(config)
    (url,) = served.expect(r"Metrics at (http://127\.0\.0\.1:\S+)")
    (tmp_path / clip_id(2)).unlink()
    with numpy_loader(served.address, rank=1, world_size=2, prefetch=1) as loader:
        run(loader, 4)
        await_status(served.address, lambda status: status["batches_sent"] == 9)
        (found,) = status_command(served.address)
        text = feeder("status", served.address).stdout
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
            families = text_string_to_metric_families(page.read().decode())
        metrics = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    (trainer,) = found["trainers"]
    assert [trainer[key] for key in ("rank", "world_size", "epoch", "step")] == [1, 2, 4, 0]
    assert metrics["feeder_batches_sent_total",] == found["batches_sent"]
    assert metrics["feeder_stream_clips", "train"] == found["streams"][0]["clips"] == 16
    assert metrics["feeder_stage_seconds_total", "disk"] == found["stage_seconds"]["disk"] > 0
    assert metrics["feeder_trainer_epoch", "1", "train", trainer["name"]] == 4
    assert metrics["feeder_bad_clips",] == len(found["bad_clips"]) == 1
    for part in ("9 batches sent", "of 1,024 MB", "1/2", clip_id(2), trainer["verdict"][:20]):
        assert part in text
    await_status(served.address, lambda status: not status["trainers"])


def test_status_of_a_config_file_says_what_to_do(config):
    result = feeder("status", config)
    assert result.returncode == 1
    assert "Print `loader.stats()` in the trainer" in " ".join(result.stderr.split())


def test_watching_goes_on_when_the_daemon_dies(config, start):
    served = start(config)
    command = [sys.executable, "-m", "feeder", "status", served.address, "--json", "--watch"]
    with Process(command) as watcher:
        first, second, *_ = map(json.loads, watcher.expect(r"{.*}\n", count=2))
        served.kill()
        watcher.expect('"error": "No daemon answered')
    assert first["daemons"][0]["uptime_seconds"] < second["daemons"][0]["uptime_seconds"]


def test_status_without_a_daemon():
    address = free_address()
    (line,) = error_of(feeder("status", address)).splitlines()
    assert f"Tried {address} (nothing answers). Start one with `feeder serve" in line
