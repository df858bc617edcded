"""GigaSpeech, Libriheavy, Lhotse Shar and NeMo's tarred sets."""

import gzip
import json
import shutil
import tracemalloc

import pytest

from feeder._core.errors import DataError, SettingsError
from feeder._corpus.file_watcher import FileWatcher
from feeder._corpus.formats import gigaspeech
from feeder._corpus.parsing.files import CorpusFiles
from feeder._corpus.settings import CorpusSettings
from tests.corpus.files import (
    RATE,
    assert_holds,
    assert_skips,
    clips,
    json_lines,
    noise,
    write,
    write_clips,
)
from tests.support.streams import ids, stream


@pytest.mark.parametrize(
    ("sample", "path"),
    [
        ("gigaspeech", ""),
        ("gigaspeech", "GigaSpeech.json"),
        ("libriheavy", ""),
        ("libriheavy", "libriheavy_cuts_small.jsonl.gz"),
    ],
)
def test_shared_sample(shared, tmp_path, index_of, sample, path):
    folder = shutil.copytree(shared / "corpora/large-scale" / sample, tmp_path / sample)
    expected = json.loads((folder / "expected.json").read_text("utf-8"))
    (folder / "expected.json").unlink()
    index = index_of(folder / path)
    assert clips(index) == [(each["id"], each["speaker"] or "", each["text"]) for each in expected]
    for row, each in enumerate(expected):
        rate = index.sample_rates[row]
        assert len(index.read(row)) / rate == pytest.approx(each["seconds"], abs=1e-3)
        assert index.start_and_channel(row)[0] / rate == pytest.approx(each.get("start", 0))
    assert not index.skipped


def segment(id, begin, text, *subsets, speaker="N/A"):
    times = {"begin_time": begin, "end_time": begin + 0.25}
    subsets = [f"{{{name}}}" for name in subsets]
    return {"sid": id, "speaker": speaker, **times, "text_tn": text, "subsets": subsets}


def recording(name, *segments):
    file = {"path": f"audio/podcast/{name}.wav", "duration": 1.0, "md5": "0"}
    return {"aid": name, "title": f"On {name}", **file, "subsets": ["{XL}"], "segments": segments}


def giga_json(*recordings, **options):
    return json.dumps({"dataset": "GigaSpeech", "language": "EN", "audios": recordings}, **options)


@pytest.fixture
def giga(tmp_path):
    write_clips(tmp_path, "audio/podcast/a.wav", "audio/podcast/b.wav", frames=RATE)
    return [
        recording(
            "a", segment("a0", 0, "ONE <COMMA>", "XL", "S"), segment("a1", 0.5, "TWO", "XL", "XS")
        ),
        recording("gone", segment("g0", 0, "SIX", "XL"), segment("g1", 0.5, "TEN", "XL")),
        recording(
            "b",
            segment("b0", 0, "<MUSIC>", "DEV"),
            segment("b1", 0.25, "<NOISE> CAFÉ", "DEV", speaker="ann"),
        ),
    ]


@pytest.mark.parametrize(("indent", "encoding"), [(None, "utf-8"), (2, "utf-16"), (4, "utf-8-sig")])
def test_gigaspeech_gives_the_segments_with_speech(tmp_path, index_of, giga, indent, encoding):
    text = giga_json(*giga, indent=indent, ensure_ascii=False)
    write(tmp_path / "GigaSpeech.json", text.encode(encoding))
    index = index_of(tmp_path)
    assert clips(index) == [
        ("a0", "", "ONE <COMMA>"),
        ("a1", "", "TWO"),
        ("b1", "ann", "<NOISE> CAFÉ"),
    ]
    a, b = noise("a", RATE), noise("b", RATE)
    assert_holds(index, a[:4000], a[8000:12000], b[4000:8000])
    assert list(index.languages.names) == ["EN"]
    assert list(index.extras) == ["DEV", "S", "XL", "XS", "aid", "title"]
    gone, last = (
        text.count("\n", 0, text.index(f'"aid": "{name}"')) or 1 for name in ("gone", "b")
    )
    assert_skips(index, (gone, "gone.wav, which has 2 segments"), (last, "not speech: b0"))


def test_where_chooses_a_subset_of_gigaspeech(tmp_path, giga):
    path = write(tmp_path / "GigaSpeech.json", giga_json(*giga))
    for subset, wanted in {"XL": ["a0", "a1"], "S": ["a0"], "DEV": ["b1"]}.items():
        assert ids(stream(path, where={subset: 1})) == wanted


def test_damage_in_gigaspeech_is_reported(tmp_path, index_of, giga):
    path = write(tmp_path / "GigaSpeech.json", giga_json(giga[0], {"aid": "c"}, 7))
    assert_skips(index_of(path), (1, "not a recording"), (1, "not a recording"))
    text = giga_json(*giga, indent=1)
    for stop in (text.index("TEN"), text.rindex("]")):
        write(path, text[:stop])
        line = text.count("\n", 0, stop) + 1
        with pytest.raises(DataError, match=f"line {line} is not valid JSON.*incomplete"):
            index_of(path, verify=True)


def test_gigaspeech_is_never_in_memory_as_a_whole(tmp_path):
    many = [recording(f"r{n}", segment(f"s{n}", 0, f"{n} " * 2000, "XL")) for n in range(3000)]
    path = write(tmp_path / "GigaSpeech.json", giga_json(*many))
    corpus = CorpusFiles(CorpusSettings(path=str(path)), FileWatcher(tmp_path))
    tracemalloc.start()
    try:
        found = [(entry.id, entry.text.split()[-1]) for entry in gigaspeech.read(corpus)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found == [(f"s{n}", str(n)) for n in range(3000)]
    assert peak < path.stat().st_size / 2


def cut(id, source, *, start=0, seconds=0.1, supervisions=None, custom=None):
    audio = {"type": "file" if source else "shar", "channels": [0], "source": source}
    said = supervisions or [{"text": f"Say {id}.", "speaker": "ann"}]
    shared = {"id": id, "recording_id": id, "start": 0, "duration": seconds, "channel": 0}
    return {
        "id": id,
        "start": start,
        "duration": seconds,
        "channel": 0,
        "type": "MonoCut",
        "supervisions": [shared | each for each in said],
        "recording": {"id": id, "sources": [audio], "sampling_rate": RATE},
        "custom": custom or {},
    }


def test_libriheavy_gives_the_books_text_or_the_recognisers(tmp_path, index_of):
    write_clips(tmp_path, "download/book.flac", frames=RATE)
    custom = {"texts": ["“Go on,”\nhe said.", "GO ON HE SAID"], "pre_texts": ["So.", "SO"]}
    said = [{"speaker": "100", "custom": custom}]
    record = cut("book_0", "download/book.flac", start=0.5, supervisions=said)
    write(tmp_path / "libriheavy_cuts_small.jsonl.gz", gzip.compress(json_lines(record).encode()))
    index = index_of(tmp_path)
    assert clips(index) == [("book_0", "100", "“Go on,” he said.")]
    assert_holds(index, noise("book", RATE)[8000:9600])
    index = index_of(tmp_path, columns=("text=asr_text", "-=texts", "before=pre_texts"))
    assert clips(index) == [("book_0", "100", "GO ON HE SAID")]
    assert {name: cells[0] for name, cells in index.extras.items()} == {"before": '["So.", "SO"]'}
    with pytest.raises(SettingsError, match='"asr", which is no column'):
        index_of(tmp_path, columns=("text=asr",))
