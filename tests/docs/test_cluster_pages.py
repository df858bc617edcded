"""The examples in the pages about several nodes, bottlenecks and operations."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.support.corpora import write_config
from tests.support.docs import blocks, commands, shell
from tests.support.processes import ROOT, Process

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def test_the_page_on_operations(corpus, tmp_path, start):
    serving, pruning, _, _, keys = blocks("reference/operations.md", "sh")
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
    page = "reference/batches.md" if program == "python" else "guides/several-nodes.md"
    (script,) = (block for block in blocks(page, "sh") if block.startswith(program))
    shutil.copytree(ROOT / "docs/examples", "docs/examples")
    for name in ("client.py", "config.toml"):
        shutil.copy(ROOT / name, name)
    shell(script.replace("torchrun", "torchrun --standalone --local-addr 127.0.0.1"))
    assert Path("run.pt" if program == "torchrun" else "checkpoints").exists()
