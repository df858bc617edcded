"""Mixing corpora, speakers and languages, and the train/dev split."""

from collections import Counter

import numpy as np
import pytest

from feeder import DataError
from tests.support.corpora import clip_id, make_corpus
from tests.support.streams import catalog, epoch, fetch, ids, stream

SPLIT_STREAMS = {
    side: {"recipe": "tts", "split": side, "batch_size": 4} for side in ("train", "dev")
}


@pytest.fixture(scope="module")
def corpora(tmp_path_factory, corpus):
    small = make_corpus(tmp_path_factory.mktemp("small"), 4, first=58, speakers=["dee"])
    return {"large": corpus, "small": small}


def speakers_drawn(built, number=0):
    names = built.info()["speakers"]
    return Counter(names[id] for batch in epoch(built, number) for id in batch.values["speaker"])


def split_ids(corpus, **split):
    return {
        name: set(ids(s))
        for name, s in catalog(corpus, split=split, **SPLIT_STREAMS).latest.items()
    }


def test_corpora_are_concatenated_and_their_ids_stay_unique(corpora):
    both = stream(corpora)
    drawn = [id for batch in epoch(both) for id in batch.ids]
    clashing = [f"small:{clip_id(58)}", f"small:{clip_id(59)}"]
    assert sorted(drawn) == [*clashing, *map(clip_id, range(62))]
    assert fetch(both, clip_id(58), clashing[0], clip_id(61))["speaker"].tolist() == [1, 3, 3]


@pytest.mark.parametrize(
    ("mix", "small", "total"),
    [
        ({"weights": {"large": 3, "small": 1}}, 16, 64),
        ({"balance": "speaker"}, 16, 64),
        ({"balance": "speaker", "temperature": 1}, 4, 64),
        ({"balance": "speaker", "temperature": 2}, round(64 * 2 / (2 + 3 * 20**0.5)), 64),
        ({"repeat": 3}, 12, 192),
    ],
)
def test_mixes(corpora, mix, small, total):
    mixed = stream(corpora, **mix)
    for number in range(2):
        drawn = speakers_drawn(mixed, number)
        assert (drawn["dee"], drawn.total()) == (small, total)


def test_balance_by_language(tmp_path, corpus):
    rows = (
        f"{corpus.parent / clip_id(n)}|s{n > 1}|{'en' if n > 1 else 'zh'}|ab\n" for n in range(12)
    )
    (tmp_path / "all.list").write_text("".join(rows))
    drawn = speakers_drawn(stream(tmp_path / "all.list", balance="language"))
    assert drawn == {"sFalse": 6, "sTrue": 6}


@pytest.mark.parametrize("by", ["clip", "speaker"])
@pytest.mark.parametrize("fraction", [1e-6, 0.3])
def test_dev_is_never_empty_and_new_clips_move_no_old_one(tmp_path, by, fraction):
    speakers = [f"speaker{number}" for number in range(11)]
    before = {"train": set(), "dev": set()}
    for total in (8, 16, 24):
        manifest = make_corpus(tmp_path, 8, first=total - 8, speakers=speakers)
        after = split_ids(manifest, dev_fraction=fraction, by=by)
        assert sorted([*after["train"], *after["dev"]]) == [clip_id(n) for n in range(total)]
        assert all(before[side] <= after[side] != set() for side in after)
        before = after
    if by == "speaker":
        train, dev = ({int(id[5:8]) % 11 for id in after[side]} for side in after)
        assert not train & dev


def test_the_split_is_pinned(corpus):
    """Users' models were trained without these clips, so the split must not change."""
    assert sorted(split_ids(corpus, dev_fraction=0.05)["dev"]) == [
        "wavs/027.wav",
        "wavs/028.wav",
        "wavs/036.wav",
        "wavs/039.wav",
        "wavs/051.wav",
    ]


def test_a_split_that_leaves_training_nothing_says_so(tmp_path):
    with pytest.raises(
        DataError, match=r"streams.train.*5 in the other part of the train/dev \[split\]"
    ):
        split_ids(make_corpus(tmp_path, 5, speakers=["only"]), by="speaker")


@pytest.mark.parametrize("options", [{"split": "dev"}, {"shuffle": False}])
def test_dev_gives_the_same_batches_and_crops_on_every_pass(corpus, options):
    dev = stream(corpus, crop_samples=2048, **options)
    for first, later in zip(epoch(dev, 0), epoch(dev, 5), strict=True):
        assert first.ids == later.ids
        np.testing.assert_array_equal(first.values["mel"], later.values["mel"])
