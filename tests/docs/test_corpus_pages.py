"""The examples in the README and in the pages about corpora."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import soundfile

from feeder._config.recipes import tomllib
from tests.support.corpora import RATE, make_corpus
from tests.support.docs import TTS, blocks, first_batch, shell, write
from tests.support.processes import ROOT, feeder

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def test_the_readme(capsys):
    readme = ROOT / "README.md"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = re.findall(r'pip install "\.\[(.*?)\]"', readme.read_text("utf-8"))
    assert set(",".join(extras).split(",")) <= project["optional-dependencies"].keys()
    exec(*blocks(readme, "python"), {})
    assert re.search(r"torch.Size\(\[\d+, 80, \d+\]\)", capsys.readouterr().out)


def test_the_guide_to_your_own_corpus():
    page = "guides/your-corpus.md"
    generator = np.random.default_rng(0)
    for number in range(40):
        path = Path(f"my-voices/{('ana', 'ben')[number % 2]}/{number:03}.wav")
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, generator.uniform(-0.1, 0.1, RATE) * (number != 3), RATE)
        write(path.with_suffix(".txt"), "Go on!" if number == 5 else "Go on.")
    setup, exclusion = blocks(page, "sh")
    printed = shell(f"{setup}{exclusion}python -c {shlex.quote(*blocks(page, 'python'))}")
    assert "7 symbols, speakers: ['ana', 'ben']" in printed
    assert Path("batch.html").exists()
    assert "ben/003.wav" in Path("exclude.txt").read_text().splitlines()

    write("model-symbols.json", json.dumps([*"_. Gno"]))
    corpus = Path("config.toml").read_text().partition("[streams")[0]
    batch = first_batch(write("config.toml", corpus + blocks(page, "toml")[0]))
    assert (batch["mel"].shape[1], batch["tokens"][0].tolist()) == (100, [3, 5, 2, 5, 4, 1])
    assert "ben/005.wav" not in batch.ids


def test_the_page_on_corpora(tmp_path):
    listed, parts, *_ = blocks("reference/corpora.md", "toml")  # tests/corpus runs the others
    make_corpus(tmp_path / "data", 4).rename("data/filelist.txt")
    assert len(first_batch(write("listed.toml", listed + TTS)).ids) == 4

    Path("songs").mkdir()
    soundfile.write("songs/talk.wav", np.full(130_000, 0.1), RATE)
    whole = "[streams.train]\nfields.wav = { kind = 'waveform', sample_rate = 22050 }\n"
    assert sorted(first_batch(write("parts.toml", parts + whole))["wav_lengths"]) == [2000, 128_000]


def test_the_option_in_an_error_can_be_pasted():
    soundfile.write("a.wav", np.full(100, 0.1), RATE)
    error = feeder("check", write("list.txt", "a.wav|Go on.|amy|calm")).stderr
    option = shlex.split(error.rpartition("as in: ")[2])
    assert "amy (1 clip)" in feeder("check", "list.txt", *option).stdout


def test_the_page_on_manifests():
    page = "reference/manifests.md"
    soundfile.write("talk.wav", np.full(130_000, 0.1), RATE)
    report = feeder("check", write("talk.csv", *blocks(page, "csv"))).stdout
    assert blocks(page, "text")[0] in report

    write("list.txt", "talk.wav|ana|seen|Go on.")
    write("table.csv", "path,said,notes\ntalk.wav,Go on.,Too loud.")
    names = map(write, ("speechbrain.json", "nemo.jsonl"), blocks(page, "json"))
    corpora = "".join(f"corpora.{Path(name).stem}.path = '{name}'\n" for name in names)
    write("config.toml", corpora + blocks(page, "toml")[0] + TTS)
    report = json.loads(feeder("check", "--json", "--items").stdout)
    assert {item["text"] for item in report["items"]} == {"Go on."}
    seconds = {item["id"]: item["seconds"] for item in report["items"]}
    assert (seconds["clip1"], seconds["talk.wav@1.5-4.25"]) == pytest.approx((1, 2.75), abs=1e-3)
    assert report["corpora"]["with_header"]["columns"] == {
        "path": {"read_as": "audio", "unit": None, "example": "talk.wav"},
        "said": {"read_as": "text", "unit": None, "example": "Go on."},
        "notes": {"read_as": "ignored", "unit": None, "example": "Too loud."},
    }
