"""A batch is the same however it is read: in chunks of any size, clip by clip, or ahead."""

import json
import os
import tarfile
import threading
import time

import numpy as np
import pytest
import soundfile

from feeder._collate import builder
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
    "turned": {"kind": "mel", "time_first": True, "masks": {}},
    "halved": {"kind": "mel", "dtype": "float16", "length_multiple": 2, "pad_value": 0.1},
    "wav": {"kind": "waveform", "channel_axis": True},
}
AUGMENTATIONS = [
    {"kind": "gain", "db": [-6, 6], "probability": 0.5},
    {"kind": "trim", "top_db": 20},
    {"kind": "noise", "snr_db": [10, 30], "probability": 0.7},
    {"kind": "speed", "probability": 0.3},
    {"kind": "preemphasis"},
]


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


def read_clip_by_clip(monkeypatch):
    """Without the batched reader, and with one row in each chunk."""
    monkeypatch.setattr(CorpusIndex, "locator", property(lambda _: None))
    monkeypatch.setattr(builder, "_CHUNK_BYTES", 0)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"crop_samples": 2048},
        {"crop_samples": 8192, "short_clips": "reflect"},
        {"sort_rows_by": "tokens"},
        {"transforms": AUGMENTATIONS, "sort_rows_by": "mel"},
    ],
)
@pytest.mark.parametrize("several", [False, True])
def test_chunks_change_no_value(make, spans, monkeypatch, reads, settings, several):
    stream = make(spans if several else spans["a"], FIELDS, sampler="random", **settings)
    monkeypatch.setattr(builder, "_CHUNK_BYTES", 100_000)
    monkeypatch.setattr("feeder._collate.read_ahead._SLOW", np.inf)
    in_chunks = contents(epoch(stream))
    monkeypatch.setattr(batched_source, "load_kernel", lambda: None)  # as on other systems
    assert contents(epoch(stream)) == in_chunks
    assert not reads
    read_clip_by_clip(monkeypatch)
    assert contents(epoch(stream)) == in_chunks
    assert len(reads) == len(stream.filter_result.clips)


@pytest.mark.parametrize("channels", [1, 2, 3])
@pytest.mark.parametrize("settings", [{}, {"crop_samples": 1001}])
def test_every_sample_format_is_read_natively(
    make, tmp_path, monkeypatch, reads, channels, settings
):
    rng, rows, expected = np.random.default_rng(0), [], {}
    for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"):
        for endian in ("LITTLE", "BIG"):
            path = tmp_path / f"{subtype}-{endian}.wav"
            samples = rng.uniform(-1, 1, (5000 + len(rows), channels))
            soundfile.write(path, samples, RATE, subtype, endian)
            samples = soundfile.read(path, always_2d=True)[0]
            for channel in (channels - 1, list(range(channels)))[:channels]:
                rows.append(lhotse_cut(f"{path.stem} {channel}", path, channel))
                expected[rows[-1]["id"]] = samples[:, np.atleast_1d(channel)].mean(axis=1)
    (tmp_path / "cuts.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    monkeypatch.setattr("feeder._collate.read_ahead._SLOW", np.inf)
    fields = {"wav": {"kind": "waveform", "sample_rate": RATE}}
    stream = make(tmp_path / "cuts.jsonl", fields, sampler="random", **settings)
    batches = epoch(stream)
    assert not reads
    assert sorted(id for batch in batches for id in batch.ids) == sorted(expected)
    for batch in batches:
        starts = batch.batch_plan.spans("wav").starts
        for id, start, row, length in zip(batch.ids, starts, *batch.values.values(), strict=True):
            np.testing.assert_allclose(row[:length], expected[id][start:][:length], atol=2e-7)
    read_clip_by_clip(monkeypatch)
    assert contents(epoch(stream)) == contents(batches)


def lhotse_cut(id, path, channel):
    info = soundfile.info(path)
    source = {"type": "file", "channels": list(range(info.channels)), "source": str(path)}
    recording = {"id": path.stem, "sources": [source], "sampling_rate": RATE}
    recording |= {"num_samples": info.frames, "duration": info.duration}
    kind = "MultiCut" if isinstance(channel, list) else "MonoCut"
    cut = {"id": id, "start": 0, "duration": info.duration, "channel": channel, "type": kind}
    return cut | {"supervisions": [], "recording": recording}


@pytest.mark.parametrize("resampler", ["soxr", "ffmpeg", "torchaudio"])
@pytest.mark.parametrize("settings", [{}, {"crop_samples": 2048, "resample_crops": True}])
@pytest.mark.parametrize("names", [["mel"], ["mel", "spec", "wav"]])
def test_a_chunk_may_mix_formats_and_rates(
    make, tmp_path, monkeypatch, reads, resampler, settings, names
):
    rng = np.random.default_rng(0)
    kinds = [("flac", "PCM_16"), ("wav", "PCM_16"), ("wav", "PCM_24")]
    (tmp_path / "corpus").mkdir()
    for number in range(12):
        (suffix, subtype), rate = kinds[number % 3], (RATE, 16_000, 48_000, 16_000)[number % 4]
        samples = rng.integers(-9000, 9000, 1001 + 900 * number, np.int16)
        soundfile.write(tmp_path / "corpus" / f"{number}.{suffix}", samples, rate, subtype)
    monkeypatch.setattr("feeder._collate.read_ahead._SLOW", np.inf)
    fields = {name: FIELDS[name] | {"resampler": resampler} for name in names}
    stream = make(tmp_path / "corpus", fields, sampler="random", sort_rows_by="mel", **settings)
    in_chunks = contents(epoch(stream))
    assert settings or not reads
    read_clip_by_clip(monkeypatch)
    assert contents(epoch(stream)) == in_chunks


def test_only_a_touched_file_is_read_by_itself(make, tmp_path, monkeypatch, reads):
    stream = make(make_corpus(tmp_path / "corpus", 8), FIELDS)
    monkeypatch.setattr("feeder._collate.read_ahead._SLOW", np.inf)
    os.utime(tmp_path / "corpus" / clip_id(5), ns=(0, 5))
    epoch(stream)
    assert len(reads) == 1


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
    monkeypatch.setattr(CorpusIndex, "locator", property(lambda _: None))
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
