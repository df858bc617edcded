"""GigaSpeech, Libriheavy, Lhotse Shar and NeMo's tarred sets."""

import gzip
import io
import json
import shutil
import tracemalloc

import numpy as np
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
    encoded,
    json_lines,
    noise,
    write,
    write_clips,
)
from tests.support.corpora import write_tar
from tests.support.docs import section
from tests.support.streams import fetch, from_toml, ids, stream


@pytest.mark.parametrize(
    ("sample", "path"),
    [
        ("gigaspeech", ""),
        ("gigaspeech", "GigaSpeech.json"),
        ("libriheavy", ""),
        ("libriheavy", "libriheavy_cuts_small.jsonl.gz"),
        ("emilia", ""),
        ("lhotse-shar", ""),
        ("lhotse-shar-codes", ""),
        ("nemo-tarred", ""),
        ("nemo-tarred", "tarred_audio_manifest.json"),
        ("nemo-tarred", "sharded_manifests"),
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


def test_the_docs_example_of_gigaspeech(tmp_path, giga):
    giga[0]["segments"][1]["subsets"].append("{M}")
    write(tmp_path / "GigaSpeech/GigaSpeech.json", giga_json(*giga))
    (tmp_path / "audio").rename(tmp_path / "GigaSpeech/audio")
    example, _ = section("reference/corpora.md", "Large corpora", "toml")
    assert ids(from_toml(example, tmp_path).latest["train"]) == ["a1"]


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
    with pytest.raises(SettingsError, match='"asr", which is not a column'):
        index_of(tmp_path, columns=("text=asr",))

    _, example = section("reference/corpora.md", "Large corpora", "toml")
    name = "libriheavy/libriheavy_cuts_medium.jsonl.gz"
    write(tmp_path / name, gzip.compress(json_lines(record).encode()))
    example += "[streams.train]\nfields.text = { kind = 'column', column = 'text' }"
    assert fetch(from_toml(example, tmp_path).latest["train"], "book_0") == {
        "text": ["GO ON HE SAID"]
    }


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def codes(id, frames=5):
    return noise(id, frames * 3).reshape(frames, 3)


def write_shar(folder, number, *cuts, fields=("recording", "codes"), shift=0.02):
    timed = {"array": {"storage_type": "shar"}, "temporal_dim": 0, "frame_shift": shift}
    tars = {"recording": {}, "codes": {}}
    for each in cuts:
        id = each["id"]
        each["custom"]["codes"] = timed
        if "recording" not in fields:
            del each["recording"]
        tars["recording"] |= {f"{id}.flac": encoded(noise(id), "FLAC"), f"{id}.json": b"{}"}
        tars["codes"] |= {f"{id}.npy": npy(codes(id, round(0.1 / shift))), f"{id}.json": b"{}"}
    for field in fields:
        write_tar(folder / f"{field}.{number:06}.tar", tars[field])
    write(folder / f"cuts.{number:06}.jsonl.gz", gzip.compress(json_lines(*cuts).encode()))


@pytest.mark.parametrize(
    ("path", "wanted"),
    [
        ("", ["a", "x/b.1", "c"]),
        ("train", ["a", "x/b.1", "c"]),
        ("train/cuts.000000.jsonl.gz", ["a", "x/b.1"]),
        ("train/recording.000001.tar", ["c"]),
        ("train/codes.000001.tar", ["c"]),
    ],
)
def test_shar_is_found_from_any_of_its_files(tmp_path, index_of, path, wanted):
    write_shar(tmp_path / "train", 0, cut("a", ""), cut("x/b.1", ""))
    write_shar(tmp_path / "train", 1, cut("c", ""))
    index = index_of(tmp_path / path)
    assert clips(index) == [(id, "ann", f"Say {id}.") for id in wanted]
    assert_holds(index, *wanted)
    array = index.arrays["codes"]
    assert (array.sample_rate, array.hop_length, dict(index.extras)) == (RATE, 320, {})
    for row, id in enumerate(wanted):
        np.testing.assert_array_equal(array.read(row), codes(id).T)


def test_shar_cuts_audio_and_arrays_to_each_supervision(tmp_path, index_of):
    turns = [
        {"id": "one", "duration": 0.04, "text": "One."},
        {"id": "two", "start": 0.04, "duration": 0.06, "text": "Two."},
    ]
    write_shar(
        tmp_path, 0, cut("a", "", supervisions=turns), *(cut(id, "") for id in "bcd"), shift=0.002
    )
    index = index_of(tmp_path)
    assert clips(index)[:2] == [("one", "", "One."), ("two", "", "Two.")]
    assert_holds(index, noise("a")[:640], noise("a")[640:], *"bcd")
    np.testing.assert_array_equal(index.arrays["codes"].read(1), codes("a", 50)[20:].T)


def test_shar_takes_columns_and_text_from_fields_added_later(tmp_path, index_of):
    write_shar(tmp_path, 0, cut("a", "", supervisions=[{}], custom={"snr": 1, "book": "B"}))
    write(tmp_path / "snr.000000.jsonl", json_lines({"cut_id": "a", "snr": 9.5}))
    write(tmp_path / "text.000000.jsonl", json_lines({"cut_id": "a", "text": "Later."}))
    index = index_of(tmp_path)
    assert clips(index) == [("a", "", "Later.")]
    assert {name: cells[0] for name, cells in index.extras.items()} == {"book": "B", "snr": "9.5"}


def test_shar_without_recordings_has_the_cuts_durations(tmp_path, index_of):
    write_shar(tmp_path, 0, cut("a", ""), fields=["codes"])
    index = index_of(tmp_path)
    assert (clips(index), list(index.seconds)) == ([("a", "ann", "Say a.")], [0.1])
    assert (index.has_audio, index.has_nominal_lengths) == (False, False)
    np.testing.assert_array_equal(index.arrays["codes"].read(0), codes("a").T)


def test_shar_reports_missing_and_truncated_files(tmp_path, index_of):
    for number, names in enumerate(["ab", "c", "d"]):
        write_shar(tmp_path, number, *(cut(id, "") for id in names))
    tar = tmp_path / "recording.000000.tar"
    write(tar, tar.read_bytes()[: tar.read_bytes().index(b"b.flac") + 1000])
    (tmp_path / "recording.000001.tar").unlink()
    (tmp_path / "cuts.000002.jsonl.gz").unlink()
    index = index_of(tmp_path)
    assert_holds(index, "a")
    assert_skips(
        index,
        (0, "truncated"),
        (2, "has no data for the cut b"),
        (1, "the tar of its field `recording` is missing"),
        (0, "its file of cuts is missing"),
    )


def write_tarred(folder, *shards, sharded=True):
    """Each shard is a list of lines. Their members are FLAC files, as with `force_codec`."""
    whole = ""
    for number, lines in enumerate(shards):
        names = {line["audio_filepath"][0] for line in lines}
        members = {f"{name}.flac": encoded(noise(name), "FLAC") for name in sorted(names)}
        write_tar(folder / f"audio_{number}.tar", members)
        text = json_lines(*(line | {"shard_id": number} for line in lines))
        whole += text
        if sharded:
            write(folder / f"sharded_manifests/manifest_{number}.json", text)
    return write(folder / "tarred_audio_manifest.json", whole)


def line(name, **keys):
    return {"audio_filepath": f"{name}.wav", "duration": 0.1, "text": f"Say {name}."} | keys


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    ("path", "wanted"),
    [
        ("", "abcdefghijkz"),
        ("bucket1", "abcdefghijk"),
        ("bucket1/tarred_audio_manifest.json", "abcdefghijk"),
        ("bucket1/audio_10.tar", "k"),
    ],
)
def test_a_tarred_set_is_found_from_any_of_its_files(tmp_path, index_of, path, wanted, sharded):
    shards = [[line(name, pnc="yes")] for name in "abcdefghijk"]
    write_tarred(tmp_path / "bucket1", *shards, sharded=sharded)
    write_tarred(tmp_path / "bucket2", [line("z", pnc="no")], sharded=sharded)
    index = index_of(tmp_path / path)
    assert clips(index) == [(f"{name}.wav", "", f"Say {name}.") for name in wanted]
    assert_holds(index, *wanted)
    assert (list(index.extras), index.skipped) == (["pnc"], ())


def test_a_named_manifest_is_the_one_that_is_used(tmp_path, index_of):
    whole = write_tarred(tmp_path, [line("a"), line("b")], [line("c")])
    assert_holds(index_of(tmp_path / "sharded_manifests/manifest_1.json"), "c")
    write(whole, json_lines(line("c", shard_id=1), line("b", shard_id=0, text="Better.")))
    assert list(index_of(whole).texts) == ["Better.", "Say c."]
    write(whole, json_lines(line("c")))
    with pytest.raises(DataError, match="line 1 has no `shard_id`"):
        index_of(whole, verify=True)


def test_a_member_of_a_tarred_set_serves_several_lines(tmp_path, index_of):
    def part(name, offset):
        return line(name, offset=offset, duration=0.025)

    first = [part("a", 0), part("a-sub1", 0.025), line("b"), line("b-sub1", text="Sag b.")]
    write_tarred(tmp_path, first, [part("a", 0.05), part("a-sub1", 0.075)])
    index = index_of(tmp_path)
    parts = np.split(noise("a"), 4)
    assert_holds(index, *parts[:2], "b", "b", *parts[2:])
    assert index.ids[::2] == ["a.wav", "b.wav", "a.wav@0.05"]
    assert index.texts[3] == "Sag b."


@pytest.mark.parametrize("sharded", [False, True])
def test_a_tarred_set_reports_what_is_missing(tmp_path, index_of, sharded):
    lines = [line("a"), line("b", _skipme="noisy"), line("c_gone")]
    whole = write_tarred(tmp_path, lines, [line("d")], sharded=sharded)
    (tmp_path / "audio_1.tar").rename(tmp_path / "audio_2.tar")
    manifest = tmp_path / "sharded_manifests/manifest_0.json" if sharded else whole
    write(manifest, "{oops\n" + manifest.read_text())
    index = index_of(tmp_path)
    assert_holds(index, "a")
    assert_skips(
        index,
        (1, "not valid JSON"),
        (3, "_skipme"),
        (4, "audio_0.tar has no member c_gone.wav"),
        (0, "audio_1.tar is missing"),
        (0, "no manifest lists it"),
    )
