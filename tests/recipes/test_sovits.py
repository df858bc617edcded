"""The GPT-SoVITS recipes on a generated experiment folder."""

import json
from collections import Counter

import numpy as np
import pytest
import soundfile
import torch

from feeder import FeederError, Loader
from feeder._core.stopwatch import Stopwatch
from tests.support import streams
from tests.support.corpora import write_config
from tests.support.prepared import SOVITS_SYMBOLS, make_sovits
from tests.support.spectra import bank, collate, power

V2 = "ssl ssl_lengths spec spec_lengths wav wav_lengths text text_lengths"
V3 = "ssl spec mel ssl_lengths spec_lengths text text_lengths"
ORDERS = {
    "v1": V2,
    "v2": V2,
    "v2pro": f"{V2} sv_emb",
    "v3": f"{V3} mel_lengths",
    "v3b": f"{V3} wav wav_lengths mel_lengths",
    "v4": f"{V3} mel_lengths",
}
TOLERANCES = {"spec": (1e-4, 5e-5), "mel": (0, 5e-3)}


def experiment(folder, clips, **options):
    stored = make_sovits(folder, clips, **options)
    (folder / "symbols.json").write_text(json.dumps(SOVITS_SYMBOLS))
    return folder, stored


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return experiment(tmp_path_factory.mktemp("sovits"), 6)


def stream(folder, variant, **settings):
    symbols = str(folder / "symbols.json")
    return streams.stream(folder, recipe=f"sovits-{variant}", symbols=symbols, **settings)


def planned(served, number=0, world_size=1, rank=0):
    plan = served.plan(served.epoch(number, world_size))
    return [plan.rows(step, rank).clips.tolist() for step in range(plan.steps)]


