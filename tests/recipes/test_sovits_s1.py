"""The recipe for GPT-SoVITS's first stage."""

import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import feeder
from feeder._config.recipes import tomllib
from tests.support import streams
from tests.support.docs import blocks
from tests.support.prepared import SOVITS_SYMBOLS
from tests.support.sovits_s1 import TOKENS_FILE, make_first_stage
from tests.support.spectra import collate

PAGE = "trainers/gpt-sovits-s1.md"
EXPERIMENT = Path("logs/my-voice")
SIZES = [(5, 20), (17, 49), (20, 50), (18, 99), (40, 100), (9, 31), (30, 77)]


@pytest.fixture(autouse=True)
def _in_a_folder_with_symbols(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("symbols.json").write_text(json.dumps(SOVITS_SYMBOLS))


def stream(**settings):
    corpus, folder = EXPERIMENT / TOKENS_FILE, Path.cwd()
    return streams.stream(corpus, folder, recipe="sovits-s1", symbols="symbols.json", **settings)


def test_two_ranks_get_upstreams_values_buckets_and_copies():
    stored = make_first_stage(EXPERIMENT, SIZES)
    (text,) = blocks(PAGE, "toml")
    config = tomllib.loads(text.replace("text.symbols2:symbols", "symbols.json"))
    served, buckets = Counter(), [[], []]
    for rank in (0, 1):
        with feeder.Loader(config, output="numpy", rank=rank, world_size=2) as loader:
            batches = list(loader)
        for batch in batches:
            clips = [stored[id] for id in batch.ids]
            phones = [list(map(SOVITS_SYMBOLS.index, clip["phones"])) for clip in clips]
            tokens = [clip["tokens"] for clip in clips]
            expected = {
                "phoneme_ids": collate(phones),
                "phoneme_ids_len": np.array(list(map(len, phones))),
                "semantic_ids": collate(tokens, pad=1024),
                "semantic_ids_len": np.array(list(map(len, tokens))),
                "bert_feature": collate([clip["bert"] for clip in clips]),
            }
            assert batch.keys() == expected.keys()
            for name, item in zip(expected, batch.as_tuple(), strict=True):
                np.testing.assert_array_equal(batch[name], expected[name], strict=True)
                np.testing.assert_array_equal(item, expected[name])
            served.update(batch.ids)
            (bucket,) = {len(each) / 25 // 2 for each in tokens}
            buckets[rank].append(bucket)
    assert served == dict.fromkeys(stored, 100 // len(SIZES))
    assert buckets[0] == buckets[1] != sorted(buckets[0])


def test_the_limits_are_upstreams():
    sizes = [(540, 1350), (541, 1350), (540, 1351), (3, 25), (3, 26), (25, 25), (26, 25)]
    names = list(make_first_stage(EXPERIMENT, sizes))
    assert streams.ids(stream()) == [names[0], names[3], names[5]]


def test_a_phone_that_the_table_lacks_leaves_its_clip_out():
    stored = make_first_stage(EXPERIMENT, SIZES)
    Path("symbols.json").write_text(json.dumps(SOVITS_SYMBOLS[:-1]))
    known = [name for name, clip in stored.items() if SOVITS_SYMBOLS[-1] not in clip["phones"]]
    assert 0 < len(known) < len(stored)
    assert streams.ids(stream()) == known


def test_without_buckets_an_epoch_has_upstreams_number_of_steps():
    make_first_stage(EXPERIMENT, SIZES)
    assert len(streams.jobs(stream(batch_size=8, buckets=[], sampler="length"))) == 13  # 98 rows


@pytest.mark.parametrize(("asked", "dpo", "rows"), [(12, True, 6), (40, False, 24)])
def test_the_documented_loader_has_upstreams_batch_size(asked, dpo, rows):
    make_first_stage(EXPERIMENT, SIZES)
    config = {
        "train_semantic_path": str(EXPERIMENT / TOKENS_FILE),
        "train": {"batch_size": asked, "if_dpo": dpo},
        "data": {"max_sec": 54, "pad_val": 2000},
    }
    names = {"os": os, "feeder": feeder, "config": config}
    exec(blocks(PAGE, "python")[0].replace("text.symbols2:symbols", "symbols.json"), names)
    with names["train_loader"] as loader:
        batches = list(loader)
    assert max(len(batch.ids) for batch in batches) == rows
    assert max(batch["semantic_ids"].max() for batch in batches) == 2000
