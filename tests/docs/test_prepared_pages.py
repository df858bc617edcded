"""The examples in the pages about prepared data and mel presets."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.batches import numpy_loader
from tests.support.docs import TTS, blocks, first_batch, shell, write

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def test_the_page_on_prepared_data():
    Path("made").mkdir()
    audio, mel = np.zeros(2560, np.float32), np.ones((10, 80), np.float32)
    exec(*blocks("reference/prepared-data.md", "python"), {"np": np, "audio": audio, "mel": mel})
    shell("feeder init made")
    batch = first_batch("config.toml")
    assert (batch["mel"].shape, batch["audio"].shape) == ((1, 80, 10), (1, 2560))


def test_the_page_on_presets(corpus):
    (example,) = blocks("reference/mel-presets.md", "toml")
    with numpy_loader(write("a.toml", f"corpora.a.path = '{corpus}'\n{TTS}{example}")) as loader:
        mel = loader.info["fields"]["mel"]
    assert (mel["shape"][1], mel["sample_rate"]) == (80, 24_000)
