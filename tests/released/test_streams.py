"""Fingerprints, batches and store keys are those of the release."""

import json
from functools import cache
from pathlib import Path

import pytest

import feeder
from tests.released import newer, observe
from tests.released.cases import GROUPS

GROUP_OF = {name: group for group, (streams, _) in GROUPS.items() for name in streams}


@pytest.fixture(scope="module")
def describe(golden_corpora):
    """One daemon serves all streams of a group."""
    describe_group = cache(lambda group: observe.describe_group(golden_corpora, group))
    return lambda name: describe_group(GROUP_OF[name])[name]


@pytest.fixture(scope="module")
def stores(golden_corpora):
    return observe.describe_stores(golden_corpora)


def test_every_built_in_recipe_has_expected_values(expected):
    recipes = {file.stem for file in Path(feeder.__file__).parent.glob("recipes/*.toml")}
    cases = {own.get("recipe") for streams, _ in GROUPS.values() for own in streams.values()}
    released = cases - {None}
    assert recipes == released | {own["recipe"] for own in newer.RECIPES.values()}
    assert released <= expected["streams"].keys() & expected["stores"].keys()
    assert not newer.RECIPES.keys() & expected["streams"].keys()


def test_every_expected_value_has_a_case(expected):
    assert expected["streams"].keys() == GROUP_OF.keys()
    assert expected["stores"].keys() == observe.stored_streams().keys()
    assert {file.stem for file in newer.FOLDER.glob("*.json")} == newer.RECIPES.keys()


@pytest.mark.parametrize("name", GROUP_OF)
def test_a_stream_has_the_released_fingerprint_and_batches(name, describe, expected):
    found, released = describe(name), expected["streams"][name]
    assert found["fingerprint"] == released["fingerprint"]
    assert found["steps"] == released["steps"]
    observe.assert_same_batches(found, released)


@pytest.mark.parametrize("name", newer.RECIPES)
def test_a_newer_recipe_has_the_values_that_it_was_added_with(name, golden_corpora):
    first = json.loads((newer.FOLDER / f"{name}.json").read_text("utf-8"))
    found = newer.describe(golden_corpora, name)
    for part in ("fingerprint", "steps", "store"):
        assert found[part] == first[part]
    observe.assert_same_batches(found, first)


@pytest.mark.parametrize("name", observe.stored_streams())
def test_a_stream_has_the_released_store_keys(name, stores, expected):
    assert stores[name] == expected["stores"][name]


@pytest.mark.usefixtures("stores")
def test_what_is_found_in_files_of_arrays_is_cached_as_released(golden_corpora, expected):
    assert observe.describe_findings(golden_corpora) == expected["findings"]
