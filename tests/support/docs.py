"""The docs' pages and their blocks of code."""

import re
import shlex

from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    """`page` is a path, or the name of one in docs/."""
    return _blocks((ROOT / "docs" / page).read_text(encoding="utf-8"), language)


def section(page, heading, language):
    """The blocks under a heading of the second level."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return _blocks(text.split(f"\n## {heading}\n")[1].partition("\n## ")[0], language)


def commands(block):
    """The words of each line of a shell block."""
    return [shlex.split(line, comments=True) for line in block.splitlines()]


def _blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
