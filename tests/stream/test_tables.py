"""Symbol and speaker tables, and text functions."""

import json
import sys

import pytest

from feeder import DataError
from tests.support.corpora import clip_id, make_corpus
from tests.support.streams import catalog, fetch, ids, left_out_clips, stream


@pytest.fixture
def texts(tmp_path, corpus):
    rows = ["2|ab a", "10|ba", "0|a?b!"]
    lines = (f"{corpus.parent / clip_id(n)}|{row}\n" for n, row in enumerate(rows))
    (tmp_path / "list.txt").write_text("".join(lines))
    return tmp_path / "list.txt"


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes the module `mine` beside the config."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(source):
        (tmp_path / "mine.py").write_text(source)
        sys.modules.pop("mine", None)

    yield write
    sys.modules.pop("mine", None)


def first_tokens(built):
    return fetch(built, ids(built)[0])["tokens"][0].tolist()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("table.txt", "_\r\nb\r\n \r\na\r\n"),
        ("table.json", json.dumps(["_", "b", " ", "a"])),
        ("table.json", json.dumps({"a": 3, "b": 1, "_": 0, " ": 2})),
        ("table.yaml", "_: 0\nb: 1\n' ': 2\na: 3\n"),
        ("table.yaml", "_\nb\n \na\n"),
        ("mine:symbols", "symbols = '_b a'"),
    ],
)
def test_a_table_gives_the_ids_and_unknown_symbols_are_reported(texts, module, name, content):
    if ":" in name:
        module(content)
    else:
        (texts.parent / name).write_bytes(content.encode())
    built = stream(texts, texts.parent, symbols=name)
    assert first_tokens(built) == [3, 1, 2, 3]
    ((file, line, cause),) = [(clip.file, clip.line, clip.cause) for clip in left_out_clips(built)]
    assert (file, line) == (str(texts), 3)
    assert cause == "with symbols that are not in the symbol table: '?', '!'"


def test_numbered_speakers_keep_their_order_and_a_file_closes_the_table(texts):
    assert stream(texts).info()["speakers"] == ["0", "2", "10"]
    (texts.parent / "speakers.txt").write_text("10\n2\n")
    built = stream(texts, texts.parent, speakers="speakers.txt")
    assert fetch(built, *ids(built))["speaker"].tolist() == [1, 0]
    assert [clip.line for clip in left_out_clips(built)] == [3]


def test_streams_share_their_tables(tmp_path):
    corpora = {
        "one": make_corpus(tmp_path / "one", 3, letters="ab", speakers=["zoe"]),
        "two": make_corpus(tmp_path / "two", 3, letters="yz", speakers=["al"]),
    }
    streams = {name: {"recipe": "tts", "corpora": [name]} for name in corpora}
    for built in catalog(corpora, **streams).latest.values():
        assert built.info()["symbols"] == ["<pad>", *"abyz"]
        assert built.info()["speakers"] == ["al", "zoe"]

    (tmp_path / "table.txt").write_text("z\ny\nb\na\n")
    streams["two"]["symbols"] = "table.txt"
    assert catalog(corpora, tmp_path, **streams).latest["one"].info()["symbols"] == [*"zyba"]


def test_new_entries_only_append(tmp_path):
    manifest = make_corpus(tmp_path, 6, letters="mn", speakers=["max"])
    before = stream(manifest)
    make_corpus(tmp_path, 6, first=6, letters="az", speakers=["al"])
    after = stream(manifest)
    assert after.info()["symbols"] == ["<pad>", *"mnaz"]
    assert after.info()["speakers"] == ["max", "al"]
    assert first_tokens(after) == first_tokens(before)


def test_a_text_function_runs_once_until_its_source_changes(texts, module):
    source = "calls = []\ndef split(text):\n    calls.append(text)\n    return text.{}\n"
    module(source.format("upper().split()"))
    built = stream(texts, texts.parent, text_function="mine:split")
    assert [built.info()["symbols"][id] for id in first_tokens(built)] == ["AB", "A"]
    stream(texts, texts.parent, text_function="mine:split")
    assert sys.modules["mine"].calls == ["ab a", "ba", "a?b!"]

    module(source.format("upper().split()  # the same output"))
    assert (
        stream(texts, texts.parent, text_function="mine:split").stream_version
        == built.stream_version
    )
    module(source.format("upper().split()[::-1]"))
    changed = stream(texts, texts.parent, text_function="mine:split")
    assert first_tokens(changed) == first_tokens(built)[::-1]
    assert changed.stream_version.fingerprint.tables != built.stream_version.fingerprint.tables


def test_a_text_function_that_fails_names_the_clip(texts, module):
    module("def split(text):\n    return {'ab a': 'x', 'ba': ''}[text]\n")
    with pytest.raises(DataError, match=r"mine:split failed on the clip .*002.wav.*KeyError"):
        stream(texts, texts.parent, text_function="mine:split")


def test_ids_outlive_a_corpus_that_is_added_or_moved(tmp_path):
    manifest = make_corpus(tmp_path / "one", 5, letters="pq", speakers=["pat"])
    stream(manifest)
    make_corpus(tmp_path / "one", 5, first=5, letters="d", speakers=["di"])
    grown = stream(manifest)
    moved = (tmp_path / "one").rename(tmp_path / "moved") / "list.txt"
    assert stream(moved).stream_version == grown.stream_version

    added = make_corpus(tmp_path / "two", 5, letters="a", speakers=["al"])
    both = stream({"new": added, "main": moved}).info()
    assert (both["symbols"], both["speakers"]) == (["<pad>", *"pqda"], ["pat", "di", "al"])
    assert stream(added).info()["speakers"] == ["al"]


def test_a_declared_version_adds_to_the_source(texts, module):
    for body, version, length in (("text[:n]", 1, 2), ("text[:1]", 1, 1)):
        module(f"n = 2\ndef cut(text):\n    return {body}\ncut.version = {version}\n")
        assert len(first_tokens(stream(texts, texts.parent, text_function="mine:cut"))) == length
    module("n = 2\ndef cut(text):\n    return text[:n]\ncut.version = 1\n")
    stream(texts, texts.parent, text_function="mine:cut")
    sys.modules["mine"].n, sys.modules["mine"].cut.version = 3, 2
    assert len(first_tokens(stream(texts, texts.parent, text_function="mine:cut"))) == 3


def test_a_recipes_table_lies_beside_the_recipe(texts):
    (texts.parent / "r").mkdir()
    (texts.parent / "r/mine.toml").write_text('recipe = "tts"\nsymbols = "table.txt"')
    (texts.parent / "r/table.txt").write_text(" \nb\na\n")
    assert first_tokens(stream(texts, texts.parent, recipe="r/mine.toml")) == [2, 1, 0, 2]
