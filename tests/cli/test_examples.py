"""The docs' examples, run as they are written. test_demo.py runs the README's."""

import itertools
import re
import shlex

import numpy as np
import pytest
import torch
import typer

from feeder import Loader
from feeder._cli import app
from tests.support.corpora import write_config
from tests.support.docs import PAGES, blocks

COMMANDS = {
    line
    for page in PAGES
    for block in blocks(page, "sh")
    for line in re.findall(r"(?:^|srun \S+ )feeder (.*)", block, re.MULTILINE)
}


@pytest.mark.parametrize("line", sorted(COMMANDS))
def test_commands_have_the_options_shown(line):
    name, *words = shlex.split(line.replace("[", "").replace("]", ""), comments=True)
    command = typer.main.get_command(app).commands[name]
    known = {option for parameter in command.params for option in parameter.opts}
    assert {word for word in words if word.startswith("--")} <= known


class Model(torch.nn.Linear):
    steps = 0

    def forward(self, tokens, mel, lengths):
        self.steps += 1
        return super().forward(mel.mT).sum() / lengths.sum()


def test_the_loader_s_page(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(write_config(tmp_path, corpus).parent)
    training, largest, endless = blocks("loader.md", "python")
    names = {"epochs": 2, "model": (model := Model(80, 1)), "itertools": itertools}
    exec(training.replace('"cuda"', '"cpu"'), names)
    assert model.steps == 2 * 60 // 4
    with Loader("config.toml") as names["loader"]:
        exec(largest, names)
        assert model.steps > 30
        exec(endless.replace("...", "if batch.epoch == 2: break"), names)
    assert (names["batch"].epoch, names["batch"].step) == (2, 0)


def test_the_page_on_fields(corpus, tmp_path):
    (tmp_path / "mine.py").write_text(*blocks("fields.md", "python"))
    names = ("changed", "augmented", "own")
    streams = (
        block.replace("streams.train", f"streams.{name}")
        for name, block in zip(names, blocks("fields.md", "toml"), strict=True)
    )
    config = tmp_path / "config.toml"
    config.write_text(f"corpora.main.path = '{corpus}'\n{''.join(streams)}")

    def first_batch(stream):
        with Loader(config, stream, output="numpy") as loader:
            return next(iter(loader))

    changed, augmented, own = map(first_batch, names)
    assert list(changed) == ["tokens", "tokens_lengths", "mel", "mel_lengths", "text"]
    assert (changed["mel"].shape[1], changed["mel"].shape[2] % 32) == (100, 0)
    assert augmented.ids == own.ids
    assert (augmented["mel_lengths"] != own["mel_lengths"]).any()
    np.testing.assert_allclose(own["loudness"], own["mel"].mean(axis=1), atol=1e-5)
