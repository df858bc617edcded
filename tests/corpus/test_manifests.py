"""NeMo, Lhotse and Kaldi manifests, and the spans that they describe."""

import gzip
import json

import numpy as np
import pytest

from feeder._core.errors import DataError, SettingsError
from tests.corpus.files import (
    assert_holds,
    assert_skips,
    clips,
    encoded,
    json_lines,
    noise,
    write,
    write_clips,
)

TALK = noise("talk", 32000)


@pytest.fixture
def read(tmp_path, index_of):
    write_clips(tmp_path, "a.wav", "b.wav")
    write_clips(tmp_path, "talk.flac", frames=32000)
    write(tmp_path / "call.wav", encoded(np.column_stack([noise("left"), noise("right")])))
    return lambda content, name="manifest.jsonl", **settings: index_of(
        write(tmp_path / name, content), **settings
    )


def span(**keys):
    return {"audio_filepath": "talk.flac", **keys}


def test_spans_of_one_file_are_clips_with_their_own_ids(read):
    index = read(
        json_lines(
            span(duration=0.5), span(offset=0.5, duration="0,25"), span(offset=1.5, duration=0.7)
        )
    )
    assert index.format == "nemo"
    assert list(index.ids) == ["talk.flac@0-0.5", "talk.flac@0.5-0.75", "talk.flac@1.5-2"]
    assert_holds(index, TALK[:8000], TALK[8000:12000], TALK[24000:])
    np.testing.assert_array_equal(index.read(1, 10, 20), TALK[8010:8020])


