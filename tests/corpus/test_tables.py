"""Lists and tables, as trainers write them and as people and spreadsheets save them."""

import gzip

import pytest

from feeder._core.errors import DataError, SettingsError
from tests.corpus.files import (
    assert_holds,
    assert_skips,
    clips,
    noise,
    suggested_columns,
    write,
    write_clips,
)

A, B, C = (f"wavs/u{number}.wav" for number in (1, 2, 3))


@pytest.fixture
def read(tmp_path, index_of):
    write_clips(tmp_path, A, B, C)
    return lambda content, name="list.txt", **settings: index_of(
        write(tmp_path / name, content), **settings
    )


# Two lines, and the speaker and text that each must give
LAYOUTS = {
    "vocos": (f"{A}\n{B}", ("", ""), ("", "")),
    "bare ids": ("u1\nu2", ("", ""), ("", "")),
    "vits": (f"{A}|Go on.\n{B}|no", ("", "Go on."), ("", "no")),
    "vits with speakers": (f"{A}|7|Go on.\n{B}|12|No.", ("7", "Go on."), ("12", "No.")),
    "styletts2": (f"{A}|go on|7\n{B}|no .|0", ("7", "go on"), ("0", "no .")),
    "piper": ("u1|bo|Go on.\nu2|al|No.", ("bo", "Go on."), ("al", "No.")),
    "single words": (f"{A}|bo|one\n{B}|al|two", ("bo", "one"), ("al", "two")),
    "words that could be a header": ("u1|go\nu2|file", ("", "go"), ("", "file")),
    "full names": (f"{A}|Jo Ann|Go on.\n{B}|Al Bo|No.", ("Jo Ann", "Go on."), ("Al Bo", "No.")),
    "initials last": ("u1|Go on.|John S.\nu2|No.|Mr. T.", ("John S.", "Go on."), ("Mr. T.", "No.")),
    "initials first": ("u1|J.R.|Go on.\nu2|Al Jr.|No.", ("J.R.", "Go on."), ("Al Jr.", "No.")),
    "voices": (f"{A}|en_amy|Go on.\n{B}|de_eva|No.", ("en_amy", "Go on."), ("de_eva", "No.")),
    "languages": (f"{A}|en-US|Go on.\n{B}|de|Nein.", ("", "Go on."), ("", "Nein.")),
    "capital languages": (f"{A}|EN|Go on.\n{B}|DE|Nein.", ("", "Go on."), ("", "Nein.")),
    "milliseconds": (f"{A}|100|Go on.\n{B}|100|No.", ("", "Go on."), ("", "No.")),
    "samples": (f"{A}\t1600\n{B}\t1600", ("", ""), ("", "")),
    "spoken numbers": (f"{A}\t1969\n{B}\t1600", ("", "1969"), ("", "1600")),
    "large speakers": (f"{A}|1034|Go on.\n{B}|100|No.", ("1034", "Go on."), ("100", "No.")),
    "a flag": (f"path,text,normalized\n{A},Go.,yes\n{B},Hi.,no", ("", "Go."), ("", "Hi.")),
    "no flag": (f"path,text,normalized\n{A},Yes.,yes\n{B},No.,no", ("", "yes"), ("", "no")),
    "chinese": (f"{A}|天气好。|小明\n{B}|走吧。|小红", ("小明", "天气好。"), ("小红", "走吧。")),
    "whisper's spaces": (f"{A}|bo| Go on.\n{B}|al| No.", ("bo", "Go on."), ("al", "No.")),
    "durations": (f"{A}|Go on.|0.1\n{B}|No.|0,1", ("", "Go on."), ("", "No.")),
    "text first": (f"Go on.|{A}\nNo.|{B}", ("", "Go on."), ("", "No.")),
    "own ids": (f"x1|{A}|Go on.\nx2|{B}|No.", ("", "Go on."), ("", "No.")),
    "spaces": (f"{A} Go on, now.\n{B} No, no.", ("", "Go on, now."), ("", "No, no.")),
    "bare commas": (f"{A},Go, go.\n{B},No, no.", ("", "Go, go."), ("", "No, no.")),
    "pipe in text": (f"{A}|Left | right.\n{B}|No.", ("", "Left | right."), ("", "No.")),
    "quotation": (f'{A}|"Go on."\n{B}|No.', ("", '"Go on."'), ("", "No.")),
    "long quotation": (f'{A}|"Go on,\n{B}|not yet."', ("", '"Go on,'), ("", 'not yet."')),
    "quoted by pandas": (f'{A}|"Say ""a|b"""\n{B}|No.', ("", 'Say "a|b"'), ("", "No.")),
    "quoted by excel": (f'{A}\t"Go, go."\n{B}\tNo.', ("", "Go, go."), ("", "No.")),
    "text to come": (f"{A}|bo|ZH|\n{B}|bo|ZH|", ("bo", ""), ("bo", "")),
    "unicode breaks": (f"{A}|a\u2028b\x85c\n{B}|No.", ("", "a\u2028b\x85c"), ("", "No.")),
    "coqui": (f"audio_file|text|speaker_name\n{A}|Go|bo\n{B}|No|al", ("bo", "Go"), ("al", "No")),
    "ids with a header": ("id,text\nu1,Go.\nu2,No.", ("", "Go."), ("", "No.")),
    "colons": ("u1:Go, at 10:30.\nu2: No, no.", ("", "Go, at 10:30."), ("", "No, no.")),
    "wide colons": ("u1\uff1a天气好。\nu2\uff1a走吧。", ("", "天气好。"), ("", "走吧。")),
    "paths and colons": (f"{A}: Go on.\n{B}: No.", ("", "Go on."), ("", "No.")),
    "equals signs": ("u1=Go on.\nu2 = No.", ("", "Go on."), ("", "No.")),
    "ids and spaces": ("u1   Go, go: now.\n u2 No; no.", ("", "Go, go: now."), ("", "No; no.")),
    "festvox": ('( u1 "Say \\"a\\", go." )\n(u2 "No.")', ("", 'Say "a", go.'), ("", "No.")),
    "sphinx": ("<s> 1 GO ON </s> (u1)\n2 NO (u2)", ("", "1 GO ON"), ("", "2 NO")),
    "wav2letter": (f"x1 {A} 0.1 go on\nx2 {B} 0.1 no", ("", "go on"), ("", "no")),
    "ids and paths": (f"x1 {A}\nx2 {B}", ("", ""), ("", "")),
    "spaces and numbers": (f"{A} 1969 was it\n{B} 12 men", ("", "1969 was it"), ("", "12 men")),
    "a rare language": (f"{A}|bo|sw|Twende.\n{B}|al|sw|La.", ("bo", "Twende."), ("al", "La.")),
    "file names in texts": (
        f"{A}|now open the a.txt\n{B}|then play the b.wav",
        *(("", "now open the a.txt"), ("", "then play the b.wav")),
    ),
    "half-known header": (f"Datei;Text\n{A};Go.\n{B};No.", ("", "Go."), ("", "No.")),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_columns_are_guessed_from_the_content(read, layout):
    lines, *expected = LAYOUTS[layout]
    index = read(lines)
    assert (index.format, index.skipped) == ("list", ())
    assert [clip[1:] for clip in clips(index)] == expected
    assert_holds(index, "u1", "u2")


def test_a_column_without_a_name_does_not_join_the_text(read):
    index = read(f"path,text\n{A},Go, go.\n{B},No.,checked")
    assert clips(index) == [(A, "", "Go, go.")]
    assert_skips(index, (3, "too many fields"))


CLEAN = f"path,speaker,text\n{A},bo,Café noir.\n{B},al,Go on.\n"
SAVED = {
    "utf-8 with a mark": CLEAN.encode("utf-8-sig"),
    **{name: CLEAN.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "crlf": CLEAN.replace("\n", "\r\n") + "\x1a",
    "cr": CLEAN.replace("\n", "\r"),
    **{f"delimiter {each!r}": CLEAN.replace(",", each) for each in (";", "\t", "|", ", ", " | ")},
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": "Recordings, May\n\nAudio\n,,\n" + CLEAN,
    "comments": "# by hand\n" + CLEAN + f"# {C},bo,Not this.\n",
    "empty rows": CLEAN.replace("\n", "\n,,\n  \n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "header spelling": CLEAN.replace("path,speaker,text", " File Name ,Speaker-ID,TRANSCRIPT"),
    "joined": CLEAN.replace(B, "\ufeffpath,speaker,text\n" + B),
    "all quoted": "".join('"' + line.replace(",", '"\t"') + '"\n' for line in CLEAN.splitlines()),
    "line break in a cell": CLEAN.replace("Café noir.", '"Café\r\nnoir."'),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_is_the_same_however_it_is_saved(read, how):
    index = read(SAVED[how], "saved.csv")
    assert (clips(index), index.skipped) == ([(A, "bo", "Café noir."), (B, "al", "Go on.")], ())
    assert index.digest == read(CLEAN, "clean.csv").digest


def test_gpt_sovits_list(read):
    index = read(f"{A}|bo|ZH|你好\n{B}|al|EN|a|b\n{C}|al|EN|No.", "all.list")
    assert clips(index) == [(A, "bo", "你好"), (B, "al", "a|b"), (C, "al", "No.")]
    assert [index.languages.name_of(row) for row in range(3)] == ["ZH", "EN", "EN"]


def test_common_voice_folder(tmp_path, index_of):
    write_clips(tmp_path, "clips/u1.wav", "clips/u2.wav")
    write(tmp_path / "other.tsv", "path\tsentence\nu2.wav\tNot validated.")
    write(
        tmp_path / "validated.tsv",
        "client_id\tpath\tsentence\tup_votes\tlocale\tsegment\n"
        'ab\tu1.wav\t"Go on, he said.\t2\ten\t\n'
        'cd\tu2.wav\t"No."\t3\tcy\t\n',
    )
    index = index_of(tmp_path)
    assert clips(index) == [("u1.wav", "ab", '"Go on, he said.'), ("u2.wav", "cd", '"No."')]
    assert list(index.languages.names) == ["cy", "en"]
    assert {name: list(column) for name, column in index.extras.items()} == {"up_votes": ["2", "3"]}
    assert_holds(index, "u1", "u2")


def test_ljspeech_prefers_the_normalised_text(read):
    index = read("u1|In 1969.|In sixty-nine.\nu2|No.|No.\nu3|Go.", "metadata.csv")
    assert (index.format, list(index.texts)) == ("ljspeech", ["In sixty-nine.", "No.", "Go."])
    assert_holds(index, "u1", "u2", "u3")


def test_a_piper_list_is_not_taken_for_ljspeech(read):
    index = read("u1|bo|Go on.\nu2|al|No.", "metadata.csv")
    assert (index.format, clips(index)[0]) == ("list", ("u1", "bo", "Go on."))


@pytest.mark.parametrize(
    "table",
    [
        f"path;start;end;text\n{A};0,025;0,075;Go.",
        f'path,Start (s),duration,text\n{A},"0,025",0.05,Go.',
        f"path,start_ms,end_ms,text\n{A},25,75,Go.",
        f"path,begin,end,text\n{A},00:00:00.025,0:00.075,Go.",
    ],
)
def test_times_as_people_write_them(read, table):
    index = read(table)
    assert clips(index) == [(f"{A}@0.025-0.075", "", "Go.")]
    assert_holds(index, noise("u1")[400:1200])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (f"{B},0", "too few fields"),
        (f"{B},0,5,No.", "too many fields"),
        (f"{B},0, ", "empty text"),
        (f"{B},#REF!,No.", 'the start "#REF!" is not a time'),
        (f"{B},inf,No.", "is not a time"),
        (",0,No.", "no audio path"),
        (f'{B},0,"No, not', "never closes"),
        ("wavs/u9.wav,0,No.", "audio file not found"),
        ("folder.wav,0,No.", "a folder"),
        (f"./{A},0,No.", "duplicate audio: line 2"),
    ],
)
def test_a_bad_row_is_reported_and_spoils_no_other(tmp_path, read, row, cause):
    (tmp_path / "folder.wav").mkdir()
    index = read(f'path,start,text\n{A},0,Go.\n\n{row}\n{C},0,"Yes, sir."\n')
    assert clips(index) == [(A, "", "Go."), (C, "", "Yes, sir.")]
    assert_skips(index, (4, cause))
    assert index.skipped[0].file == str(tmp_path / "list.txt")
    assert index.origin(1) == (str(tmp_path / "list.txt"), 5)


def test_a_repeated_id_is_left_out_unless_the_first_was(read):
    index = read(f"id,path,text\nx,{A},\nx,{B},Go.\nx,{C},No.")
    assert_holds(index, "u2")
    assert_skips(index, (2, "empty text"), (4, "duplicate id: line 3"))


@pytest.mark.parametrize(
    ("lines", "columns", "expected"),
    [
        (f"{A}|seven|7", ("audio", "text", "speaker"), (A, "7", "seven")),
        (f"{A}|Go on now.|Allez-y.", ("audio", "-", "text"), (A, "", "Allez-y.")),
        (f"{A}|bo|Go on.\n{B}|No.", ("audio", "speaker", "text"), (A, "bo", "Go on.")),
        (f"{A}|0.0|0.1|Go.", ("audio", "start", "end", "text"), (A, "", "Go.")),
        (f"{A}|JP|Go on.", ("audio", "speaker", "text"), (A, "JP", "Go on.")),
        (f"{A}|en_jo|Go on.", ("audio", "speaker", "text"), (A, "en_jo", "Go on.")),
        (f"path,said\n{A},Go on.", ("text=Said",), (A, "", "Go on.")),
        (f"path,notes\n{A},Too loud.", ("-=notes",), (A, "", "")),
    ],
)
def test_an_ambiguous_table_needs_columns(read, lines, columns, expected):
    with pytest.raises(DataError, match=r"list\.txt.*columns = \["):
        read(lines)
    assert clips(read(lines, columns=columns)) == [expected]


@pytest.mark.parametrize(
    ("cells", "suggestion"),
    [
        ("{0}|Go on.|amy|calm|0.1", ["audio", "text", "speaker", "column_4", "column_5"]),
        ("{0}|Go on.|jo|calm", ["audio", "text", "speaker", "column_4"]),
        ("{0}|calm|amy|Go on.", ["audio", "speaker", "column_3", "text"]),
        ("x{1}|{0}|codes/{1}.npy|0.1", ["id", "audio", "column_3", "column_4"]),
        ("{0}|wavs/u3.wav", ["audio", "column_2"]),
        ("{0}|spk/{1}.pt|Go on.", ["audio", "column_2", "text"]),
        ("{0} wavs/u3.wav", ["audio", "column_2"]),
        ("{0} 0.0 0.1 Go on.", ["audio", "start", "end", "text"]),
        ("{0}|Go.|Go.|Go.|0.1|Va.", ["audio", "text", *(f"column_{n}" for n in range(3, 7))]),
    ],
)
def test_the_suggested_columns_fit_the_rows(read, cells, suggestion):
    lines = "\n".join(cells.format(path, number) for number, path in enumerate((A, B)))
    with pytest.raises(DataError, match="Cannot tell what the columns") as error:
        read(lines)
    assert suggested_columns(error) == [tuple(suggestion)]
    assert_holds(read(lines, columns=tuple(suggestion)), "u1", "u2")


def test_too_few_names_do_not_make_the_other_fields_a_part_of_the_text(read):
    lines = f"{A}|bo|Go on.|0.1\n{B}|al|No.|0.1"
    with pytest.raises(DataError, match="more fields than the 3 that `columns` names") as error:
        read(lines, columns=("audio", "speaker", "text"))
    index = read(lines, columns=suggested_columns(error)[0])
    assert clips(index) == [(A, "bo", "Go on."), (B, "al", "No.")]


def test_a_list_of_transcript_files(tmp_path, read):
    write(tmp_path / "txt/u1.txt", "Go on.\n")
    assert clips(read(f"{A},txt/u1.txt,bo")) == [(A, "bo", "Go on.")]


@pytest.mark.parametrize("suffix", ["", ".wav", ",Go."])
@pytest.mark.parametrize("has_root", [False, True])
def test_a_space_in_a_name_is_no_separator(tmp_path, read, suffix, has_root):
    write_clips(tmp_path, "far/01 intro.wav", "far/02 verse.wav")
    root = str(tmp_path / "far") if has_root else None
    index = read(f"01 intro{suffix}\n02 verse{suffix}", audio_root=root)
    assert_holds(index, "01 intro", "02 verse")


@pytest.mark.parametrize(
    ("name", "line"),
    [("etc/txt.done.data", '( {} "Go, go." )'), ("transcript/text.txt", "{} Go, go.")],
)
def test_a_folder_with_a_list_of_names_and_texts(tmp_path, index_of, name, line):
    write_clips(tmp_path, "wav/al.wav", "wav/bo.wav")
    write(tmp_path / name, f"{line.format('al')}\n{line.format('bo')}\n")
    assert clips(index_of(tmp_path)) == [("al", "", "Go, go."), ("bo", "", "Go, go.")]


def test_lines_that_only_look_like_a_name_and_a_text(tmp_path, read, index_of):
    with pytest.raises(DataError, match="a position after the file name"):
        read(f"{A}:0:800\n{B}:0:800")
    with pytest.raises(DataError, match="several audio files"):
        read(f"{A} {B}|Go on.")
    write_clips(tmp_path, "at_10:02.wav", "logged/u1.wav")
    assert clips(read("at_10:02.wav go on")) == [("at_10:02.wav", "", "go on")]
    write(tmp_path / "logged/log.txt", "u1: converted to 16 kHz.")
    assert clips(index_of(tmp_path / "logged")) == [("u1.wav", "", "")]


def test_names_in_a_tree_take_their_speakers_from_it(tmp_path, index_of):
    write_clips(tmp_path, "wav/train/S1/a1.wav", "wav/dev/S2/a2.wav")
    write(tmp_path / "transcript/transcript_v1.txt", "a1 go on\na2 not yet\n")
    assert clips(index_of(tmp_path)) == [("a1", "S1", "go on"), ("a2", "S2", "not yet")]


@pytest.mark.parametrize(
    ("table", "columns"),
    [
        ("Recording,What was said,Who\n{A},zero,bo\n{B},one,al", ("audio", "text", "speaker")),
        ("Recording,Who,What was said\n{A},bo,zero\n{B},al,one", ("audio", "speaker", "text")),
    ],
)
def test_single_words_under_unknown_names_need_columns(read, table, columns):
    table = table.format(A=A, B=B)
    with pytest.raises(DataError, match="Cannot tell what the columns"):
        read(table)
    assert clips(read(table, columns=columns)) == [(A, "bo", "zero"), (B, "al", "one")]


def test_texts_that_are_not_written_yet_under_unknown_names(read):
    index = read(f"Recording,Who,What was said\n{A},bo,\n{B},bo,")
    assert clips(index) == [(A, "bo", ""), (B, "bo", "")]


def test_a_header_of_unknown_names_is_no_clip(read):
    table = f"Recording,Who,What was said,Notes\n{A},bo,Go on.,loud\n{B},al,No.,calm"
    with pytest.raises(DataError, match=f'lines such as "{A}') as error:
        read(table)
    index = read(table, columns=suggested_columns(error)[0])
    assert (clips(index), index.skipped) == ([(A, "bo", "Go on."), (B, "al", "No.")], ())
    columns = read(f"Datei;Satz\n{A};Go on.").metadata["columns"]
    assert {name: use["role"] for name, use in columns.items()} == {
        "Datei": "audio",
        "Satz": "text",
    }


def test_a_stray_file_does_not_give_a_table_of_texts_audio(tmp_path, index_of):
    write_clips(tmp_path, "runs/samples/0.wav")
    index = index_of(write(tmp_path / "texts.csv", "id,text\n0,Go.\n1,No.\n2,Yes."))
    assert (len(index), index.has_audio) == (3, False)


def test_the_segments_of_mls_are_not_its_manifest(tmp_path, index_of):
    write_clips(tmp_path, "audio/4/7/4_7_0.flac")
    write(tmp_path / "transcripts.txt", "4_7_0\tgo on\n")
    write(tmp_path / "segments.txt", "4_7_0\tbooks/7.mp3\t10.5\t10.6\n")
    assert clips(index_of(tmp_path)) == [("4_7_0", "", "go on")]


def test_a_pair_in_columns_beats_a_column_of_that_name(read):
    index = read(f"path,text,ipa\n{A},Go.,gou", columns=("text=ipa",))
    assert list(index.texts) == ["gou"]


def test_defaults_serve_only_clips_that_name_none(read):
    index = read(f"path,speaker,text\n{A},,Go.\n{B},al,No.", speaker="bo", language="en")
    assert clips(index) == [(A, "bo", "Go."), (B, "al", "No.")]
    assert list(index.languages.names) == ["en"]


def test_another_encoding_must_be_named(read):
    content = f"{A}|Go.\n{B}|你好".encode("gbk")
    with pytest.raises(DataError, match=r"list\.txt, line 2 is not UTF-8 text.*`encoding`"):
        read(content)
    assert list(read(content, encoding="gbk").texts) == ["Go.", "你好"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"format": "lj"}, "Use one of: .*folder, .*kaldi"),
        ({"encoding": "ansi-ish"}, "Unknown encoding"),
        ({"columns": ("speaker", "text")}, 'must name an "audio" column'),
        ({"columns": ("audio", "text=x")}, "not both"),
        ({"columns": ("text=words",)}, '"words", which is not in the header'),
        ({"format": "folder", "columns": ("audio",)}, "does not use `columns`"),
    ],
)
def test_wrong_settings(read, settings, message):
    with pytest.raises(SettingsError, match=message):
        read(CLEAN, **settings)


