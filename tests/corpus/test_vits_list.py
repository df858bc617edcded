"""VITS's file lists, read as VITS reads them."""

import pytest

from feeder import DataError
from tests.support.corpora import clip_id, make_corpus


def test_the_order_is_fixed_and_a_bad_line_moves_no_other(tmp_path, index_of):
    file = make_corpus(tmp_path, 8, speakers=("7", "10"))
    order = [1, 3, 2, 4, 5, 6, 0, 7]  # Python's shuffle with the seed 1234
    index = index_of(file, format="vits-list")
    assert list(index.ids) == [clip_id(number) for number in order]

    lines = file.read_text().splitlines()
    lines[0] = f'{clip_id(0)}|7| "a"  b '
    lines[2] += "|more"
    lines[3] = "|10|no path"
    lines[5] = "wavs/gone.wav|10|text"
    file.write_text("\r\n".join(lines))
    index = index_of(file, format="vits-list")
    assert list(index.ids) == [clip_id(number) for number in order if number not in (2, 3, 5)]
    row = list(index.ids).index(clip_id(0))
    assert (index.texts[row], index.speakers.name_of(row)) == (' "a"  b', "7")
    causes = {each.line: each.cause for each in index.skipped if each.file == str(file)}
    assert causes.keys() == {3, 4, 6}
    assert causes[3] == "a line needs 3 fields (path|speaker|text), and this line has 4"
    assert causes[4] == "no audio path"
    assert "not found" in causes[6]


@pytest.mark.parametrize(
    ("text", "message"), [("a.wav,text\n", "Remove the corpus's `format`"), ("", "holds no clips")]
)
def test_another_kind_of_file_is_refused(tmp_path, index_of, text, message):
    (tmp_path / "list.txt").write_text(text)
    with pytest.raises(DataError, match=message):
        index_of(tmp_path / "list.txt", format="vits-list")
