"""Records `expected.json` and the saved cache and store, by running a checkout of the release.

    git worktree add ../release 344ea35
    python -m tests.released.record ../release

Run it only to add cases, and never on the working tree. In `expected.json` it must only add lines.
The saved cache holds the times at which files were made, so it is recorded only when the entry
`saved` is absent. `newer.py` records the recipes that the release does not have.
"""

import argparse
import importlib
import json
import sys
import tempfile
from pathlib import Path

EXPECTED = Path(__file__).with_name("expected.json")


def import_release(checkout):
    if checkout == Path(__file__).resolve().parents[2]:
        sys.exit("That is the working tree. Name a separate checkout of the release.")
    sys.path.insert(0, str(checkout))
    feeder = importlib.import_module("feeder")
    sys.path.remove(str(checkout))
    if Path(feeder.__file__).parents[1] != checkout:
        sys.exit(f"{checkout} has no package `feeder`. Name a checkout of the release.")


def with_a_line_for_each_case(sections):
    def lines(cases):
        return ",\n".join(f"  {json.dumps(name)}: {json.dumps(cases[name])}" for name in cases)

    body = ",\n".join(f' "{name}": {{\n{lines(cases)}\n }}' for name, cases in sections.items())
    return f"{{\n{body}\n}}\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="a checkout of the release")
    import_release(parser.parse_args().checkout.resolve())
    from tests.released import cases, corpora, observe, saved

    earlier = json.loads(EXPECTED.read_text("utf-8")) if EXPECTED.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder).resolve()
        corpora.write_all(root / "all")
        sections = {
            "saved": earlier.get("saved") or saved.record(root / "saved"),
            "stores": observe.describe_stores(root / "all"),
            "findings": observe.describe_findings(root / "all"),
            "streams": {},
        }
        for group in cases.GROUPS:
            sections["streams"] |= observe.describe_group(root / "all", group)
    EXPECTED.write_text(with_a_line_for_each_case(sections), "utf-8")


if __name__ == "__main__":
    main()
