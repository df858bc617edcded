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

from feeder._config.config import load_config
from feeder._core.stopwatch import Stopwatch
from tests.support.batches import numpy_loader
from tests.support.corpora import clip_id, make_corpus, write_config
from tests.support.prepared import make_toucan
from tests.support.streams import jobs, stream
from tests.support.toucan_models import fill_store, make_recordings, square
from tests.tools.audio_files import RATE, make_list, noise, save


class Page(HTMLParser):
    """Parses the page that `feeder show` wrote."""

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


def test_text_from_the_corpus_is_escaped(feeder, here, tmp_path):
    save(tmp_path / "a.wav", noise(1))
    record = {
        "id": "<u>a,b</u>",
        "speaker": '"><iframe src=x>',
        "text": "</p><script>x()</script> &amp; [bold]\x1b[2J 你",
        "note": "<em>\x07",
    }
    (tmp_path / "m.jsonl").write_text(json.dumps({"audio": "a.wav"} | record))
    stream = {"recipe": "tts", "fields": {"note": {"kind": "column"}}}
    result = feeder(
        "show", write_config(here, tmp_path / "m.jsonl", s=stream), "--ids", record["id"]
    )
    page = Page(here / "batch.html")
    escaped = [value.replace("\x1b", r"\x1b").replace("\x07", r"\x07") for value in record.values()]
    assert all(value in page.text for value in escaped)
    assert "  ".join(escaped[:3]) in result.out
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
    monkeypatch.setattr("feeder._tools.show.page.MAX_ROWS", 3)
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


def test_a_corpus_is_not_accepted_as_a_config(feeder, corpus):
    assert feeder("show", corpus).failed_with("feeder init")


def show(feeder, here, corpus, *arguments, **stream):
    result = feeder("show", write_config(here, corpus, s={"batch_size": 3} | stream), *arguments)
    assert result.code == 0, result.err
    return Page(here / "batch.html")


def pictures(page):
    return [shades(png) for png in page.files("img")]


