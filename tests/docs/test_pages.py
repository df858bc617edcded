import re

import pytest

from feeder._collate.spec import BatchSettings
from feeder._config.config import ServerSettings, StreamSettings, SubsetSettings, parse_config
from feeder._config.recipes import RECIPES, tomllib
from feeder._corpus.settings import CorpusSettings
from feeder._dsp.spectrogram.settings import MelSettings, SpectrumSettings
from feeder._features import settings, transforms
from feeder._features.batched_call import BatchedCallSettings
from feeder._features.kinds.sequence import PartSettings
from feeder._features.registry import KINDS
from feeder._sampling.settings import SamplerSettings, SplitSettings
from tests.support.docs import PAGES, blocks
from tests.support.processes import ROOT

FIELD_BLOCKS = {block for kind in KINDS.values() for block in kind.groups} - {BatchedCallSettings}
PROSODY_BLOCKS = {*KINDS["pitch"].groups, *KINDS["durations"].groups} - {*KINDS["mel"].groups}
SEQUENCE_BLOCKS = {*KINDS["sequence"].groups, *KINDS["labels"].groups} - {*KINDS["mel"].groups}
BLOCKS = {
    "reference/settings.md": [
        ServerSettings,
        StreamSettings,
        SamplerSettings,
        SplitSettings,
        SubsetSettings,
    ],
    "reference/fields.md": [
        *(BatchSettings, settings.MaskSettings, transforms.CommonTransformSettings),
        *transforms.TRANSFORMS.values(),
        *(FIELD_BLOCKS - PROSODY_BLOCKS - SEQUENCE_BLOCKS - {MelSettings, SpectrumSettings}),
    ],
    "reference/sequences.md": [*SEQUENCE_BLOCKS, PartSettings],
    "guides/making-tokens.md": [BatchedCallSettings],
    "guides/feature-store.md": PROSODY_BLOCKS,
    "reference/corpora.md": [CorpusSettings],
    "reference/mel-presets.md": [MelSettings],
}


@pytest.mark.parametrize("page", BLOCKS)
def test_every_setting_is_documented(page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    names = [name for block in BLOCKS[page] for name in block.__struct_fields__]
    assert [name for name in names if not re.search(rf"`{name}\b", text)] == []


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text("utf-8")):
            target = (page.parent / path if path else page).read_text("utf-8")
            headings = re.findall(r"^#+ (.*)", target, re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in ("", *anchors), f"{page.name}: {path}#{anchor}"


@pytest.mark.parametrize(
    "example", [pytest.param(b, id=page.name) for page in PAGES for b in blocks(page, "toml")]
)
def test_examples_of_settings_are_valid(example, tmp_path):
    tables = tomllib.loads(example)
    corpora = tables.get("corpora", {"main": {}})
    streams = tables.get("streams", {"train": {}})
    tables["corpora"] = {name: corpus | {"path": "."} for name, corpus in corpora.items()}
    tables["streams"] = {name: {"recipe": "tts"} | stream for name, stream in streams.items()}
    assert list(parse_config(tables, tmp_path, "example").streams) == list(streams)


def test_every_recipe_has_a_row():
    rows = re.findall(
        r"^\| (`.*?) \|", (ROOT / "docs" / "reference/recipes.md").read_text("utf-8"), re.M
    )
    listed = re.findall(r"`(.*?)`", "".join(rows))
    assert {path.stem for path in RECIPES.glob("*.toml")} - set(listed) == set()