def magnitude(audio, n_fft, hop):
    return np.sqrt(power(audio, n_fft, hop, (n_fft - hop) // 2) + 1e-8)


def to_24k(audio):
    """What ffmpeg's default resampler does to 32 kHz."""
    offsets = np.arange(44) - 21 - np.arange(3)[:, None] / 3
    taps = np.sinc(0.7275 * offsets) * np.i0(9 * np.sqrt(np.maximum(0, 1 - (offsets / 22) ** 2)))
    padded = np.concatenate([audio[21:0:-1], audio, audio[:-44:-1]])
    places = 4 * np.arange(-(-3 * len(audio) // 4) - (len(audio) % 4 == 1))
    windows = np.lib.stride_tricks.sliding_window_view(padded, 44)[places // 3]
    return (windows * taps[places % 3]).sum(axis=1) / taps[0].sum()


def features(clip, variant="v2"):
    wav, ssl = clip["wav"] / 32768, clip["ssl"].astype(np.float64)
    spec = magnitude(wav, 2048, 640)
    if ssl.shape[1] != spec.shape[1]:
        ssl = np.hstack([ssl, ssl[:, -1:]])
    text = np.array([SOVITS_SYMBOLS.index(phone) for phone in clip["phones"].split()])
    found = {"ssl": ssl, "spec": spec, "wav": wav[None], "text": text}
    if "mel" in ORDERS[variant]:
        audio, rate, n_fft = (wav, 32000, 1280) if variant == "v4" else (to_24k(wav), 24000, 1024)
        mel = bank(rate, n_fft, 100) @ magnitude(audio, n_fft, n_fft // 4)
        found["mel"] = (np.log(np.maximum(mel, 1e-5)) + 12) / 7 - 1
    return found


def assert_is_batch_of(values, clips, variant):
    rows = [features(clip, variant) for clip in clips]
    frames = [row["spec"].shape[1] for row in rows]
    assert frames == sorted(frames, reverse=True)
    even = 2 * (frames[0] // 2 + 1)
    mel = 2 * even if variant == "v4" else 15 * (frames[0] // 8 + 1)
    widths = {"ssl": even, "spec": even, "mel": mel}
    expected = {"sv_emb": np.stack([clip["sv_emb"] for clip in clips])}
    for name in rows[0]:
        expected[name] = collate([row[name] for row in rows], widths.get(name))
        expected[f"{name}_lengths"] = np.array([row[name].shape[-1] for row in rows])
    for name, got in zip(ORDERS[variant].split(), values, strict=True):
        dtype = np.float32 if expected[name].dtype.kind == "f" else np.int64
        assert (got.dtype, got.shape) == (dtype, expected[name].shape), name
        np.testing.assert_allclose(got, expected[name], *TOLERANCES.get(name, (0, 0)), err_msg=name)


@pytest.mark.parametrize("variant", ORDERS)
def test_a_batch_is_what_the_obvious_code_gives(small, variant):
    folder, stored = small
    served = stream(folder, variant)
    for names in (list(stored), *([name] for name in stored)):
        batch = served.fetch(names).build(Stopwatch())
        values = [batch.values[name] for name in batch.order]
        assert_is_batch_of(values, [stored[name] for name in batch.ids], variant)


def test_a_trainer_gets_the_tuple(small, tmp_path):
    folder, stored = small
    train = {"recipe": "sovits-v2pro", "symbols": folder / "symbols.json", "batch_size": 8}
    with Loader(write_config(tmp_path, folder, train=train), timeout=60) as loader:
        batch = next(iter(loader))
        values = [tensor.numpy() for tensor in batch.as_tuple()]
        assert_is_batch_of(values, [stored[name] for name in batch.ids], "v2pro")
        assert len(loader) == 6 * (100 // 6) // 8


def test_the_table_must_be_named(small):
    with pytest.raises(FeederError, match="needs `symbols`"):
        streams.stream(small[0], recipe="sovits-v4")


def test_the_duration_limits_are_exact_to_the_sample(tmp_path):
    folder, stored = experiment(tmp_path, 4)
    for name, samples in zip(stored, (19_178, 19_179, 1_727_977, 1_727_978), strict=True):
        soundfile.write(folder / "5-wav32k" / name, np.zeros(samples), 32000, format="WAV")
        ssl = torch.zeros(1, 768, samples // 640, dtype=torch.float16)
        torch.save(ssl, folder / "4-cnhubert" / f"{name}.pt")
    for variant in ("v2", "v3", "slice"):
        assert streams.ids(stream(folder, variant, buckets=[])) == list(stored)[1:3]
    assert streams.ids(stream(folder, "slice-dev")) == list(stored)


def test_what_cannot_be_trained_on_is_left_out_and_reported(tmp_path):
    folder, stored = experiment(tmp_path, 4)
    unknown, doubled, no_embedding, good = stored
    with (folder / "2-name2text.txt").open("a") as text:
        text.write(f"{unknown}\tB ZH\tNone\tx\n{doubled}\tB  K\tNone\tx\n")
    (folder / "7-sv_cn" / f"{no_embedding}.pt").unlink()
    assert streams.ids(stream(folder, "v2")) == [no_embedding, good]
    served = stream(folder, "v2pro")
    assert streams.ids(served) == [good]
    assert served.filter_result.counts(served.table) == {
        "unusable in the corpus": 2,  # the lines that were replaced
        "with symbols that are not in the symbol table": 2,
        "without the array `sv_emb`": 1,
    }
    # Copies are counted from the three clips that have all their files.
    assert np.concatenate(planned(served)).tolist() == [0] * 33


@pytest.mark.parametrize("sampler", ["length", "random", "vits"])
def test_a_tiny_set_is_repeated(small, sampler):
    drawn = Counter(np.concatenate(planned(stream(small[0], "v2", sampler=sampler))).tolist())
    assert drawn == dict.fromkeys(range(6), 16)


def test_the_exact_sampler_draws_as_torch_does(tmp_path):
    folder, stored = experiment(tmp_path, 9, seconds=(5, 7))
    served = stream(folder, "v2", sampler="vits", batch_size=2, repeat_below=0)
    lengths = [(folder / "5-wav32k" / name).stat().st_size // 1280 for name in stored]
    for epoch, rank in ((1, 0), (1, 1), (2, 0)):
        generator, batches = torch.Generator().manual_seed(epoch), []
        for low, high in ((32, 300), (300, 400)):
            bucket = np.array([clip for clip, length in enumerate(lengths) if low < length <= high])
            shuffled = bucket[torch.randperm(len(bucket), generator=generator).numpy()]
            full = np.resize(shuffled, len(bucket) + -len(bucket) % 4)
            batches += full[rank::2].reshape(-1, 2).tolist()
        expected = [batches[step] for step in torch.randperm(len(batches), generator=generator)]
        assert planned(served, epoch, 2, rank) == expected


def test_v3_and_v4_stop_at_20_seconds(tmp_path):
    folder, stored = experiment(tmp_path, 1, seconds=(21, 21))
    assert streams.ids(stream(folder, "v2")) == list(stored)
    for variant in ("v3", "v4"):
        with pytest.raises(FeederError, match=r"outside the buckets.*not 33 to 1,000"):
            stream(folder, variant)


def test_a_slice_splits_in_the_middle_third_and_takes_either_side(tmp_path):
    folder, stored = experiment(tmp_path, 2, seconds=(0.7, 0.7))  # 35 frames; one needs a repair
    whole = {name: features(clip) for name, clip in stored.items()}
    seen = set()
    for batch in streams.epoch(stream(folder, "slice", batch_size=50, repeat=3)):
        values = batch.values
        assert list(batch.order) == [*V2.split(), "reference", "reference_lengths"]
        even = 2 * (values["spec_lengths"][0] // 2 + 1)
        assert values["ssl"].shape[2] == values["spec"].shape[2] == even
        assert (np.diff(values["spec_lengths"]) <= 0).all()
        for row, name in enumerate(batch.ids):
            ssl, spec, wav, reference, text = (
                values[field][row, ..., : values[f"{field}_lengths"][row]]
                for field in ("ssl", "spec", "wav", "reference", "text")
            )
            clip = whole[name]
            leads = np.array_equal(ssl[:, 0], clip["ssl"][:, 0])
            split = (spec if leads else reference).shape[1]
            sides = [spec, reference] if leads else [reference, spec]
            np.testing.assert_allclose(np.hstack(sides), clip["spec"], *TOLERANCES["spec"])
            assert np.array_equal(ssl, np.hsplit(clip["ssl"], [split])[not leads])
            assert np.array_equal(wav, np.hsplit(clip["wav"], [640 * split])[not leads])
            assert np.array_equal(text, clip["text"])
            seen.add((leads, split))
    assert seen == {(leads, split) for leads in (False, True) for split in range(11, 23)}


def test_validation_takes_the_first_third_for_reference(small):
    folder, stored = small
    (batch,) = streams.epoch(stream(folder, "slice-dev", batch_size=8))
    values = batch.values
    assert sorted(batch.ids) == list(stored)
    assert_is_batch_of([values[n] for n in batch.order[:8]], [stored[n] for n in batch.ids], "v2")
    thirds = [s[:, : n // 3] for s, n in zip(values["spec"], values["spec_lengths"], strict=True)]
    np.testing.assert_array_equal(values["reference"], collate(thirds))
