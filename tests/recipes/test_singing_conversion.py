from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch

import feeder
from feeder._dsp.spectrogram import Spectrogram
from feeder._dsp.spectrogram.settings import PRESETS, MelSettings
from tests.support.prepared import make_patterns
from tests.support.streams import epoch, fetch
from tests.support.vocoders import (
    HOP,
    as_tuple,
    bytes_read,
    centred,
    open_stream,
    rows,
    start_frame,
)

SPLIT = 500  # frames


@pytest.fixture(scope="module")
def songs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("songs")
    return folder, make_patterns(folder, "conversion", 4, frames=(SPLIT + 210, SPLIT + 260))


def mixup(**arguments):
    return {"mixup": {"arguments": arguments}}


def stored_start(song, wav, mel, pitch):
    """The frame of the song at which all three crops start."""
    start, frames = start_frame(wav, song["Signal"]), len(pitch)
    np.testing.assert_array_equal(mel, song["Mel"][start - 2 : start + frames + 2].T, strict=True)
    np.testing.assert_array_equal(pitch, song["Pitch"][start : start + frames], strict=True)
    return start


@pytest.mark.parametrize(
    ("recipe", "settings", "part", "frames"),
    [
        ("singing-conversion-dev", {}, "stop_sample", range(SPLIT)),
        ("singing-conversion", {"fields": mixup(share=0)}, "start_sample", range(SPLIT, 9999)),
    ],
)
def test_crops_keep_to_their_side_of_each_recording(songs, recipe, settings, part, frames):
    folder, stored = songs
    batches = epoch(open_stream({"path": folder, part: SPLIT * HOP}, recipe, repeat=4, **settings))
    assert [(each.shape, each.dtype.name) for each in as_tuple(batches[0])] == [
        *(((8, 25600), "float32"), ((8, 80, 104), "float32"), ((8, 100), "float32")),
        *(((8,), "int64"), ((8,), "int64"), ((8, 25600), "float32")),
    ]
    for id, wav, mel, pitch, singer, mel_singer, _ in rows(*batches):
        start = stored_start(stored[id], wav, mel, pitch)
        assert start - 2 in frames
        assert start + 101 in frames
        assert singer == mel_singer == stored[id]["Singer_ID"]


def test_mixup_blends_two_stretches_and_makes_their_mel(tmp_path):
    (song,) = make_patterns(tmp_path, "conversion", 1, frames=(30, 31)).values()
    stream = open_stream(tmp_path, "singing-conversion", crop_frames=10, fields=mixup(frames=20))
    transform = Spectrogram(MelSettings(**PRESETS["pvcgan"]))
    audio, whole_mel, weights = song["Signal"], np.empty((80, 21), np.float32), []
    drawn = rows(*epoch(stream))
    for _, wav, mel, pitch, *_ in drawn:
        if np.isin(mel[0], song["Mel"]).all():
            stored_start(song, wav, mel, pitch)
            continue
        # The pitch gives away the two places and the weight; the mel, where the crop was cut.
        fits = []
        for first, second in product(range(2, 19), repeat=2):
            one, other = song["Pitch"][first:][:10], song["Pitch"][second:][:10]
            weight = (pitch - other) @ (one - other) / (np.square(one - other).sum() or 1)
            if first <= second and np.allclose(weight * one + (1 - weight) * other, pitch):
                fits.append((first, second, weight))
        first, second, weight = min(fits, key=lambda fit: fit[1] - fit[0])
        weights += [weight] if first != second else []
        errors = []
        for lead in range(2, min(first, 9) + 1):
            one, other = (audio[(at - lead) * HOP :][: 20 * HOP] for at in (first, second))
            if len(other) == 20 * HOP:
                mixed = (weight * one + (1 - weight) * other).astype(np.float32)
                np.testing.assert_allclose(wav, mixed[lead * HOP :][: 10 * HOP], atol=1e-5)
                transform.write(mixed, whole_mel)
                errors.append(np.abs(whole_mel[:, lead - 2 : lead + 12] - mel).max())
        assert min(errors) < 1e-3
    assert len(drawn) == 50
    assert 15 <= len(weights) <= 35
    assert 0.3 <= min(weights) < 0.4 < 0.6 < max(weights) <= 0.7


def test_short_songs_and_fetched_ones_are_not_mixed(tmp_path, songs):
    (song,) = make_patterns(tmp_path, "conversion", 1, frames=(61, 62)).values()
    stream = open_stream(tmp_path, "singing-conversion", fields=mixup(share=1), repeat=1)
    ((_, wav, mel, pitch, *_),) = rows(*epoch(stream))
    np.testing.assert_array_equal(mel, centred(song["Mel"].T, 100, 2))
    np.testing.assert_array_equal(pitch, centred(song["Pitch"], 100, 2)[2:-2])
    np.testing.assert_array_equal(wav, centred(song["Signal"], 100, 2, HOP, 61)[2 * HOP : -2 * HOP])

    id, song = next(iter(songs[1].items()))
    batch = fetch(open_stream(songs[0], "singing-conversion", fields=mixup(share=1)), id)
    stored_start(song, batch["wav"][0], batch["mel"][0], batch["pitch"][0])


