"""Spans, channels and paths in a manifest's columns, in every kind of file that has columns."""

import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feeder._core.errors import DataError
from tests.corpus.files import (
    assert_holds,
    assert_skips,
    clips,
    encoded,
    json_lines,
    noise,
    suggested_columns,
    write,
    write_clips,
)

TALK, CHAT = noise("talk", 32_000), noise("chat", 32_000)
LEFT, RIGHT = noise("left"), noise("right")


def save(folder, kind, rows):
    path = folder / f"manifest.{kind}"
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif kind == "csv":
        writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
        write(path, text.getvalue())
    else:
        write(path, json_lines(*rows))
    return path


@pytest.fixture
def folder(tmp_path):
    write_clips(tmp_path, "talk.wav", "chat.wav", frames=32_000)
    write(tmp_path / "call.wav", encoded(np.stack([LEFT, RIGHT], axis=1)))
    return tmp_path


@pytest.fixture(params=["csv", "jsonl", "parquet"])
def read(request, folder, index_of):
    return lambda rows, **settings: index_of(save(folder, request.param, rows), **settings)


def spans(names, *times):
    files = ("talk.wav", "talk.wav", "chat.wav")
    rows = zip(files, times, strict=False)
    return [{"audio": file, "text": "Go."} | dict(zip(names, x, strict=True)) for file, x in rows]


SECONDS, LENGTHS = [(0, 0.5), (1, 1.5), (0.25, 2)], [(0, 0.5), (1, 0.5), (0.25, 1.75)]
SAMPLES = [(0, 8000), (16_000, 24_000), (4000, 32_000)]
MILLISECONDS = [(0, 500), (1000, 1500), (250, 2000)]
PARTS = TALK[:8000], TALK[16_000:24_000], CHAT[4000:]


@pytest.mark.parametrize(
    ("names", "times"),
    [
        (("onset", "offset"), SECONDS),
        (("Offset (s)", "Onset (s)"), [each[::-1] for each in SECONDS]),
        (("segmentStart", "segmentEnd"), SECONDS),
        (("from", "to"), SECONDS),
        (("Start (hh:mm:ss)", "End (hh:mm:ss)"), [(f"0:00:{a}", f"0:00:{b}") for a, b in SECONDS]),
        (("tmin", "tmax"), SECONDS),
        (("onset", "duration"), LENGTHS),
        (("start", "length"), LENGTHS),
        (("onset_ms", "offset_ms"), MILLISECONDS),
        (("start_sample", "end_sample"), SAMPLES),
        (("sample_offset", "num_samples"), [(a, b - a) for a, b in SAMPLES]),
        (("start_sample", "duration"), [(a, (b - a) / 16_000) for a, b in SAMPLES]),
        (("start_frame", "end_frame"), SAMPLES),
        (("start", "stop"), SAMPLES),
        (("frame_offset", "num_frames"), [(a, b - a) for a, b in SAMPLES]),
    ],
)
def test_spans_under_any_name_and_in_any_unit(read, names, times):
    index = read(spans(names, *times))
    assert list(index.ids) == ["talk.wav@0-0.5", "talk.wav@1-1.5", "chat.wav@0.25-2"]
    assert_holds(index, *PARTS)


def test_one_bad_cell_does_not_change_what_a_column_means(folder, index_of):
    table = (
        "audio;onset_samples;offset_samples;channel\n"
        "call.wav;#REF!;800;0\ncall.wav;0;800;?\ncall.wav;0;1,200;0\ncall.wav;\uff18;NaN;1\n"
        "call.wav;\uff18;800;\uff11\n"
    )
    index = index_of(write(folder / "a.csv", table))
    assert_holds(index, LEFT[:1200], RIGHT[8:800])
    assert_skips(index, (2, "is not a time"), (3, "one channel"), (5, "is not a time"))


def test_samples_count_at_each_file_s_own_rate(folder, read):
    write(folder / "chat.wav", encoded(CHAT, rate=44_100))
    assert_holds(read(spans(("start", "stop"), *SAMPLES)), *PARTS)


