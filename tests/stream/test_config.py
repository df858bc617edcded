"""Loading config files and recipes, and the errors for wrong settings."""

import pytest

from feeder import SettingsError
from feeder._config.config import load_config
from feeder._stream.catalog import StreamCatalog
from tests.support.corpora import clip_id
from tests.support.streams import fetch, stream


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"batch_sise": 3}, r"\[streams.train\]: unknown setting `batch_sise`.*mean `batch_size`"),
        ({"batch_size": "32"}, r"`batch_size = '32'` is not valid. Expected `int`, got a string"),
        ({"batch_size": 0}, r"`batch_size = 0` is not valid.*>= 1"),
        ({"batch_seconds": 9}, "both set; keep"),
        ({"min_seconds": 9, "max_seconds": 1}, "`min_seconds` is above"),
        ({"split": "test"}, "one of 'dev', 'train'|one of 'train', 'dev'"),
        ({"recipe": "vitz"}, "unknown recipe `vitz`. Did you mean `vits`"),
        ({"recipe": "mine.toml"}, r"no file .*mine.toml"),
        ({"corpora": ["mian"]}, "unknown corpus `mian`. Did you mean `main`"),
        ({"weights": {"other": 1}}, "one number for each of the stream's corpora: main"),
        ({"temperature": 2}, "`temperature` needs `balance"),
        ({"fields": {"mel": {"n_mel": 3}}}, "field `mel`: unknown setting `n_mel`"),
        ({"fields": {"mel": {"preset": "vokos"}}}, "Did you mean `vocos`"),
        ({"fields": {"mel": {"fmax": 1e5}}}, "fmax=100000: must be at most"),
        ({"fields": {"new": {}}}, "field `new`: the setting `kind` is missing"),
        ({"fields": {"new": {"kind": "melspec"}}}, "one of .*'mel'"),
        ({"fields": {"new": 3}}, "must be a table"),
        ({"fields": {"mel_lengths": {"kind": "speaker"}}}, "already adds `mel_lengths`"),
        ({"fields": {"txet": {"kind": "column"}}}, "no column `txet`. Did you mean `text`"),
        ({"fields": {"tokens": {"pad_value": 0.5}}}, "whole number"),
        ({"fields": {"tokens": {"pad_value": 1e30}}}, "whole number"),
        ({"symbols": "~nobody/table.txt"}, "no table file"),
        ({"symbols": "a\0b"}, "NUL"),
        ({"text_function": "tokenize:mine"}, "tokenize.py has no `mine`"),
        ({"crop_samples": 1000}, "multiple of the hop length, 256"),
        ({"symbols": "nowhere.txt"}, r"no table file .*nowhere.txt"),
        ({"text_function": "no_such_module:f"}, "Cannot load.*no_such_module"),
        ({"text_function": "__main__:f"}, "a module that the daemon can import"),
        ({"text_function": "builtins:len"}, "must return a string or a list of strings"),
    ],
)
def test_a_wrong_setting_is_named_with_its_remedy(corpus, train, message):
    with pytest.raises(SettingsError, match=message):
        stream(corpus, **train)


def test_a_recipe_file_can_build_on_another(tmp_path, corpus):
    (tmp_path / "mine.toml").write_text('recipe = "tts"\nbatch_seconds = 9\nfields.mel.n_mels = 20')
    mine = stream(corpus, tmp_path, recipe="mine.toml", batch_size=2)
    assert fetch(mine, clip_id(0))["mel"].shape[1] == 20
    assert mine.config.settings.layout().batch_size == 2
    (tmp_path / "mine.toml").write_text('recipe = "mine.toml"')
    with pytest.raises(SettingsError, match="builds on itself"):
        stream(corpus, tmp_path, recipe="mine.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(tmp_path, corpus, encoding):
    (tmp_path / "données").mkdir()
    (tmp_path / "données/list.txt").write_text(f"{corpus.parent / clip_id(0)}|abc\n")
    text = "[corpora.a]\r\npath = 'données\\list.txt'\r\n[streams.train]\r\nrecipe = 'tts'\r\n"
    (tmp_path / "config.toml").write_bytes(text.encode(encoding))
    assert StreamCatalog(load_config(tmp_path / "config.toml")).latest["train"].info()["clips"] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[corpora.a]\npath = "C:\\Users\\me"', "line 2.*forward slashes"),
        ("[corpora.a]\npath = \u201cdata\u201d", "line 2.*curly quotes"),
        ("[streams.a]\nbatch_seconds = 2,5", "line 2.*decimals with a point"),
        ("[Server]", "unknown setting `Server`. Did you mean `server`"),
        ("", r"needs a \[corpora.NAME\] table"),
        ("corpora.a.path = 'gone'\nstreams.b.recipe = 'tts'", r"\[corpora.a\]: there is no corpus"),
    ],
)
def test_a_broken_config_file(tmp_path, text, message):
    (tmp_path / "config.toml").write_text(text, encoding="utf-8")
    with pytest.raises(SettingsError, match=message):
        load_config(tmp_path / "config.toml")


def test_a_recipes_path_is_read_like_any_other(tmp_path, corpus):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/mine.toml").write_text('recipe = "vits"')
    assert "spec" in stream(corpus, tmp_path, recipe="recipes\\mine.toml").info()["fields"]
