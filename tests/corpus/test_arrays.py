"""The `arrays` format, and the behaviour that all corpora of stored arrays share."""

import io
import os
import pickle
import shutil
import zipfile

import numpy as np
import pytest
import soundfile

from feeder._core.errors import DataError, SettingsError
from feeder._core.settings import parse_settings
from feeder._corpus import file_watcher
from feeder._corpus.formats import arrays as arrays_format
from feeder._corpus.index import cache as index_cache
from feeder._corpus.index.cache import open_snapshot
from feeder._corpus.settings import CorpusSettings

HOP, RATE = 4, 8000


@pytest.fixture
def settled(monkeypatch):
    """Makes new files count as old enough for their times to be trusted."""
    monkeypatch.setattr(file_watcher, "TICK_NS", -(10**9))


def clip(frames, seed=0):
    rng = np.random.default_rng([frames, seed])
    return {
        "audio": rng.uniform(-1, 1, frames * HOP).astype(np.float32),
        "mel": rng.normal(size=(frames, 3)).astype(np.float32),
        "pitch": rng.normal(size=frames).astype(np.float16),
        "embedding": rng.normal(size=50),
        "sample_rate": RATE,
        "hop_length": HOP,
    }


def write(folder, **clips):
    for name, members in clips.items():
        np.savez(folder / name, **members)
    return folder


def without(members, *names):
    return {name: value for name, value in members.items() if name not in names}


def causes(index):
    return {os.path.basename(each.file): each.cause for each in index.skipped}  # noqa: PTH119


def test_a_folder_of_mels(tmp_path, index_of):
    (tmp_path / "deep").mkdir()
    mels = [clip(frames)["mel"] for frames in (20, 30)]
    np.save(tmp_path / "a.1.npy", mels[0])
    with (tmp_path / "deep" / "b.NPY").open("wb") as file:
        np.save(file, mels[1].astype(np.float16))
    index = index_of(tmp_path)
    mel = index.arrays["mel"]
    assert (index.format, list(index.ids), index.has_audio) == ("arrays", ["a.1", "deep/b"], False)
    assert (mel.dtype, mel.inner_shape, mel.lengths.tolist()) == (np.float32, (3,), [20, 30])
    assert (mel.sample_rate, mel.hop_length, index.seconds.tolist()) == (None, None, [0.2, 0.3])
    np.testing.assert_array_equal(mel.read(0), mels[0].T)
    np.testing.assert_array_equal(mel.read(1, 5, 9), mels[1].astype(np.float16)[5:9].T)
    with pytest.raises(DataError, match=r"holds no audio.*mel"):
        index.read(0)
    with pytest.raises(IndexError):
        mel.read(0, 0, 21)


def test_members_become_audio_arrays_and_columns(tmp_path, index_of):
    first = clip(20) | {"text": " Grüß\ndich ", "speaker": 7, "language": b"de", "weight": 0.5}
    write(tmp_path, a=first, b=without(clip(30), "pitch") | {"text": "Go."})
    index = index_of(tmp_path)
    assert (index.has_audio, index.frames.tolist()) == (True, [80, 120])
    assert index.sample_rates.tolist() == [RATE, RATE]
    assert (index.texts[0], index.speakers.name_of(0)) == ("Grüß dich", "7")
    assert (index.languages.name_of(0), list(index.extras["weight"])) == ("de", ["0.5", ""])
    timing = {name: (each.sample_rate, each.hop_length) for name, each in index.arrays.items()}
    framed = dict.fromkeys(("mel", "pitch"), (RATE, HOP))
    assert timing == framed | {"audio": (RATE, 1), "embedding": (None, None)}
    assert index.arrays["mel"].made_with == {"sample_rate": RATE, "hop_length": HOP}
    np.testing.assert_array_equal(index.read(0, 3, 50), first["audio"][3:50])
    assert index.arrays["pitch"].lengths.tolist() == [20, -1]
    with pytest.raises(DataError, match="no array `pitch`"):
        index.arrays["pitch"].read(1)


