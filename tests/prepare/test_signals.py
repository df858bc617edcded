"""Stored signal features are the same as computed ones, and are never stale."""

import os

import numpy as np
import pytest
import soundfile

from feeder import SettingsError
from feeder._config.config import load_config
from feeder._core.stopwatch import Stopwatch
from feeder._features.examples import Examples
from feeder._store.store import FeatureStore
from feeder._stream.catalog import StreamCatalog
from feeder._stream.clips import StreamClipTable
from tests.support.batches import unbroken
from tests.support.corpora import RATE, clip_id
from tests.support.models import contents
from tests.support.streams import catalog, epoch, fetch


def signals(store):
    kinds = {"mel": "mel", "spec": "spectrogram", "pitch": "pitch", "energy": "energy"}
    fields = {name: {"kind": kind, "store": store} for name, kind in kinds.items()}
    return fields | {"wav": {"kind": "waveform", "sample_rate": 16000, "store": store}}


def forbid_reading(monkeypatch):
    monkeypatch.setattr(StreamClipTable, "read", lambda *_: pytest.fail("a recording was read"))


def flush(stream):
    for feature in stream.builder.stored:
        feature.collection.flush()


@pytest.mark.parametrize("transforms", ["[]", '[{ kind = "trim", top_db = 1 }]'])
def test_stored_values_and_the_fingerprint_are_those_without_a_store(
    project, monkeypatch, transforms
):
    (project.folder / "mine.toml").write_text(f'recipe = "tts"\ntransforms = {transforms}')
    common = {"recipe": "mine.toml", "batch_size": 4}
    project.configure(train=common | {"fields": signals(False)})
    plain = project.stream()
    expected = contents(epoch(plain))
    assert not project.store.exists()

    project.configure(train=common | {"fields": signals(True)})
    assert project.prepare() == dict.fromkeys(signals(True), (12, 0, 0))
    forbid_reading(monkeypatch)
    stored = project.stream()
    assert contents(epoch(stored)) == expected
    example = next(Examples(stored.table, np.arange(1)).iterate(Stopwatch()))
    for feature in stored.builder.features.values():
        feature.preload(example)  # as for a slow disk
    assert stored.stream_version == plain.stream_version
    assert project.prepare() == dict.fromkeys(signals(True), (0, 12, 0))


def test_corpora_that_differ_only_in_content_share_no_entry(tmp_path):
    fields = {"wav": {"kind": "waveform", "sample_rate": RATE, "store": True}}
    for name, level in {"clean": 0.25, "noisy": 0.5}.items():
        (tmp_path / name).mkdir()
        soundfile.write(tmp_path / name / "a.wav", np.full(4000, level), RATE)
        os.utime(tmp_path / name / "a.wav", (1, 1))
        tables = {"server": {"store": str(tmp_path / "store")}, "train": {"fields": fields}}
        stream = catalog(tmp_path / name, **tables).latest["train"]
        assert (fetch(stream, "a.wav")["wav"] == level).all()
        flush(stream)


def test_keys_of_format_1_stay_as_they_are(project):
    """Any change here makes every store that users have prepared look empty."""
    for path in project.corpus.parent.rglob("*.wav"):
        os.utime(path, (1, 1))
    trimmed = {"kind": "mel", "store": True, "transforms": [{"kind": "trim"}]}
    stream = project.fastspeech()
    stream["fields"] |= signals(True) | {"trimmed": trimmed, "codes": project.function()}
    symbols = project.folder / "symbols.txt"
    symbols.write_text("\n".join("abcdefgh"))
    project.configure(train=stream | {"symbols": str(symbols)})
    preparing = StreamCatalog(load_config(project.config), preparing=True)
    stored = preparing.latest["train"].builder.stored
    assert {each.name: each.key for each in stored if not each.is_model} == {
        "mel": "c9938c829a52e58ae7d90891",
        "pitch": "fa7c392df2b4dccc2ef2e52a",
        "energy": "e0b0f0239c24472c03abb90b",
        "spec": "397da9a6588f042113ff51d9",
        "wav": "6bcf97b9e833b7acadc569a7",
        "trimmed": "5de779855413d2dcdab5296a",
    }
    assert {f"{each.clip_keys[0, 0]:x} {each.clip_keys[0, 1]:x}" for each in stored} == {
        "5b980cd9515ce469 bba8a77712c36214",
        "d89f4a38c3608e46 bba8a77712c36214",
        "5b980cd9515ce469 9432fcaaaf72cbc6",
    }


def test_a_clip_is_read_once_for_all_streams_and_shared_features_are_made_once(
    project, monkeypatch
):
    reads, read = [], StreamClipTable.read
    monkeypatch.setattr(StreamClipTable, "read", lambda *a: reads.append(a[1]) or read(*a))
    mel = {"store": True}
    project.configure(train={"mel": mel}, other=signals(True), third={"mel": mel | {"n_mels": 40}})
    made = project.prepare()
    assert made == dict.fromkeys([*signals(True), "mel (third)"], (12, 0, 0))
    assert sorted(reads) == list(range(12))


