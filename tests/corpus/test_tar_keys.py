"""The members of tar shards are paired rightly, though keys have dots, repeat or share audio."""

import gzip
import io
import json
import re
import shutil
import tarfile

import numpy as np
import pytest

from feeder import DataError
from tests.corpus.files import assert_holds, assert_skips, clips, encoded, json_lines, noise, write
from tests.corpus.test_large_corpora import cut, npy, write_shar


def pack(path, *members):
    """A member is a name and its content. Audio is given as the name of its `noise`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, data in members:
            if name.endswith((".wav", ".flac")):
                samples = noise(data) if isinstance(data, str) else data
                data = encoded(samples, name.rpartition(".")[2])
            data = data.encode() if isinstance(data, str) else data
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def clip(key, sound=None):
    return (f"{key}.wav", sound or key), (f"{key}.txt", f"Say {sound or key}.")


def said(*keys):
    return [(key, "", f"Say {key}.") for key in keys]


@pytest.mark.parametrize(
    "keys",
    [
        ["take 2.0", "take 2.1", "take 2.10"],
        ["take 1.0", "take 2.0"],
        ["take 2", "take 2.1", "plain"],
        ["a.b.c", "a.b.d", "e.f"],
        ["v1.0/ann.one", "v1.0/ann.two", "v1.0/bo.one", "v1.0/bo.two"],
        ["a.b.c"],
    ],
)
@pytest.mark.parametrize("is_sorted_by_kind", [False, True])
def test_keys_may_have_dots(tmp_path, index_of, keys, is_sorted_by_kind):
    members = [each for key in keys for each in (*clip(key), (f"{key}.speaker.txt", key[::-1]))]
    members += [(f"{key}.codes.npy", npy(noise(key, 5))) for key in keys]
    members.sort(key=lambda each: is_sorted_by_kind and each[0][-3:])
    index = index_of(pack(tmp_path / "0.tar", *members))
    assert sorted(clips(index)) == sorted((key, key[::-1], f"Say {key}.") for key in keys)
    assert (index.skipped, dict(index.extras), list(index.arrays)) == ((), {}, ["codes"])
    assert_holds(index, *index.ids)
    for row, key in enumerate(index.ids):
        np.testing.assert_array_equal(index.arrays["codes"].read(row), noise(key, 5))


def test_dotted_keys_with_json_without_text_and_with_missing_members(tmp_path, index_of):
    keys = ["a.b.c", "a.b.d"]
    members = [(f"{key}.flac", key) for key in keys]
    texts = [(f"{key}.json", json.dumps({"text": f"Say {key}."})) for key in keys]
    assert clips(index_of(pack(tmp_path / "json.tar", *members, *texts))) == said(*keys)
    assert_holds(
        index_of(pack(tmp_path / "bare.tar", clip("t.0")[0], clip("t.1")[0])), "t.0", "t.1"
    )
    index = index_of(pack(tmp_path / "gaps.tar", *clip("t.0"), clip("t.1")[0], clip("t.2")[1]))
    assert clips(index) == said("t.0")
    assert_skips(index, (0, "no transcript: t.1"), (0, "have the key t.2"))
    sites = [f"www.site.org_v{number}" for number in range(20)]
    assert_holds(index_of(pack(tmp_path / "many.tar", *(clip(x)[0] for x in sites))), *sites)


def test_fields_after_the_first_dot_keep_their_meaning(tmp_path, index_of):
    text = json.dumps({"text": "Go."})
    members = [("a.audio.wav", "a"), ("a.audio.json", text), ("b.0.wav", "b"), ("b.txt", "No.")]
    index = index_of(pack(tmp_path / "0.tar", *members))
    assert clips(index) == [("a", "", "Go."), ("b", "", "No.")]
    shard = pack(tmp_path / "1.tar", ("a.en.wav", "a"), ("a.en.txt", "Go."))
    assert clips(index_of(shard, columns=("text=en",))) == [("a", "", "Go.")]


def test_dotted_keys_in_a_shard_of_tokens(tmp_path, index_of):
    keys = ["take 2.0", "take 2.1", "take 3.0"]
    members = [(f"{key}.codes.npy", npy(noise(key, 5))) for key in keys]
    index = index_of(pack(tmp_path / "0.tar", *members, *(clip(key)[1] for key in keys)))
    assert (clips(index), list(index.arrays)) == (said(*keys), ["codes"])
    np.testing.assert_array_equal(index.arrays["codes"].read(1), noise("take 2.1", 5))
    books = [(f"a.{number}.npy", npy([number])) for number in range(2)]
    index = index_of(pack(tmp_path / "1.tar", *books, clip("a")[1]))
    assert (clips(index), list(index.arrays)) == (said("a"), ["0", "1"])


@pytest.mark.parametrize(
    "endings",
    [
        ["mix.wav", "s1.wav", "txt"],
        ["mix.wav", "s1.wav"],
        ["mix.wav", "s1.wav", "s1.txt"],
        ["flac", "wav", "txt"],
        ["0.wav", "1.wav", "txt"],
        ["16k.wav", "44k.wav"],
        ["wav", "prompt.wav", "txt", "prompt.txt"],
    ],
)
@pytest.mark.parametrize("keys", [["0001", "0002"], ["take 2.0", "take 2.1"]])
def test_a_key_with_several_audio_files_needs_a_choice(tmp_path, index_of, endings, keys):
    names = [f"{key}.{ending}" for key in keys for ending in endings]
    shard = pack(tmp_path / "0.tar", *zip(names, names, strict=True))
    with pytest.raises(
        DataError, match=f"2 audio files, not one, have the key {keys[0]};"
    ) as error:
        index_of(shard)
    offered = re.search(r'columns = \["(.*?)"\]', str(error.value))[1]
    assert offered == f"audio={endings[0]}"
    for ending in endings[:2]:
        index = index_of(shard, columns=(f"audio={ending}",))
        assert (list(index.ids), index.skipped) == (keys, ())
        assert_holds(index, *(f"{key}.{ending}" for key in keys))


def test_the_chosen_audio_has_its_own_text_and_each_may_be_a_clip(tmp_path, index_of):
    shard = pack(tmp_path / "0.tar", clip("a.mix")[0], *clip("a.s1"), *clip("a.s2"))
    assert clips(index_of(shard, columns=("audio=s2.wav",))) == [("a", "", "Say a.s2.")]
    assert clips(index_of(shard, columns=("audio=*",))) == said("a.s1", "a.s2")


@pytest.mark.parametrize("has_text", [False, True])
def test_every_shard_may_count_from_zero(tmp_path, bucket, index_of, has_text):
    def add(shard):
        members = (clip(f"{n:06}", f"{shard} {n}")[: 1 + has_text] for n in range(2))
        pack(tmp_path / f"corpus/{shard}.tar", *(each for pair in members for each in pair))

    for shard in ("0", "1"):
        add(shard)
    ids = ["000000", "000001", "1.tar/000000", "1.tar/000001"]
    assert list(index_of(tmp_path / "corpus").ids) == ids
    add("more/1")
    shutil.copy(tmp_path / "corpus/0.tar", tmp_path / "corpus/copy.tar")
    index = index_of(tmp_path / "corpus")
    assert list(index.ids) == [*ids, "more/1.tar/000000", "more/1.tar/000001"]
    assert_holds(index, *(f"{shard} {n}" for shard in ("0", "1", "more/1") for n in range(2)))
    assert_skips(index, *[(0, "duplicate id")] * 2)
    assert index_of(bucket.upload(tmp_path / "corpus")).digest == index.digest


def test_shards_of_tokens_may_count_from_zero(tmp_path, index_of):
    for shard, token in enumerate([7, 8, 8]):
        pack(tmp_path / f"{shard}.tar", ("0.npy", npy([token])))
    index = index_of(tmp_path)
    assert list(index.ids) == ["0", "1.tar/0"]
    assert list(index.arrays["values"].read(1)) == [8]
    assert_skips(index, (0, "duplicate id"))


@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4, 5), (1, 0, 3, 2, 5, 4), (0, 2, 4, 1, 3, 5)])
def test_a_key_may_repeat_within_a_shard(tmp_path, index_of, order):
    members = [*clip("0", "a"), *clip("0", "b"), *clip("0", "c")]
    index = index_of(pack(tmp_path / "s.tar", *(members[at] for at in order)))
    assert list(index.ids) == ["0", "s.tar/0#2", "s.tar/0#3"]
    assert list(index.texts) == ["Say a.", "Say b.", "Say c."]
    assert_holds(index, *"abc")


def test_a_clip_without_text_does_not_take_that_of_a_later_one(tmp_path, index_of):
    index = index_of(pack(tmp_path / "s.tar", clip("0", "a")[0], *clip("1"), *clip("0", "b")[::-1]))
    assert clips(index) == [("1", "", "Say 1."), ("0", "", "Say b.")]
    assert_holds(index, "1", "b")
    assert_skips(index, (0, "no transcript"))


def test_the_ids_of_shar_may_repeat(tmp_path, index_of):
    def cuts(*texts):
        records = (cut("x.0", "", supervisions=[{"text": text}]) for text in texts)
        return gzip.compress(json_lines(*records).encode())

    write_shar(tmp_path, 0, cut("x.0", ""), fields=["recording"])
    pack(tmp_path / "recording.000001.tar", ("x.0.flac", "a"), ("x.0.flac", "b"))
    write(tmp_path / "cuts.000001.jsonl.gz", cuts("A.", "B."))
    index = index_of(tmp_path)
    assert list(index.ids) == ["x.0", "recording.000001.tar/x.0", "recording.000001.tar/x.0#2"]
    assert list(index.texts) == ["Say x.0.", "A.", "B."]
    assert_holds(index, "x.0", "a", "b")
    write(tmp_path / "cuts.000001.jsonl.gz", cuts("B."))
    assert_skips(index_of(tmp_path), (1, "cannot be paired"))


def tarred(folder, *shards):
    """Each shard is its members and its lines, which are a name, a text and perhaps seconds."""
    records = []
    for number, (members, lines) in enumerate(shards):
        pack(folder / f"audio_{number}.tar", *members)
        keys = ("audio_filepath", "text", "duration")
        records += [dict(zip(keys, each, strict=False), shard_id=number) for each in lines]
    return write(folder / "tarred_audio_manifest.json", json_lines(*records))


def test_the_names_of_a_tarred_set_may_repeat(tmp_path, index_of):
    long = noise("long", 3200)
    index = index_of(
        tarred(
            tmp_path,
            ([("0.wav", "a"), ("0.wav", "b")], [("0.wav", "A."), ("0.wav", "B.")]),
            ([("0.wav", "c"), ("0.wav", long)], [("0.wav", "Long.", 0.2), ("0.wav", "C.", 0.1)]),
            ([("1.wav", "d"), ("1.wav", "e")], [("1.wav", "Which?")]),
            ([("2.wav", "f"), ("2.wav", "f")], [("2.wav", "F.")]),
        )
    )
    assert list(index.texts) == ["A.", "B.", "Long.", "C.", "F."]
    assert index.ids[:3] == ["0.wav", "audio_0.tar/0.wav#2", "audio_1.tar/0.wav"]
    assert_holds(index, "a", "b", long, "c", "f")
    assert_skips(index, (5, "fits several members"))


def test_a_line_of_a_tarred_set_gets_no_other_member(tmp_path, index_of):
    members = [("t.wav", "t"), ("t.1.flac", "t.1"), ("t.1.json", "{}")]
    members += [("u.wav", "u"), ("u.flac", "other")]
    names = ["t.1.wav", "t.1-sub1.wav", "t.2", "u-sub1.wav", "u.mp3"]
    index = index_of(tarred(tmp_path, (members, [(name, "Go.") for name in names])))
    assert_holds(index, "t.1", "t.1", "u")
    assert_skips(index, (3, "has no member t.2"), (5, "fits several members"))


@pytest.mark.parametrize(
    ("case", "ids"),
    [
        ("tar-dotted-keys-takes", ["take 2.0", "take 2.1", "take 2.2"]),
        ("tar-nemo-manifest", ["talk.wav", "talk-sub1.wav@0.25", "u1.wav"]),
    ],
)
def test_shared_cases(shared, index_of, case, ids):
    expected = json.loads((shared / "manifest-cases-2" / case / "expected.json").read_text())
    index = index_of(shared / "manifest-cases-2" / case / expected["manifest"])
    assert (list(index.ids), index.skipped) == (ids, ())
    assert list(index.texts) == [item["text"] for item in expected["items"]]
    assert list(index.seconds) == pytest.approx([item["seconds"] for item in expected["items"]])
