"""Corpora of token ids, codec codes or text, with and without audio."""

import io
import json
import shutil
import tarfile

import numpy as np
import pytest

from feeder import DataError
from tests.corpus.files import (
    assert_skips,
    clips,
    encoded,
    json_lines,
    noise,
    write,
    write_clips,
)

PAD = 9
# The second clip has fewer frames than codebooks, so its shape alone does not show its time axis.
CODES = {
    name: np.random.default_rng(frames).integers(0, 1024, (4, frames), dtype=np.int16)
    for name, frames in {"a": 7, "b": 3, "c": 12}.items()
}


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def write_tar(path, members):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))


def values(index, name):
    array = index.arrays[name]
    return [
        array.read(row).tolist() if array.lengths[row] >= 0 else None for row in range(len(index))
    ]


def in_json(folder, codes, audio):
    write_clips(folder, *(f"{name}.wav" for name in codes if audio))
    rows = [
        {"id": name, "text": f"Text {name}.", "speaker": "bo", "codes": each.tolist()}
        for name, each in codes.items()
    ]
    write(folder / "train.jsonl", json_lines(*rows))


def in_folder(folder, codes, audio):
    write_clips(folder, *(f"bo/{name}.wav" for name in codes if audio))
    for name, each in codes.items():
        write(folder / f"bo/{name}.npy", npy(each))
        write(folder / f"bo/{name}.lab", f"Text {name}.")


def in_tar(folder, codes, audio, as_json=False):
    members = {}
    for name, each in codes.items():
        record = {"text": f"Text {name}.", "speaker": "bo"}
        members |= {f"{name}.wav": encoded(noise(name))} if audio else {}
        members |= {} if as_json else {f"{name}.codes.npy": npy(each)}
        members[f"{name}.json"] = json.dumps(
            record | ({"codes": each.tolist()} if as_json else {})
        ).encode()
    write_tar(folder / "shard-0.tar", members)


def in_tar_json(folder, codes, audio):
    in_tar(folder, codes, audio, as_json=True)


def in_memmap(folder, rows, split="train", width=8):
    padded = np.array([[*row, *[PAD] * (width - len(row))] for row in rows], "<i4")
    write(folder / f"{split}_input_ids.memmap", padded.tobytes())
    np.save(folder / f"{split}_input_ids_shape.npy", padded.shape)


LAYOUTS = [in_json, in_folder, in_tar, in_tar_json]


@pytest.mark.parametrize("make", LAYOUTS)
@pytest.mark.parametrize("audio", [False, True])
@pytest.mark.parametrize("time_first", [False, True])
def test_codes_are_served_with_time_last(tmp_path, index_of, make, audio, time_first):
    make(tmp_path, {name: x.T if time_first else x for name, x in CODES.items()}, audio)
    index = index_of(tmp_path)
    assert [each[1:] for each in clips(index)] == [("bo", f"Text {name}.") for name in CODES]
    assert values(index, "codes") == [each.tolist() for each in CODES.values()]
    assert (index.has_audio, index.has_nominal_lengths, index.skipped) == (audio, not audio, ())
    assert audio or not index.extras


def test_a_bucket_gives_the_same_arrays(tmp_path, bucket, index_of):
    for make in (in_json, in_folder, in_tar):
        make(folder := tmp_path / make.__name__, CODES, audio=make is in_folder)
        remote, local = index_of(bucket.upload(folder, folder.name)), index_of(folder)
        assert (remote.digest, values(remote, "codes")) == (local.digest, values(local, "codes"))
    in_memmap(folder := tmp_path / "llasa", [[1, 2], [3]])
    assert values(index_of(bucket.upload(folder)), "input_ids") == [[1, 2], [3]]


BAD_LISTS = {
    "has lists of different lengths": [[1, 2], [3]],
    "is empty": [],
    "is null or missing": None,
    "holds a null": [[1, None], [2, 3]],
    "holds something other than numbers": [[1, "2"], [3, 4]],
    "has more than two axes": [[[1], [2]]],
    "is not a list": "1 2",
    "holds a number that is too large": [[2**70, 1]],
    "is [T], but most are [2, T]": [1, 2, 3],
}


def write_bad_lists(folder, **more):
    good = [[[1, 2]] * frames for frames in (3, 5)]
    rows = [{"id": f"c{n}", "codes": x} for n, x in enumerate([*good, *BAD_LISTS.values()])]
    write(folder / "train.jsonl", json_lines(*(row | more for row in rows)))
    return [row["id"] for row in rows]


def test_each_bad_list_has_its_line_and_cause(tmp_path, index_of):
    write_bad_lists(tmp_path, text="Go on.")
    index = index_of(tmp_path)
    assert list(index.ids) == ["c0", "c1"]
    assert_skips(index, *enumerate((f"its array `codes` {cause}" for cause in BAD_LISTS), 3))


