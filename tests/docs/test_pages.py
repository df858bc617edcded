import re

import pytest

from feeder._config.config import parse_config
from feeder._config.recipes import RECIPES, tomllib
from tests.support.docs import PAGES, blocks
from tests.support.processes import ROOT


def anchors(page):
    """The anchors that GitHub gives to the headings of a page."""
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {path}#{anchor}")
    assert not broken, "\n".join(["These links lead nowhere:", *broken])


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