@pytest.mark.parametrize("empty", [None, float("nan")])
def test_an_empty_offset_is_zero_unless_the_duration_restates_the_file_s(read, empty):
    rows = [{"audio": "talk.wav", "duration": 0.5}, {"audio": "chat.wav", "duration": 1.96}]
    assert_holds(read([row | {"offset": empty} for row in rows]), TALK[:8000], CHAT)
    assert_holds(read(spans(("offset", "duration"), (empty, 0.5), *LENGTHS[1:])), *PARTS)


def test_a_record_without_one_of_its_times(folder, index_of):
    rows = spans(("onset", "offset"), *SECONDS)
    del rows[0]["onset"], rows[2]["offset"]
    assert_holds(index_of(save(folder, "jsonl", rows)), *PARTS)


def test_times_that_could_be_milliseconds_or_samples_need_a_unit(read):
    rows = spans(("start", "end"), *MILLISECONDS)
    with pytest.raises(DataError, match=r'unit of "start" and "end" in .*manifest') as error:
        read(rows)
    in_ms, in_samples, _, as_extras = suggested_columns(error)
    milliseconds, samples, neither = (read(rows, columns=x) for x in (in_ms, in_samples, as_extras))
    assert_holds(milliseconds, *PARTS)
    assert_holds(samples, TALK[:500], TALK[1000:1500], CHAT[250:2000])
    assert_holds(neither, TALK, CHAT)


@pytest.mark.parametrize(
    ("names", "times", "seconds"),
    [
        (("from", "to"), [(1, 2)], 1),
        (("speech_start", "speech_end"), [(0.25, 0.75)], 0.5),
        (("start_idx", "end_idx"), [(0, 1)], 1),
        (("start", "end"), [(30_000, 31_500)], None),
    ],
)
def test_whole_numbers_that_fit_only_by_chance(read, names, times, seconds):
    with pytest.raises(DataError, match="Cannot tell the unit") as error:
        read(rows := spans(names, *times))
    *_, in_seconds, neither = suggested_columns(error)
    assert_holds(read(rows, columns=neither), TALK)
    if seconds:
        assert read(rows, columns=in_seconds).seconds.tolist() == [seconds]


def test_an_offset_beside_a_start(read):
    with pytest.raises(DataError, match="could be the start of a span") as error:
        read(rows := spans(("start", "offset"), (1, 1.5)))
    as_end, as_start = (read(rows, columns=each) for each in suggested_columns(error))
    assert_holds(as_end, TALK[16_000:24_000])
    assert_holds(as_start, TALK[24_000:])


def test_a_real_span_among_files_that_are_cut_already(folder, read):
    write_clips(folder, "a.wav", "b.wav")
    rows = [{"audio": name, "onset": 5.0, "offset": 5.1} for name in ("a.wav", "b.wav")]
    index = read([*rows, {"audio": "talk.wav", "onset": 1.0, "offset": 1.5}])
    assert_holds(index, "a", "b", TALK[16_000:24_000])


@pytest.mark.parametrize(
    "second",
    [
        {"audio": "talk.wav", "start_time": 1, "stop_time": 1.5},
        {"audio": {"path": "talk.wav", "offset": 1, "duration": 0.5, "num_channels": 1}},
        {"audio": {"file": "talk.wav", "start": 1.0, "end": 1.5}},
        {"audio": {"path": "talk.wav", "start_sample": 16_000, "end_sample": 24_000}},
    ],
)
def test_records_that_write_their_spans_differently(folder, index_of, second):
    first = {"audio": "talk.wav", "offset": 0, "duration": 0.5}
    index = index_of(save(folder, "jsonl", [first, second]))
    assert_holds(index, *PARTS[:2])
    assert "num_channels" not in index.extras


