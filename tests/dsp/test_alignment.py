"""Checks durations and the CTC loss against every possible path, and on made-up model outputs."""

from itertools import combinations, groupby, product

import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp

from feeder._dsp.alignment import align, ctc_loss, find_spikes, find_unspoken, monotonic_durations

CLASSES = "_ abcd"


def aligned(heard, text, *, frames=None, zero=""):
    """Return the durations of `text`, for a model whose likeliest classes spell `heard`."""
    logits = 12 * np.eye(len(CLASSES), dtype=np.float32)[[CLASSES.index(c) for c in heard]]
    durations, _ = align(
        logits,
        np.array([CLASSES.find(symbol) for symbol in text]),
        blank=0,
        frames=frames or len(heard),
        zero=np.array([symbol in zero for symbol in text]),
        pauses=find_unspoken(text),
    )
    return durations.tolist()


@pytest.mark.parametrize("tokens", [1, 2, 4, 9])
def test_the_search_finds_the_best_of_all_paths(tokens):
    scores = np.random.default_rng(tokens).normal(size=(9, tokens)).astype(np.float32)
    paths = [np.diff([0, *cuts, 9]) for cuts in combinations(range(1, 9), tokens - 1)]
    best = max(paths, key=lambda d: scores[np.arange(9), np.repeat(np.arange(tokens), d)].sum())
    assert monotonic_durations(scores).tolist() == best.tolist()


def test_on_a_tie_the_earlier_token_keeps_the_frame():
    assert monotonic_durations(np.zeros((6, 3), np.float32)).tolist() == [4, 1, 1]


@pytest.mark.parametrize("ids", [[0], [0, 2], [2, 2], [0, 0, 2], [0, 2, 0, 2, 2]])
def test_the_loss_sums_all_spellings_and_the_spikes_are_the_best_one(ids):
    logits = np.random.default_rng(len(ids)).normal(0, 3, (6, 3)).astype(np.float32)
    scores = log_softmax(logits.astype(float), axis=1)
    spellings = {
        path: scores[range(6), path].sum()
        for path in product(range(3), repeat=6)
        if [c for c, _ in groupby(path) if c != 1] == ids
    }
    expected = -logsumexp(list(spellings.values())) / len(ids)
    assert ctc_loss(logits, np.array(ids), 1) == pytest.approx(expected)
    path = np.ones(6, int)
    for token, start, end in zip(ids, *find_spikes(logits, np.array(ids), 1), strict=True):
        path[start:end] = token
    assert tuple(path) == max(spellings, key=spellings.get)


def test_toucans_durations_and_losses(shared):
    golden = np.load(shared / "golden/toucan/expected/alignment.npz")
    for i in range(4):
        logits, expected = golden[f"logits_{i}"], golden[f"durations_{i}"]
        zero, classes = expected == 0, np.full(len(expected), -1)
        classes[~zero] = golden[f"token_ids_{i}"]
        options = {"blank": 144, "frames": len(logits), "zero": zero, "score": "shifted"}
        durations, loss = align(logits, classes, **options)
        np.testing.assert_array_equal(durations, expected, strict=True)
        assert loss == pytest.approx(golden[f"ctc_loss_{i}"], rel=1e-4)


def test_shifted_logits_follow_a_ridge_at_any_frame_rate():
    logits = np.eye(4, dtype=np.float32)[[1, 1, 1, 2, 3, 3]] * 5 - 9
    classes, zero = np.array([1, 2, -1, 3]), np.array([False, False, True, False])
    durations, _ = align(logits, classes, blank=0, frames=12, zero=zero, score="shifted")
    assert durations.tolist() == [6, 2, 0, 4]


def test_frames_go_to_the_nearest_spike_at_any_frame_rate():
    assert aligned("_a__b____cc__d_", "abcd") == [3, 4, 5, 3]
    assert aligned("_a__b____cc__d_", "abcd", frames=30) == [6, 8, 10, 6]
    assert aligned("_a__b____cc__d_", "abcd", frames=4) == [1, 1, 1, 1]


def test_a_space_without_a_pause_gets_one_frame_or_none():
    assert aligned("_a__b  c__d_", "ab cd") in ([3, 3, 1, 2, 3], [3, 2, 1, 3, 3])
    assert aligned("_a__b  c__d_", "ab cd", zero=" ") == [3, 3, 0, 3, 3]


def test_pauses_go_to_punctuation_or_else_to_spaces():
    heard = "_a__b  " + "_" * 20 + "c__d" + "_" * 13
    assert aligned(heard, "ab cd.") == [3, 5, 16, 5, 5, 10]
    assert aligned(heard, "ab, cd.") == [3, 5, 15, 1, 5, 5, 10]
    assert aligned(heard, "ab, cd.", zero=" ") == [3, 5, 16, 0, 5, 5, 10]


def test_spoken_symbols_that_the_model_lacks_share_their_time():
    assert aligned("_a__b" + "_" * 18 + "c__d_", "ab123cd") == [3, 2, 6, 6, 6, 2, 3]


def test_which_symbols_are_unspoken():
    assert find_unspoken([" ", ",", "…", "<s>", "~", "#", "。"]).all()
    assert not find_unspoken(["a", "É", "7", "AH0", "\u02d0", "語"]).any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"classes": [1, 1, 1]}, "too long for the audio: its 3 tokens need 5"),
        ({"frames": 1}, "2 tokens cannot share 1 frames"),
        ({"zero": [True, True]}, "0 tokens cannot share"),
        ({"zero": [True]}, "2 classes for 1 tokens"),
        ({"pauses": [True]}, "2 classes for 1 tokens"),
        ({"classes": [-1, -1]}, "none of the text's symbols"),
        ({"classes": [1, 3]}, "names class 3, but its logits have 3"),
        ({"classes": [1, -2]}, "names class -2"),
        ({"classes": [1, 0]}, "the blank's class"),
        ({"classes": [1.0, 2.0]}, "not integers"),
        ({"blank": 7}, "names class 7"),
        ({"logits": np.zeros((1, 4, 3))}, r"\[1, 4, 3\], not \[steps, classes\]"),
        ({"logits": np.full((4, 3), np.nan)}, "NaN"),
    ],
)
@pytest.mark.parametrize("score", ["spikes", "shifted"])
def test_what_cannot_be_aligned_is_an_error(change, message, score):
    arguments = {"logits": np.zeros((4, 3)), "classes": [1, 2], "blank": 0, "frames": 8}
    with pytest.raises(ValueError, match=message):
        align(**arguments | change, score=score)
