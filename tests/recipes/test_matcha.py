import json

import numpy as np
import pytest
import soundfile

from feeder import FeederError
from feeder._core.stopwatch import Stopwatch
from tests.support import streams
from tests.support.corpora import clip_id, make_corpus
from tests.support.spectra import bank, collate, power

# As in Matcha's table, a symbol stands twice, and its last place counts.
SYMBOLS = ["_", "a", *"abcdefgh"]


def stream(folder, speakers, **settings):
    manifest = make_corpus(folder, 4, first=4, speakers=speakers or ("",))
    manifest.write_text(manifest.read_text().replace("||", "|"))
    (folder / "symbols.json").write_text(json.dumps(SYMBOLS))
    return streams.stream(manifest, folder, recipe="matcha", symbols="symbols.json", **settings)


def batch_of(served):
    batch = served.fetch([clip_id(number) for number in range(4, 8)]).build(Stopwatch())
    return {name: batch.values.get(name) for name in batch.order}


def test_a_batch_is_what_the_obvious_code_gives(tmp_path):
    batch = batch_of(stream(tmp_path, ("10", "2", "0")))
    lines = [line.split("|") for line in (tmp_path / "list.txt").read_text().splitlines()]
    xs, ys = [], []
    for path, _, text in lines:
        xs.append([0, *(id for letter in text for id in (2 + "abcdefgh".index(letter), 0))])
        magnitude = np.sqrt(power(soundfile.read(tmp_path / path)[0], 1024, 256, 384) + 1e-9)
        mel = np.log(np.maximum(bank(22050, 1024, 80, fmax=8000) @ magnitude, 1e-5))
        ys.append((mel + 5.536622) / 2.116101)
    longest = max(y.shape[1] for y in ys)
    assert longest % 4, "the width must need rounding"
    assert " ".join(batch) == "x x_lengths y y_lengths spks filepaths x_texts durations"
    np.testing.assert_array_equal(batch["x"], collate(xs), strict=True)
    np.testing.assert_allclose(batch["y"], collate(ys, longest + -longest % 4), 0, 1e-3)
    assert batch["x_lengths"].tolist() == [len(x) for x in xs]
    assert batch["y_lengths"].tolist() == [y.shape[1] for y in ys]
    np.testing.assert_array_equal(batch["spks"], np.array([2, 0, 10, 2]), strict=True)
    assert batch["filepaths"] == [line[0] for line in lines]
    assert batch["x_texts"] == [line[2] for line in lines]
    assert batch["durations"] is None


def test_a_list_without_speakers_gives_none(tmp_path):
    assert batch_of(stream(tmp_path, ()))["spks"] is None


@pytest.mark.parametrize("speakers", [("ann", "bob"), ("1", "bob")])
def test_speakers_with_names_are_refused(tmp_path, speakers):
    with pytest.raises(
        FeederError, match=r"as a number, but this corpus has the speaker '(ann|bob)'"
    ):
        batch_of(stream(tmp_path, speakers))


@pytest.mark.parametrize(("field", "spks"), [({"kind": "speaker"}, [1, 0, 1, 0]), (False, None)])
def test_the_remedies_for_names_work(tmp_path, field, spks):
    batch = batch_of(stream(tmp_path, ("bob", "ann"), fields={"spks": field}))
    np.testing.assert_array_equal(batch["spks"], spks)


def test_the_texts_are_the_cleaned_ones(tmp_path):
    (tmp_path / "matcha_cleaner.py").write_text("def clean(text):\n    return 'b' * len(text)\n")
    batch = batch_of(stream(tmp_path, (), text_function="matcha_cleaner:clean"))
    assert batch["x_texts"] == ["b" * (length // 2) for length in batch["x_lengths"]]