def test_timed_arrays_give_the_duration(tmp_path, index_of):
    index = index_of(write(tmp_path, a=without(clip(20), "audio")))
    assert (index.has_audio, index.frames[0], index.sample_rates[0]) == (False, 20 * HOP, RATE)


def test_samples_at_an_unknown_rate_are_only_an_array(tmp_path, index_of):
    index = index_of(write(tmp_path, a=without(clip(20), "sample_rate")))
    audio = index.arrays["audio"]
    assert (index.has_audio, audio.sample_rate, audio.hop_length) == (False, None, 1)


def test_a_folder_with_audio_files_stays_one_of_audio(tmp_path, index_of):
    write(tmp_path, a=clip(20))
    (tmp_path / "wavs").mkdir()

    soundfile.write(tmp_path / "wavs" / "a.wav", clip(20)["audio"], RATE)
    assert index_of(tmp_path).format == "folder"


def test_any_part_of_any_array_is_what_numpy_saved(tmp_path, index_of):
    rng = np.random.default_rng(1)
    saved = []
    for number in range(60):
        dtype = rng.choice(["<f2", ">f4", "<f8", "|u1", ">i2", "<i8", "|b1"])
        values = rng.integers(0, 100, (rng.integers(1, 40), 5)).astype(dtype)
        saved.append(np.asarray(values, order=rng.choice(["C", "F"])))
        if number % 3:
            save = np.savez if number % 3 == 1 else np.savez_compressed
            save(tmp_path / f"{number:02}", first=np.arange(number), mel=saved[-1])
        else:
            with (tmp_path / f"{number:02}.npy").open("wb") as file:
                np.lib.format.write_array(file, saved[-1], (int(rng.integers(1, 4)), 0))
    mel = index_of(tmp_path).arrays["mel"]
    for row, values in enumerate(saved):
        start, stop = sorted(rng.integers(0, len(values) + 1, 2))
        assert mel.read(row).dtype == values.dtype.newbyteorder("=")
        np.testing.assert_array_equal(mel.read(row), values.T)
        np.testing.assert_array_equal(mel.read(row, start, stop), values[start:stop].T)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_damage_is_reported_or_harmless(tmp_path, index_of, save):
    rng = np.random.default_rng(2)
    mel, buffer = clip(10)["mel"], io.BytesIO()
    save(buffer, mel) if save is np.save else save(buffer, mel=mel, text="Go on.")
    whole = buffer.getvalue()
    for number in range(150):
        (tmp_path / f"cut{number}.npz").write_bytes(whole[: rng.integers(1, len(whole))])
        data = bytearray(whole)
        for at in rng.integers(0, len(data), rng.integers(1, 4)):
            data[at] = rng.choice([0, 255, ord("9"), rng.integers(256)])
        (tmp_path / f"hit{number}.npz").write_bytes(data)
    index = index_of(tmp_path)
    assert len(index) + len(index.skipped) == 300
    assert sum(name[:3] == "cut" and "offset" in why for name, why in causes(index).items()) == 150
    for row in range(len(index)):
        for array in index.arrays.values():
            if array.lengths[row] >= 0:
                values = array.read(row)
                if save is not np.save:  # only archives have checksums
                    np.testing.assert_array_equal(values, mel.T)