def test_mixup_reads_only_its_stretches(songs, monkeypatch):
    monkeypatch.setattr("feeder._collate.read_ahead._SLOW", np.inf)
    stream = open_stream(songs[0], "singing-conversion", fields=mixup(share=1), repeat=1)
    assert bytes_read(lambda: epoch(stream)) / 4 == pytest.approx(2 * 200 * 4 * (HOP + 1), rel=0.01)


def test_a_share_above_one_is_refused(songs):
    with pytest.raises(feeder.SettingsError, match="`share` from 0 to 1"):
        epoch(open_stream(songs[0], "singing-conversion", fields=mixup(share=50)))


def test_inference_centres_each_part_in_its_mirror_image(songs, tmp_path):
    folder, stored = songs
    (id, song), parts = next(iter(stored.items())), [(5, 45), (100, 113), (7, 9), (50, 88)]
    lines = [f"from {n}\t{folder / id}\tto {n}\t{n}\t{a}\t{b}\n" for n, (a, b) in enumerate(parts)]
    (tmp_path / "list.txt").write_text("Source\tPath\tTarget\tId\tStart\tEnd\n" + "".join(lines))
    (batch,) = epoch(open_stream(tmp_path / "list.txt", "singing-conversion-inference"))
    for number, (_, wav, mel, pitch, singer, noise, *labels) in enumerate(rows(batch)):
        start, end = parts[number]
        audio = centred(song["Signal"][start * HOP : end * HOP], 40, 2, HOP, end - start)
        np.testing.assert_array_equal(wav, audio[2 * HOP : -2 * HOP])
        np.testing.assert_array_equal(mel, centred(song["Mel"][start:end].T, 40, 2))
        np.testing.assert_array_equal(pitch, centred(song["Pitch"][start:end], 40, 2)[2:-2])
        assert (singer, noise.shape) == (number, wav.shape)
        assert labels == [f"from {number}", f"to {number}"]
    assert len(batch.ids) == 4


def test_back_translated_items_are_replaced_each_epoch(songs, tmp_path, start):
    folder, stored = songs
    (made := tmp_path / "made").mkdir()
    (tmp_path / "config.toml").write_text(f"""
        [corpora]
        songs = {{ path = "{folder.as_posix()}", start_sample = {SPLIT * HOP} }}
        made = {{ path = "made", format = "arrays", optional = true }}
        [streams]
        train = {{ recipe = "singing-conversion", repeat = 3, unreadable = "raise" }}
        accumulation = {{ recipe = "singing-conversion-accumulation", corpora = ["songs"] }}
    """)
    address = start(tmp_path / "config.toml").address
    with feeder.Loader(address) as train, feeder.Loader(address, "accumulation") as accumulation:
        assert Counter(id for batch in train for id in batch.ids) == dict.fromkeys(stored, 3)
        starts = set()
        for number in (1, 2):
            items = {}
            (batch,) = accumulation
            for id, whole_wav, whole_pitch, wav, mel, pitch, singer, noise in zip(
                batch.ids, *batch.as_tuple(), strict=True
            ):
                song = stored[id]
                np.testing.assert_array_equal(whole_wav, song["Signal"][SPLIT * HOP :])
                np.testing.assert_array_equal(whole_pitch, song["Pitch"][SPLIT:])
                assert wav.shape == noise.shape == (51200,)
                starts.add((id, stored_start(song, wav.numpy(), mel.numpy(), pitch.numpy())))
                item = items[f"made {id}"] = {
                    "Signal": wav.numpy().copy(),
                    "Mel": mel[:, 2:-1].T.numpy() + 10 * number,  # in place of a model's
                    "Pitch": pitch.numpy().copy(),
                    "singers": (int(singer), int(singer) + number),
                }
                np.savez(
                    made / f"made {id}.npz",
                    audio=item["Signal"],
                    mel=item["Mel"],
                    pitch=item["Pitch"],
                    **dict(zip(("speaker_id", "mel_speaker_id"), item["singers"], strict=True)),
                    sample_rate=24000,
                    hop_length=HOP,
                )
            train.refresh()

            seen = Counter()
            for batch in train:
                values = batch.as_tuple()
                assert all(isinstance(value, torch.Tensor) for value in values)
                assert not batch.repeated.any()
                seen.update(batch.ids)
                for id, *row in zip(batch.ids, *(value.numpy() for value in values), strict=True):
                    if id in items:
                        stored_start(items[id], *row[:3])
                        assert tuple(row[3:5]) == items[id]["singers"]
            assert seen == dict.fromkeys([*stored, *items], 3)
        assert len(starts) > len(stored)
