"""Text files that decode, and the causes given for those that do not."""

import gzip

import pytest

from feeder._core.errors import DataError
from feeder._io import text
from feeder._io.text import read_text
from tests.corpus.files import write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_read_text_keeps_all_but_the_mark_and_the_kind_of_line_end(tmp_path, encoding):
    path = write(tmp_path / "symbols.txt", "é\r\n \r\n\r\n好\rz".encode(encoding))
    assert read_text(path) == "é\n \n\n好\nz"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\nb\ncafé\n".encode("cp1252"), "line 3 is not UTF-8 text. Save it as UTF-8"),
        ("a\nbc".encode("utf-16")[:-1], "line 2 is not UTF-16 text"),
        (b"the first line\nsecond\0", "line 2 holds a NUL character"),
        (b"PK\x03\x04...", "a workbook"),
        (gzip.compress(b"a\n" * 1000)[:-12], "damaged gzip"),
    ],
    ids=["cp1252", "cut utf-16", "nul", "xlsx", "cut gzip"],
)
def test_what_is_not_text_is_refused(tmp_path, index_of, content, message):
    path = write(tmp_path / "file.txt", content)
    for read in (read_text, index_of):
        with pytest.raises(DataError, match=rf"file\.txt.*{message}"):
            read(path)


@pytest.mark.parametrize(
    ("content", "actual", "named"),
    [
        ("好 a", "gbk", "gbk"),
        ("好 a", "utf-8-sig", "gbk"),
        ("好 a", "utf-16", "gbk"),
        ("a 好", "utf-16-le", "gbk"),
        ("一 two three four.", "utf-16-le", None),
        ("“Hi,” he said.", "utf-16-be", None),
        ("中文.wav|Hello.", "utf-16-le", "utf-16"),
        ("好 a", "utf-16-le", "utf-16-le"),
        ("一 a", "utf-16-le", "utf-16-le"),  # its first byte is zero, as in big-endian ASCII
    ],
)
def test_the_named_encoding_applies_unless_the_file_shows_another(tmp_path, content, actual, named):
    path = write(tmp_path / "list.txt", content.encode(actual))
    assert list(text.read_lines(path, named)) == [(1, content)]


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(DataError, match=r"Cannot read .*config\.toml"):
        read_text(tmp_path / "config.toml")


def test_lines_have_a_limit(tmp_path, index_of):
    path = write(tmp_path / "list.txt.gz", gzip.compress(b"a.wav|Go.\nb.wav|" + b"o" * 2**20))
    with pytest.raises(DataError, match="line 2 is longer than 1,048,576 characters"):
        index_of(path)


def test_decompressed_size_has_a_limit(tmp_path, index_of, monkeypatch):
    monkeypatch.setattr(text, "MAX_MANIFEST_CHARACTERS", 1000)
    monkeypatch.setattr(text, "MAX_SMALL_FILE_CHARACTERS", 1000)
    path = write(tmp_path / "list.txt.gz", gzip.compress(b"\n" * 1001))
    for read in (read_text, index_of):
        with pytest.raises(DataError, match="holds over 1,000 characters"):
            read(path)
