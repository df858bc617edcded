"""The docs' pages, their blocks of code, and ways to run those."""

import os
import re
import shlex
import sys
from pathlib import Path

from tests.support.batches import numpy_loader
from tests.support.processes import ROOT, Process

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TTS = '[streams.train]\nrecipe = "tts"\n'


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


def shell(script, **options):
    """Runs it with this environment's programs, and returns what it printed."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    with Process(["bash", "-ec", script], env, **options) as process:
        assert process.wait() == 0, process.log
    return process.log


def first_batch(config, stream="train"):
    with numpy_loader(config, stream) as loader:
        return next(iter(loader))


def write(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return name


def _blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
