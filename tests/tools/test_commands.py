"""What all commands have in common."""

import os
from importlib.metadata import version

import pytest

from tests.support.corpora import write_config


@pytest.mark.parametrize("command", ["serve", "show", "prepare", "store", "bench"])
def test_without_a_config_they_point_to_init(feeder, corpus, command, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("os.environ", dict(os.environ))
    assert feeder(command).failed_with("There is no file config.toml", "`feeder init CORPUS`")
    for path in (corpus, corpus.parent):
        assert feeder(command, path).failed_with("is not a config", "`feeder init CORPUS`")


def test_a_config_may_have_any_name(feeder, here, corpus):
    assert feeder("show", write_config(here, corpus, "settings")).code == 0


def test_help_gives_whole_sentences(feeder):
    assert feeder("-h").out == (text := feeder("--help").out)
    assert "..." not in text.partition("Commands:")[2]


def test_the_version(feeder):
    assert feeder("--version") == (0, f"feeder {version('speech-feeder')}\n", "")


def test_init_counts_only_speakers_that_are_named(feeder, here, corpus):
    assert "no speaker names." in feeder("init", corpus.parent / "wavs").out