IN_SAMPLES = "audio,start,stop,text\ntalk.wav,0,8000,Go.\ntalk.wav,16000,24000,Go.\n"


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ("audio,start,stop,text\nchat.wav,1,2,Go.", CHAT[16_000:]),
        ("audio,start,end,text\nchat.wav,0.25,2,Go.", CHAT[4000:]),
        ("audio,start_ms,end_ms,text\nchat.wav,250,2000,Go.", CHAT[4000:]),
        ("audio,onset,offset,text\nchat.wav,60,62,Go.", CHAT),
        ("audio,duration,text\nchat.wav,1.5,Go.", CHAT),
    ],
)
def test_each_manifest_of_a_pattern_is_read_as_it_is_alone(folder, index_of, other, expected):
    write(folder / "a.csv", IN_SAMPLES)
    assert_holds(index_of(write(folder / "b.csv", other)), expected)
    assert_holds(index_of(folder / "*.csv"), *PARTS[:2], expected)


def test_a_column_is_reported_in_each_way_that_it_was_read(folder, index_of):
    write(folder / "a.csv", "audio,channel,text\ncall.wav,0,Go.\ncall.wav,1,On.")
    write(folder / "b.csv", "audio,channel,text\nchat.wav,1,Go.")
    index = index_of(folder / "*.csv")
    assert list(index.ids) == ["call.wav#0", "call.wav#1", "chat.wav"]
    assert_holds(index, LEFT, RIGHT, CHAT)
    assert {name: use["role"] for name, use in index.metadata["columns"].items()} == {
        "audio": "audio",
        "channel": "channel",
        "text": "text",
        "channel in b.csv": "extra",
    }


def test_one_manifest_does_not_decide_the_unit_of_another(folder, index_of):
    write(folder / "a.csv", IN_SAMPLES)
    write(folder / "b.csv", "audio,start,stop,text\nchat.wav,250,2000,Go.")
    with pytest.raises(DataError, match=r"unit of .* in .*b\.csv.*table of its own") as error:
        index_of(folder / "*.csv")
    index = index_of(folder / "*.csv", columns=suggested_columns(error)[1])
    assert_holds(index, *PARTS[:2], CHAT[250:2000])


@pytest.mark.parametrize("path", ["talk.wav:0:8000", "talk.wav#t=0.5,1", "flac.zip:64:9000"])
def test_a_position_after_a_file_name_is_not_reported_as_a_missing_file(read, path):
    index = read([{"audio": each, "text": "Go."} for each in ("chat.wav", path)])
    assert_holds(index, CHAT)
    (skipped,) = index.skipped
    assert "`start` and `end` columns" in skipped.cause
    assert skipped.cause.endswith(f"/{path}")


def test_a_suggestion_keeps_the_user_s_own_columns(folder, index_of):
    lines = [f"{'|'.join(map(str, row.values()))}\n" for row in spans("ab", *MILLISECONDS)]
    manifest = write(folder / "list.txt", "".join(lines))
    with pytest.raises(DataError, match="Cannot tell what the columns") as unnamed:
        index_of(manifest)
    with pytest.raises(DataError, match="Cannot tell the unit") as error:
        index_of(manifest, columns=suggested_columns(unnamed)[0])
    index = index_of(manifest, columns=suggested_columns(error)[0])
    assert list(index.texts) == ["Go."] * 3
    assert_holds(index, *PARTS)


def test_times_under_unknown_names_are_not_passed_over(read):
    rows = spans(("von", "bis"), *SECONDS)
    with pytest.raises(DataError, match='If "von" and "bis" are the times') as error:
        read(rows)
    as_span, as_extras = (read(rows, columns=each) for each in suggested_columns(error))
    assert_holds(as_span, *PARTS)
    assert (len(as_extras), list(as_extras.extras)) == (2, ["bis", "von"])


