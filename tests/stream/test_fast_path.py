"""Batches read in one native call, or ahead on other threads, are those read row by row."""

import os
import sys
import tarfile
import threading
import time

import numpy as np
import pytest
import soundfile

from feeder._collate import fast_path
from feeder._core.stopwatch import Stopwatch
from feeder._corpus.index.index import CorpusIndex
from feeder._io import batched_source
from tests.support.corpora import RATE, clip_id, make_corpus
from tests.support.streams import epoch, jobs

MARKED = {"kind": "tokens", "start": "<S>", "end": "<E>", "pad_value": "<E>", "pad_extra": 2}
FIELDS = {
    "tokens": {"kind": "tokens"},
    "marked": MARKED,
    "spread": MARKED | {"blanks": True, "channel_axis": True},
    "mel": {"kind": "mel", "pad_value": -11},
    "spec": {"kind": "spectrogram", "power_offset": 1e-9},
    "emphasised": {"kind": "mel", "preemphasis": 0.9},
    "wav": {"kind": "waveform", "channel_axis": True},
}


def contents(batches):
    return [(b.ids, {name: v.tobytes() for name, v in b.values.items()}) for b in batches]


@pytest.fixture
def reads(monkeypatch):
    """The threads on which clips were read one by one."""
    threads, read = [], CorpusIndex.read

    def noted(*arguments):
        threads.append(threading.current_thread())
        return read(*arguments)

    monkeypatch.setattr(CorpusIndex, "read", noted)
    return threads


@pytest.fixture
def spans(corpus, tmp_path):
    """Clips that do not start where their files do: in an archive, and by a manifest's times."""
    with tarfile.open(tmp_path / "shard.tar", "w") as shard:
        (tmp_path / "text").write_text("abc")
        for number in range(3):
            shard.add(corpus.parent / clip_id(number), f"{number}.wav")
            shard.add(tmp_path / "text", f"{number}.txt")
    row = f'{{"audio": "{corpus.parent / clip_id(0)}", "offset": 0.05, "text": "ab"}}\n'
    (tmp_path / "spans.jsonl").write_text(row)
    return {"a": corpus, "b": tmp_path / "shard.tar", "c": tmp_path / "spans.jsonl"}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems read clip by clip")
@pytest.mark.parametrize("settings", [{}, {"crop_samples": 2048}, {"sort_rows_by": "tokens"}])
@pytest.mark.parametrize("several", [False, True])
def test_the_fast_path_changes_no_value(make, spans, monkeypatch, reads, settings, several):
    stream = make(spans if several else spans["a"], FIELDS, sampler="random", **settings)
    monkeypatch.setattr(fast_path, "_BYTES_AT_ONCE", 60_000)
    monkeypatch.setattr(fast_path, "_thread_buffers", threading.local())
    monkeypatch.setattr("feeder._collate.read_ahead._SLOW", np.inf)
    quick = contents(epoch(stream))
    assert not reads
    for writer in (fast_path.BulkTokenWriter, fast_path.BulkAudioWriter):
        monkeypatch.setattr(writer, "fill", lambda *_: [])
    assert contents(epoch(stream)) == quick
    assert len(reads) == len(stream.filter_result.clips)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems read clip by clip")
def test_only_the_batch_of_an_unusual_file_is_read_clip_by_clip(make, tmp_path, monkeypatch, reads):
    manifest, path = make_corpus(tmp_path / "corpus", 16), tmp_path / "corpus" / clip_id(5)
    soundfile.write(path, soundfile.read(path)[0], RATE, "PCM_24")
    monkeypatch.setattr("feeder._collate.read_ahead._SLOW", np.inf)
    stream = make(manifest, FIELDS, sampler="random", batch_size=4)
    quick = contents(epoch(stream))
    assert len(reads) == 4
    monkeypatch.setattr(fast_path.BulkAudioWriter, "fill", lambda *_: [])
    assert contents(epoch(stream)) == quick