def test_only_the_clips_and_streams_asked_for_are_prepared(project):
    short = {"recipe": "tts", "max_seconds": 0.6, "fields": {"mel": {"store": True}}}
    project.configure(train=short, other={"energy": {"kind": "energy", "store": True}})
    count = len(project.stream().filter_result.clips)
    assert 0 < count < 12
    assert project.prepare("train") == {"mel": (count, 0, 0)}


def test_a_changed_file_or_setting_redoes_just_what_it_touches(project):
    fields = {"mel": {"store": True}, "pitch": {"kind": "pitch", "store": True}}
    project.configure(train=fields)
    project.prepare()
    before = fetch(project.stream(), clip_id(3))["mel"]

    path = project.corpus.parent / clip_id(3)
    size = path.stat().st_size
    soundfile.write(path, soundfile.read(path, dtype="int16")[0] // 2, RATE)
    assert path.stat().st_size == size
    project.set_text(5, "abc")
    assert project.prepare() == {"mel": (1, 11, 0), "pitch": (1, 11, 0)}
    np.testing.assert_allclose(
        fetch(project.stream(), clip_id(3))["mel"], before - 0.693, atol=0.01
    )

    project.configure(train=fields | {"mel": {"store": True, "n_mels": 40, "pad_multiple": 8}})
    assert project.prepare() == {"mel": (12, 0, 0), "pitch": (0, 12, 0)}
    project.configure(train=fields | {"pitch": fields["pitch"] | {"fmax": 500}})
    assert project.prepare() == {"mel": (0, 12, 0), "pitch": (12, 0, 0)}


@pytest.mark.parametrize("crop", [{}, {"crop_samples": 2048}], ids=["whole", "cropped"])
def test_a_stored_waveform_feeds_the_mel_and_crops(project, monkeypatch, crop):
    if "MP3" not in soundfile.available_formats():
        pytest.skip("this libsndfile has no MP3")
    for path in project.corpus.parent.glob("wavs/*.wav"):
        soundfile.write(path.with_suffix(".mp3"), soundfile.read(path)[0], RATE)
    project.corpus.write_text(project.corpus.read_text().replace(".wav|", ".mp3|"))

    def configure(store):
        fields = {"wav": {"kind": "waveform", "store": store}}
        project.configure(train={"recipe": "tts", "batch_size": 4, "fields": fields} | crop)

    configure(False)
    expected = contents(epoch(project.stream()))
    configure(True)
    assert project.prepare() == {"wav": (12, 0, 0)}
    forbid_reading(monkeypatch)
    assert contents(epoch(project.stream())) == expected


def test_the_daemon_fills_in_signal_features_and_flushes_them(project, start):
    daemon = start(project.configure(train={"mel": {"store": True}}))
    unbroken(daemon.address)
    daemon.popen.terminate()
    assert daemon.wait() == 0
    assert project.prepare() == {"mel": (0, 12, 0)}


def test_what_a_stream_has_filled_in_is_not_computed_again(project, monkeypatch):
    project.configure(train={"mel": {"store": True}})
    stream = project.stream()
    expected = contents(epoch(stream))
    forbid_reading(monkeypatch)
    assert contents(epoch(stream)) == expected
    flush(stream)
    assert contents(epoch(stream)) == expected
    assert stream.builder.stored[0].lookup.present.all()


def test_a_store_that_cannot_be_written_only_slows_the_serving(project, monkeypatch, caplog):
    project.configure(train={"mel": {}})
    expected = contents(epoch(project.stream()))
    project.store.write_text("Even root can put no folder in a file.")
    monkeypatch.setattr("feeder._store.collection.FLUSH_BYTES", 1)
    project.configure(train={"mel": {"store": True}})
    assert contents(epoch(project.stream())) == expected
    assert caplog.text.count("`mel` is computed where it is missing") == 1


def test_damage_is_never_served_and_verify_fixes_it(project):
    project.configure(train={"mel": {"store": True}})
    project.prepare()
    expected = contents(epoch(project.stream()))

    def damage(place):
        with next(project.store.glob("*/1.data")).open("r+b") as file:
            file.seek(place, os.SEEK_SET if place >= 0 else os.SEEK_END)
            file.write(b"damage")

    damage(0)
    assert project.prepare() == {"mel": (0, 12, 0)}
    assert project.prepare(verify=True) == {"mel": (1, 11, 0)}
    damage(-100)
    stream = project.stream()
    assert contents(epoch(stream)) == expected
    flush(stream)
    assert project.prepare(verify=True) == {"mel": (0, 12, 0)}
    assert [usage.entries for usage in FeatureStore(project.store).usage()] == [12]


def test_files_that_the_index_does_not_watch_cannot_be_stored(project):
    project.configure(train={"mel": {"store": True, "audio_column": "text"}})
    with pytest.raises(SettingsError, match=r"`mel` cannot be stored.*`audio_column`"):
        project.stream()
