"""The examples in the README and in the pages about corpora."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from feeder._config.recipes import tomllib
from tests.support.corpora import RATE, make_corpus
from tests.support.docs import TTS, blocks, first_batch, shell, write
from tests.support.processes import ROOT, feeder

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@pytest.mark.parametrize("has_text", [True, False])
def test_the_readme_s_path_from_a_clone_to_batches(corpus, tmp_path, has_text):
    (script,), (example,) = (blocks(ROOT / "README.md", name) for name in ("sh", "python"))
    _, install, *steps = script.splitlines()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert re.fullmatch(r'pip install "\.\[(\w+)\]"', install)[1] in extras
    (clone := tmp_path / "clone").mkdir()
    shutil.copy(ROOT / "config.toml", clone)
    source = corpus.parent if has_text else shutil.copytree(corpus.parent / "wavs", tmp_path / "a")
    script = "\n".join([*steps, f"python -c {shlex.quote(example)}"])
    printed = shell(script.replace("path/to/corpus", str(source)), cwd=clone)
    assert re.search(r"torch.Size\(\[\d+, 80, \d+\]\)", printed)


def test_the_page_on_checking(tmp_path):
    corpus = make_corpus(tmp_path / "corpus", 8)
    soundfile.write(tmp_path / "corpus/wavs/003.wav", np.zeros(RATE), RATE)
    shell(
        "".join(blocks("reference/commands.md", "sh")).replace("~/data/LJSpeech-1.1", str(corpus))
    )
    assert Path("batch.html").exists()
    assert "wavs/003.wav" in Path("exclude.txt").read_text().splitlines()


def test_the_page_on_corpora(tmp_path):
    listed, parts, *_ = blocks("reference/corpora.md", "toml")  # tests/corpus runs the others
    make_corpus(tmp_path / "data", 4).rename("data/filelist.txt")
    assert len(first_batch(write("listed.toml", listed + TTS)).ids) == 4

    Path("songs").mkdir()
    soundfile.write("songs/talk.wav", np.full(130_000, 0.1), RATE)
    whole = "[streams.train]\nfields.wav = { kind = 'waveform', sample_rate = 22050 }\n"
    assert sorted(first_batch(write("parts.toml", parts + whole))["wav_lengths"]) == [2000, 128_000]

    manifest = write("songs/spans.jsonl", *blocks("reference/corpora.md", "json"))
    (item,) = json.loads(feeder("check", manifest, "--json", "--items").stdout)["items"]
    assert (item["id"], item["seconds"]) == ("talk.wav@1.5-4.25", pytest.approx(2.75, abs=1e-3))
