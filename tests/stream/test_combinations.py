"""Random combinations of blocks against a model. FEEDER_FUZZ=N tries more of them."""

import os
import random
import shutil

import numpy as np
import pytest

from feeder._core.stopwatch import Stopwatch
from feeder._wire.messages import InferItem
from tests.support.batch_model import CODE, Model, make_corpora, random_stream
from tests.support.streams import ids, jobs

SENT = ("c3", "c6", "c1")


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    return make_corpora(tmp_path_factory.mktemp("combinations"))


def check(stream, job, model, clips, reads_ahead):
    allocated = []

    def dirty(shape, dtype):
        allocated.append(np.full(shape, np.nan if dtype.kind == "f" else 111, dtype))
        return allocated[-1]

    stream.builder._read_ahead.is_on = reads_ahead
    batch = job.build(Stopwatch(), dirty)
    items = batch.batch_plan.examples
    names = items.table.ids(items.clips)
    rows = [clips[name[:2]] for name in names]
    expected, order = model.batch(rows, items.rng, batch.batch_plan.least_widths)
    assert batch.ids == [names[row] for row in order]
    assert list(batch.values) == list(expected)
    assert batch.has_substitutes or job.nbytes >= sum(array.nbytes for array in allocated)
    for name, rows in expected.items():
        if rows is None:
            assert all(np.abs(row.astype(float)).max(initial=0) < 9 for row in batch.values[name])
            continue
        shape = stream.info()["fields"][name]["shape"]
        for row, wanted in zip(batch.values[name], rows, strict=True):
            assert (row.dtype, row.shape) == (wanted.dtype, wanted.shape), name
            np.testing.assert_array_equal(row.astype(float), wanted.astype(float), name)
            if shape:
                assert all(a in (None, b) for a, b in zip(shape[1:], row.shape, strict=True))


@pytest.mark.parametrize("seed", range(int(os.environ.get("FEEDER_FUZZ", "40"))))
def test_a_batch_is_what_the_manual_says(make, corpora, tmp_path, seed):
    (paths, clips), rng = corpora, random.Random(seed)
    kind = rng.choice(list(paths))
    fields, settings = random_stream(rng, has_arrays=kind == "npz")
    corpus, loses_a_clip = paths[kind], kind == "wav" and rng.random() < 0.4
    if loses_a_clip:
        corpus = shutil.copytree(corpus.parent, tmp_path / "copy") / corpus.name
    stream = make(corpus, fields, CODE, sampler="random", **settings)
    model = Model(fields, settings, stream.info()["symbols"])
    check(stream, stream.fetch(ids(stream)[::-2]), model, clips, rng.random() < 0.3)
    if settings.get("short_clips") != "pad" and "codes" not in fields and "ssl" not in fields:
        items = [InferItem(id=id, text=clips[id]["text"], audio=n) for n, id in enumerate(SENT)]
        files = [(paths["wav"].parent / f"{id}.wav").read_bytes() for id in SENT]
        uncropped = {key: value for key, value in settings.items() if key != "crop_frames"}
        whole = Model(fields, uncropped, model.symbols)
        check(stream, stream.infer(items, files), whole, clips, reads_ahead=False)
    if loses_a_clip and len(ids(stream)) > 1:
        (corpus.parent / ids(stream)[0]).unlink()
    for job in jobs(stream):
        check(stream, job, model, clips, reads_ahead=rng.random() < 0.3)
