"""`feeder prepare` and `feeder store` as processes: their reports, and how they stop."""

import os
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from feeder import DataError, SettingsError
from feeder._cli.store import store
from feeder._store.store import FeatureStore
from tests.support.corpora import clip_id
from tests.support.models import Project
from tests.support.processes import Process, error_of, feeder
from tests.support.streams import epoch

posix = pytest.mark.skipif(os.name == "nt", reason="needs signals and resource limits")


def gated(project, at):
    """Start a run whose only worker waits for a line of input before its clip number `at`."""
    project.configure(workers=1, train={"codes": project.function(arguments={"gate_at": at})})
    return Process(project.command(), {"GATED": "1"}, stdin=subprocess.PIPE)


def test_the_report_gives_size_counts_failures_and_losses(tmp_path):
    project = Project(tmp_path, 30)
    project.set_text(7, "zazz")
    project.set_text(9, "aqa")
    config = project.configure(train=project.fastspeech(outlier_min_clips=20))
    result = feeder("prepare", config, "--worst", 5)
    assert result.returncode == 0, result.stderr
    assert re.search(r"This will add about [\d.]+ kB", result.stderr)
    assert re.search(r"^durations +29 +0 +1 +[\d.]+ kB +[\d,.]+$", result.stdout, re.MULTILINE)
    assert re.search(rf"{clip_id(9)} .*a q cannot be heard", result.stdout)
    assert re.search(rf"1 outlier, left out:\n  {clip_id(7)}  [\d.]+  zazz\n", result.stdout)
    assert len(result.stdout.partition("with the highest loss:\n")[2].splitlines()) == 5


@posix
def test_ctrl_c_keeps_all_that_was_made(project):
    with gated(project, at=6) as run, run.popen.stdin:
        run.expect("at the gate")
        run.popen.send_signal(signal.SIGINT)
        run.popen.stdin.close()
        assert run.wait() == 130
    assert "the next run continues" in run.log
    assert "Traceback" not in run.log
    made, stored, _ = project.prepare()["codes"]
    assert (made + stored, stored >= 5) == (12, True)
    assert sorted(call for call in project.calls() if "wav" in call) == list(
        map(clip_id, range(12))
    )


def test_a_killed_run_loses_only_the_work_in_flight(project):
    project.configure(workers=1, train={"codes": project.function()})
    (project.folder / "fatal").write_text(clip_id(6))
    # Every entry is flushed at once, so that the test need not wait for the timer.
    script = "import feeder._store.collection as c, feeder._cli as f; c.FLUSH_BYTES = 1; f.main()"
    with Process([sys.executable, "-c", script, "prepare", project.config]) as run:
        assert abs(run.wait()) == 9
    done = sum("wav" in call for call in project.calls())
    assert project.prepare(verify=True) == {"codes": (12 - done, done, 0)}


def test_a_killed_run_of_batches_goes_on_with_another_batch_size_and_device(project):
    project.configure(workers=1, train=project.batched() | {"codes": project.function()})
    (project.folder / "kill_at").write_text("3")
    script = "import feeder._store.collection as c, feeder._cli as f; c.FLUSH_BYTES = 1; f.main()"
    with Process([sys.executable, "-c", script, "prepare", project.config, "--device=meta"]) as run:
        assert abs(run.wait()) == 9
    assert project.calls()[0].startswith("batched on meta")
    project.configure(train=project.batched(batch_size=3) | {"codes": project.function()})
    assert project.prepare(verify=True) == {"batched": (4, 8, 0), "codes": (4, 8, 0)}
    for batch in epoch(project.stream()):
        np.testing.assert_array_equal(batch.values["batched"], batch.values["codes"])


def test_a_device_that_nothing_would_use_is_refused(project):
    config = project.configure(train={"codes": project.function()})
    assert "--device is for stored functions" in error_of(feeder("prepare", config, "--device=cpu"))


def test_a_run_skips_what_another_makes_meanwhile(project):
    with gated(project, at=1) as slow, slow.popen.stdin:
        slow.expect("at the gate")
        assert project.prepare() == {"codes": (12, 0, 0)}
        stream_version = project.stream().stream_version
        (project.folder / "bias").write_text("1")
        slow.popen.stdin.close()
        assert slow.wait() == 0, slow.log
    assert re.search(r"codes +[12] +1[01] +0", slow.log)  # the task that it had begun
    assert project.stream().stream_version == stream_version


@posix
def test_a_full_disk_is_explained_and_the_next_run_goes_on(project):
    import resource

    project.configure(train={"mel": {"store": True}, "energy": {"kind": "energy", "store": True}})
    project.stream()  # so that the index is written
    result = feeder(
        *("prepare", project.config),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
    )
    assert "Free some space" in error_of(result)
    assert project.prepare(verify=True) == {"mel": (12, 0, 0), "energy": (0, 12, 0)}


def test_work_that_will_not_fit_is_rejected(tmp_path, monkeypatch):
    project = Project(tmp_path, 60)
    project.configure(train={"mel": {"store": True}})
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=300_000))
    with pytest.raises(DataError, match=r"has 300\.0 kB free") as raised:
        project.prepare()
    monkeypatch.undo()
    project.prepare()
    number, unit = re.search(r"need about ([\d.]+) (.)B", str(raised.value)).groups()
    (usage,) = FeatureStore(project.store).usage()
    assert float(number) * {"k": 1e3, "M": 1e6}[unit] == pytest.approx(usage.bytes, rel=0.05)


def test_pruning_removes_what_is_stale_and_spares_other_projects(project, capsys):
    theirs = project.configure("theirs.toml", train={"codes": project.function()})
    project.prepare()
    project.configure(train={"mel": {"store": True, "n_mels": 40}})
    project.prepare()
    ours = project.configure(train={"mel": {"store": True}})
    project.prepare()
    os.utime(project.corpus.parent / clip_id(0), (1, 1))
    project.prepare()

    def entries():
        return sorted(
            (usage.description, usage.entries) for usage in FeatureStore(project.store).usage()
        )

    store([ours])
    report = capsys.readouterr().out
    rows = re.findall(r"^(\w+) +[\d.]+ kB +(\d+) +0 +(\d+) ", report, re.MULTILINE)
    assert rows == [("mel", "13", "12"), ("codes", "12", "0"), ("mel", "12", "0")]
    assert f"Also used by {theirs}" in report
    with pytest.raises(SettingsError, match=r"Nothing was pruned.*theirs\.toml"):
        store([ours], prune=True)
    assert entries() == [("codes", 12), ("mel", 12), ("mel", 13)]

    assert feeder("store", ours, theirs, "--prune").returncode == 0
    assert entries() == [("codes", 11), ("mel", 12)]
    store([ours], prune=True, force=True)
    assert entries() == [("mel", 12)]
    store([ours], prune=True)
    assert project.prepare(verify=True) == {"mel": (0, 12, 0)}
