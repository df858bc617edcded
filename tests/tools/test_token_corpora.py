"""`feeder check`, `init`, `show` and `bench` on corpora of tokens or text."""

import re

import pytest

from tests.corpus.files import json_lines, write, write_clips
from tests.corpus.test_token_corpora import CODES, in_folder, in_memmap
from tests.support import streams

LENGTHS = [5, 3, 6, 2, 9]
SECONDS = re.compile(r"\d s\b|hours|Hz")


def train_batches(here):
    stream = streams.from_toml((here / "config.toml").read_text(), here).latest["train"]
    return [batch.values for batch in streams.epoch(stream)]


@pytest.fixture
def config(tmp_path, here):
    rows = [{"id": f"t{n}", "input_ids": [100 + n] * size} for n, size in enumerate(LENGTHS)]
    write(tmp_path / "ids/train.jsonl", json_lines(*rows))

    def config(settings, field=""):
        text = '[server]\nworkers = 1\nshared_memory = false\n[corpora.ids]\npath = "../ids"\n'
        text += f'[streams.train]\nbudget_field = "input_ids"\n{settings}\n'
        write(here / "config.toml", f'{text}fields.input_ids = {{ kind = "array"{field} }}\n')

    return config


def test_check_counts_tokens_and_invents_no_seconds(feeder, config):
    text = feeder("check", "../ids", "--items").out
    assert "Usable:    5 clips, 25 tokens in `input_ids`" in text
    assert "t4  9 tokens" in text
    assert not SECONDS.search(text)
    report = feeder("check", "../ids", "--items", "--json").json
    assert (report["hours"], report["lengths"], report["tokens"]["count"]) == (0, [], 25)
    assert [(x["seconds"], x["tokens"]) for x in report["items"]] == [(None, n) for n in LENGTHS]
    assert sum(each["clips"] for each in report["token_lengths"]) == 5


@pytest.mark.parametrize(
    ("settings", "field", "cause"),
    [
        ("batch_tokens = 8", ", pad_multiple = 4", "longer than batch_tokens: 12 in `input_ids`"),
        ("batch_size = 2\npack_length = 8", "", "longer than pack_length: 9 in `input_ids`"),
    ],
)
def test_check_reports_the_batches_that_are_served(feeder, here, config, settings, field, cause):
    config(settings, field)
    sizes = [batch["input_ids"].size for batch in train_batches(here)]
    report = feeder("check", "--json", "--items").json
    stream = report["streams"]["train"]
    assert (stream["steps"], stream["tokens"]["count"]) == (len(sizes), 16)
    assert stream["padding"] == pytest.approx(1 - 16 / sum(sizes))
    assert stream["largest_batch"]["padded_tokens"] == max(sizes)
    assert stream["fill"] == (1 if "pack" in settings else None)
    assert [(each["line"], each["cause"]) for each in report["skipped"]] == [(5, cause)]
    assert not SECONDS.search(feeder("check").out)


@pytest.mark.parametrize(
    ("settings", "field", "summary"),
    [
        ("batch_size = 1\npack_length = 10", "", "2 examples in 1 packed row, 80.0% full, with 8"),
        ("batch_tokens = 99", ', pad_side = "left"', "2 rows, with 8 tokens"),
    ],
)
def test_show_draws_each_example_with_its_own_ids(feeder, here, config, settings, field, summary):
    config(settings, field)
    assert summary in feeder("show", "--ids", "t0,t1").out
    page = (here / "batch.html").read_text()
    ids = [re.findall(r"<small>(\d+)</small>", each) for each in page.split("<article>")[1:]]
    assert ids == [["100"] * 5, ["101"] * 3]
    assert "<td>20.0%</td>" in page


def test_bench_counts_tokens(feeder, config):
    config("batch_size = 4\npack_length = 10")
    result = feeder("bench", "--seconds", "0.05", "--json").json
    (trial,) = result["trials"]
    assert (result["tokens"], result["audio_seconds"]) == (25, 0)
    assert trial["tokens_per_second"] == pytest.approx(25 * trial["batches_per_second"])


def texts(folder):
    write(folder / "a.csv", "text\nGo on.\nNever.\nAgain and again.\n")


@pytest.mark.parametrize(
    ("make", "counted", "fields"),
    [
        (lambda x: in_memmap(x, [[1, 2], [3], [4, 5]]), "input_ids", {"labels", "attention_mask"}),
        (lambda x: in_folder(x, CODES, audio=True), "codes", {"text", "speaker"}),
        (texts, "tokens", {"text"}),
    ],
)
def test_init_writes_a_token_budget(feeder, here, tmp_path, make, counted, fields):
    make(tmp_path / "corpus")
    assert feeder("init", "../corpus").code == 0
    assert f'budget_field = "{counted}"' in (here / "config.toml").read_text()
    assert feeder("check", "--deep", "--strict", "--json").json["clips"] == 3
    assert feeder("show").code == 0
    batch = train_batches(here)[0]
    assert {name for name in batch if not name.endswith("_lengths")} == {counted, *fields}
    assert batch[counted].dtype == "int64"


def test_other_lists_beside_audio_change_neither_init_nor_strict(feeder, here, tmp_path):
    write_clips(tmp_path / "corpus", "a.wav", "b.wav", "c.wav")
    lists = {"a": [0.1, 0.2], "b": [0.3], "c": [0.1, None]}
    rows = [{"audio": f"{name}.wav", "text": "Go.", "times": x} for name, x in lists.items()]
    write(tmp_path / "corpus/train.jsonl", json_lines(*rows))
    assert "also has arrays" in feeder("init", "../corpus").out
    assert 'recipe = "tts"' in (here / "config.toml").read_text()
    result = feeder("check", "--strict")
    assert (result.code, "train.jsonl:3: its array `times` holds a null" in result.out) == (0, True)


@pytest.mark.parametrize("settings", ["batch_tokens = 40", "batch_size = 2\npack_length = 40"])
def test_check_counts_the_prompts_that_are_drawn(feeder, here, config, settings):
    config(f"""{settings}
related.prompt = {{ same = "speaker" }}
fields.prompt = {{ kind = "array", array = "input_ids", from = "prompt", hidden = true }}
fields.joined = {{ kind = "sequence", parts = [{{ field = "prompt" }}, {{ field = "input_ids" }}] }}
""", ", hidden = true")  # fmt: skip
    path = here / "config.toml"
    path.write_text(path.read_text().replace('field = "input_ids"\n', 'field = "joined"\n'))
    batches = [batch["joined"] for batch in train_batches(here)]
    count = sum(int((batch != 0).sum()) for batch in batches)
    stream = feeder("check", "--json").json["streams"]["train"]
    assert stream["tokens"]["count"] == count
    assert stream["padding"] == pytest.approx(1 - count / sum(batch.size for batch in batches))
