"""Optional corpora, which start empty and which a trainer fills and rewrites."""

import shutil

import numpy as np
import pytest

from feeder import DataError
from feeder._config.config import parse_config
from feeder._stream.catalog import StreamCatalog
from tests.support.corpora import clip_id, make_corpus, settings
from tests.support.streams import epoch


@pytest.fixture
def open_catalog(tmp_path):
    """Return a function that opens the empty corpus `made` and 6 clips with a `mood`."""
    (tmp_path / "made").mkdir()
    (tmp_path / "exclude.txt").write_text("no such clip\n")
    manifest = make_corpus(tmp_path / "real", 6)
    rows = manifest.read_text().replace("\n", "|calm\n")
    manifest.write_text(f"audio|speaker|text|mood\n{rows}")

    def open_catalog(**train):
        corpora = {"made": tmp_path / "made", "real": manifest}
        train = {"recipe": "tts", "batch_size": 4} | train
        values = settings(corpora, server={"cache": ".cache"}, train=train)
        values["corpora"]["made"]["optional"] = True
        return StreamCatalog(parse_config(values, tmp_path, "config.toml"))

    return open_catalog


RULES = [
    {},
    {"text_function": "string:capwords"},
    {"where": {"mood": "calm"}},
    {"exclude": "exclude.txt"},
]


@pytest.mark.parametrize("train", RULES)
def test_an_empty_corpus_suits_any_rule(open_catalog, train):
    assert sum(len(batch.ids) for batch in epoch(open_catalog(**train).latest["train"])) == 6


@pytest.mark.parametrize("train", RULES)
def test_a_stream_of_only_empty_corpora_says_so(open_catalog, train):
    with pytest.raises(DataError, match="its corpora are all empty"):
        open_catalog(corpora=["made"], **train)


def test_removed_clips_stop_counting_as_unreadable_at_a_refresh(open_catalog, tmp_path):
    for name in ("gone.wav", "stays.wav"):
        shutil.copy(tmp_path / "real" / clip_id(0), tmp_path / "made" / name)
    catalog = open_catalog(recipe="vocoder-whole")
    (tmp_path / "made/gone.wav").unlink()
    epoch(catalog.latest["train"])
    assert list(catalog.latest["train"].unreadable_clips.causes()) == ["gone.wav"]
    catalog.rescan(verify=True)
    assert not catalog.latest["train"].unreadable_clips.causes()


def test_rewriting_an_optional_corpus_logs_no_warning(open_catalog, tmp_path, caplog):
    def write(name, samples):
        np.savez(tmp_path / "made" / name, audio=np.zeros(samples, np.int16), sample_rate=22050)

    write("rewritten", 9000)
    write("stays", 9000)
    stream = open_catalog(recipe="vocoder-whole").latest["train"]
    write("rewritten", 9999)
    (tmp_path / "real" / clip_id(0)).unlink()
    assert sum(batch.repeated.sum() for batch in epoch(stream)) == 2
    (warning,) = (record for record in caplog.records if record.levelname == "WARNING")
    assert clip_id(0) in warning.getMessage()
