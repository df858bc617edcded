import pytest

from tests.support import streams
from tests.support.prepared import PATTERN_VARIANTS, make_patterns

RECIPES = {"tacotron": "tacotron", "multispeaker": "glow-tts", "singing": "singing"} | {
    variant: "ge2e" for variant in PATTERN_VARIANTS if "speaker" in variant.split("-")
}


@pytest.mark.parametrize("variant", PATTERN_VARIANTS)
def test_a_pattern_folder_names_its_trainers_recipe_for_init(tmp_path, variant):
    make_patterns(tmp_path, variant, 2)
    catalog = streams.catalog(tmp_path, train={"fields": {"speaker": {"kind": "speaker"}}})
    assert catalog.indexes["main"].recipe == RECIPES.get(variant)
