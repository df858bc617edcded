"""What lets one daemon serve millions of clips and speakers."""

import asyncio

from feeder._server import plan_cache
from feeder._server.plan_cache import PlanCache
from feeder._wire.limits import MAX_REPLY_HEADER_BYTES
from tests.support.batches import numpy_loader
from tests.support.corpora import clip_id, write_config
from tests.support.processes import Daemon
from tests.support.streams import catalog, fetch

TTS = {"recipe": "tts", "batch_size": 4}


def test_a_speaker_table_that_no_header_could_hold(tmp_path, corpus):
    names = [f"{number:0300}" for number in range(250_000)] + ["ann", "bob", "cy"]
    assert sum(map(len, names)) > MAX_REPLY_HEADER_BYTES
    (tmp_path / "speakers.txt").write_text("\n".join(names))
    config = write_config(tmp_path, corpus, train=TTS | {"speakers": "speakers.txt"})
    with Daemon(config) as daemon, numpy_loader(daemon.address) as loader:
        assert next(iter(loader))["speaker"].min() >= 250_000
        loader.refresh()
        assert loader.info["speakers"] == names


def test_streams_share_a_table_only_if_it_would_be_equal(tmp_path, corpus):
    (tmp_path / "speakers.txt").write_text("cy\nbob\nann\n")
    streams = catalog(
        corpus,
        tmp_path,
        train=TTS | {"split": "train", "speakers": "speakers.txt"},
        dev=TTS | {"split": "dev"},
        crops={"recipe": "vocoder", "batch_size": 4},
    ).latest
    assert streams["train"].table is streams["dev"].table is not streams["crops"].table
    assert streams["crops"].table.speaker_names == ["cy", "bob", "ann"]


def test_large_plans_are_dropped_two_epochs_later(corpus, monkeypatch):
    monkeypatch.setattr(plan_cache, "_PLAN_CACHE_BYTES", 1)
    cache = PlanCache(catalog(corpus, train=TTS))
    epochs = [(stream := cache.catalog.latest["train"]).epoch(number) for number in range(4)]
    for epoch in epochs:
        asyncio.run(cache.get_plan(stream, epoch))
    cache.close()
    assert [bool(cache.get_if_ready(epoch)) for epoch in epochs] == [False, False, True, True]


def test_a_later_chunk_of_texts_can_need_wider_codes(tmp_path, corpus):
    texts = ["".join(chr(0x4E00 + 100 * row + at) for at in range(100)) for row in range(4)]
    lines = (f"{corpus.parent / clip_id(row)}|{text}\n" for row, text in enumerate(texts))
    (tmp_path / "list.txt").write_text("".join(lines), encoding="utf-8")
    stream = catalog(tmp_path / "list.txt", train=TTS).latest["train"]
    rows = fetch(stream, *(stream.table.id(row) for row in range(4)))["tokens"]
    assert ["".join(stream.table.symbols[id] for id in row) for row in rows] == texts
