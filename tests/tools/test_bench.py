"""`feeder bench`."""

import json
import socket
import sys

import pytest
from msgspec.structs import replace

from feeder._cli import main
from feeder._cli.bench import print_result, print_sizing
from feeder._tools.bench.measure import BenchResult
from feeder._tools.bench.sizing import DaemonSizing, size_job
from feeder._tools.bench.trial import BatchSequence, TrialResult
from tests.support.corpora import RATE, write_config
from tests.support.processes import feeder
from tests.support.streams import stream

STAGES = {"planning": 0.001, "disk": 0.001, "decoding": 0.006, "features": 0.001, "handover": 0.001}


def trial(workers, transport, rate):
    return TrialResult(
        workers=workers,
        transport=transport,
        encrypted=False,
        seconds=1,
        batches=rate,
        batches_per_second=rate,
        audio_seconds_per_second=100 * rate,
        mb_per_second=10 * rate,
        worker_load=0.95,
        stage_seconds=STAGES,
        first_reads=1,
        disk_mb=500,
        unreadable_clips=0,
    )


HOST = BenchResult(
    stream="train",
    clips=50_000,
    audio_seconds=360_000,
    cores=8,
    host_load=0.1,
    mb_per_batch=10,
    largest_batch_mb=16,
    epochs_read=0.5,
    stored={},
    trials=[trial(1, "memory", 120), trial(8, "memory", 720), trial(8, "socket", 480)],
)


@pytest.mark.parametrize(
    ("step_seconds", "gpus", "same_host_workers", "replicas", "other_hosts_workers"),
    [
        (1, 1, 1, 1, 1),
        (0.1, 8, 1, 1, 2),  # 120 batches/s with headroom: just what one worker gave
        (0.1, 9, 2, 1, 3),
        (0.1, 32, 6, 1, 8),  # just what the socket gave
        (0.1, 33, 6, 2, 5),
        (0.1, 48, 8, 2, 6),
        (0.1, 512, 86, 16, 8),
    ],
)
def test_sizing_covers_the_demand_with_headroom(
    step_seconds, gpus, same_host_workers, replicas, other_hosts_workers
):
    sizing = size_job(HOST, step_seconds, gpus)
    assert (sizing.same_host.replicas, sizing.same_host.workers) == (1, same_host_workers)
    assert (sizing.other_hosts.replicas, sizing.other_hosts.workers) == (
        replicas,
        other_hosts_workers,
    )
    assert sizing.same_host.is_estimate == (same_host_workers > 8)
    assert sizing.other_hosts.is_estimate == (replicas > 1)


def test_sizing_gives_bandwidth_queue_and_prefetch():
    sizing = size_job(HOST, 0.1, 64)
    assert sizing.batches_per_second == pytest.approx(640)
    assert sizing.gbit_per_second == pytest.approx(53.687, abs=1e-3)
    assert sizing.other_hosts == DaemonSizing(
        replicas=2, workers=8, queue_mb=16 * (16 + 32), prefetch=2, is_estimate=True
    )
    assert size_job(HOST, 0.0025, 1).same_host == DaemonSizing(
        replicas=1, workers=7, queue_mb=256, prefetch=8, is_estimate=False
    )


def test_without_shared_memory_the_socket_sizes_both():
    sizing = size_job(
        replace(HOST, trials=[trial(1, "socket", 100), trial(8, "socket", 480)]), 0.1, 16
    )
    assert sizing.same_host == sizing.other_hosts
    assert sizing.same_host.workers == 4


def printed_text(capsys):
    return " ".join(capsys.readouterr().out.split())


def test_the_report_advises_on_the_largest_stage_and_marks_estimates(capsys):
    print_result(HOST)
    print_sizing(size_job(HOST, 0.1, 8), HOST)
    text = printed_text(capsys)
    assert "Batches/s 120 720 480" in text
    assert "60% of a batch's time goes to decoding" in text
    assert "`store = true`" in text
    assert "needs 80.0 batches/s. The settings below build 120 batches/s, which is 50% more" in text
    assert "page cache" not in text
    assert "estimate" not in text
    print_sizing(size_job(HOST, 0.1, 48), HOST)
    text = printed_text(capsys)
    assert "host: workers = 8, queue_mb = 1024 Over" in text
    assert "2 hosts like this one, workers = 6, queue_mb = 576 (estimate)" in text