@pytest.mark.parametrize(
    ("names", "times"),
    [
        (("segment_start", "segment_end"), [(0.3, 2.3), (751.5, 753.5)]),
        (("start_sample", "end_sample"), [(96_000, 128_000), (640_000, 672_000)]),
        (("from", "to"), [("en", "de"), ("de", "en")]),
        (("from", "to"), [("2024-01-01", "2024-01-02"), ("2024-02-01", "2024-02-02")]),
        (("speech_start", "speech_end"), [(0.2, 1.9), (0.1, 1.7)]),
        (("onset", "len"), [(0, 14), (0, 1)]),
        (("onset", "length"), [("early", 3), ("late", 5)]),
        (("channel", "words"), [("TED", 3), ("BBC", 5)]),
        (("channel", "num_samples"), [(1, 32_000), (2, 32_000)]),
    ],
)
def test_columns_that_mean_something_else_stay_extra_columns(read, names, times):
    rows = spans(names, times[0], *times)[1:]
    index = read(rows)
    assert_holds(index, TALK, CHAT)
    assert set(index.extras) == set(names)
    assert {use["role"] for use in map(index.metadata["columns"].get, names)} == {"extra"}
    assert list(index.ids) == list(read([{"audio": x["audio"], "text": "Go."} for x in rows]).ids)


@pytest.mark.parametrize(
    ("name", "cells"),
    [("channel_selector", (0, 1)), ("channel", (0, 1)), ("Channel", "AB"), ("ch", "LR")],
)
def test_a_row_chooses_its_channel(read, name, cells):
    index = read([{"audio": "call.wav", name: cell} for cell in cells])
    assert list(index.ids) == ["call.wav#0", "call.wav#1"]
    assert_holds(index, LEFT, RIGHT)


def test_channels_without_a_zero_may_count_from_one(read):
    rows = [{"audio": "call.wav", "channel": 1}]
    with pytest.raises(DataError, match='which channels "channel" in') as error:
        read(rows)
    from_0, from_1, neither = (read(rows, columns=each) for each in suggested_columns(error))
    assert_holds(from_0, RIGHT)
    assert_holds(from_1, LEFT)
    assert neither.start_and_channel(0) == (0, -1)


def test_a_choice_of_channels_that_cannot_be_served(folder, index_of):
    rows = [{"audio": "call.wav", "channel_selector": x} for x in ("average", [1], [0, 1], 2)]
    index = index_of(save(folder, "jsonl", rows))
    assert [index.start_and_channel(row)[1] for row in range(len(index))] == [-1, 1]
    assert_skips(index, (3, "not the number of one channel"), (4, "no channel 2"))


@pytest.mark.parametrize("name", ["text", "text_filepath", "transcript_path"])
def test_a_path_to_a_transcript_stands_for_its_text(folder, read, name):
    write(folder / "txt/talk.txt", "\ufeffGo on,\r\nplease.\r\n")
    rows = [{"audio": f"{each}.wav", name: f"txt/{each}.txt"} for each in ("talk", "chat")]
    index = read(rows)
    assert list(index.texts) == ["Go on, please."]
    assert "unreadable transcript file" in index.skipped[0].cause
    write(folder / "txt/chat.txt", "No.")
    assert list(read(rows).texts) == ["Go on, please.", "No."]


def test_files_that_are_not_a_clip_s_transcript(folder, read):
    write(folder / "book.txt", "A whole book.")
    write(folder / "talk.lab", "0 4000 go\n4000 8000 on")
    shared = read([{"audio": name, "text_path": "book.txt"} for name in ("talk.wav", "chat.wav")])
    assert list(shared.texts) == ["", ""]
    with pytest.raises(DataError, match="its transcript file holds times"):
        read([{"audio": "talk.wav", "lab_path": "talk.lab"}])
    assert read([{"audio": "talk.wav", "text": "book.txt"}], columns=("text=text",)).texts[:] == [
        "book.txt"
    ]


def test_records_with_a_text_and_records_with_a_file(folder, index_of):
    write(folder / "chat.txt", "No.")
    rows = [
        {"audio": "talk.wav", "text": "Go."},
        {"audio": "chat.wav", "text_filepath": "chat.txt"},
    ]
    assert list(index_of(save(folder, "jsonl", rows)).texts) == ["Go.", "No."]


