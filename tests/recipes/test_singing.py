import json

import numpy as np
import pytest

from feeder import DataError
from feeder._core.stopwatch import Stopwatch
from feeder._corpus.formats.trainers.hangul import SYMBOLS, split_score
from feeder._wire.messages import InferItem
from tests.support import streams
from tests.support.pattern_streams import as_tuple, assert_same, padded, served
from tests.support.prepared import make_patterns


def score_batch(folder, scores):
    for number, score in enumerate(scores):
        lines = ("\t".join(map(str, line)) for line in [("Duration", "Text", "Note"), *score])
        (folder / f"{number}.txt").write_text("\n".join(lines), "utf-8")
    (batch,) = streams.epoch(served("singing-inference", folder))
    return batch


def test_scores_give_upstreams_inference_batch(shared, tmp_path):
    file = shared / "golden/patterns/expected/singing_inference_batch.json"
    expected = json.loads(file.read_text("utf-8"))
    keys = ("tokens", "notes", "durations", "token_lengths", "feature_lengths")
    *numbers, syllables, symbols, rows = as_tuple(score_batch(tmp_path, expected["scores"]))
    for value, key in zip(numbers, keys, strict=True):
        assert_same(value, expected[key])
    assert [text.split() for text in syllables] == expected["texts"]
    assert [text.split() for text in symbols] == expected["decomposed_texts"]
    assert_same(rows, expected["restoring"])


def test_rows_undo_the_sorting_of_scores(tmp_path):
    scores = [[(5, "봄", 60)] * notes for notes in (1, 3, 2, 3)]
    batch = score_batch(tmp_path, scores)
    assert batch.ids == ["1.txt", "3.txt", "2.txt", "0.txt"]
    assert_same(batch.values["rows"], [3, 0, 2, 1])
    assert_same(batch.values["frames"], [15, 15, 10, 5])
    assert_same(batch.values["durations"][:, -1], [0, 0, 5, 10])


def test_patterns_go_longest_first_and_their_durations_sum_alike(tmp_path):
    stored = make_patterns(tmp_path, "singing", 20)
    stream = served("singing", tmp_path)
    batches = streams.epoch(stream)
    assert [len(batch.ids) for batch in batches] == [16, 4]
    for batch in batches:
        tokens, notes, durations, token_lengths, features, feature_lengths = as_tuple(batch)
        rows = [stored[id] for id in batch.ids]
        split = (split_score(row["Duration"], row["Text"], row["Note"]) for row in rows)
        symbols, shares, pitches = zip(*split, strict=True)
        frames = np.array([len(row["Spectrogram"]) for row in rows])
        assert_same(tokens, padded([list(map(SYMBOLS.index, row)) for row in symbols], 2, extra=1))
        assert_same(notes, padded(pitches, 0, extra=1))
        assert_same(durations, np.column_stack([padded(shares, 0), frames.max() - frames]))
        assert_same(token_lengths, sorted((len(row) + 1 for row in symbols), reverse=True))
        assert_same(features, padded([row["Spectrogram"].T for row in rows], -10))
        assert_same(feature_lengths, frames)
    with pytest.raises(DataError, match="Serve score files"):
        stream.infer([InferItem("0", "<X>", None, None)], []).build(Stopwatch())
