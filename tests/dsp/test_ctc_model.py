"""Tests the default aligner on a tiny random model and on a real one."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile

from feeder._core.errors import SettingsError
from feeder._dsp.alignment import align, ctc_loss, find_unspoken
from feeder._dsp.resampling import resample
from feeder._features.ctc_model import CtcModel, find_classes, model_identity
from tests.support.ctc import make_ctc_model

REAL = "facebook/wav2vec2-base-960h"
TINY_CLASSES = ["A", "B", "|", "<unk>", "<pad>"]


@pytest.fixture
def transformers():
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    yield pytest.importorskip("transformers")
    torch.set_num_threads(threads)


@pytest.fixture
def tiny(transformers, tmp_path):
    return make_ctc_model(tmp_path / "model", TINY_CLASSES, sample_rate=8000)


def spelled(symbols, vocabulary):
    numbers = {token: number for number, token in enumerate(vocabulary)}
    return [[*vocabulary, "|", "_"][c] for c in find_classes(symbols, numbers, len(vocabulary))]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ab ba", "AB|BA"),
        (" a,  b. ", "_A__|B__"),
        ("a-b — a", "A|B__|A"),
        ("Áàßa\u0301", "AASA_"),
        ("'a\u2019s'", "_A'S_"),
        ("a1b", "A_B"),
    ],
)
def test_characters_find_their_classes(text, expected):
    assert "".join(spelled(list(text), "ABS'")) == expected


def test_phonemes_find_their_classes():
    long_i, stress = "i\u02d0", "\u02c8"
    vocabulary = ["t", "s", "ts", "i", long_i, "ʃ", "tʃ", "ah"]
    assert spelled(list(f"tʃ{stress}{long_i}ts"), vocabulary) == ["tʃ", *"__", long_i, *"_ts"]
    assert spelled(["ts", stress + long_i, "AH0"], vocabulary) == ["ts", long_i, "ah"]


def test_a_text_in_other_symbols_is_rejected():
    with pytest.raises(ValueError, match="lacks most of the text's symbols, such as 日 本"):
        spelled(list("a 日本"), "AB")


def test_a_model_in_a_folder_gives_the_same_to_every_worker(tiny, transformers):
    audio = np.random.default_rng(0).normal(0, 0.1, 8000).astype(np.float32)
    symbols = ["<pad>", *"ab a.", "<s>"]
    model = CtcModel(str(tiny))
    logits, classes, blank = model(audio, symbols)
    assert (model.sample_rate, logits.shape, logits.dtype) == (8000, (24, 5), np.float32)
    assert (classes.tolist(), blank) == ([-1, 0, 1, 2, 0, -1, -1], 4)
    assert align(logits, classes, blank=blank, frames=40)[0].sum() == 40
    with ThreadPoolExecutor(3) as pool:
        for again, _, _ in pool.map(lambda _: CtcModel(str(tiny))(audio, symbols), range(3)):
            np.testing.assert_array_equal(again, logits)
    with pytest.raises(ValueError, match="too short"):
        model(audio[:100], symbols)

    transformers.Wav2Vec2ForCTC.from_pretrained(tiny).wav2vec2.save_pretrained(tiny / "bare")
    (tiny / "bare/model.safetensors").replace(tiny / "model.safetensors")
    with pytest.raises(SettingsError, match="no trained CTC layer"):
        CtcModel(str(tiny))
    with pytest.raises(SettingsError, match=r"Cannot align with .*Name a CTC model"):
        CtcModel(str(tiny.parent))


def test_a_folders_identity_follows_its_contents_and_not_its_place(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/model.safetensors").write_bytes(b"one")
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    shutil.copytree(tmp_path / "a", tmp_path / "c")
    (tmp_path / "c/model.safetensors").write_bytes(b"two")
    a, b, c = (model_identity(str(tmp_path / name)) for name in "abc")
    assert a == b != c


def test_a_cached_models_identity_is_its_commit(tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cached = tmp_path / "models--some--model"
    for revision, commit in (("main", "a" * 40), ("v2", "b" * 40)):
        for path, text in ((f"refs/{revision}", commit), (f"snapshots/{commit}/config.json", "{}")):
            (cached / path).parent.mkdir(parents=True, exist_ok=True)
            (cached / path).write_text(text)
    assert model_identity("some/model") == "some/model@" + "a" * 40
    assert model_identity("some/model@v2") == "some/model@" + "b" * 40
    with pytest.raises(SettingsError, match="Cannot align with"):
        model_identity(str(tmp_path / "no/such/folder"))


def test_without_transformers_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SettingsError, match=r"speech-feeder\[align\]"):
        CtcModel(str(tmp_path))


def test_a_real_model_times_the_words_and_tells_a_wrong_text(shared, transformers):
    try:
        model_identity(REAL)
    except SettingsError as error:
        pytest.skip(str(error))
    model = CtcModel(REAL)
    audio, rate = soundfile.read(shared / "corpora/ljspeech/wavs/LJ001-0002.wav", dtype="float32")
    audio = np.pad(resample(audio, rate, model.sample_rate), (0, 8000))
    text = "in being comparatively modern."
    logits, classes, blank = model(audio, text)
    frames = len(audio) // 160  # of 10 ms
    durations, loss = align(logits, classes, blank=blank, frames=frames, pauses=find_unspoken(text))
    assert 45 <= durations[-1] <= 65  # the half second that was added
    assert 2 <= durations[:-1][~find_unspoken(text[:-1])].min() <= durations[:-1].max() <= 20
    assert loss < 0.05
    other = model(audio[:1600], "has never been surpassed.")[1]
    assert ctc_loss(logits, other[other >= 0], blank) > 5
