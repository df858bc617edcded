"""Crops across rates and hops, and windows."""

import numpy as np
import pytest

from feeder import SettingsError
from feeder._client.arguments import encode_infer_items
from feeder._core.stopwatch import Stopwatch
from tests.support.arrays import HOP, RATE, stored_mel
from tests.support.streams import epoch, fetch, ids

ARRAY = {"kind": "array"}
WAV = {"kind": "waveform", "sample_rate": RATE}
ALIGNED = {"wav": WAV, "mel": ARRAY | {"context": 2, "pad_value": -4}, "pitch": ARRAY}


def rows(stream, epochs):
    for number in range(epochs):
        for batch in epoch(stream, number):
            for row, id in enumerate(batch.ids):
                yield id, {name: values[row] for name, values in batch.values.items()}


def test_fields_get_one_stretch_and_every_start_with_room_for_context_occurs(make, arrays):
    stream = make(arrays, ALIGNED, crop_frames=20, short_clips="skip")
    assert ids(stream) == ["c0", "c1", "c2"]
    starts = set()
    for id, row in rows(stream, 60):
        first = row["pitch"][0]
        assert row["pitch"].tolist() == (first + np.arange(20)).tolist()
        assert row["mel"][0].tolist() == (first + np.arange(-2, 22)).tolist()
        np.testing.assert_array_equal(row["wav"] * 2**16, np.repeat(row["pitch"], HOP))
        starts |= {first} if id == "c0" else set()
    assert starts == set(range(2, 30 - 20 - 2 + 1))


@pytest.mark.parametrize(
    ("mode", "frames", "length"),
    [
        ("keep", [-4, -4, *range(3000, 3009), -4, -4], 9),
        ("pad", [-4, -4, *range(3000, 3009), *[-4] * 7], 14),
        ("reflect", np.pad(np.arange(3000, 3009), (4, 5), "reflect").tolist(), 14),
    ],
)
def test_a_short_clip(make, arrays, mode, frames, length):
    batch = fetch(make(arrays, ALIGNED, crop_frames=14, short_clips=mode), "c3")
    assert batch["mel"][0, 0].tolist() == frames
    assert (batch["mel_lengths"].item(), batch["wav_lengths"].item()) == (length, length * HOP)
    audio, extra = np.load(arrays / "c3.npz")["audio"], (length - 9) * HOP
    sides = (2 * HOP, 3 * HOP) if mode == "reflect" else (0, extra)
    expected = np.pad(audio, sides, "reflect" if mode == "reflect" else "constant")
    np.testing.assert_array_equal(batch["wav"][0], expected)


