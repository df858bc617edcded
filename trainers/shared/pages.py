"""Reads the blocks of code from a page in docs/trainers."""

import re
from pathlib import Path

from trainers.shared.errors import CheckError

ROOT = Path(__file__).resolve().parents[2]


class Page:
    """A page's blocks. It notes which were taken, so that none can stay untested."""

    def __init__(self, name: str, change: tuple[str, str] | None = None) -> None:
        """`change` replaces one text by another in every block."""
        self._name = name
        text = (ROOT / "docs" / "trainers" / name).read_text(encoding="utf-8")
        self._blocks = []
        heading = None
        for found in re.finditer(r"^## ([^\n]*)|^```(\w+)\n(.*?)^```", text, re.S | re.M):
            if found[1]:
                heading = found[1]
            else:
                code = found[3].replace(*change) if change else found[3]
                self._blocks.append((heading, found[2], code))
        self._taken = set()

    def blocks(self, language: str, heading: str | None = None) -> list[str]:
        """The blocks under a `##` heading, or above the first. Unpack them, to check the count."""
        self._taken.add((heading, language))
        return [code for *place, code in self._blocks if place == [heading, language]]

    def require_all_taken(self, other_headings: tuple[str, ...]) -> None:
        for heading, language, code in self._blocks:
            if (heading, language) not in self._taken and heading not in other_headings:
                raise CheckError(f"{self._name} has a block that is not applied:\n{code}")
