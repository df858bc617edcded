"""`feeder show`."""

import base64
import io
import json
import re
import struct
import zlib
from html.parser import HTMLParser

import numpy as np
import pytest
import soundfile

from tests.review.sounds import RATE, make_list, noise, save
from tests.support.batches import numpy_loader
from tests.support.corpora import clip_id, write_config


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.source = path.read_text("utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def files(self, tag):
        urls = (attributes["src"] for name, attributes in self.elements if name == tag)
        return [base64.b64decode(url.partition(",")[2]) for url in urls]

    @property
    def audio(self):
        return [soundfile.read(io.BytesIO(wav), dtype="float32")[0] for wav in self.files("audio")]

    @property
    def ids(self):
        return re.findall(r"wavs/\d+\.wav", self.text)


def shades(png):
    width, height = struct.unpack(">II", png[16:24])
    data = zlib.decompressobj().decompress(png[png.index(b"IDAT") + 4 :])
    return np.frombuffer(data, np.uint8).reshape(height, width + 1)[:, 1:]


def test_the_page_is_of_the_batch_that_the_daemon_serves(feeder, here, config, daemon):
    with numpy_loader(daemon.address, rank=1, world_size=2) as loader:
        loader.set_epoch(3)
        batch = list(loader)[2]
    result = feeder("show", config, "--epoch", 3, "--step", 2, "--rank", 1, "--world-size", 2)
    page = Page(here / "batch.html")
    assert page.ids == re.findall(r"wavs/\d+\.wav", result.out) == batch.ids

    lengths, width = batch["mel_lengths"], batch["mel"].shape[-1]
    drawn = [float(share) for share in re.findall(r'style="width:([\d.]+)%', page.source)]
    assert drawn == pytest.approx(100 * lengths / width, abs=0.01)
    assert min(drawn) < 100
    for png, mel, length in zip(page.files("img"), batch["mel"], lengths, strict=True):
        bottom_up = shades(png)[::-1]
        assert np.corrcoef(bottom_up.ravel(), mel[:, :length].ravel())[0, 1] > 0.999


@pytest.mark.parametrize("changes", [{}, {"fields": {"wav": False}}])
def test_the_audio_is_the_crop(feeder, here, corpus, daemon, changes):
    with numpy_loader(daemon.address, "crops") as loader:
        batch = next(iter(loader))
    crops = {"recipe": "vits", "batch_size": 4, "crop_samples": 2048}
    feeder("show", write_config(here, corpus, crops=crops | changes))
    page = Page(here / "batch.html")
    np.testing.assert_array_equal(page.audio, batch["wav"][:, 0])
    assert ("[4, 1, 2048]" in page.text) == (not changes)


def test_clips_by_id(feeder, here, config, corpus):
    ids = [clip_id(7), clip_id(3), clip_id(5)]
    feeder("show", config, "--ids", ", ".join(ids[:2]), "--ids", ids[2], "--output", "a/b.html")
    page = Page(here / "a/b.html")
    assert page.ids == ids
    for played, id in zip(page.audio, ids, strict=True):
        np.testing.assert_array_equal(played, soundfile.read(corpus.parent / id)[0])


def test_what_the_corpus_says_stays_text(feeder, here, tmp_path):
    save(tmp_path / "a.wav", noise(1))
    said = {
        "id": "<u>a,b</u>",
        "speaker": '"><iframe src=x>',
        "text": "</p><script>x()</script> &amp; [bold]\x1b[2J 你",
        "note": "<em>\x07",
    }
    (tmp_path / "m.jsonl").write_text(json.dumps({"audio": "a.wav"} | said))
    stream = {"recipe": "tts", "fields": {"note": {"kind": "column"}}}
    result = feeder("show", write_config(here, tmp_path / "m.jsonl", s=stream), "--ids", said["id"])
    page = Page(here / "batch.html")
    spelt = [value.replace("\x1b", r"\x1b").replace("\x07", r"\x07") for value in said.values()]
    assert all(value in page.text for value in spelt)
    assert "  ".join(spelt[:3]) in result.out
    assert not {"u", "iframe", "script", "em"} & {tag for tag, _ in page.elements}
    assert "\x1b" not in page.source


def test_the_page_needs_nothing_else(feeder, here, config):
    feeder("show", config, "--stream", "vits")
    page = Page(here / "batch.html")
    links = [a[key] for _, a in page.elements for key in ("src", "href") if key in a]
    assert {link.partition(";")[0] for link in links} == {"data:image/png", "data:audio/wav"}
    assert not re.search(r"url\(|@import|https?://", page.source)


def test_filler_is_marked(feeder, here, tmp_path):
    config = write_config(here, make_list(tmp_path, (np.zeros(RATE), "a")))
    for rank in range(2):
        feeder("show", config, "--world-size", 2, "--rank", rank)
        assert ("filler" in Page(here / "batch.html").text) == (rank == 1)


def test_a_stream_without_audio_fields_shows_beside_a_broken_one(feeder, here, corpus):
    text = {"fields": {"tokens": {"kind": "tokens"}}, "batch_size": 3}
    config = write_config(here, corpus, train={"recipe": "tts", "max_seconds": 0.01}, text=text)
    assert feeder("show", config).failed_with("no clips to serve")
    assert feeder("show", config, "--stream", "text").code == 0
    assert len(Page(here / "batch.html").audio) == 3


def test_a_huge_batch_is_shown_in_part(feeder, here, config, monkeypatch):
    monkeypatch.setattr("feeder._review.page.MAX_ROWS", 3)
    assert "first 3 rows" in feeder("show", config).out
    page = Page(here / "batch.html")
    assert len(page.audio) == 3
    assert "4 rows" in page.text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--step", 15], ["no step 15", "15 steps"]),
        (["--rank", 2], ["--world-size of at least 3"]),
        (["--stream", "trian"], ["Did you mean `train`"]),
        (["--ids", "7"], ["no clip '7'", "wavs/000.wav"]),
        (["--ids", ""], ["no clip ''"]),
        (["--ids", clip_id(1), "--step", 1], ["--ids", "--step"]),
        (["--output", "config.toml"], [".html"]),
    ],
)
def test_bad_arguments(feeder, here, config, arguments, words):
    assert feeder("show", config, *arguments).failed_with(*words)
    assert not list(here.iterdir())


def test_a_corpus_is_no_config(feeder, corpus):
    assert feeder("show", corpus).failed_with("feeder init")
