"""Corpora that a trainer fills and rewrites."""

import shutil

import numpy as np
import pytest

from feeder import DataError
from feeder._config.config import parse_config
from feeder._stream.catalog import StreamCatalog
from tests.support.corpora import clip_id, make_corpus, settings
from tests.support.streams import epoch


@pytest.fixture
def with_made(tmp_path):
    """A catalog of the empty corpus `made`, and then 6 clips that have a `mood`."""
    (tmp_path / "made").mkdir()
    (tmp_path / "exclude.txt").write_text("no such clip\n")
    manifest = make_corpus(tmp_path / "real", 6)
    rows = manifest.read_text().replace("\n", "|calm\n")
    manifest.write_text(f"audio|speaker|text|mood\n{rows}")

    def with_made(**train):
        corpora = {"made": tmp_path / "made", "real": manifest}
        train = {"recipe": "tts", "batch_size": 4} | train
        values = settings(corpora, server={"cache": ".cache"}, train=train)
        values["corpora"]["made"]["optional"] = True
        return StreamCatalog(parse_config(values, tmp_path, "config.toml"))

    return with_made


RULES = [
    {},
    {"text_function": "string:capwords"},
    {"where": {"mood": "calm"}},
    {"exclude": "exclude.txt"},
]


@pytest.mark.parametrize("train", RULES)
def test_an_empty_corpus_suits_any_rule(with_made, train):
    assert sum(len(batch.ids) for batch in epoch(with_made(**train).latest["train"])) == 6


@pytest.mark.parametrize("train", RULES)
def test_a_stream_of_only_empty_corpora_says_so(with_made, train):
    with pytest.raises(DataError, match="its corpora are all empty"):
        with_made(corpora=["made"], **train)


def test_removed_clips_stop_counting_as_bad_at_a_refresh(with_made, tmp_path):
    for name in ("gone.wav", "stays.wav"):
        shutil.copy(tmp_path / "real" / clip_id(0), tmp_path / "made" / name)
    catalog = with_made(recipe="vocoder-whole")
    (tmp_path / "made/gone.wav").unlink()
    epoch(catalog.latest["train"])
    assert list(catalog.latest["train"].unreadable_clips.causes()) == ["gone.wav"]
    catalog.rescan(verify=True)
    assert not catalog.latest["train"].unreadable_clips.causes()


def test_rewriting_it_is_no_cause_for_a_warning(with_made, tmp_path, caplog):
    def write(name, samples):
        np.savez(tmp_path / "made" / name, audio=np.zeros(samples, np.int16), sample_rate=22050)

    write("rewritten", 9000)
    write("stays", 9000)
    stream = with_made(recipe="vocoder-whole").latest["train"]
    write("rewritten", 9999)
    (tmp_path / "real" / clip_id(0)).unlink()
    assert sum(batch.repeated.sum() for batch in epoch(stream)) == 2
    (warning,) = (record for record in caplog.records if record.levelname == "WARNING")
    assert clip_id(0) in warning.getMessage()
