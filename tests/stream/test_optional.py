"""Corpora that a trainer fills and rewrites."""

import shutil

import pytest

from feeder import DataError
from feeder._stream.catalog import Catalog
from feeder._stream.config import parse_config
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
        return Catalog(parse_config(values, tmp_path, "config.toml"))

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
    assert list(catalog.latest["train"].bad_clips.causes()) == ["gone.wav"]
    catalog.survey(verify=True)
    assert not catalog.latest["train"].bad_clips.causes()
