"""The recipes of language models over tokens, against their batches written out by hand."""

import numpy as np
import pyarrow.parquet
import pytest

from tests.support import streams
from tests.support.spectra import collate

EOT, TEXT_START, TEXT_END, SPEECH_START, SPEECH_END = 128009, 128258, 128259, 128260, 128261
SIZES = (5, 17, 1, 30, 12, 9, 22, 3)
ROWS = {f"r{n}": [*range(140_000 + 100 * n, 140_000 + 100 * n + s)] for n, s in enumerate(SIZES)}
LABELS = {id: [-100, *row[1:]] for id, row in ROWS.items()}


@pytest.fixture(scope="module")
def parquet(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokens") / "train.parquet"
    ids = pyarrow.array(ROWS.values(), pyarrow.list_(pyarrow.int32()))
    table = pyarrow.table({"id": list(ROWS), "input_ids": ids, "labels": list(LABELS.values())})
    pyarrow.parquet.write_table(table, path)
    return path


def assert_equal(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


def test_a_packed_row_is_what_the_flattening_collator_makes(parquet):
    transformers = pytest.importorskip("transformers")
    flatten = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batches = streams.epoch(
        streams.stream(parquet, recipe="packed-lm", batch_size=1, pack_length=40)
    )
    assert sorted(id for batch in batches for id in batch.ids) == list(ROWS)
    assert len(batches) == 3
    for batch in batches:
        expected = flatten([{"input_ids": ROWS[id]} for id in batch.ids], return_tensors="np")
        for name, pad in ("input_ids", 0), ("labels", -100), ("position_ids", 0):
            assert_equal(batch.values[name], collate(expected[name], 40, pad))
        edges = np.union1d(expected["cu_seq_lens_q"], np.int32(40))
        assert_equal(batch.values["cu_seq_lens_q"], edges)


@pytest.mark.parametrize("has_labels", [False, True])
def test_orpheus(parquet, has_labels):
    own = {"labels": {"kind": "array", "dtype": "int64", "pad_value": -100}} if has_labels else {}
    batches = streams.epoch(streams.stream(parquet, recipe="orpheus", fields=own))
    assert sorted(id for batch in batches for id in batch.ids) == list(ROWS)
    for batch in batches:
        input_ids, mask, labels = (batch.values[name] for name in batch.order)
        assert_equal(input_ids, collate([ROWS[id] for id in batch.ids], pad=128263))
        assert_equal(mask, collate([[1] * len(ROWS[id]) for id in batch.ids]))
        wanted = LABELS if has_labels else ROWS
        assert_equal(labels, collate([wanted[id] for id in batch.ids], pad=-100))


def test_llasa(tmp_path):
    def header(role):
        return [128006, role, 128007, 271]

    # Llama 3's ids of "system", of the two dates, of "user" and of the instruction.
    dates = [38766, 1303, 33025, 2696, 25, 6790, 220, 2366, 18, 198]
    dates += [15724, 2696, 25, 220, 1627, 10263, 220, 2366, 19, 271]
    opening = [128000, *header(9125), *dates, EOT, *header(882), 12281, 279, 1495, 311, 8982, 25]
    texts = [[TEXT_START, *range(500, 503 + n), TEXT_END] for n in range(4)]
    # With the template, the third row has 2,048 ids, and the fourth has 2,049.
    speeches = [[SPEECH_START, *range(128264, 128264 + n), SPEECH_END] for n in (7, 40, 1997, 1997)]
    rows = collate([t + s for t, s in zip(texts, speeches, strict=True)], 2048, EOT)
    rows.astype(np.int32).tofile(tmp_path / "train_input_ids.memmap")
    np.save(tmp_path / "train_input_ids_shape.npy", rows.shape)

    stream = streams.stream(tmp_path, recipe="llasa")
    assert streams.ids(stream) == ["0", "1", "2"]
    batch = streams.fetch(stream, "0", "1", "2")
    for n in range(3):
        prompt = [*opening, *texts[n], EOT, *header(78191)]
        (input_ids,) = collate([[*prompt, *speeches[n], EOT]], 2048, EOT)
        assert_equal(batch["input_ids"][n], input_ids)
        assert_equal(batch["attention_mask"][n], (input_ids != EOT).astype(np.int64))
        assert_equal(
            batch["labels"][n], collate([[-100] * len(prompt) + speeches[n]], 2048, -100)[0]
        )
    assert streams.fetch(stream, "0")["labels"].shape == (1, 2048)