def test_rates_that_differ_are_cut_at_the_same_time(make, corpus):
    fields = {
        "low": {"kind": "waveform", "sample_rate": 16_000},
        "high": {"kind": "waveform", "sample_rate": 24_000},
        "mel": {"kind": "mel", "preset": "vocos", "crop": "frames"},
    }
    whole, cropped = make(corpus, fields), make(corpus, fields, crop_samples=2048)
    starts = set()
    for id, row in rows(cropped, 1):
        full = {name: values[0] for name, values in fetch(whole, id).items()}
        # 256 samples at 24 kHz are 170 2/3 at 16 kHz, so crops start on every third frame.
        (step,) = [
            step
            for step in range(len(full["low"]) // 512)
            if np.array_equal(full["low"][512 * step :][:2048], row["low"])
        ]
        np.testing.assert_array_equal(row["high"], full["high"][768 * step :][:3072])
        np.testing.assert_array_equal(row["mel"], full["mel"][:, 3 * step :][:, :12])
        starts.add(step)
    assert len(starts) > 3


def test_a_range_gives_each_step_one_length_on_all_ranks(make, arrays):
    stream = make(arrays, {"mel": ARRAY}, crop_frames=[5, 8], batch_size=1, repeat=20)
    address = stream.epoch(0, world_size=2)
    plan = stream.plan(address)
    widths = [
        {
            stream.job(address, plan, step, rank).build(Stopwatch()).values["mel"].shape[-1]
            for rank in range(2)
        }
        for step in range(plan.steps)
    ]
    assert all(len(each) == 1 for each in widths)
    assert set.union(*widths) == {5, 6, 7, 8}


def test_a_crop_of_a_long_array_that_lies_band_after_band(make, tmp_path):
    mel = np.asfortranarray(np.arange(3 * 9000, dtype=np.float32).reshape(9000, 3))
    np.savez(tmp_path / "long.npz", mel=mel, sample_rate=RATE, hop_length=HOP)
    for _, row in rows(make(tmp_path, {"mel": ARRAY}, crop_frames=7), 3):
        np.testing.assert_array_equal(row["mel"].T, mel[int(row["mel"][0, 0]) // 3 :][:7])


def test_infer_lengthens_clips_that_are_padded_and_cuts_none(make, corpus):
    stream = make(corpus, {"wav": WAV}, crop_samples=4000, short_clips="pad")
    items, files = encode_infer_items({"audio": (np.ones(n), RATE)} for n in (3000, 5000))
    values = stream.infer(items, files).build(Stopwatch()).values
    assert values["wav_lengths"].tolist() == [4000, 5000]
    assert values["wav"].sum(axis=1).tolist() == [3000, 5000]


def test_a_field_can_stay_whole(make, arrays):
    batch = fetch(
        make(arrays, {"mel": ARRAY, "pitch": ARRAY | {"crop": "none"}}, crop_frames=4), "c1"
    )
    assert (batch["mel_lengths"].item(), batch["pitch_lengths"].item()) == (4, 41)


def test_a_crop_follows_a_trim(make, tmp_path):
    audio = np.zeros(RATE, np.float32)
    audio[6000:10_000] = 0.5
    np.savez(tmp_path / "a.npz", audio=audio, sample_rate=RATE)
    trim = {"kind": "trim", "frame_length": 2, "hop_length": 1}
    stream = make(tmp_path, {"wav": WAV}, crop_samples=3000, transforms=[trim])
    for _, row in rows(stream, 8):
        assert row["wav"].shape == (3000,)
        assert (row["wav"][1:-1] == 0.5).all()


@pytest.mark.parametrize(
    ("settings", "c2", "c3"),
    [
        ({}, [16, 22, 28], np.pad(np.arange(9), (5, 6), "reflect")[[0, 6, 12]]),
        ({"short_clips": "repeat"}, [16, 22, 28], [0, 0, 0]),
    ],
)
def test_windows_are_centred_and_stacked_as_rows(make, arrays, settings, c2, c3):
    windows = {"kind": "windows", "count": 3, "frames": 8, "overlap": 2} | settings
    batch = fetch(make(arrays, {"mel": ARRAY, "windows": windows}, crop_frames=4), "c2", "c3")
    assert batch["windows"].shape == (6, 3, 8)
    assert (batch["windows"][:, 0, 0] % 1000).tolist() == [*c2, *c3]
    np.testing.assert_array_equal(batch["windows"][1], stored_mel(arrays, "c2")[:, 22:30])


def test_random_windows_reach_both_ends(make, arrays):
    windows = {"kind": "windows", "count": 2, "frames": 14, "overlap": 1, "position": "random"}
    stream = make(arrays, {"mel": ARRAY, "windows": windows}, batch_size=1, repeat=40)
    firsts = {b.values["windows"][0, 0, 0] for b in epoch(stream) if b.ids == ["c0"]}
    assert firsts == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("fields", "settings", "message"),
    [
        ({"embedding": ARRAY}, {"crop_frames": 1}, "needs a field whose time axis follows"),
        ({"mel": ARRAY}, {"crop_samples": 300}, "multiple of the hop length, 200"),
        ({"mel": ARRAY}, {"crop_samples": 200, "crop_frames": 1}, "both set"),
        ({"mel": {"kind": "mel", "store": True}}, {"crop_frames": 8}, 'crop = "frames"'),
    ],
)
def test_what_cannot_be_cropped_is_refused(make, arrays, fields, settings, message):
    with pytest.raises(SettingsError, match=message):
        make(arrays, fields, **settings)
