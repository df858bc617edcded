"""The generated settings reference, and the examples on the pages about sampling and text."""

import runpy
from collections import Counter
from contextlib import suppress

import msgspec
import pytest
from msgspec import inspect as types

from feeder._config.config import parse_config
from feeder._core.errors import SettingsError
from feeder._core.settings import SettingsTable
from feeder._features.registry import KINDS
from feeder._features.transforms import TRANSFORMS
from tests.support import streams
from tests.support.corpora import clip_id, make_corpus
from tests.support.docs import blocks, section, write
from tests.support.processes import ROOT

GENERATOR = runpy.run_path(str(ROOT / "docs" / "generate_settings.py"))
PAGE = GENERATOR["PAGE"].read_text("utf-8")


class Undocumented(msgspec.Struct):
    described: int = 0
    """A docstring."""
    forgotten: int = 0


def test_the_page_is_what_the_generator_writes():
    assert GENERATOR["render"]() == PAGE, "Run `make docs`."


def test_a_setting_needs_a_docstring():
    with pytest.raises(ValueError, match=r"Undocumented\.forgotten needs an attribute docstring"):
        GENERATOR["settings_of"](Undocumented)


def structs_in(info):
    """The structs in a type, at any depth."""
    if isinstance(info, types.StructType):
        yield info.cls
    inner = [field.type for field in getattr(info, "fields", ())] + [*getattr(info, "types", ())]
    inner += [getattr(info, name) for name in ("item_type", "value_type") if hasattr(info, name)]
    for each in inner:
        yield from structs_in(each)


def test_every_setting_that_the_parser_accepts_is_on_the_page(monkeypatch, tmp_path):
    accepted, original = set(), SettingsTable.__init__

    def record(self, values, place, *structs):
        accepted.update(each for s in structs for each in structs_in(types.type_info(s)))
        original(self, values, place, *structs)

    monkeypatch.setattr(SettingsTable, "__init__", record)
    fields = [
        {"kind": "mel"},
        {"kind": "sequence", "parts": [1]},
        *({"kind": kind} for kind in KINDS),
        *({"kind": "mel", "transforms": [{"kind": kind}]} for kind in TRANSFORMS),
    ]
    for field in fields:
        tables = {"corpora": {"a": {"path": "."}}, "streams": {"a": {"fields": {"a": field}}}}
        with suppress(SettingsError):  # Some kinds lack a required setting here.
            parse_config(tables, tmp_path, "test")

    names = {struct.__name__ for struct in accepted}
    assert {"SplitSettings", "NumberRange", "MaskSettings", "PartSettings", "MixNoise"} <= names
    # KnownKind only checks a field's `kind` before the rest of its table is read.
    settings = GENERATOR["settings_of"](*(s for s in accepted if s.__name__ != "KnownKind"))
    assert [each.name for each in settings if GENERATOR["entry"](each) not in PAGE] == []


def test_the_page_names_only_settings_that_exist():
    for struct, names in GENERATOR["RECIPE_SETTINGS"].items():
        assert set(names.split()) <= set(struct.__struct_fields__)


def served(stream):
    return [id for batch in streams.epoch(stream) for id in batch.ids]


@pytest.fixture
def catalog_of(corpus, tmp_path):
    """Builds the streams of an example under a heading, on a small corpus."""

    def build(page, heading, path=corpus, number=0):
        example = section(f"reference/{page}", heading, "toml")[number]
        return streams.from_toml(f"corpora.main.path = '{path}'\n{example}", tmp_path)

    return build


def test_the_complete_config(tmp_path):
    (example,) = blocks("reference/settings.md", "toml")
    catalog = streams.from_toml(example, tmp_path)
    train, dev = (catalog.stream(name) for name in ("train", "dev"))
    assert set(streams.ids(train)).isdisjoint(streams.ids(dev))
    for stream in (train, dev):
        batch = streams.fetch(stream, streams.ids(stream)[0])
        assert {"tokens", "speaker"} < set(batch)
        assert batch["mel"].shape[1] == 100


def test_batch_size(catalog_of, tmp_path):
    stream = catalog_of("sampling.md", "Batch size", make_corpus(tmp_path, 90)).stream("train")
    mels = [batch.values["mel"] for batch in streams.epoch(stream)]
    assert len(mels) > 1
    assert max(len(mel) * mel.shape[-1] * 256 / 22050 for mel in mels) <= 40


def test_buckets(catalog_of):
    stream = catalog_of("sampling.md", "Samplers", "<demo>").stream("train")
    lengths = [batch.values["mel_lengths"] for batch in streams.epoch(stream)]
    assert {frozenset(each > 100) for each in lengths} == {frozenset([True]), frozenset([False])}


def test_choosing_clips(catalog_of, tmp_path):
    make_corpus(tmp_path, 5)
    cells = ["en|3", "de|3,5", "fr|4", "en|2.9", "en|"]
    rows = [f"{clip_id(number)}|Go on.|{each}" for number, each in enumerate(cells)]
    path = write(tmp_path / "scored.csv", "\n".join(["audio|text|language|dnsmos", *rows]))
    stream = catalog_of("sampling.md", "Choosing clips", path).stream("train")
    assert streams.ids(stream) == [clip_id(0), clip_id(1)]


def test_mixing(tmp_path):
    make_corpus(tmp_path / "big", 8)
    make_corpus(tmp_path / "mine", 8, first=100)
    (example,) = section("reference/sampling.md", "Mixing", "toml")
    ids = served(streams.from_toml(example, tmp_path).stream("train"))
    assert Counter(id >= clip_id(100) for id in ids) == {False: 12, True: 4}


def test_a_split_by_speaker(catalog_of):
    catalog = catalog_of("sampling.md", "Train and dev split")
    train, dev = (
        {id for batch in streams.epoch(catalog.stream(name)) for id in batch.values["speaker"]}
        for name in ("train", "dev")
    )
    assert dev
    assert train.isdisjoint(dev)


@pytest.fixture
def tokens_of(catalog_of, tmp_path):
    """Returns the tokens that an example of the page on text gives for one transcript."""

    def tokens(heading, text):
        make_corpus(tmp_path, 1)
        path = write(tmp_path / "one.csv", f"audio|text\n{clip_id(0)}|{text}\n")
        stream = catalog_of("text.md", heading, path).stream("train")
        return streams.fetch(stream, clip_id(0))["tokens"][0].tolist()

    return tokens


def test_a_symbol_table(tokens_of, tmp_path):
    write(tmp_path / "symbols.json", *blocks("reference/text.md", "json"))
    assert tokens_of("Symbol and speaker tables", "a cab") == [2, 1, 4, 2, 3]


def test_a_text_function(tokens_of, tmp_path):
    write(tmp_path / "my_text.py", *blocks("reference/text.md", "python"))
    assert tokens_of("Text functions", "On go on") == [2, 1, 2]


def test_a_tokenizer(tokens_of, tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "on": 1, "go": 2}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert tokens_of("Tokenizers", "go on") == [2, 1]
