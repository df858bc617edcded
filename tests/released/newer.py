"""The recipes that are newer than the release. Add cases; change none.

The release cannot run them, so their values are recorded from the working tree, once:

    python -m tests.released.newer

That writes a file in `newer_values/` for each case that has none, and never changes a file.
"""

import json
import tempfile
from pathlib import Path

from tests.released import corpora, observe
from tests.released.cases import recipes

FOLDER = Path(__file__).with_name("newer_values")

RECIPES = {
    **recipes("vits-single vits-multi", "vits-list", symbols="symbols.json"),
    **recipes("sovits-s1", "sovits-s1", symbols="symbols.json"),
    **recipes("vocoder-fine-tuning vocoder-fine-tuning-whole", "long"),
    **recipes("packed-lm", "tokens", pack_length=64),
    **recipes("orpheus llasa", "tokens"),
    **recipes("cosyvoice2", "tokens", tokenizer="tokenizer.json", batch_seconds=5),
    **recipes("zipvoice", "tokens", symbols="symbols.json", batch_seconds=5),
    "related": {
        "recipe": "zipvoice",
        "corpora": ["tokens"],
        "symbols": "symbols.json",
        "batch_tokens": 400,
        "budget_field": "features",
        "related": {"prompt": {"same": "speaker"}, "other": {}},
        "transforms": [
            {"kind": "reverb", "from": "other", "probability": 0.5},
            {"kind": "mix", "from": "other", "snr_db": [0, 9]},
        ],
        "fields": {"prompt": {"kind": "tokens", "from": "prompt", "pad_side": "left"}},
    },
}


def describe(root, name):
    """The stream's fingerprint and batches, and the keys of what it stores."""
    config = observe.write_config(root, f"newer-{name}", {name: RECIPES[name]})
    observe.prepare(root, config)
    with observe.serve(root, config) as address:
        stream = observe.describe_stream(address, name)
    return stream | {"store": observe.describe_store(root / "stores" / f"newer-{name}")}


def main():
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder).resolve()
        corpora.write_all(root)
        for name in RECIPES:
            if not (file := FOLDER / f"{name}.json").exists():
                file.write_text(json.dumps(describe(root, name)) + "\n", "utf-8")


if __name__ == "__main__":
    main()
