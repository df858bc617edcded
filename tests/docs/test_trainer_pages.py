"""The examples in the quick start and in the pages about the Loader."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from feeder import Loader
from feeder._config.recipes import tomllib
from tests.support.corpora import write_config
from tests.support.docs import blocks, commands, section, shell, write
from tests.support.processes import ROOT

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

GUIDE = "guides/your-trainer.md"


def assert_same_output(printed, shown):
    """Losses are shown with two decimals, and may round the other way on another machine."""
    loss = r"\d+\.\d\d"
    assert re.split(loss, printed) == re.split(loss, shown)
    real, expected = ([*map(float, re.findall(loss, text))] for text in (printed, shown))
    assert real == pytest.approx(expected, abs=0.011)


def test_the_quick_start(tmp_path):
    page = "quickstart.md"
    installing, running = blocks(page, "sh")
    _, install, new_folder = installing.splitlines()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert (
        re.fullmatch(r'pip install "\.\[(\w+)\]"', install)[1] in project["optional-dependencies"]
    )
    (clone := tmp_path / "clone").mkdir()
    folder = Path(shell(f"{new_folder}; pwd", cwd=clone).strip())
    write(folder / "config.toml", *blocks(page, "toml"))
    write(folder / "train.py", *blocks(page, "python"))
    assert_same_output(shell(running, cwd=folder), *blocks(page, "text"))


def test_the_guide_s_script_resumes_at_the_end_and_in_the_middle_of_an_epoch(monkeypatch, capsys):
    write("config.toml", *blocks(GUIDE, "toml"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    saved, save = [], torch.save

    def save_and_keep(state, file):
        save(state, file)
        saved.append(Path(file).read_bytes())

    def run(command):
        monkeypatch.setattr(sys, "argv", command[1:])
        exec(*blocks(GUIDE, "python"), names := {})
        with names["train"], names["dev"]:
            return names["model"].weight

    monkeypatch.setattr(torch, "save", save_and_keep)
    first, second = commands(*section(GUIDE, "A complete example", "sh"))
    run(first)
    weights = run(second)
    assert_same_output(capsys.readouterr().out, *blocks(GUIDE, "text"))

    Path("checkpoint.pt").write_bytes(saved[0])
    assert torch.equal(run(second), weights)
    assert capsys.readouterr().out.startswith("resuming at epoch 0, step 10\n")


@pytest.mark.parametrize(
    ("heading", "checkpoint"), [("Lightning", "epoch=1-*.ckpt"), ("Accelerate", "1-*/model.*")]
)
def test_the_guide_s_commands_for_frameworks(heading, checkpoint):
    """tests/frameworks checks how these examples resume."""
    shutil.copytree(ROOT / "docs/examples", "docs/examples")
    shutil.copy(ROOT / "config.toml", "config.toml")
    shell(*section(GUIDE, heading, "sh"))
    assert list(Path("checkpoints").glob(checkpoint))


class Model(torch.nn.Linear):
    steps = 0

    def forward(self, tokens, mel, lengths):
        self.steps += 1
        return super().forward(mel.mT).sum() / lengths.sum()


def test_the_loader_s_page(corpus, tmp_path):
    write_config(tmp_path, corpus)
    training, endless, largest = blocks("reference/loader.md", "python")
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
        exec(*blocks("reference/batches.md", "python"), names)
    assert torch.equal(names["real_outputs"], names["batch"]["mel"])
    assert set(names["batch"]) - set(names["inputs"]) == {"speaker"}
