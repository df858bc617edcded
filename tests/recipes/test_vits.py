"""The recipes `vits-single` and `vits-multi`, against a plain version of what VITS does."""

import json
import random
from itertools import pairwise

import numpy as np
import pytest
import soundfile
import torch

from feeder import Loader
from feeder._config.recipes import tomllib
from tests.support.docs import blocks
from tests.support.spectra import collate, power

# As in VITS's table, a symbol stands twice, and its last place counts.
SYMBOLS = ["_", "'", " ", '"', *"ab\u0250\u02c8", "'"]
BOUNDS = [32, *range(300, 1001, 100)]
# The WAV header counts as 22 samples, which decides the bucket of the first four.
SAMPLES = [33 * 256 - 23, 33 * 256 - 22, 301 * 256 - 23, 301 * 256 - 22, 1001 * 256, 80_000]
SAMPLES += range(9000, 18_000, 1000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A trainer's folder, with the lists that the docs name."""
    folder, rng = tmp_path_factory.mktemp("vits"), np.random.default_rng(0)
    for name in ("wavs", "filelists"):
        (folder / name).mkdir()
    texts = ["".join(rng.choice(SYMBOLS[1:], 3 + n)) + "a" for n in range(len(SAMPLES))]
    texts[-3:] = [" ab", "a" * 190, "b" * 191]
    rows = []
    for number, (samples, text) in enumerate(zip(SAMPLES, texts, strict=True)):
        audio = rng.integers(-8000, 8000, samples, np.int16)
        soundfile.write(folder / f"wavs/{number}.wav", audio, 22050)
        rows.append((f"wavs/{number}.wav", str((108, 3, 20)[number % 3]), text))
    lists = {"ljs_audio": [row[::2] for row in rows], "vctk_audio_sid": rows}
    for name, lines in lists.items():
        for part in ("train", "val"):
            file = folder / f"filelists/{name}_text_{part}_filelist.txt.cleaned"
            file.write_text("".join("|".join(line) + "\n" for line in lines), "utf-8")
    (folder / "symbols.json").write_text(json.dumps(SYMBOLS))
    return folder


@pytest.fixture
def config(request, folder, monkeypatch):
    monkeypatch.chdir(folder)
    text = blocks("trainers/vits.md", "toml")[request.param == "several"]
    return tomllib.loads(text.replace("text.symbols:symbols", "symbols.json"))


def dataset(path):
    with open(path, encoding="utf-8") as file:  # noqa: PTH123
        rows = [line.rstrip("\n").split("|") for line in file]
    random.Random(1234).shuffle(rows)
    return [row for row in rows if len(row[-1]) <= 190]


def sampled(folder, rows, epoch, size, rank, ranks):
    generator, batches = torch.Generator().manual_seed(epoch), []
    for low, high in pairwise(BOUNDS):
        bucket = [row for row in rows if low < (folder / row[0]).stat().st_size // 512 <= high]
        if bucket:
            order = torch.randperm(len(bucket), generator=generator).numpy()
            order = np.resize(order, len(order) + -len(order) % (size * ranks))[rank::ranks]
            batches += [[bucket[at] for at in batch] for batch in order.reshape(-1, size)]
    return [batches[at] for at in torch.randperm(len(batches), generator=generator)]


def assert_batch(found, rows):
    rows = sorted(rows, key=lambda row: -(soundfile.info(row[0]).frames // 256))
    ids = {symbol: id for id, symbol in enumerate(SYMBOLS)}
    texts = [[0, *(id for symbol in row[-1] for id in (ids[symbol], 0))] for row in rows]
    wavs = [soundfile.read(row[0], dtype="float32")[0][None] for row in rows]
    specs = [np.sqrt(power(wav[0], 1024, 256, 384) + 1e-6).astype(np.float32) for wav in wavs]
    expected = []
    for values in (texts, specs, wavs):
        expected += [collate(values), np.array([np.shape(each)[-1] for each in values])]
    if len(rows[0]) == 3:
        expected.append(np.array([int(row[1]) for row in rows]))
    for place, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        tolerance = 1e-4 if place == 2 else 0
        np.testing.assert_allclose(ours.numpy(), theirs, 0, tolerance, strict=True)


@pytest.mark.parametrize(
    ("config", "rank", "ranks"), [("one speaker", 0, 1), ("several", 1, 2)], indirect=["config"]
)
def test_each_step_has_the_batch_that_vits_has(folder, config, rank, ranks):
    rows = dataset(config["corpora"]["train"]["path"])
    with Loader(config, batch_size=3, output="tuple", rank=rank, world_size=ranks) as loader:
        assert loader.info["clips"] == len(SAMPLES) - 3
        for epoch in (1, 2):
            loader.batch_sampler.set_epoch(epoch)
            expected = sampled(folder, rows, epoch, 3, rank, ranks)
            for batch, batch_rows in zip(loader, expected, strict=True):
                assert_batch(batch, batch_rows)


@pytest.mark.parametrize("config", ["several"], indirect=True)
def test_validation_has_clips_of_any_length_once_and_in_order(config):
    rows = dataset(config["corpora"]["dev"]["path"])
    with Loader(config, "dev", batch_size=4, output="tuple") as loader:
        for batch, start in zip(loader, range(0, len(rows), 4), strict=True):
            assert_batch(batch, rows[start : start + 4])


@pytest.mark.parametrize("config", ["one speaker"], indirect=True)
def test_raw_text_is_limited_before_it_is_cleaned(folder, config):
    function = blocks("trainers/vits.md", "python")[-1].replace("text.cleaners", "vits_cleaners")
    (folder / "vits_text.py").write_text(function)
    (folder / "vits_cleaners.py").write_text("def english_cleaners2(text):\n    return 2 * text\n")
    config["streams"]["dev"] |= {
        "text_function": "vits_text:clean",
        "fields": {"text": {"max_length": False}},
    }
    with Loader(config, "dev") as loader:
        lengths = next(iter(loader))["text_lengths"]
    assert (len(lengths), lengths.max()) == (len(SAMPLES) - 1, 4 * 190 + 1)