def test_a_clip_with_audio_stays_when_its_list_is_bad(tmp_path, index_of):
    ids = write_bad_lists(tmp_path, text="Go on.")
    write_clips(tmp_path, *(f"wavs/{id}.wav" for id in ids))
    index = index_of(tmp_path / "train.jsonl")
    assert (list(index.ids), index.skipped) == (ids, ())
    assert index.arrays["codes"].lengths.tolist() == [3, 5] + [-1] * len(BAD_LISTS)
    problems = index.metadata["array_problems"]
    for (_, line, found), wanted in zip(problems, enumerate(BAD_LISTS, 3), strict=True):
        assert line == wanted[0]
        assert wanted[1] in found


def test_other_lists_may_be_empty_missing_late_or_words(tmp_path, index_of):
    rows = [
        {"input_ids": [1, 2], "prompt": [], "f0": [1, 2], "words": [[0, "a"]], "path": "gone.wav"},
        {"input_ids": [3], "prompt": [4], "f0": [0.5], "words": ["b"], "path": "away.wav"},
        *[{"input_ids": [5]}] * 200,
        {"input_ids": [6], "labels": [-100]},
    ]
    index = index_of(write(tmp_path / "train.jsonl", json_lines(*rows)))
    assert (index.ids[0], index.ids[202], index.skipped) == ("train/0", "train/202", ())
    assert values(index, "prompt")[:3] == [[], [4], None]
    assert (values(index, "f0")[:2], index.arrays["f0"].dtype) == ([[1, 2], [0.5]], np.float32)
    assert values(index, "labels")[-2:] == [None, [-100]]
    assert {name: column[0] for name, column in index.extras.items()} == {
        "words": '[[0, "a"]]',
        "path": "gone.wav",
    }


def test_missing_audio_is_an_error_unless_it_is_ignored(tmp_path, index_of):
    file = write(tmp_path / "a.jsonl", json_lines({"audio": "gone.wav", "ids": [1, 2]}))
    with pytest.raises(DataError, match=r'not found[^$]*columns = \["-=audio"\]'):
        index_of(file)
    assert values(index_of(file, columns=("-=audio", "input_ids=ids")), "input_ids") == [[1, 2]]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", '{"text": "Go, on."}\n{"text": ""}\n', ("a/0", "", "Go, on.")),
        ("a.jsonl", '{"id": "x", "text": "Go."}\n{"id": "y"}\n', ("x", "", "Go.")),
        ("a.csv", 'text,speaker\n"Go, on.",bo\n,bo\n', ("a/0", "bo", "Go, on.")),
        ("a.tsv", "label\tsentence\n1\tGo, on.\n2\t\n", ("a/0", "", "Go, on.")),
        ("a.csv", "id;text\nx;Go, on.\ny;\n", ("x", "", "Go, on.")),
    ],
)
def test_texts_alone(tmp_path, index_of, name, content, expected):
    write(tmp_path / name, content)
    write(tmp_path / "tokenizer.json", json.dumps({"special_ids": [1, 2]}))
    index = index_of(tmp_path)
    assert (clips(index), index.has_audio) == ([expected], False)
    assert [each.cause for each in index.skipped] == ["no audio, text or array"]


def test_a_single_column_keeps_its_commas(tmp_path, index_of):
    index = index_of(write(tmp_path / "a.csv", 'text\nYes, go on.\n"No, ""never""."\n'))
    assert list(index.texts) == ["Yes, go on.", 'No, "never".']


@pytest.mark.parametrize("folder", ["", "lists/wavs", "lists/other", "audio"])
@pytest.mark.parametrize("content", ['{"id": "A", "text": "Go."}', "id,text\nA,Go.", "A|sentence"])
def test_ids_still_name_audio_wherever_it_is_found(tmp_path, index_of, folder, content):
    write_clips(tmp_path / folder, "a.flac")
    assert index_of(write(tmp_path / "lists/a.list", content)).has_audio


def test_npy_names_and_damage(tmp_path, index_of):
    for name in "abc":
        write(tmp_path / f"{name}.txt", "Go on.")
        write(tmp_path / f"{name}.wav.npy", npy([1, ord(name)])[: -1 if name == "c" else None])
        write(tmp_path / f"{name}.speaker.npy", npy([0.5]))
    write(tmp_path / "d.txt", "Lost.")
    index = index_of(tmp_path)
    assert (list(index.ids), values(index, "values")) == (["a", "b"], [[1, 97], [1, 98]])
    assert values(index, "speaker") == [[0.5], [0.5]]
    assert_skips(index, (0, "`values` is unusable (half written"), (0, "transcript without"))


def test_a_tar_names_the_clip_that_it_leaves_out(tmp_path, index_of):
    members = {"a.npy": npy([1, 2]), "b.npy": b"junk", "c.txt": b"Go on.", "d.npy": npy([[1, 2]])}
    write_tar(tmp_path / "0.tar", members | {"e.npy": npy([3])})
    index = index_of(tmp_path)
    assert values(index, "values") == [[1, 2], [3]]
    assert [each.cause[-3:] for each in index.skipped] == [": b", ": c", ": d"]