def test_a_label_that_reads_like_a_sentence_is_not_the_normalised_text(read):
    with pytest.raises(DataError, match="Cannot tell what the columns"):
        read("u1|Go on.|Acme Inc.\nu2|No.|Acme Inc.\nu3|Stay.|Acme Inc.", "metadata.csv")


@pytest.mark.parametrize("row", ["Hello, my friend.,", "Hello,my friend.,", "Hello, my friend."])
def test_the_rest_of_a_text_is_not_the_speaker(read, row):
    index = read(f"file,text,speaker\n{A},Go.,\n{B},{row}\n{C},No.,bo,")
    assert clips(index) == [(A, "", "Go."), (C, "bo", "No.")]
    assert_skips(index, (3, "run into the next field"))


def test_a_stray_pipe_after_the_normalised_text_is_harmless(read):
    index = read("u1|Go.|Go.\nu2|2.|Two.|\nu3|No.|No.", "metadata.csv", format="ljspeech")
    assert list(index.texts) == ["Go.", "Two.", "No."]


def test_fairseq_paths_start_from_the_first_line(tmp_path, read):
    write_clips(tmp_path, "far/away/a.wav", "far/away/b.wav")
    index = read(f"{tmp_path}/far/away\na.wav\t4410\nb.wav\t4410", "lists/train.tsv")
    assert (clips(index), index.skipped) == ([("a.wav", "", ""), ("b.wav", "", "")], ())
    assert_holds(index, "a", "b")


def test_lengths_in_an_unknown_unit_are_not_speakers(tmp_path, read):
    for n in range(20):
        write_clips(tmp_path, f"{n}.wav", frames=1000 + 100 * n)
    lines = "".join(f"{n}.wav|{200 + 7 * n}|Go on.\n" for n in range(20))
    assert list(read(lines, speaker="bo").speakers.names) == ["bo"]
    assert len(read(lines, columns=("audio", "speaker", "text")).speakers.names) == 20