@pytest.mark.skipif(sys.platform != "linux", reason="other systems read clip by clip")
@pytest.mark.parametrize("fields", [FIELDS, {"mel": FIELDS["mel"]}])
@pytest.mark.parametrize(("odd_one", "by_python"), [("PCM_16", 0), ("PCM_24", 4)])
def test_flac_and_other_rates_are_read_in_bulk_too(
    make, tmp_path, monkeypatch, reads, fields, odd_one, by_python
):
    rng, names = np.random.default_rng(0), []
    for number in range(12):
        names.append(f"{number}.{'wav' if number % 3 == 1 else 'flac'}")
        samples = rng.integers(-9000, 9000, 3001 + 700 * number, np.int16)
        rate, subtype = (RATE, 16_000)[number % 2], odd_one if number == 5 else "PCM_16"
        soundfile.write(tmp_path / names[-1], samples, rate, subtype)
    (tmp_path / "list.txt").write_text("".join(f"{name}|ann|abc\n" for name in names))
    monkeypatch.setattr(fast_path, "_BYTES_AT_ONCE", 70_000)
    monkeypatch.setattr(fast_path, "_thread_buffers", threading.local())
    monkeypatch.setattr("feeder._collate.read_ahead._SLOW", np.inf)
    stream = make(tmp_path / "list.txt", fields, sampler="random", sort_rows_by="mel")
    quick = contents(epoch(stream))
    assert len(reads) == by_python
    monkeypatch.setattr(fast_path.BulkAudioWriter, "fill", lambda *_: [])
    assert contents(epoch(stream)) == quick


@pytest.mark.skipif(sys.platform != "linux", reason="other systems read clip by clip")
def test_files_that_only_libsndfile_decodes_are_seldom_read_twice(make, tmp_path, monkeypatch):
    for number in range(32):
        soundfile.write(tmp_path / f"{number}.flac", np.sin(np.arange(3000)) / 2, RATE, "PCM_24")
    tries, read_all = [], batched_source.read_all
    monkeypatch.setattr(
        batched_source, "read_all", lambda *given: tries.append(given) or read_all(*given)
    )
    monkeypatch.setattr("feeder._collate.read_ahead._SLOW", np.inf)
    assert len(list(epoch(make(tmp_path, {"mel": FIELDS["mel"]}, batch_size=1)))) == 32
    assert len(tries) == 6  # for batches 1, 2, 4, 8, 16 and 32


@pytest.mark.parametrize("change", ["touched", "rewritten", "deleted"])
def test_a_file_that_changed_is_not_read_blindly(make, tmp_path, change):
    stream = make(make_corpus(tmp_path / "corpus", 4), FIELDS)
    before, path = contents(epoch(stream)), tmp_path / "corpus" / clip_id(1)
    if change == "rewritten":
        soundfile.write(path, soundfile.read(path, dtype="int16")[0], RATE // 2)
    os.utime(path, ns=(0, 5))
    if change == "deleted":
        path.unlink()
    assert (contents(epoch(stream)) == before) == (change == "touched")
    assert list(stream.unreadable_clips.causes()) == ([] if change == "touched" else [clip_id(1)])


@pytest.mark.parametrize(
    "settings", [{}, {"crop_samples": 2048}, {"transforms": [{"kind": "trim"}]}]
)
def test_a_slow_disk_gets_a_batch_s_reads_at_once(make, corpus, monkeypatch, reads, settings):
    monkeypatch.setattr(
        batched_source, "read_all", lambda *_: False
    )  # only Python's reads can be slowed
    stream = make(corpus, {"wav": FIELDS["wav"] | {"sample_rate": RATE}}, **settings)
    first, second, *_ = jobs(stream)
    expected, read = contents([second.build(Stopwatch())]), CorpusIndex.read

    def slowly(*arguments):
        time.sleep(0.005)
        return read(*arguments)

    monkeypatch.setattr(CorpusIndex, "read", slowly)
    first.build(Stopwatch())
    together = threading.Barrier(4, timeout=60)
    monkeypatch.setattr(CorpusIndex, "read", lambda *a: (together.wait(), read(*a))[1])
    reads.clear()
    assert contents([second.build(Stopwatch())]) == expected
    assert len(set(reads)) == len(reads) == 4
