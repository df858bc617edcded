"""The docs' examples, run as they are written. test_recipe_examples.py runs those of recipes.md."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import typer

from feeder import Loader
from feeder._cli import app
from feeder._config.recipes import tomllib
from tests.support.batches import numpy_loader
from tests.support.corpora import RATE, make_corpus, write_config
from tests.support.ctc import make_ctc_model
from tests.support.docs import PAGES, blocks, commands
from tests.support.processes import PATIENCE, ROOT, Process, feeder

# What is run, here or for recipes.md. Slurm, systemd and Ray get only their syntax checked.
EXAMPLES = {
    "README.md": {"sh": 1, "python": 1},
    "batches.md": {"python": 1, "sh": 2},
    "buckets.md": {"toml": 1, "sh": 1, "python": 1},
    "checking.md": {"sh": 2},
    "corpora.md": {"toml": 6, "json": 1, "python": 1},
    "fields.md": {"toml": 4, "python": 1},
    "loader.md": {"python": 3},
    "making-tokens.md": {"toml": 1, "python": 1, "sh": 1},
    "mel-presets.md": {"toml": 1},
    "multi-node.md": {"sh": 3, "python": 1},
    "operations.md": {"sh": 5, "ini": 1, "text": 3},
    "prepared-data.md": {"json": 1, "python": 1},
    "recipes.md": {"toml": 15, "python": 5},
    "sequences.md": {"toml": 1, "text": 1},
    "store.md": {"toml": 2, "sh": 2, "python": 1},
    "tokens.md": {"toml": 2, "python": 1, "text": 1},  # in tests/frameworks/test_packing.py
    "transformers.md": {"toml": 2, "python": 3},
    # The pages in docs/trainers. `make trainers` runs them in the trainers' own code too.
    "checks.md": {"sh": 2},
    "f5-tts.md": {"toml": 1, "python": 8},
    "gpt-sovits-s1.md": {"toml": 1, "python": 2},
    "vits.md": {"toml": 2, "python": 5},
    "gpt-sovits.md": {"toml": 1, "python": 1},
    "hifi-gan.md": {"toml": 2, "python": 4},
    "matcha-tts.md": {"toml": 2, "python": 2},
}
TTS = '[streams.train]\nrecipe = "tts"\n'
COMMANDS = {
    line
    for page in PAGES
    for block in blocks(page, "(?:sh|ini)")
    for line in re.findall(r"(?:^|srun \S+ |/bin/)feeder (.*)", block, re.MULTILINE)
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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
    shell("".join(blocks("checking.md", "sh")).replace("~/data/LJSpeech-1.1", str(corpus)))
    assert Path("batch.html").exists()
    assert "wavs/003.wav" in Path("exclude.txt").read_text().splitlines()


def test_the_page_on_corpora(tmp_path):
    listed, parts, *_ = blocks("corpora.md", "toml")  # tests/corpus runs the others
    make_corpus(tmp_path / "data", 4).rename("data/filelist.txt")
    assert len(first_batch(write("listed.toml", listed + TTS)).ids) == 4

    Path("songs").mkdir()
    soundfile.write("songs/talk.wav", np.full(130_000, 0.1), RATE)
    whole = "[streams.train]\nfields.wav = { kind = 'waveform', sample_rate = 22050 }\n"
    assert sorted(first_batch(write("parts.toml", parts + whole))["wav_lengths"]) == [2000, 128_000]

    manifest = write("songs/spans.jsonl", *blocks("corpora.md", "json"))
    (item,) = json.loads(feeder("check", manifest, "--json", "--items").stdout)["items"]
    assert (item["id"], item["seconds"]) == ("talk.wav@1.5-4.25", pytest.approx(2.75, abs=1e-3))


def test_the_page_on_sequences():
    write("codes.jsonl", *blocks("prepared-data.md", "json"))
    write("symbols.json", json.dumps([*"Go n.", "<|speech|>"]))
    settings = 'corpora.main.path = "codes.jsonl"\n[streams.train]\nsymbols = "symbols.json"\n'
    batch = first_batch(write("config.toml", settings + blocks("sequences.md", "toml")[0]))
    codes = [128266 + code for code in (17, 4096 + 903, 5, 4096 + 12, 88, 4096 + 4)]
    assert batch["input_ids"].tolist() == [[128259, 0, 1, 2, 1, 3, 4, 5, *codes, 128258]]
    assert batch["labels"].tolist() == [[*[-100] * 8, *codes, 128258]]


def test_the_page_on_prepared_data():
    Path("made").mkdir()
    audio, mel = np.zeros(2560, np.float32), np.ones((10, 80), np.float32)
    exec(*blocks("prepared-data.md", "python"), {"np": np, "audio": audio, "mel": mel})
    shell("feeder init made")
    batch = first_batch("config.toml")
    assert (batch["mel"].shape, batch["audio"].shape) == ((1, 80, 10), (1, 2560))


def test_the_page_on_presets(corpus):
    (example,) = blocks("mel-presets.md", "toml")
    with numpy_loader(write("a.toml", f"corpora.a.path = '{corpus}'\n{TTS}{example}")) as loader:
        mel = loader.info["fields"]["mel"]
    assert (mel["shape"][1], mel["sample_rate"]) == (80, 24_000)


def test_the_page_on_operations(corpus, tmp_path, start):
    serving, pruning, _, _, keys = blocks("operations.md", "sh")
    shell(keys)
    write_config(tmp_path, corpus, server={"keys": "keys", "cache": "cache"})
    shell(pruning)
    (_, _, config), (_, *status) = commands(serving)
    address = start(config).address
    status = [address if word.startswith("tcp://") else word for word in status]
    with Process([sys.executable, "-m", "feeder", *status, "--keys", "keys/bob.secret"]) as watch:
        watch.expect("batches sent", count=2)


@pytest.mark.parametrize("program", ["torchrun", "python", "accelerate"])
def test_the_example_trainers(program, tmp_path):
    page = "batches.md" if program == "python" else "multi-node.md"
    (script,) = (block for block in blocks(page, "sh") if block.startswith(program))
    shutil.copytree(ROOT / "docs/examples", "docs/examples")
    for name in ("client.py", "config.toml"):
        shutil.copy(ROOT / name, name)
    shell(script.replace("torchrun", "torchrun --standalone --local-addr 127.0.0.1"))
    assert Path("run.pt" if program == "torchrun" else "checkpoints").exists()


def test_the_page_on_the_store(tmp_path):
    # A folder of the model's name stands in for the hub.
    make_ctc_model(tmp_path / "facebook/wav2vec2-base-960h", [*"ABCDEFGH|", "<pad>"], layers=6)
    make_corpus(tmp_path / "LJSpeech-1.1", 4)
    fastspeech, ssl = blocks("store.md", "toml")
    prepare, prune = blocks("store.md", "sh")
    write("ssl_features.py", *blocks("store.md", "python"))
    write("b.toml", fastspeech.partition("[streams")[0] + ssl)
    write("config.toml", fastspeech)
    shell(prepare + prepare.replace("config", "b") + prune.replace("a.toml", "config.toml"))
    batch = first_batch("config.toml")
    np.testing.assert_array_equal(batch["durations"].sum(axis=1), batch["mel_lengths"])
    assert first_batch("b.toml")["ssl"].dtype == np.float16


class Model(torch.nn.Linear):
    steps = 0

    def forward(self, tokens, mel, lengths):
        self.steps += 1
        return super().forward(mel.mT).sum() / lengths.sum()


def test_the_loader_s_page(corpus, tmp_path):
    write_config(tmp_path, corpus)
    training, largest, endless = blocks("loader.md", "python")
    names = {"epochs": 2, "model": (model := Model(80, 1))}
    exec(training.replace('"auto"', '"cpu"'), names)
    assert model.steps == 2 * 60 // 4
    with Loader("config.toml") as names["loader"]:
        exec(largest, names)
        assert model.steps > 30
        exec(endless.replace("...", "if batch.epoch == 2: break"), names)
    assert (names["batch"].epoch, names["batch"].step) == (2, 0)


def test_the_page_on_batches(daemon):
    """tests/tools/test_check_gpu.py runs its command."""
    with Loader(daemon.address) as loader:
        names = {"loader": loader, "model": lambda mel, **_: mel}
        exec(*blocks("batches.md", "python"), names)
    assert torch.equal(names["real_outputs"], names["batch"]["mel"])
    assert set(names["batch"]) - set(names["inputs"]) == {"speaker"}


def test_the_page_on_fields(corpus, tmp_path):
    (tmp_path / "mine.py").write_text(*blocks("fields.md", "python"))
    names = ("changed", "augmented", "own")
    tables = [each for each in blocks("fields.md", "toml") if "related" not in each]
    streams = (
        block.replace("streams.train", f"streams.{name}")
        for name, block in zip(names, tables, strict=True)
    )
    config = tmp_path / "config.toml"
    config.write_text(f"corpora.main.path = '{corpus}'\n{''.join(streams)}")

    changed, augmented, own = (first_batch(config, name) for name in names)
    assert list(changed) == ["tokens", "tokens_lengths", "mel", "mel_lengths", "text"]
    assert (changed["mel"].shape[1], changed["mel"].shape[2] % 32) == (100, 0)
    assert augmented.ids == own.ids
    assert (augmented["mel_lengths"] != own["mel_lengths"]).any()
    np.testing.assert_allclose(own["loudness"], own["mel"].mean(axis=1), atol=1e-5)
