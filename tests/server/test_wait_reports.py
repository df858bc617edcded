"""A request that waits long says what it waits for, and who holds that."""

import re
import time

from tests.support.corpora import make_corpus, write_config
from tests.support.processes import PATIENCE, feeder, patched_daemon
from tests.support.wire import RawClient

# Builds never end, and neither does the planning of epoch 7.
BLOCKED = """
from feeder._core import waits
waits.LONG_SECONDS = waits.CHECK_SECONDS = handler._WARNING_SECONDS = 0.1
BatchBuilder.build = slowed(BatchBuilder.build, 1000)
Stream.plan = slowed(Stream.plan, 1000, when=lambda _, epoch: epoch.number == 7)
"""


def await_cause(client, pattern):
    deadline = time.monotonic() + PATIENCE
    while not re.search(pattern, cause := client.ask("hello")["waiting_for"] or ""):
        assert time.monotonic() < deadline, cause


def test_builds_workers_the_queue_and_plans_are_named(tmp_path):
    fields = {"audio": {"kind": "waveform", "sample_rate": 22_050}}
    streams = {name: {"fields": fields, "batch_size": 8} for name in ("train", "dev")}
    streams["small"] = {"fields": {"tokens": {"kind": "tokens"}}, "batch_size": 1}
    server = {"workers": 2, "queue_mb": 1}  # a batch of audio takes over half of it
    config = write_config(tmp_path, make_corpus(tmp_path, 8), server=server, **streams)
    report = {"trainer": "node1", "batches_per_second": 0, "waiting": 0, "cause": None}
    with (
        patched_daemon(config, BLOCKED) as daemon,
        RawClient(daemon.address) as first,
        RawClient(daemon.address) as second,
        RawClient(daemon.address) as third,
    ):
        first.send("want", epoch=first.epoch(), step=0, rank=0, report=report)
        await_cause(first, r"of node1 has waited \d+ s for its batch of .* `train` to be built")

        second.send("want", epoch=second.epoch("dev"), step=0, rank=0)
        await_cause(second, r"free space in the queue. 0.\d MB are held for node1")
        daemon.expect("free space in the queue")
        second.send("goodbye")

        epoch = second.epoch("small")
        second.send("want", epoch=epoch, step=0, rank=0)
        await_cause(second, "its batch of .* to be built")
        third.send("want", epoch=epoch, step=1, rank=0)
        await_cause(third, "a free worker. Batches being built: 1 of `train`, 1 of `small`")
        third.send("goodbye")

        third.send("measure", epoch=third.epoch(number=7))
        await_cause(third, r"the plan of epoch 7 of the stream `train`, which began \d+ s ago")
        assert "the plan of epoch 7" in feeder("status", daemon.address).stdout
