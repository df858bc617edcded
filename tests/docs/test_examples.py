"""Checks that hold for the examples on all pages."""

import re
import shlex
import subprocess
from collections import Counter

import pytest
import typer

from feeder._cli import app
from tests.support.docs import PAGES, blocks
from tests.support.processes import PATIENCE

# What other tests run. Slurm, systemd and Ray get only their syntax checked.
EXAMPLES = {
    "README.md": {"sh": 1, "python": 1},
    "bottleneck.md": {"toml": 1, "python": 1, "sh": 3, "text": 4},
    "bucket.md": {"sh": 2, "toml": 1, "python": 1},
    "feature-store.md": {"toml": 2, "sh": 2, "python": 2},
    "making-tokens.md": {"toml": 1, "python": 2, "sh": 2},
    "own-format.md": {"python": 1, "toml": 1},
    "several-nodes.md": {"toml": 1, "python": 2, "sh": 2},
    "token-models.md": {"python": 2, "toml": 2, "text": 1},
    "transformers.md": {"toml": 3, "python": 3},
    "your-corpus.md": {"sh": 2, "python": 1, "toml": 1},
    "your-trainer.md": {"toml": 1, "python": 1, "sh": 3, "text": 1},
    "quickstart.md": {"sh": 2, "toml": 1, "python": 1, "text": 1},
    "batches.md": {"python": 1, "sh": 1},
    "corpora.md": {"toml": 5},
    "fields.md": {"toml": 8, "python": 1},
    "loader.md": {"python": 3},
    "manifests.md": {"csv": 1, "text": 1, "toml": 1, "json": 2},
    "mel-presets.md": {"toml": 1},
    "operations.md": {"sh": 5, "ini": 1},
    "prepared-data.md": {"json": 1, "python": 1},
    "prosody.md": {"toml": 1},
    "recipes.md": {"toml": 15, "python": 5},
    "sampling.md": {"toml": 5},
    "sequences.md": {"toml": 2},
    "settings.md": {"toml": 1},
    "text.md": {"json": 1, "toml": 3, "python": 1},
    # The pages in docs/trainers. `make trainers` runs them in the trainers' own code too.
    "checks.md": {"sh": 2},
    "f5-tts.md": {"toml": 1, "python": 8},
    "gpt-sovits-s1.md": {"toml": 1, "python": 2},
    "vits.md": {"toml": 2, "python": 5},
    "gpt-sovits.md": {"toml": 1, "python": 1},
    "hifi-gan.md": {"toml": 2, "python": 4},
    "matcha-tts.md": {"toml": 2, "python": 2},
}


COMMANDS = {
    line
    for page in PAGES
    for block in blocks(page, "(?:sh|ini)")
    for line in re.findall(r"(?:^|srun \S+ |/bin/)feeder (.*)", block, re.MULTILINE)
}


def test_no_example_is_without_a_test():
    pages = [page for page in PAGES if page.name not in ("performance.md", "architecture.md")]
    found = {p.name: Counter(re.findall(r"^```(\w+)", p.read_text("utf-8"), re.M)) for p in pages}
    assert {name: counts for name, counts in found.items() if counts} == EXAMPLES


def test_shell_examples_are_well_formed():
    for block in (block for page in PAGES for block in blocks(page, "sh")):
        subprocess.run(["bash", "-n", "-c", block], check=True, timeout=PATIENCE)


@pytest.mark.parametrize("line", sorted(COMMANDS))
def test_commands_have_the_options_shown(line):
    name, *words = shlex.split(line, comments=True)
    command = typer.main.get_command(app).commands[name]
    known = {option for parameter in command.params for option in parameter.opts}
    assert {word for word in words if word.startswith("--")} <= known
