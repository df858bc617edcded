"""The examples in the pages about fields, sequences and the feature store."""

import json

import numpy as np
import pytest

from tests.support.corpora import make_corpus
from tests.support.ctc import make_ctc_model
from tests.support.docs import blocks, first_batch, shell, write

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def test_the_page_on_sequences():
    write("codes.jsonl", *blocks("reference/prepared-data.md", "json"))
    write("symbols.json", json.dumps([*"Go n.", "<|speech|>"]))
    settings = 'corpora.main.path = "codes.jsonl"\n[streams.train]\nsymbols = "symbols.json"\n'
    batch = first_batch(
        write("config.toml", settings + blocks("reference/sequences.md", "toml")[0])
    )
    codes = [128266 + code for code in (17, 4096 + 903, 5, 4096 + 12, 88, 4096 + 4)]
    assert batch["input_ids"].tolist() == [[128259, 0, 1, 2, 1, 3, 4, 5, *codes, 128258]]
    assert batch["labels"].tolist() == [[*[-100] * 8, *codes, 128258]]


def test_the_page_on_the_store(tmp_path):
    # A folder of the model's name stands in for the hub.
    make_ctc_model(tmp_path / "facebook/wav2vec2-base-960h", [*"ABCDEFGH|", "<pad>"], layers=6)
    make_corpus(tmp_path / "LJSpeech-1.1", 4)
    fastspeech, ssl = blocks("guides/feature-store.md", "toml")
    prepare, prune = blocks("guides/feature-store.md", "sh")
    write("ssl_features.py", *blocks("guides/feature-store.md", "python"))
    write("b.toml", fastspeech.partition("[streams")[0] + ssl)
    write("config.toml", fastspeech)
    shell(prepare + prepare.replace("config", "b") + prune.replace("a.toml", "config.toml"))
    batch = first_batch("config.toml")
    np.testing.assert_array_equal(batch["durations"].sum(axis=1), batch["mel_lengths"])
    assert first_batch("b.toml")["ssl"].dtype == np.float16


def test_the_page_on_fields(corpus, tmp_path):
    (tmp_path / "mine.py").write_text(*blocks("reference/fields.md", "python"))
    names = ("changed", "augmented", "own")
    tables = [each for each in blocks("reference/fields.md", "toml") if "related" not in each]
    streams = (
        block.replace("streams.train", f"streams.{name}")
        for name, block in zip(names, tables, strict=True)
    )
    config = tmp_path / "config.toml"
    config.write_text(f"corpora.main.path = '{corpus}'\n{''.join(streams)}")

    changed, augmented, own = (first_batch(config, name) for name in names)
    assert list(changed) == ["tokens", "tokens_lengths", "mel", "mel_lengths", "text"]
    assert (changed["mel"].shape[1], changed["mel"].shape[2] % 32) == (100, 0)
    assert augmented.ids == own.ids
    assert (augmented["mel_lengths"] != own["mel_lengths"]).any()
    np.testing.assert_allclose(own["loudness"], own["mel"].mean(axis=1), atol=1e-5)
