"""The examples in the pages about several nodes, bottlenecks and operations.

The example of the guide to buckets is in tests/server/test_buckets.py.
"""

import re
import sys
from itertools import islice

import pytest
import torch

from tests.support.batches import numpy_loader
from tests.support.corpora import write_config
from tests.support.docs import blocks, commands, section, shell, write
from tests.support.processes import Process

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

DEFAULT_ADDRESS = "tcp://127.0.0.1:5555"


def test_the_page_on_operations(corpus, tmp_path, start):
    serving, _ = section("reference/operations.md", "Running a shared daemon", "sh")
    shell(*section("reference/operations.md", "Security", "sh"))
    write_config(tmp_path, corpus, server={"keys": "keys", "cache": "cache"})
    shell(*section("reference/operations.md", "Pruning the cache", "sh"))
    (_, _, config), (_, *status) = commands(serving)
    address = start(config).address
    status = [address if word.startswith("tcp://") else word for word in status]
    with Process([sys.executable, "-m", "feeder", *status, "--keys", "keys/bob.secret"]) as watch:
        watch.expect("batches sent", count=2)


def test_the_example_trainer_resumes_on_two_ranks():
    (config,), (trainer,), (command,) = (
        section("guides/several-nodes.md", "A complete example", language)
        for language in ("toml", "python", "sh")
    )
    write("train.py", trainer)
    with numpy_loader(write("config.toml", config), rank=0, world_size=2) as loader:
        list(islice(loader, 3))
        torch.save({"loader": loader.state_dict()}, "run.pt")

    log = shell(command.replace("torchrun", "torchrun --standalone --local-addr 127.0.0.1"))
    # 256 clips make 8 steps of 16 clips on each of two ranks.
    assert re.findall(r"epoch (\d+), step (\d+):", log) == [("0", "5"), ("1", "0"), ("1", "5")]
    assert set(torch.load("run.pt")) == {"model", "optimizer", "loader"}


def test_the_guide_to_bottlenecks(start):
    page = "guides/bottleneck.md"
    (config,), (trainer,) = blocks(page, "toml"), blocks(page, "python")
    terminals, bench, prepare = blocks(page, "sh")
    shown_stats, shown_status, shown_bench, _ = blocks(page, "text")
    (_, _, config_file), (_, script), status = commands(terminals)

    write(config_file, config)
    daemon = start(config_file)
    write(script, trainer.replace(DEFAULT_ADDRESS, daemon.address))
    with Process([sys.executable, script]) as training:
        training.expect("'verdict'", count=2)
        status = shell("COLUMNS=80 " + " ".join(status).replace(DEFAULT_ADDRESS, daemon.address))
    daemon.kill()

    # The numbers depend on the host, so only the labels are compared with the page.
    keys, rows = r"(?m)^[{ ]'(\w+)':", r"(?m)^(\w.*?)  +\d"
    columns = r"(?m)(?:^|(?<=  ))([A-Z][a-z/]+(?: [a-z]+)?)(?=  | *$)"
    for labels, shown, printed in [
        (keys, shown_stats, training.log),
        (columns, shown_status, status),
        (rows, shown_bench, shell(bench)),
    ]:
        assert set(re.findall(labels, shown)) == set(re.findall(labels, printed)) != set()

    write(config_file, config.replace("store = false", "store = true"))
    assert re.search(r"pitch +256 ", shell(prepare))
