import numpy as np
import pytest
import soundfile

from tests.support import streams
from tests.support.spectra import bank, collate, power

VOCAB = [" ", "!", "a", "b", "zhong1", "c"]


def corpus(folder, clips):
    """`clips` holds the samples and the text of each."""
    lines = ["audio_file|text\n"]
    for number, (audio, text) in enumerate(clips):
        soundfile.write(folder / f"{number}.wav", audio, 24000)
        lines.append(f"{folder / f'{number}.wav'}|{text}\n")
    (folder / "metadata.csv").write_text("".join(lines))
    (folder / "vocab.txt").write_text("".join(f"{symbol}\n" for symbol in VOCAB))
    settings = {"recipe": "f5", "symbols": "vocab.txt"}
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
    assert len(list(served.left_out())) == 3


@pytest.mark.parametrize(("seconds", "clips", "most"), [(0.3, 128, 64), (25.7, 30, 15)])
def test_the_budget_is_38400_frames_and_64_clips(tmp_path, seconds, clips, most):
    served = corpus(tmp_path, [(np.zeros(round(seconds * 24000), np.int16), "a")] * clips)
    plan = served.plan(served.epoch())
    assert [len(plan.rows(step, 0).clips) for step in range(plan.steps)] == [most, most]
