"""Names that a manifest lists without their folders are found in the tree, and never guessed."""

import pytest

from feeder import DataError
from feeder._corpus.index import parts
from feeder._corpus.parsing import audio_search
from tests.corpus.files import assert_holds, assert_skips, clips, json_lines, write, write_clips

NAMES = ["A_1", "B_1.5", "A_2", "C_1"]


def listing(path, names=NAMES):
    return write(path, "".join(f"{name}\tPlease say {name} now.\n" for name in names))


def spread(folder, names=NAMES):
    write_clips(folder, *(f"{name[0]}/book/{name}.flac" for name in names))


@pytest.fixture
def listed(monkeypatch):
    """The folders that the search for names has listed."""
    folders, children = [], audio_search.list_children
    monkeypatch.setattr(audio_search, "list_children", lambda x: folders.append(x) or children(x))
    return folders


@pytest.mark.parametrize(
    ("manifest", "audio"),
    [
        ("transcripts.txt", "audio"),
        ("transcripts.txt", ""),
        ("transcripts.txt", "recordings/train"),
        ("transcript/all.txt", "wav/train"),
    ],
)
def test_layouts(tmp_path, request, index_of, manifest, audio):
    spread((folder := tmp_path / "corpus") / audio)
    listing(folder / manifest)
    index = index_of(folder / manifest)
    assert clips(index) == [(name, name[0], f"Please say {name} now.") for name in NAMES]
    assert_holds(index, *NAMES)
    assert index_of(folder).digest == index.digest
    if audio in ("", "wav/train"):
        url = request.getfixturevalue("bucket").upload(folder)
        assert index_of(f"{url}/{manifest}").digest == index_of(url).digest == index.digest


def test_audio_root_and_tables_with_ids(tmp_path, index_of):
    spread(tmp_path / "far/away")
    assert_holds(index_of(listing(tmp_path / "a/list.txt"), audio_root=f"{tmp_path}/far"), *NAMES)
    rows = "".join(f"{name},Go on.\n" for name in NAMES)
    assert_holds(index_of(write(tmp_path / "far/table.csv", f"id,text\n{rows}")), *NAMES)
    records = json_lines(*({"id": name, "text": "Go on."} for name in NAMES))
    assert_holds(index_of(write(tmp_path / "far/table.jsonl", records)), *NAMES)


def test_a_name_that_fits_two_files_is_left_out_and_new_files_are_noticed(tmp_path, index_of):
    spread(tmp_path / "audio", NAMES[:3])
    manifest = listing(tmp_path / "list.txt")
    assert_skips(index_of(manifest), (4, "not found"))
    spread(tmp_path / "audio", NAMES[3:])
    assert_holds(index_of(manifest), *NAMES)
    write_clips(tmp_path, "audio/B/book/A_2.wav")
    index = index_of(manifest)
    assert_holds(index, "A_1", "B_1.5", "C_1")
    first, second = (tmp_path / f"audio/{speaker}/book" for speaker in "AB")
    assert_skips(index, (3, f"the name A_2 fits files in {first} and in {second}"))


def test_new_objects_are_noticed_with_a_few_requests(tmp_path, bucket, index_of):
    names = [f"{letter}_1" for letter in "ABCDEFGHIJKL"]
    spread(tmp_path / "audio", names[:-1])
    listing(tmp_path / "list.txt", names)
    url = f"{bucket.upload(tmp_path)}/list.txt"
    assert len(index_of(url)) == 11
    requests = []
    bucket.proxy.fault_of = requests.append
    index_of(url)
    assert len(requests) < 11
    spread(tmp_path / "audio", names[-1:])
    bucket.upload(tmp_path)
    assert_holds(index_of(url), *names)


def test_a_list_may_begin_with_one_speaker(tmp_path, index_of, monkeypatch):
    monkeypatch.setattr(parts, "_SAMPLE_ENTRIES", 2)
    write_clips(tmp_path, "ann/a.wav", "ann/b.wav", "bo/c.wav", "raw/a.wav", "raw/d.wav")
    index = index_of(listing(tmp_path / "list.txt", "abcd"))
    assert_holds(index, *"abc")
    assert_skips(index, (4, "not found"))  # raw/ has other versions of the files in ann/


@pytest.mark.parametrize("folder", ["", "wavs"])
def test_no_tree_is_searched_if_a_folder_has_most_files(tmp_path, index_of, listed, folder):
    write_clips(tmp_path / folder, "a.wav", "b.wav", "rejected/c.wav")
    index = index_of(listing(tmp_path / "list.txt", "abc"))
    assert_holds(index, "a", "b")
    assert listed == []


def test_unrelated_trees_are_not_searched(tmp_path, index_of, listed, monkeypatch):
    monkeypatch.setattr(audio_search, "_MAX_UNRELATED_FOLDERS", 5)
    spread(tmp_path / "other corpus")
    with pytest.raises(DataError, match=r"(?s)not found.*`audio_root`"):
        index_of(listing(tmp_path / "mine/list.txt"))
    assert set(listed) == {tmp_path / "mine"}

    for number in range(50):
        (tmp_path / f"projects/{number}").mkdir(parents=True)
    with pytest.raises(DataError, match=r"(?s)not found.*`audio_root`"):
        index_of(listing(tmp_path / "list.txt"))
    assert len(set(listed)) < 20


def test_the_shared_case(shared, index_of):
    folder = shared / "manifest-cases-2/names-in-subfolders-mls"
    lines = [each.split("\t") for each in (folder / "transcripts.txt").read_text().splitlines()]
    for path in (folder, folder / "transcripts.txt"):
        index = index_of(path)
        assert clips(index) == [(name, name[:2], text) for name, text in lines]
        assert list(index.seconds) == pytest.approx([0.4, 0.61, 0.47, 0.68, 0.54])