@pytest.mark.parametrize(
    "layout",
    [
        {"time_first": True},
        {"channel_axis": True, "time_first": True, "pad_multiple": 64},
        {"ragged": True},
        {"ragged": True, "time_first": True},
        {"dtype": "float64", "lengths_dtype": "int32"},
    ],
)
def test_a_layout_changes_no_picture(feeder, here, corpus, layout):
    plain = pictures(show(feeder, here, corpus, recipe="tts"))
    laid_out = pictures(show(feeder, here, corpus, recipe="tts", fields={"mel": layout}))
    assert len(plain) == 3
    for ours, theirs in zip(laid_out, plain, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_windows_context_noise_and_hidden_fields(feeder, here, corpus):
    fields = {
        "mel": {"kind": "mel", "hidden": True},
        "wide": {"kind": "mel", "context": 2, "dtype": "bfloat16"},
        "windows": {"kind": "windows", "count": 2, "frames": 8, "overlap": 0, "time_first": True},
        "noise": {"kind": "noise", "width_of": "wide"},
    }
    page = show(feeder, here, corpus, "--ids", clip_id(0), fields=fields)
    frames = soundfile.info(corpus.parent / clip_id(0)).frames // 256
    wide, first, second = pictures(page)
    assert (wide.shape, first.shape) == ((80, frames + 4), (80, 8))
    middle = wide[:, 2 + (frames - 16) // 2 :][:, :16]
    assert np.corrcoef(np.hstack([first, second]).ravel(), middle.ravel())[0, 1] > 0.99
    assert "noise" in page.text
    assert "mel" not in page.text


@pytest.mark.parametrize("short_clips", ["keep", "pad", "reflect"])
def test_the_audio_is_what_the_trainer_gets(feeder, here, corpus, short_clips):
    settings = {"recipe": "mine.toml", "batch_size": 6, "sampler": "random"}
    settings |= {"crop_samples": 12_800, "short_clips": short_clips, "sort_rows_by": "tokens"}
    (here / "mine.toml").write_text(
        'recipe = "vits"\ntransforms = [{ kind = "speed" }, { kind = "gain", db = [-9, 0] }]'
    )
    values = jobs(stream(corpus, here, **settings))[0].build(Stopwatch()).values
    page = show(feeder, here, corpus, **settings)
    for played, wav, length in zip(page.audio, values["wav"], values["wav_lengths"], strict=True):
        np.testing.assert_allclose(played, wav[0, :length], rtol=0, atol=2**-15)


def keep_a_sum(batch, generator):
    assert set(batch) == {"tokens", "tokens_lengths", "mel", "mel_lengths", "speaker"}
    return {"total": batch["mel"].sum(axis=(1, 2))}


def test_a_batch_function_gets_only_its_usual_fields(feeder, here, corpus):
    page = show(feeder, here, corpus, recipe="tts", batch_function=f"{__name__}:keep_a_sum")
    assert "totalfloat32[3]" in page.text
    assert len(pictures(page)) == len(page.audio) == 3


def test_audio_that_no_field_reads_may_be_damaged(feeder, here, tmp_path):
    corpus = make_corpus(tmp_path, 3)
    fields = {"tokens": {"kind": "tokens"}}
    show(feeder, here, corpus, fields=fields)
    (tmp_path / clip_id(1)).write_bytes(b"")
    page = show(feeder, here, corpus, fields=fields)
    assert sorted(page.ids)[0] == clip_id(0)
    assert len(page.audio) == 2
    assert "cannot be played" in page.text


def curve_points(page, role):
    """Returns the starts, heights and ends of the lines or points in the first curve."""
    path = re.search(rf'<svg class="{role}"[^>]*><path d="([^"]*)"', page.source)[1]
    return np.array(re.findall(r"([\d.]+),([\d.]+)H([\d.]+)", path), float).T


def test_token_values_without_audio(feeder, here, tmp_path):
    path, clip = next(iter(make_toucan(tmp_path / "cache").items()))
    settings = {"recipe": "toucan", "fields": {"language": False}, "order": [], "requires": []}
    page = show(feeder, here, tmp_path / "cache", "--ids", path, **settings)
    assert not page.audio
    assert "s of audio" not in page.text
    spoken = clip["durations"] > 0
    for role in ("pitch", "energy"):
        starts, heights, ends = curve_points(page, role)
        assert (ends - starts).tolist() == clip["durations"][spoken].tolist()
        assert np.corrcoef(heights, clip[role][spoken])[0, 1] < -0.999
    assert [picture.shape for picture in pictures(page)] == [clip["text"].T.shape, (24, 24)]


@pytest.mark.parametrize("hidden", [False, True])
def test_durations_pitch_and_energy_lie_over_the_mel(feeder, here, tmp_path, hidden):
    rising = np.concatenate([square(0.5), square(0.5, 250) / 3])
    corpus = make_recordings(tmp_path, a=(rising, "a <", "eng"))
    fields = {
        "mel": {"preset": "toucan", "hidden": hidden},
        "durations": {"kind": "durations", "zero": [" "], "score": "shifted"},
        "pitch": {"kind": "pitch", "per": "durations"},
        "energy": {"kind": "energy"},
    }
    fields["durations"]["aligner"] = "tests.support.toucan_models:align"
    fill_store(load_config(write_config(here, corpus, s={"recipe": "tts", "fields": fields})))
    page = show(feeder, here, corpus, recipe="tts", fields=fields)
    (figure,) = re.findall("<figure>.*</figure>", page.source)
    assert [picture.shape for picture in pictures(page)] == [(128, 63)]
    assert re.findall("<text[^>]*>(.*?)</text>", figure) == ["a", "&lt;"]
    boxes = [float(a["x"].rstrip("%")) for tag, a in page.elements if tag == "rect"]
    assert boxes == pytest.approx([0, 100 * 32 / 63], abs=0.01)
    starts, heights, ends = curve_points(page, "pitch")
    assert (starts.tolist(), ends.tolist()) == ([0, 32], [32, 63])
    assert (97 - heights[1]) / (97 - heights[0]) == pytest.approx(2, rel=0.05)
    places, heights, _ = curve_points(page, "energy")
    assert places.tolist() == [frame + 0.5 for frame in range(63)]
    assert (97 - heights[10]) / (97 - heights[50]) == pytest.approx(3, rel=0.05)