def test_what_cannot_be_served_is_left_out(tmp_path, index_of):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    write(
        tmp_path,
        **{f"good{frames}": clip(frames) for frames in range(10, 20)},
        pickled=clip(10) | {"meta": np.array(Trap(), object)},
        wide=clip(10) | {"mel": np.zeros((10, 4))},
        cube=clip(10) | {"mel": np.zeros((1, 10, 3))},
        words=clip(10) | {"phones": np.array(["a", "b"])},
        stereo=clip(10) | {"audio": np.zeros((40, 2))},
        mute=without(clip(10), "audio"),
        hollow=clip(0),
        fast=clip(10) | {"hop_length": 2},
        rateless=clip(10) | {"sample_rate": "high"},
        bare={"text": "Go."},
    )
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(Trap()))
    (tmp_path / "empty.npy").touch()
    with zipfile.ZipFile(tmp_path / "other.npz", "w") as archive:
        archive.writestr("notes.txt", "hello")
    expected = {
        "pickled.npz": "pickled objects, which are never loaded",
        "wide.npz": "`mel` is [4, T], but most are [3, T]",
        "cube.npz": "more than two axes: [1, 10, 3]",
        "words.npz": "not plain numbers",
        "stereo.npz": "`audio` is [2, T], but most are [T]",
        "mute.npz": "no array `audio`",
        "hollow.npz": "no samples or frames",
        "fast.npz": "a hop of 2 at 8,000 Hz, not 4",
        "rateless.npz": "`sample_rate` is not a whole number",
        "bare.npz": "no array",
        "pickle.npy": "not a NumPy file",
        "empty.npy": "empty file",
        "other.npz": "`notes.txt`, the member at offset 0",
    }
    found = causes(index_of(tmp_path))
    assert found.keys() == expected.keys()
    assert {name: why for name, why in found.items() if expected[name] not in why} == {}
    assert not (tmp_path / "sprung").exists()


def test_mels_with_time_last_are_refused(tmp_path, index_of):
    for frames in (10, 11, 12):
        np.save(tmp_path / str(frames), clip(frames)["mel"].T)
    with pytest.raises(DataError, match=r"Save them as \[frames, 3\]"):
        index_of(tmp_path)


def test_only_changed_files_are_scanned_again(tmp_path, index_of, monkeypatch, settled):
    looked, look, progress = [], arrays_format.scan_numpy_file, []
    monkeypatch.setattr(
        arrays_format, "scan_numpy_file", lambda path: looked.append(path) or look(path)
    )
    write(tmp_path, a=clip(10), b=clip(11), c=clip(12))
    before = index_of(tmp_path, progress=lambda *counts: progress.append(counts))
    assert (len(looked), progress[-1]) == (3, (3, 3))
    assert index_of(tmp_path, verify=True).digest == before.digest
    write(tmp_path, b=clip(11, seed=1))
    os.utime(tmp_path / "b.npz", (1, 1))
    after = index_of(tmp_path, verify=True)
    assert looked[3:] == [str(tmp_path / "b.npz")]
    assert after.digest != before.digest
    assert (after.source_hashes == before.source_hashes).tolist() == [[1, 1], [0, 0], [1, 1]]
    np.testing.assert_array_equal(after.arrays["mel"].read(1), clip(11, seed=1)["mel"].T)


@pytest.mark.parametrize("frames", [None, 2, 10, 30])
def test_a_file_that_changed_since_is_an_error(tmp_path, index_of, frames):
    os.utime(write(tmp_path, a=clip(10)) / "a.npz", (1, 1))
    index = index_of(tmp_path)
    write(tmp_path, a=clip(frames, seed=1)) if frames else (tmp_path / "a.npz").unlink()
    for read in (index.read, index.arrays["embedding"].read):
        with pytest.raises(DataError, match=r"a\.npz, at offset \d.*(changed since|No such file)"):
            read(0)


def test_a_half_written_file_joins_once_it_is_whole(tmp_path, index_of):
    whole = (write(tmp_path, a=clip(10), b=clip(11)) / "b.npz").read_bytes()
    (tmp_path / "b.npz").write_bytes(whole[:500])
    assert "half written" in causes(index_of(tmp_path))["b.npz"]
    (tmp_path / "b.npz").write_bytes(whole)
    assert list(index_of(tmp_path).ids) == ["a", "b"]


def test_a_moved_corpus_keeps_its_digest_and_hashes(tmp_path, index_of):
    (old := tmp_path / "old").mkdir()
    before = index_of(write(old, b=clip(10), c=clip(11)))
    new = shutil.copytree(old, tmp_path / "new")
    assert index_of(new).digest == before.digest
    grown = index_of(write(new, a=clip(12) | {"more": np.arange(3)}))
    np.testing.assert_array_equal(grown.source_hashes[1:], before.source_hashes)


