"""The two recipes, and their mel settings, against slow versions of the trainers' formulas."""

import io

import numpy as np
import pyarrow.parquet
import pytest
import soundfile

from feeder._dsp.resampling import resample
from tests.support import streams
from tests.support.spectra import bank, collate, power

# Around the multiples of CosyVoice's 960 samples, and around half of ZipVoice's hop.
SIZES = {
    "a": 25 * 960,
    "b": 26 * 960 + 1,
    "c": 110 * 256 + 127,
    "d": 120 * 256 + 128,
    "short": 9000,
}
AUDIO = {
    id: np.random.default_rng(size).integers(-9000, 9000, size) / 32768
    for id, size in SIZES.items()
}
TEXTS = {"a": "go on", "b": "on", "c": "on go go", "d": "go", "short": "go"}


def wav_bytes(id):
    soundfile.write(file := io.BytesIO(), AUDIO[id], 24000, "FLOAT", format="WAV")
    return file.getvalue()


def assert_close(found, rows, pad=0):
    """`rows` are [bins, frames], and the batch has time first."""
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, collate(rows, pad=pad).swapaxes(1, 2), 0, 1e-3)


def test_cosyvoice2(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    vocabulary = {"?": 0, "go": 1, "on": 2}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    rows = {
        id: {"utt": id, "audio_data": wav_bytes(id), "text": TEXTS[id], "spk": "one"}
        | {"speech_token": [*range(n, n + size // 960)]}
        | {"utt_embedding": [n, 0.5], "spk_embedding": [0.25, 2.0]}
        for n, (id, size) in enumerate(SIZES.items())
    }
    table = pyarrow.Table.from_pylist(list(rows.values()))
    pyarrow.parquet.write_table(table, tmp_path / "parquet_000000000.tar")
    (tmp_path / "data.list").write_text("parquet_000000000.tar\n")
    settings = {"recipe": "cosyvoice2", "tokenizer": "tokenizer.json"}
    (batch,) = streams.epoch(streams.stream(tmp_path / "data.list", tmp_path, **settings))
    values, ids = batch.values, list("dcba")
    assert values["utts"] == ids
    assert values["text"] == [TEXTS[id] for id in ids]
    assert values["text_token"].tolist() == [[1, 0, 0], [2, 1, 1], [2, 0, 0], [1, 2, 0]]
    assert np.array_equal(values["speech_token"], collate([rows[i]["speech_token"] for i in ids]))
    assert values["embedding"].tolist() == [rows[id]["utt_embedding"] for id in ids]
    assert values["spk_embedding"].tolist() == [[0.25, 2.0]] * 4
    assert values["speech_feat_lengths"].tolist() == [66, 60, 54, 50]
    assert values["whisper_feat_lengths"].tolist() == [132, 120, 108, 100]
    assert {values[name].dtype.name for name in values if name.endswith("_lengths")} == {"int32"}

    mels, whispers = [], []
    for id in ids:
        audio = np.pad(AUDIO[id], (0, -SIZES[id] % 960))
        mel = bank(24000, 1920, 80, fmax=8000) @ np.sqrt(power(audio, 1920, 480, 720) + 1e-9)
        mels.append(np.log(np.maximum(mel, 1e-5)))
        audio = resample(AUDIO[id].astype(np.float32), 24000, 16000, "torchaudio")
        mel = bank(16000, 400, 128) @ power(np.pad(audio, (0, -len(audio) % 640)), 400, 160, 200)
        logs = np.log10(np.maximum(mel[:, :-1], 1e-10))
        whispers.append((np.maximum(logs, logs.max() - 8) + 4) / 4)
    assert_close(values["speech_feat"], mels)
    assert_close(values["whisper_feat"], whispers)


@pytest.fixture
def listed(tmp_path):
    for id in SIZES:
        (tmp_path / f"{id}.wav").write_bytes(wav_bytes(id))
    (tmp_path / "list.txt").write_text("".join(f"{id}.wav|{TEXTS[id]}\n" for id in SIZES))
    return tmp_path / "list.txt"


def test_zipvoice(listed, tmp_path):
    (tmp_path / "symbols.txt").write_text("_\n \ng\nn\no\n")
    (batch,) = streams.epoch(
        streams.stream(listed, tmp_path, recipe="zipvoice", symbols="symbols.txt")
    )
    tokens, features, lengths = (batch.values[name] for name in batch.order)
    ids = [id.removesuffix(".wav") for id in batch.ids]
    frames = {"a": 94, "b": 98, "c": 110, "d": 121}
    assert dict(zip(ids, lengths.tolist(), strict=True)) == frames
    assert [row.tolist() for row in tokens] == [["_ gno".index(c) for c in TEXTS[i]] for i in ids]
    filters = bank(24000, 1024, 100, htk=True, norm=None)
    mels = [filters @ np.sqrt(power(AUDIO[id], 1024, 256, 512))[:, : frames[id]] for id in ids]
    assert_close(features, [np.log(np.maximum(mel, 1e-7)) for mel in mels], np.log(1e-10))


@pytest.mark.parametrize("n_fft", [512, 511], ids=["fused kernel", "scipy"])
def test_fields_that_share_a_spectrum_share_its_new_settings(listed, n_fft):
    spectrum = {"preset": "vocos", "n_fft": n_fft, "hop_length": 75, "framing": "center-rounded"}
    spectrum |= {"sample_multiple": 1000}
    fields = {"spec": spectrum | {"kind": "spectrogram"}, "other": spectrum | {"kind": "mel"}}
    fields |= {"mask": {"kind": "mask", "of": "spec"}}
    values = streams.fetch(streams.stream(listed, fields=fields), "b.wav", "c.wav")
    for row, (id, samples, frames) in enumerate([("b", 25_000, 333), ("c", 29_000, 387)]):
        audio = np.pad(AUDIO[id], (0, samples - SIZES[id]))
        expected = np.sqrt(power(audio, n_fft, 75, n_fft // 2))[:, :frames]
        assert values["spec_lengths"][row] == values["mask"][row].sum() == frames
        np.testing.assert_allclose(values["spec"][row, :, :frames], expected, 0, 1e-3)