@pytest.mark.parametrize("epochs_read", [0.5, 2.5])
def test_a_bucket_gets_no_advice_about_disks(capsys, epochs_read):
    trials = [replace(t, disk_mb=0, stage_seconds=STAGES | {"disk": 0.991}) for t in HOST.trials]
    result = replace(HOST, trials=trials, epochs_read=epochs_read, is_remote=True, queue_mb=512)
    print_result(result)
    text = printed_text(capsys)
    for part in ("Storage, ms per batch 991", "99% of a batch's time goes to storage"):
        assert part in text
    assert all(f"`{name}`" in text for name in ("data_cache_mb", "queue_mb", "prefetch"))
    assert not any(part in text for part in ("Disk", "from disk", "faster disk", "page cache"))
    # A smaller queue would read less far ahead, and batches get only three quarters of it.
    assert size_job(result, 1, 1).same_host.queue_mb == 512
    assert size_job(result, 0.1, 64).other_hosts.queue_mb == 16 * (16 + 32) * 4 / 3


@pytest.mark.parametrize(
    ("changes", "trial_changes", "caveat"),
    [
        ({"epochs_read": 2.5}, {}, "read the whole corpus 2.5 times"),
        ({}, {"disk_mb": 0}, "files came from the page cache"),
        ({}, {"disk_mb": None}, "does not report whether"),
        ({"stored": {"pitch": 0.999}}, {}, "held `pitch` for 99%"),
        ({"host_load": 0.9}, {}, "load was 90%"),
        ({}, {"worker_load": 0.4}, "something else limited the speed"),
        ({}, {"unreadable_clips": 2}, "2 clips could not be read"),
    ],
)
def test_the_report_says_what_skews_it(capsys, changes, trial_changes, caveat):
    print_result(HOST)
    assert caveat not in printed_text(capsys)
    trials = [replace(each, **trial_changes) for each in HOST.trials]
    print_result(replace(HOST, trials=trials, **changes))
    assert caveat in printed_text(capsys)


def test_clips_count_as_new_only_on_their_first_read(corpus):
    served = stream(corpus, recipe="tts", batch_size=4)
    batches = BatchSequence(served)
    first, second = (batches.mark_read([batches.take() for _ in range(15)]) for _ in range(2))
    assert first == (pytest.approx(served.total_seconds), 60, 60)
    assert second == (pytest.approx(served.total_seconds), 60, 0)


def test_a_run_adds_up_and_leaves_the_configs_addresses_alone(tmp_path, corpus):
    crops = {
        "fields": {"wave": {"kind": "waveform", "sample_rate": RATE}},
        "batch_size": 4,
        "crop_samples": 4096,
    }
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        server = {"bind": f"tcp://127.0.0.1:{port}", "metrics": port, "keys": "not-made"}
        config = write_config(tmp_path, corpus, server=server, crops=crops)
        flags = "--json --seconds 0.1 --step-seconds 0.5 --gpus 4"
        result = feeder("bench", config, *flags.split())
        taken.setblocking(False)
        with pytest.raises(BlockingIOError):
            taken.accept()
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    trials = report["trials"]
    expected = [(1, "socket"), (2, "socket")]
    if sys.platform == "linux":
        expected = [(1, "memory"), (2, "memory"), (2, "socket")]
    assert [(each["workers"], each["transport"]) for each in trials] == expected
    assert (report["stream"], report["clips"]) == ("crops", 60)
    # Four rows of float32, their lengths, and `repeated`.
    assert report["mb_per_batch"] * 2**20 == pytest.approx(4 * (4096 * 4 + 8 + 1))
    for each in trials:
        rate = each["batches_per_second"]
        assert each["encrypted"]
        assert rate == pytest.approx(each["batches"] / each["seconds"])
        assert each["audio_seconds_per_second"] == pytest.approx(rate * 4 * 4096 / RATE)
        assert each["mb_per_second"] == pytest.approx(rate * report["mb_per_batch"])
        assert list(each["stage_seconds"]) == list(STAGES)
        assert 0 < each["worker_load"] <= 1
    assert report["epochs_read"] * 15 > sum(each["batches"] for each in trials)
    assert trials[-1]["first_reads"] == 0
    assert report["sizing"]["batches_per_second"] == 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seconds 0", "--seconds 0 is not valid"),
        ("--step-seconds nan", "--step-seconds nan is not valid"),
        ("--gpus 8", "--gpus needs --step-seconds"),
        ("--stream trian", "There is no stream `trian`"),
    ],
)
def test_bad_arguments_are_rejected(config, capsys, monkeypatch, flags, message):
    monkeypatch.setattr("feeder._cli.log_to_terminal", lambda: None)
    for name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, "1")  # so that what the command sets ends with the test
    with pytest.raises(SystemExit, match="1"):
        main(["bench", str(config), "--json", *flags.split()])
    assert message in json.loads(capsys.readouterr().out)["error"]
