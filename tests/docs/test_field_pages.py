"""The examples in the pages about fields, sequences, prosody and the feature store."""

import json

import numpy as np
import pytest

from tests.support.corpora import make_corpus
from tests.support.ctc import make_ctc_model
from tests.support.docs import blocks, first_batch, section, shell, write
from tests.support.streams import epoch, from_toml

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@pytest.fixture
def batch_of(corpus, tmp_path):
    """Builds the first batch of the example under a heading of the page on fields."""

    def build(heading):
        (example,) = section("reference/fields.md", heading, "toml")
        streams = from_toml(f"corpora.main.path = '{corpus}'\n{example}", tmp_path)
        return epoch(streams.stream("train"))[0].values

    return build


def test_joining_a_sequence():
    write("codes.jsonl", json.dumps({"text": "Go on.", "codes": [[17, 5, 88], [903, 12, 4]]}))
    write("symbols.json", json.dumps([*"Go n.", "<|speech|>"]))
    settings = 'corpora.main.path = "codes.jsonl"\n[streams.train]\nsymbols = "symbols.json"\n'
    example, _ = blocks("reference/sequences.md", "toml")
    batch = first_batch(write("config.toml", settings + example))
    codes = [128266 + code for code in (17, 4096 + 903, 5, 4096 + 12, 88, 4096 + 4)]
    assert batch["input_ids"].tolist() == [[128259, 0, 1, 2, 1, 3, 4, 5, *codes, 128258]]
    assert batch["labels"].tolist() == [[*[-100] * 8, *codes, 128258]]


def test_splitting_a_field(tmp_path):
    write("rows.jsonl", json.dumps({"row": [1, 2, 7, 3]}))
    _, example = blocks("reference/sequences.md", "toml")
    streams = from_toml(f'corpora.main.path = "rows.jsonl"\n{example}', tmp_path)
    (batch,) = epoch(streams.stream("train"))
    assert batch.values["input_ids"].tolist() == [[1, 2, 9, 7, 3]]
    assert batch.values["labels"].tolist() == [[-100, -100, -100, 7, 3]]


def test_the_first_example_on_the_feature_store(tmp_path):
    config, commands, script = (
        section("guides/feature-store.md", "A complete example", language)[0]
        for language in ("toml", "sh", "python")
    )
    write("config.toml", config)
    shell(commands)
    names = {path.read_text().strip() for path in tmp_path.glob("features/*/v1.txt")}
    assert names == {"mel", "pitch"}
    exec(script, variables := {})
    batch = variables["batch"]
    assert batch["pitch"].shape == batch["mel"][:, 0].shape


def test_storing_model_outputs_and_pruning(tmp_path):
    # A folder of the model's name stands in for the hub.
    make_ctc_model(tmp_path / "facebook/wav2vec2-base-960h", [*"ABCDEFGH|", "<pad>"], layers=6)
    make_corpus(tmp_path / "speech", 4)
    first, ssl = blocks("guides/feature-store.md", "toml")
    first = first.replace("<demo>", "speech")
    write("ssl_features.py", blocks("guides/feature-store.md", "python")[1])
    write("a.toml", first + ssl)
    write("b.toml", first.partition("[streams")[0] + blocks("reference/prosody.md", "toml")[0])
    prune = blocks("guides/feature-store.md", "sh")[1]
    for commands in ("feeder prepare a.toml", "feeder prepare b.toml", prune):
        shell(commands)
    assert first_batch("a.toml")["ssl"].dtype == np.float16
    batch = first_batch("b.toml")
    np.testing.assert_array_equal(batch["durations"].sum(axis=1), batch["mel_lengths"])
    assert batch["pitch"].shape == batch["energy"].shape == batch["tokens"].shape


def test_choosing_fields(batch_of):
    names = ["tokens", "tokens_lengths", "audio", "audio_lengths", "text"]
    assert list(batch_of("Choose the fields")) == names


def test_changing_a_recipe(batch_of):
    batch = batch_of("Change a recipe")
    assert list(batch) == ["tokens", "tokens_lengths", "mel", "mel_lengths", "text"]
    assert (batch["mel"].shape[1], batch["mel"].shape[2] % 32) == (100, 0)


def test_padding_and_layout(batch_of):
    batch = batch_of("Padding and layout")
    tokens, mel = batch["tokens"], batch["mel"]
    assert (tokens[:, -1].all(), tokens[:, 0].all()) == (True, False)
    assert (mel.dtype, mel.shape[1] % 32, mel.shape[2]) == (np.float16, 0, 80)
    assert (mel[batch["mel_lengths"].argmin(), -1] == -11.5).all()
    assert len({len(row) for row in batch["audio"]}) > 1


def test_crops(batch_of):
    batch = batch_of("Crops")
    assert (batch["audio"].shape[1:], batch["mel"].shape[1:]) == ((8192,), (80, 32))


def test_windows(batch_of):
    windows = batch_of("Windows")["windows"]
    assert (len(windows) % 5, windows.shape[1:]) == (0, (80, 64))
    np.testing.assert_array_equal(windows[0::5, :, 32:], windows[1::5, :, :32])


def test_transforms(batch_of):
    batch = batch_of("Transforms")
    speeds = batch["clean_lengths"] // 256 / batch["mel_lengths"]
    assert speeds.min() < 1 < speeds.max()


def test_your_own_function(batch_of):
    write("mine.py", *blocks("reference/fields.md", "python"))
    batch = batch_of("Your own functions")
    np.testing.assert_allclose(batch["loudness"], batch["mel"].mean(axis=1), atol=1e-5)
