"""Text fields that use a Hugging Face `tokenizer.json`."""

import json
import shutil
import sys

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from feeder import DataError, Loader, SettingsError
from feeder._stream.tokenizer_file import TokenizerFile
from tests.support.corpora import clip_id, write_config
from tests.support.processes import Daemon
from tests.support.streams import catalog, fetch, ids, left_out_clips

TEXTS = ["the cat sat on the mat", "a", "Größe 猫 🐈", "that <voice> hat  sat", "mat the cat"]
TOKENS = {"kind": "tokens"}


@pytest.fixture
def texts(tmp_path, corpus):
    lines = (f"{corpus.parent / clip_id(n)}|ann|{text}\n" for n, text in enumerate(TEXTS))
    (tmp_path / "list.txt").write_text("".join(lines), encoding="utf-8")
    return tmp_path / "list.txt"


@pytest.fixture
def bpe(tmp_path):
    """A trained tokenizer. Only its saved copy pads, truncates and drops merges."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>", "<en>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    tokenizer.add_tokens(["<voice>", "<pad>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> <en> $A </s> <s>", special_tokens=[("<s>", 0), ("</s>", 1), ("<en>", 2)]
    )
    saved = Tokenizer.from_str(tokenizer.to_str())
    saved.enable_padding(length=40)
    saved.enable_truncation(6)
    saved.model.dropout = 0.9
    saved.save(str(tmp_path / "tokenizer.json"))
    return tokenizer


def save_words(folder, vocabulary):
    """Saves a tokenizer with exactly these ids. The library's own `save` reports each gap."""
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"}
    content = json.dumps({"model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}})
    (folder / "tokenizer.json").write_text(content)
    return Tokenizer.from_str(content)


def rows(batch, name="tokens"):
    pairs = zip(batch[name], batch[f"{name}_lengths"], strict=True)
    return [row[:length].tolist() for row, length in pairs]


def all_rows(built, name="tokens"):
    return rows(fetch(built, *ids(built)), name)


@pytest.mark.parametrize("path", ["tokenizer.json", "."])
def test_ids_are_those_of_encode(make, texts, bpe, path):
    fields = {"tokens": TOKENS, "bare": TOKENS | {"add_special_tokens": False}}
    built = make(texts, fields, tokenizer=path)
    assert all_rows(built) == [bpe.encode(text).ids for text in TEXTS]
    assert all_rows(built, "bare") == [bpe.encode(t, add_special_tokens=False).ids for t in TEXTS]
    assert built.info()["symbols"] == list(map(bpe.id_to_token, range(bpe.get_vocab_size())))


@pytest.mark.parametrize(
    "processor",
    [
        None,
        processors.BertProcessing(("</s>", 1), ("<s>", 0)),
        processors.RobertaProcessing(("</s>", 1), ("<s>", 0)),
        processors.Sequence(
            [
                processors.ByteLevel(),
                processors.TemplateProcessing("<new> $A", special_tokens=[("<new>", 999)]),
            ]
        ),
    ],
)
def test_each_post_processor_adds_its_tokens(make, texts, bpe, processor):
    bpe.post_processor = processor
    bpe.save(str(texts.parent / "tokenizer.json"))
    built = make(texts, {"tokens": TOKENS}, tokenizer=".")
    expected = [bpe.encode(text).ids for text in TEXTS]
    assert all_rows(built) == expected
    assert max(map(max, expected)) < len(built.info()["symbols"])


def test_start_end_and_padding_name_tokens(make, texts, bpe):
    field = TOKENS | {"start": "<voice>", "end": "<en>", "pad_value": "<pad>"}
    copy = {"kind": "function", "function": "mine:copy", "inputs": ["tokens"]}
    code = "def copy(clip, rng): return clip['tokens']"
    built = make(texts, {"tokens": field, "copy": copy}, code, tokenizer=".")
    expected = [[bpe.token_to_id("<voice>"), *bpe.encode(text).ids, 2] for text in TEXTS]
    assert all_rows(built) == all_rows(built, "copy") == expected
    assert fetch(built, *ids(built))["tokens"][1, -1] == bpe.token_to_id("<pad>")


def test_the_text_function_runs_first(make, texts, bpe):
    code = "def clean(text): return text.upper() if len(text) > 1 else ''"
    built = make(texts, {"tokens": TOKENS}, code, tokenizer=".", text_function="mine:clean")
    assert all_rows(built) == [bpe.encode(text.upper()).ids for text in TEXTS if len(text) > 1]
    assert [clip.line for clip in left_out_clips(built)] == [2]


def test_gaps_and_repeats_keep_every_id(make, texts):
    words = save_words(texts.parent, {"?": 1, "<no token 0>": 2, "cat": 4, "mat": 4, "the": 256})
    built = make(texts, {"tokens": TOKENS}, tokenizer=".")
    assert all_rows(built) == [words.encode(text).ids for text in TEXTS]
    symbols = built.info()["symbols"]
    assert symbols[:5] == ["<<no token 0>>", "?", "<no token 0>", "<no token 3>", "mat"]
    assert symbols[256:] == ["the"]


def test_other_streams_keep_their_own_table(texts, bpe):
    plain = {"fields": {"tokens": TOKENS}}
    alone = catalog(texts, texts.parent, train=plain).latest["train"]
    both = catalog(texts, texts.parent, lm=plain | {"tokenizer": "."}, train=plain).latest
    assert both["train"].stream_version == alone.stream_version
    assert all_rows(both["lm"]) == [bpe.encode(text).ids for text in TEXTS]


def test_the_cache_and_the_fingerprint_follow_the_content(make, texts, bpe, monkeypatch):
    first = make(texts, {"tokens": TOKENS}, tokenizer=".")
    shutil.copy(texts.parent / "tokenizer.json", texts.parent / "moved.json")
    with monkeypatch.context() as patch:
        patch.delattr(TokenizerFile, "encode")
        moved = make(texts, {"tokens": TOKENS}, tokenizer="moved.json")
    assert moved.stream_version == first.stream_version
    assert all_rows(moved) == all_rows(first)

    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.save(str(texts.parent / "tokenizer.json"))
    changed = make(texts, {"tokens": TOKENS}, tokenizer=".")
    assert all_rows(changed) == [bpe.encode(text).ids for text in TEXTS] != all_rows(first)

    bpe.post_processor = None
    bpe.save(str(texts.parent / "tokenizer.json"))
    unmarked = make(texts, {"tokens": TOKENS}, tokenizer=".")
    assert len({s.stream_version.fingerprint.tables for s in (first, changed, unmarked)}) == 3


@pytest.mark.parametrize(
    ("field", "settings", "message"),
    [
        ({}, {"symbols": "table.txt"}, "`symbols` and `tokenizer` are both set"),
        ({}, {"tokenizer": "absent.json"}, "cannot load the tokenizer .*absent.json"),
        ({}, {"tokenizer": "list.txt"}, "cannot load the tokenizer .*list.txt"),
        ({}, {"text_function": "mine:words"}, "it must return one string"),
        ({"end": "<eos>"}, {}, "'<eos>', which is not in .*tokenizer.json"),
        ({"dtype": "uint8"}, {}, "uint8 cannot hold the ids"),
    ],
)
def test_mistakes_are_named(make, texts, bpe, field, settings, message):
    code = "def words(text): return text.split()"
    with pytest.raises(SettingsError, match=message):
        make(texts, {"tokens": TOKENS | field}, code, **{"tokenizer": "."} | settings)


def test_unusable_tokenizers_are_refused(make, texts, bpe):
    bpe.post_processor = processors.TemplateProcessing("$A $A")
    bpe.save(str(texts.parent / "tokenizer.json"))
    with pytest.raises(SettingsError, match="repeats or drops the text"):
        make(texts, {"tokens": TOKENS}, tokenizer=".")
    save_words(texts.parent, {"?": 4_000_000_000})
    with pytest.raises(SettingsError, match="has the id 4,000,000,000"):
        make(texts, {"tokens": TOKENS}, tokenizer=".")


def test_a_text_that_cannot_be_encoded_is_named(make, texts):
    save_words(texts.parent, {word: id for id, word in enumerate(set(TEXTS[0].split()))})
    with pytest.raises(DataError, match=r"failed on the clip .*001.wav' \('a'\)"):
        make(texts, {"tokens": TOKENS}, tokenizer=".")


def test_ids_from_the_corpus_never_get_special_tokens_twice(make, bpe, tmp_path):
    (tmp_path / "made").mkdir()
    np.savez(tmp_path / "made/a.npz", ids=[0, 7, 1], text="a")
    field = TOKENS | {"array": "ids"}
    with pytest.raises(SettingsError, match="may hold the tokenizer's special tokens"):
        make(tmp_path / "made", {"tokens": field}, tokenizer=".")
    field |= {"add_special_tokens": False}
    assert all_rows(make(tmp_path / "made", {"tokens": field}, tokenizer=".")) == [[0, 7, 1]]


def test_a_missing_library_names_the_extra(make, texts, bpe, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(SettingsError, match=r"speech-feeder\[tokenizers\]"):
        make(texts, {"tokens": TOKENS}, tokenizer=".")


def test_a_loader_gets_a_large_vocabulary_and_infers(texts, bpe):
    content = json.loads(bpe.to_str())
    symbols = list(map(bpe.id_to_token, range(bpe.get_vocab_size())))
    symbols += [f"<|a_long_reserved_token_{id}|>" for id in range(len(symbols), 262_144)]
    content["model"]["vocab"] = {symbol: id for id, symbol in enumerate(symbols)}
    large = Tokenizer.from_str(json.dumps(content))
    large.add_tokens(["<last>"])
    large.save(str(texts.parent / "tokenizer.json"))
    train = {"fields": {"tokens": TOKENS}, "tokenizer": "."}
    with (
        Daemon(write_config(texts.parent, texts, train=train)) as daemon,
        Loader(daemon.address, output="numpy") as loader,
    ):
        assert loader.info["symbols"] == [*symbols, "<last>"]
        served = [row for batch in loader for row in rows(batch)]
        assert sorted(served) == sorted(large.encode(text).ids for text in TEXTS)
        new = ["quite new wörds<last>", "cat"]
        assert rows(loader.infer(new)) == [large.encode(text).ids for text in new]