def test_an_optional_corpus_may_be_empty(tmp_path, index_of):
    with pytest.raises(DataError, match="holds no clips"):
        index_of(tmp_path)
    empty = index_of(tmp_path, optional=True)
    assert (len(empty), empty.arrays, empty.extras, empty.source_hashes.shape) == (
        0,
        {},
        {},
        (0, 2),
    )
    assert len(index_of(write(tmp_path, a=clip(10)), optional=True)) == 1
    (tmp_path / "a.npz").write_bytes(b"PK")
    again = index_of(tmp_path, optional=True, verify=True)
    assert (again.digest, len(again.skipped)) == (empty.digest, 1)
    (tmp_path / "a.npz").unlink()
    assert len(index_of(tmp_path, optional=True, format="arrays", start_sample=4)) == 0


@pytest.mark.parametrize(("optional", "replaces"), [(True, True), (True, False), (False, True)])
def test_only_outdated_snapshots_of_an_optional_corpus_are_removed(
    tmp_path, cache, index_of, monkeypatch, optional, replaces
):
    monkeypatch.setattr(index_cache, "MIN_SNAPSHOTS", 2)
    digests = []
    for epoch in range(6):
        write(tmp_path, **{"a" if replaces else f"a{epoch}": clip(10 + epoch)})
        index = index_of(tmp_path, optional=optional, verify=True)
        for file in index.folder.iterdir():  # file times may be coarse
            os.utime(file, (epoch, epoch))
        digests.append(index.digest)
    settings = CorpusSettings(path=str(tmp_path), optional=optional)
    remaining = [digest for digest in digests if open_snapshot(settings, cache, digest)]
    assert remaining == (digests[-2:] if optional and replaces else digests)


def test_a_mel_that_is_out_of_step_with_its_audio_is_left_out(tmp_path, index_of):
    write(tmp_path, a=clip(40), b=clip(41), c=clip(42) | {"audio": clip(9)["audio"]})
    assert "42 frames, not about 9" in causes(index_of(tmp_path))["c.npz"]
    write(tmp_path, b=clip(41) | {"audio": clip(9)["audio"]})
    assert len(index_of(tmp_path, verify=True)) == 3


@pytest.mark.parametrize("dtype", [np.int64, np.uint16])
def test_audio_of_unknown_full_scale_is_left_out(tmp_path, index_of, dtype):
    write(tmp_path, a=clip(10), b=clip(10) | {"audio": np.full(10 * HOP, 9000, dtype)})
    assert "amplitude range is unknown" in causes(index_of(tmp_path))["b.npz"]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_two_corpora_split_each_recording(tmp_path, index_of, save):
    save(tmp_path / "long", **clip(20))
    save(tmp_path / "short", **clip(5))
    head, tail = index_of(tmp_path, stop_sample=8 * HOP), index_of(tmp_path, start_sample=8 * HOP)
    assert (head.frames.tolist(), tail.frames.tolist()) == ([32, 20], [48])
    assert causes(tail) == {"short.npz": "nothing is left after `start_sample`: it has 20 samples"}
    np.testing.assert_array_equal(np.hstack([head.read(0), tail.read(0)]), clip(20)["audio"])
    for name in ("mel", "pitch"):
        np.testing.assert_array_equal(head.arrays[name].read(0), clip(20)[name][:8].T)
        np.testing.assert_array_equal(tail.arrays[name].read(0), clip(20)[name][8:].T)
    np.testing.assert_array_equal(tail.arrays["embedding"].read(0), clip(20)["embedding"])


def test_a_cut_must_keep_arrays_in_step(tmp_path, index_of):
    write(tmp_path, a=clip(20))
    with pytest.raises(SettingsError, match=r"`stop_sample = 10` .* `mel` .* multiple of 4"):
        index_of(tmp_path, stop_sample=10)
    write(tmp_path, a=without(clip(20), "hop_length"))
    with pytest.raises(SettingsError, match="array `mel` align with the audio"):
        index_of(tmp_path, stop_sample=8)
    with pytest.raises(SettingsError, match="`stop_sample` must be greater"):
        parse_settings({"path": ".", "start_sample": 8, "stop_sample": 8}, "here", CorpusSettings)