def test_llasa_rows_lose_only_their_padding(tmp_path, index_of):
    rows = [[1, 2, 2], [3, PAD, 4], [], [1, 2, 3, 4, 5, 6, 7, 7], [5] * 7]
    in_memmap(tmp_path, rows)
    in_memmap(tmp_path, [[6]], "val")
    index = index_of(tmp_path)
    assert (index.format, list(index.ids)) == ("llasa", ["0", "1", "3", "4"])
    assert values(index, "input_ids") == list(filter(None, rows))
    assert_skips(index, (3, "only padding"))
    for held_out in index_of(tmp_path, split="val"), index_of(tmp_path / "val_input_ids.memmap"):
        assert (list(held_out.ids), values(held_out, "input_ids")) == (["val/0"], [[6]])


def test_llasa_rows_without_padding_stay_whole(tmp_path, index_of):
    in_memmap(tmp_path, rows := [[1, 2, 3, 3], [4, 5, 6, 3], [1, 1, 1, 2]], width=4)
    assert values(index_of(tmp_path), "input_ids") == rows


def test_a_memmap_must_fit_its_shape(tmp_path, index_of):
    in_memmap(tmp_path, [[1], [2]])
    np.save(shape := tmp_path / "train_input_ids_shape.npy", (3, 8))
    with pytest.raises(DataError, match=r"has 64 bytes, but .* int32 array of shape \[3, 8\]"):
        index_of(tmp_path)
    shape.unlink()
    with pytest.raises(DataError, match=r"shape\.npy: it is missing"):
        index_of(tmp_path)


@pytest.mark.parametrize("settings", [{}, {"start_sample": 100}])
def test_arrays_beside_audio_leave_the_digest_as_it_was(tmp_path, index_of, settings):
    """Earlier releases ignored `.npy` files there, and kept JSON lists only as text."""
    odd = CODES | {"d": np.zeros((5, 2), np.int16)}
    for make in (in_json, in_folder, in_tar):
        make(tmp_path / make.__name__, odd, audio=True)
        make(before := tmp_path / f"{make.__name__}-before", odd, audio=True)
        for file in before.rglob("*.npy"):
            file.unlink()
        for file in before.glob("*.jsonl"):
            rows = map(json.loads, file.read_text().splitlines())
            write(file, json_lines(*(row | {"codes": json.dumps(row["codes"])} for row in rows)))
        for file in before.glob("*.tar"):
            with tarfile.open(file) as tar:
                kept = {x.name: tar.extractfile(x).read() for x in tar if "npy" not in x.name}
            write_tar(file, kept)
            write_tar(tmp_path / "in_tar/only-codes.tar", {"z.npy": npy([1]), "z.txt": b"Z."})
        now, then = (index_of(each, **settings) for each in (tmp_path / make.__name__, before))
        assert (now.digest, len(now), list(then.arrays)) == (then.digest, 4, [])
        assert list(now.arrays) == ([] if settings else ["codes"])


def test_folders_of_arrays_that_were_read_in_full_keep_their_format(tmp_path, index_of):
    for name, each in CODES.items():
        write(tmp_path / f"ids/bo/{name}.npy", npy(each[0]))
        write(tmp_path / f"frames/bo/{name}.npy", npy(each.T))
        write(tmp_path / f"mels/{name}.npy", npy(each.T / 2))
        write(tmp_path / f"mels/{name}.txt", "Go on.")
        write(tmp_path / f"fish/bo/{name}.npy", npy(each))
    formats = [index_of(tmp_path / name).format for name in ("ids", "frames", "mels", "fish")]
    assert formats == ["arrays", "arrays", "arrays", "folder"]
    assert clips(index_of(tmp_path / "ids", format="folder"))[0] == ("bo/a", "bo", "")
    assert index_of(tmp_path / "mels", format="folder").arrays["features"].inner_shape == (4,)


@pytest.mark.parametrize(
    ("sample", "array", "inner_shape", "id"),
    [
        ("wds-codes-only", "codes", (8,), "{}"),
        ("qwen3-tts-jsonl", "audio_codes", (16,), "{}"),
        ("fish-npy-lab", "codes", (10,), "{}.mp3"),
        ("lhotse-shar-codes", "codes", (8,), "{}"),
        ("llasa-memmap", "input_ids", (), "{}"),
        ("orpheus-tokens", "input_ids", (), "data/train-00000-of-00001/{}"),
    ],
)
def test_shared_sample(shared, tmp_path, index_of, sample, array, inner_shape, id):
    source = shared / "corpora/large-scale" / sample
    expected = json.loads((source / "expected.json").read_text("utf-8"))
    ignore = shutil.ignore_patterns("expected.json")
    index = index_of(shutil.copytree(source, tmp_path / sample, ignore=ignore))
    assert clips(index) == [
        (id.format(x["id"]), x["speaker"] or "", x["text"] or "") for x in expected
    ]
    assert (index.arrays[array].inner_shape, index.skipped) == (inner_shape, ())
    if "tokens" in expected[0]:
        assert list(map(len, values(index, array))) == [each["tokens"] for each in expected]
