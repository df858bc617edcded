"""The examples in the quick start and in the pages about the Loader."""

import pytest
import torch

from feeder import Loader
from tests.support.corpora import write_config
from tests.support.docs import blocks

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


class Model(torch.nn.Linear):
    steps = 0

    def forward(self, tokens, mel, lengths):
        self.steps += 1
        return super().forward(mel.mT).sum() / lengths.sum()


def test_the_loader_s_page(corpus, tmp_path):
    write_config(tmp_path, corpus)
    training, largest, endless = blocks("reference/loader.md", "python")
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