@pytest.mark.parametrize("duration", [0.5, 2000, 0, "n/a", None])
def test_a_duration_alone_does_not_cut_a_file(read, duration):
    index = read(json_lines(span(duration=duration)))
    assert list(index.ids) == ["talk.flac"]
    assert_holds(index, TALK)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (json.dumps(span(offset=1, duration=1.6)), "audio: from 1 to 2.6 s, in a file of 2 s"),
        (json.dumps(span(offset=1, duration=-0.5)), "is reversed: from 1 to 0.5 s"),
        (json.dumps(span(offset=2.1)), "is outside"),
        (json.dumps(span(offset=-0.1, duration=1)), "is outside"),
        (json.dumps(span(offset=1, duration=0)), "is empty"),
        (json.dumps(span(offset=0, duration=1)), "duplicate audio: line 1"),
        (json.dumps(span(offset="soon")), "is not a time"),
        (json.dumps(span(speaker="\ud800")), "not valid Unicode"),
        (json.dumps({"audio_filepath": "a\0.wav"}), "NUL"),
        ('{"text": "Go."}', "no audio path"),
        ('{"audio_filepath": "a.w', "not valid JSON"),
        ('{"a":' * 5000, "not valid JSON"),
        ("7", "not a JSON object"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_record_is_reported(read, line, cause):
    index = read(json_lines(span(offset=0, duration=1)) + line + '\n{"audio": "b.wav"}')
    assert_holds(index, TALK[:16000], "b")
    assert_skips(index, (2, cause))


RECORDS = [
    {"audio_filepath": "a.wav", "text": "2 é", "normalized_text": "two é", "speaker": 3.0},
    {"Audio": {"path": "b.wav"}, "Text": 7, "speaker": float("nan"), "tags": ["x"]},
]


@pytest.mark.parametrize(
    ("content", "second_line"),
    [
        (json_lines(*RECORDS), 2),
        (json_lines(*RECORDS).replace("\n", ",\r\n\r\n").encode("utf-16"), 3),
        (gzip.compress(json_lines(*RECORDS).encode()), 2),
        (json.dumps(RECORDS), 1),
        (json.dumps(RECORDS, indent=2), 8),
        ("\n".join(json.dumps(record, indent=2) for record in RECORDS), 7),
    ],
    ids=["lines", "windows", "gzip", "array", "indented array", "indented objects"],
)
def test_json_however_it_is_saved(read, content, second_line):
    index = read(content)
    assert clips(index) == [("a.wav", "3", "two é"), ("b.wav", "", "7")]
    assert list(index.extras["tags"]) == ["", '["x"]']
    assert (index.origin(1)[1], index.skipped) == (second_line, ())


def test_a_cut_json_array_is_refused(read):
    with pytest.raises(DataError, match=r"line \d+ is not valid JSON"):
        read(json.dumps(RECORDS, indent=2)[:-20])


def test_columns_renames_json_keys(read):
    content = json_lines(span(text="Go.", pred="go"))
    assert list(read(content, columns=("text=pred",)).texts) == ["go"]
    for columns in [("text=prd",), ("audio", "text")]:
        with pytest.raises(SettingsError, match="`columns`"):
            read(content, columns=columns)


def recording(path, channels=(0,), type="file", **keys):
    return {"id": path, "sources": [{"type": type, "channels": channels, "source": path}], **keys}


def supervision(name, start, duration, **keys):
    return {"id": name, "start": start, "duration": duration, "text": f"{name}.", **keys}


def cut(name, of, *supervisions, start=0, duration=0.1, **keys):
    return {
        "id": name,
        "start": start,
        "duration": duration,
        "supervisions": supervisions,
        "recording": of,
        **keys,
    }


def test_lhotse_cuts(read):
    turns = supervision("s1", 0.25, 0.25, speaker="bo"), supervision("s2", 0.5, 0.5, speaker="al")
    call = recording("call.wav", channels=(4, 5))
    index = read(
        json_lines(
            cut("c1", recording("talk.flac"), *turns, start=1, duration=1),
            cut("c2", call, supervision("s3", 0, 0.1, custom={"mood": "calm"}), channel=5),
            cut("c3", call, supervision("s4", 0, 0.1), channel=4),
            cut("c4", recording("a.wav", transforms=[{"name": "Speed"}])),
            cut("c5", recording("sox a.wav -", type="command")),
            {"id": "c6", "tracks": [], "type": "MixedCut"},
            {"id": "c7", "start": 0, "duration": 1, "features": {}},
        )
    )
    assert index.format == "lhotse"
    assert clips(index) == [
        ("s1", "bo", "s1."),
        ("s2", "al", "s2."),
        ("c2", "", "s3."),
        ("c3", "", "s4."),
    ]
    assert_holds(index, TALK[20000:24000], TALK[24000:], "right", "left")
    assert list(index.extras["mood"]) == ["", "", "calm", ""]
    assert_skips(index, (4, "Speed"), (5, "never run"), (6, "mixed"), (7, "no 'recording'"))


def test_lhotse_cuts_without_supervisions_are_untranscribed_clips(read):
    index = read(json_lines(cut("c1", recording("talk.flac"), start=1)))
    assert clips(index) == [("c1", "", "")]
    assert_holds(index, TALK[16000:17600])


@pytest.mark.parametrize("path", ["", "x_recordings.jsonl", "x_supervisions.jsonl"])
def test_lhotse_recordings_with_supervisions(tmp_path, index_of, path):
    write_clips(tmp_path, "talk.flac", frames=32000)
    write(tmp_path / "x_recordings.jsonl", json_lines(recording("talk.flac")))
    lines = json_lines(
        supervision("s1", 1, 0.5, recording_id="talk.flac", channel=0),
        supervision("s2", 0, 1, recording_id="lost", channel=0),
    )
    write(tmp_path / "x_supervisions.jsonl", lines)
    index = index_of(tmp_path / path)
    assert clips(index) == [("s1", "", "s1.")]
    assert_holds(index, TALK[16000:24000])
    assert_skips(index, (2, "recording lost"))


def test_kaldi_directory(tmp_path, read):
    folder = tmp_path / "data/train"
    write(folder / "text", "u1\tGO  ON\r\nu2 NO\r\nu3 X\r\nu1 AGAIN\r\nu9 LOST\r\n")
    write(folder / "utt2spk", "u2 al\nu1 bo\n")
    witness = tmp_path / "ran"
    index = read(f"u1 a.wav\nu2 b.wav\nu3 touch {witness} |\nu4 x.ark:17", "data/train/wav.scp")
    assert (index.format, clips(index)) == ("kaldi", [("u1", "bo", "GO  ON"), ("u2", "al", "NO")])
    assert_holds(index, "a", "b")
    assert_skips(index, (3, "never run"), (4, "archive"), (4, "duplicate id"), (5, "no audio"))
    assert not witness.exists()


def test_kaldi_segments(tmp_path, read):
    segments = "s1 r 0.5 1\ns2 r 1.5 -1\ns3 c 0 0.1 1\ns4 q 0 1\ns5 r 0\ns6 r 0 1 1"
    write(tmp_path / "segments", segments)
    index = read("r talk.flac\nc call.wav", "wav.scp")
    assert list(index.ids) == ["s1", "s2", "s3"]
    assert_holds(index, TALK[8000:16000], TALK[24000:], "right")
    assert_skips(index, (4, "not in wav.scp"), (5, "a start and an end"), (6, "no channel 1"))


@pytest.mark.parametrize("text", [["Go", "on."], {"en": "Go on."}, True])
def test_json_source_is_never_a_transcript(read, text):
    index = read(json_lines({"audio": "a.wav", "text": text}, {"audio": "b.wav", "text": "No."}))
    assert clips(index) == [("b.wav", "", "No.")]
    assert_skips(index, (1, "write it as one string"))
    with pytest.raises(DataError, match="write it as one string"):
        read(json_lines(cut("c", recording("a.wav"), supervision("s", 0, 0.1, text=text))))


def test_a_normalized_flag_is_an_extra(read):
    index = read(json_lines(span(text="Go.", normalized=True)))
    assert (list(index.texts), list(index.extras["normalized"])) == (["Go."], ["true"])


def test_sentences_under_an_unknown_key_need_columns(read):
    content = json_lines(span(content="Go on.", made="2020-01-01 10:00"))
    with pytest.raises(DataError, match=r'columns = \["text=content"\]'):
        read(content)
    assert list(read(content, columns=("text=content",)).texts) == ["Go on."]
    assert list(read(json_lines(span(made="2020-01-01 10:00", tags=["a", "b"]))).texts) == [""]
