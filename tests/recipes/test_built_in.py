"""What holds for every built-in recipe, and the command that shows them."""

import re
from pathlib import Path

import pytest

from feeder import SettingsError
from feeder._cli import main
from feeder._config.config import parse_config
from feeder._config.recipes import built_in_recipes, with_recipe

RECIPES = built_in_recipes()


def printed(capsys, *arguments):
    with pytest.raises(SystemExit) as end:
        main(["recipes", *arguments])
    return end.value.code, *capsys.readouterr()


def laid_over(recipe, **settings):
    return with_recipe({"recipe": recipe, **settings}, Path(), "here")


def required_by(name):
    """Values that can be loaded, for what the recipe leaves to its user."""
    settings = {}
    for key in laid_over(name).get("requires", ()):
        *tables, last = key.split(".")
        table = settings
        for each in tables:
            table = table.setdefault(each, {})
        table[last] = {"ids": {"en": 0}, "arguments": {}}.get(last, "builtins:len")
    return settings


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_loads_and_what_is_printed_of_it_is_the_same_recipe(name, tmp_path, capsys):
    status, text, _ = printed(capsys, name)
    assert status == 0
    assert re.fullmatch(r"# [A-Z].{1,72}\.", text.splitlines()[0])
    (tmp_path / "mine.toml").write_text(text, encoding="utf-8")
    required = required_by(name)
    streams = {each: {"recipe": each, **required} for each in (name, "mine.toml")}
    config = parse_config({"corpora": {"a": {"path": "."}}, "streams": streams}, tmp_path, "c")
    built_in, saved = config.streams.values()
    # The identity imports each function that the recipe names.
    assert (built_in.sampling, built_in.batch_spec.fingerprint_parts) == (
        saved.sampling,
        saved.batch_spec.fingerprint_parts,
    )


def test_the_list_has_a_line_for_each_recipe(capsys):
    lines = dict(line.split(maxsplit=1) for line in printed(capsys)[1].splitlines())
    assert list(lines) == sorted(RECIPES)
    assert lines["vits"] == "Text, linear spectrogram and waveform, for VITS and Piper."


def test_a_recipe_is_printed_with_what_it_builds_on(capsys):
    text = printed(capsys, "waveglow-eval")[1]
    assert text.startswith(RECIPES["waveglow-eval"].read_text(encoding="utf-8"))
    assert "builds on `waveglow`" in text
    assert '\n# sampler = "endless"\n' in text


def test_an_unknown_name_gets_a_suggestion(capsys):
    status, _, error = printed(capsys, "WaveGlw")
    assert status == 1
    assert "Did you mean `waveglow`?" in error


def test_false_takes_back_a_setting_of_the_recipe():
    fields = {"mel": {"array": False, "time_first": False}, "wav": False}
    merged = laid_over("waveglow", where=False, crop_samples=False, fields=fields)
    assert not merged.keys() & {"where", "crop_samples"}
    assert "array" not in merged["fields"]["mel"]
    assert merged["fields"]["mel"]["time_first"] is merged["fields"]["wav"] is False


def test_false_is_still_an_error_where_the_recipe_sets_nothing():
    streams = {"train": {"recipe": "tts", "crop_sample": False}}
    with pytest.raises(SettingsError, match="crop_samples"):
        parse_config({"corpora": {"a": {"path": "."}}, "streams": streams}, Path(), "c")


def test_one_kind_of_crop_replaces_the_other():
    assert "crop_samples" not in laid_over("vocoder", crop_frames=4)
