"""Buckets, budgets and prompts that depend on a model's stored output."""

import numpy as np
import pytest

from feeder._stream.filter_rules import NotPreparedError
from tests.support.corpora import clip_id, make_corpus
from tests.support.streams import epoch, ids, left_out_clips

CODES = """
def numbered(clip, generator):
    number = int(clip.id[5:8])
    return np.full(number + 1, number)
"""


def configure(project, fields=None, **settings):
    project.define(CODES)
    fields = {"codes": project.function("numbered", inputs=["mel"])} | (fields or {})
    project.configure(train={"recipe": "tts", "batch_size": 4, "fields": fields} | settings)


def test_buckets_go_by_the_stored_length(project):
    configure(project, buckets=[2, 5, 9], bucket_by="codes")
    with pytest.raises(NotPreparedError, match="12 of its 12 clips"):
        project.stream()
    assert project.prepare()["codes"] == (12, 0, 0)
    stream = project.stream()
    assert ids(stream) == [clip_id(number) for number in range(2, 9)]
    batches = sorted(sorted(batch.values["codes_lengths"]) for batch in epoch(stream))
    assert batches == [[3, 4, 5], [6, 7, 8, 9]]


def test_stored_codes_are_packed(project):
    removed = dict.fromkeys(("tokens", "speaker"), False) | {"mel": {"hidden": True}}
    configure(project, removed, pack_length=11, budget_field="codes")
    assert project.prepare()["codes"] == (12, 0, 0)
    stream = project.stream()
    assert [clip.cause for clip in left_out_clips(stream)] == [
        "longer than pack_length: 12 in `codes`"
    ]
    assert all((batch.values["seq_idx"] >= 0).all() for batch in epoch(stream))


def test_a_prompts_codes_are_prepared_once(project):
    make_corpus(project.corpus.parent, 1, first=12, speakers=["solo"])
    prompt = project.function("numbered", inputs=["mel"]) | {"from": "prompt"}
    configure(project, {"prompt": prompt}, related={"prompt": {"same": "speaker"}})
    assert sum(made for made, _, _ in project.prepare().values()) == 13
    stream = project.stream()
    assert len(ids(stream)) == 12
    for batch in epoch(stream):
        own, drawn = batch.values["codes"][:, 0], batch.values["prompt"][:, 0]
        assert (own != drawn).all()
        np.testing.assert_array_equal(own % 3, drawn % 3)
        np.testing.assert_array_equal(batch.values["prompt_lengths"], drawn + 1)