@pytest.mark.parametrize(("name", "cell"), [("text", "tokens/a.npy"), ("speaker", "chat.wav")])
def test_other_paths_are_not_taken_for_a_text_or_a_speaker(read, name, cell):
    rows = [{"audio": "talk.wav", name: cell}]
    with pytest.raises(DataError, match=f'"{name}" of .* holds file paths') as error:
        read(rows)
    as_extra, as_it_is = (read(rows, columns=each) for each in suggested_columns(error))
    assert (clips(as_extra)[0][1:], as_extra.extras[f"{name}_path"][0]) == (("", ""), cell)
    assert cell in clips(as_it_is)[0]


SPEECHBRAIN = {
    "a": {"wav": {"file": "{data_root}/talk.wav", "start": 0, "stop": 8000}, "words": "go"},
    "b": {"wav": {"files": ["{data_root}/talk.wav", "{data_root}/chat.wav"]}, "words": "two"},
    "c": {"wav": "$data_root/chat.wav", "length": 2.0, "spk_id": "bo", "words": "no"},
}


@pytest.mark.parametrize(("indent", "line"), [(None, 1), (2, 10)])
def test_speechbrain_s_json(folder, index_of, indent, line):
    index = index_of(write(folder / "train.json", json.dumps(SPEECHBRAIN, indent=indent)))
    assert clips(index) == [("a", "", "go"), ("c", "bo", "no")]
    assert_holds(index, TALK[:8000], CHAT)
    assert_skips(index, (line, "several audio files"))


def test_an_id_that_repeats_in_a_json_object_is_reported(folder, index_of):
    index = index_of(
        write(folder / "a.json", '{\n"a": {"wav": "talk.wav"},\n"a": {"wav": "chat.wav"}}')
    )
    assert_skips(index, (3, "duplicate id: line 2"))


def test_speechbrain_s_csv(folder, index_of):
    table = (
        "ID,duration,start,stop,channel,wav,spk_id,wrd\n"
        "a,0.05,0,800,A,$data_root/call.wav,al,GO ON\n"
        "b,0.05,800,1600,B,$data_root/call.wav,bo,NO\n"
    )
    index = index_of(write(folder / "lists/train.csv", table), audio_root=str(folder))
    assert clips(index) == [("a", "al", "GO ON"), ("b", "bo", "NO")]
    assert_holds(index, LEFT[:800], RIGHT[800:])


def test_several_keys_with_audio_need_a_choice(folder, index_of):
    manifest = write(folder / "a.json", json.dumps({"x": {"mix": "talk.wav", "s1": "chat.wav"}}))
    with pytest.raises(DataError, match="several keys with audio files: mix, s1") as error:
        index_of(manifest)
    assert_holds(index_of(manifest, columns=suggested_columns(error)[0]), TALK)
    assert_holds(index_of(write(folder / "b.jsonl", json_lines({"s1": "chat.wav"}))), CHAT)


def test_several_files_in_one_cell(folder, index_of):
    cells = [["talk.wav", "chat.wav"], "talk.wav chat.wav", "talk.wav;chat.wav", ["chat.wav"]]
    index = index_of(save(folder, "jsonl", [{"audio_filepath": cell} for cell in cells]))
    assert_holds(index, CHAT)
    assert_skips(index, *((line, "several audio files for one clip") for line in (1, 2, 3)))


def test_a_lhotse_channel_that_pandas_wrote_as_a_float(folder, index_of):
    recording = {"sources": [{"type": "file", "channels": [0.0, 1.0], "source": "call.wav"}]}
    cut = {"id": "a", "start": 0, "duration": 0.1, "channel": 0.0, "supervisions": []}
    assert_holds(index_of(save(folder, "jsonl", [cut | {"recording": recording}])), LEFT)


def test_a_lhotse_recording_in_several_files(folder, index_of):
    files = enumerate(("talk.wav", "chat.wav"))
    sources = [{"type": "file", "channels": [at], "source": name} for at, name in files]
    rows = [{"id": str(n), "sources": sources[:n], "sampling_rate": 16_000} for n in (1, 2)]
    index = index_of(save(folder, "jsonl", rows))
    assert_holds(index, TALK)
    assert_skips(index, (2, "several audio files for one clip"))
