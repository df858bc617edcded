import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

import feeder
from feeder._config.recipes import tomllib
from feeder._dsp.resampling import resample
from tests.support import streams
from tests.support.docs import blocks
from tests.support.spectra import bank, collate, power

VOCAB = [" ", "!", "a", "b", "zhong1", "c"]


def corpus(folder, clips, rate=24000, **settings):
    """`clips` holds the samples and the text of each."""
    lines = ["audio_file|text\n"]
    for number, (audio, text) in enumerate(clips):
        soundfile.write(folder / f"{number}.wav", audio, rate)
        lines.append(f"{folder / f'{number}.wav'}|{text}\n")
    (folder / "metadata.csv").write_text("".join(lines))
    (folder / "vocab.txt").write_text("".join(f"{symbol}\n" for symbol in VOCAB))
    settings |= {"recipe": "f5", "symbols": "vocab.txt"}
    return streams.catalog(folder / "metadata.csv", folder, train=settings).latest["train"]


def names(served):
    return [id.rpartition("/")[2] for id in streams.ids(served)]


def test_a_batch_is_what_the_obvious_code_gives(tmp_path):
    rng = np.random.default_rng(0)
    audio = [rng.integers(-8000, 8000, size, np.int16) for size in (7680, 12_345)]
    served = corpus(tmp_path, zip(audio, ["ab c!", "ca"], strict=True))
    values = streams.fetch(served, *streams.ids(served))
    assert list(values) == ["mel", "mel_lengths", "text", "text_lengths"]
    filters = bank(24000, 1024, 100, htk=True, norm=None)
    mels = [filters @ np.sqrt(power(each / 32768, 1024, 256, 512)) for each in audio]
    expected = collate([np.log(np.maximum(mel, 1e-5)) for mel in mels])
    assert values["mel"].dtype == np.float32
    np.testing.assert_allclose(values["mel"], expected, 0, 1e-3)
    assert values["mel_lengths"].tolist() == [31, 49]
    assert values["text"].tolist() == [[2, 3, 0, 5, 1], [5, 2, -1, -1, -1]]
    assert values["text_lengths"].tolist() == [5, 2]


def test_the_limits_include_both_ends_and_an_unknown_symbol_is_no_space(tmp_path):
    clips = [(np.zeros(size), "a") for size in (7199, 7200, 720_000, 720_001)]
    served = corpus(tmp_path, [*clips, (np.zeros(9000), "a?")])
    assert names(served) == ["1.wav", "2.wav"]
    assert len(list(streams.left_out_clips(served))) == 3


@pytest.mark.parametrize(("seconds", "clips", "most"), [(0.3, 128, 64), (25.7, 30, 15)])
def test_the_budget_is_38400_frames_and_64_clips(tmp_path, seconds, clips, most):
    served = corpus(tmp_path, [(np.zeros(round(seconds * 24000), np.int16), "a")] * clips)
    plan = served.plan(served.epoch())
    assert [len(plan.rows(step, 0).clips) for step in range(plan.steps)] == [most, most]


def test_without_padding_the_budget_is_a_sum(tmp_path):
    clips = [(np.zeros(seconds * 2400, np.int16), "a") for seconds in (9, 6, 5)]
    padded, summed = (
        corpus(tmp_path, clips, batch_seconds=2, count_padding=counts) for counts in (True, False)
    )
    assert sorted(len(batch.ids) for batch in streams.epoch(padded)) == [1, 2]
    assert [len(batch.ids) for batch in streams.epoch(summed)] == [3]


@pytest.mark.parametrize("rate", [22050, 44101])
@pytest.mark.parametrize("transforms", [[], [{"kind": "gain", "db": 0}]], ids=["bulk", "rows"])
def test_a_stream_resamples_as_torchaudio_does(tmp_path, rate, transforms):
    """From 22,050 Hz, torchaudio gives the longer clip a sample less than soxr does."""
    rng = np.random.default_rng(0)
    audio = [rng.integers(-8000, 8000, size, np.int16) for size in (441_034, 15_000)]
    mel = {"resampler": "torchaudio"}
    fields = {"mel": mel, "wav": {"kind": "waveform", "sample_rate": 24000, **mel}}
    clips = [(each, "a") for each in audio]
    served = corpus(tmp_path, clips, rate, fields=fields, transforms=transforms, shuffle=False)
    (batch,) = streams.epoch(served)

    resampled = [resample(each, rate, 24000, "torchaudio") for each in audio]
    assert batch.values["wav_lengths"].tolist() == list(map(len, resampled))
    np.testing.assert_array_equal(batch.values["wav"], collate(resampled))
    filters = bank(24000, 1024, 100, htk=True, norm=None)
    mels = [np.log(filters @ np.sqrt(power(each, 1024, 256, 512))) for each in resampled]
    np.testing.assert_allclose(batch.values["mel"], collate(mels), 0, 1e-3)


def test_the_documented_steps_pass_the_budget_on_and_resume_on_fewer_ranks(tmp_path, monkeypatch):
    """`make trainers` runs these steps in F5's own code. Here a namespace takes its place."""
    monkeypatch.chdir(tmp_path)
    corpus(tmp_path, [(np.zeros(10_000 + size, np.int16), "ab") for size in range(24)])
    (config,) = blocks("trainers/f5-tts.md", "toml")
    config = config.replace("data/my-voice_pinyin/", "").replace("text_function", "#")
    (tmp_path / "config.toml").write_text(config)
    _, make, total, _, position, symbols, save, load = blocks("trainers/f5-tts.md", "python")

    def start(ranks, checkpoint, batch_size_type="frame", size=120):
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        monkeypatch.setenv("RANK", "0")
        trainer = SimpleNamespace(
            accelerator=SimpleNamespace(device="cpu", num_processes=ranks),
            batch_size_type=batch_size_type,
            batch_size_per_gpu=size,
            max_samples=4,
            grad_accumulation_steps=2,
            epochs=10,
        )
        names = {"feeder": feeder, "tomli": tomllib, "self": trainer, **checkpoint}
        exec(make + total + load + position, names)
        return names, trainer.loader

    names, loader = start(2, {"checkpoint": {}, "update": 7})
    with loader:  # Three clips of 39 frames fit, so an epoch has 8 batches and 2 updates.
        assert (names["total_updates"], names["skipped_epoch"]) == (8 // 2 * 10, 3)
        _, names["batch"] = itertools.islice(loader, 2)
        exec(symbols + save, names)
    assert names["text_inputs"] == [["a", "b"]]

    names, loader = start(1, {"checkpoint": names["checkpoint"]})
    with loader:
        loader.batch_sampler.set_epoch(names["skipped_epoch"])
        rest = [(batch.epoch, len(batch.ids)) for batch in names["skipped_dataloader"]]
    assert rest == [(3, 3)] * 4

    with start(2, {"checkpoint": {}, "update": 0}, "sample", 6)[1] as loader:
        assert [len(batch.ids) for batch in loader] == [6, 6]
