"""Reads text files with any line ends, byte order marks, UTF-16, UTF-32 or gzip compression."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from feeder._core.errors import DataError, SettingsError
from feeder._io.os_errors import raising_if_passing
from feeder._io.source import open_file

MAX_LINE_CHARACTERS = 1 << 20
MAX_MANIFEST_CHARACTERS = 1 << 34
MAX_SMALL_FILE_CHARACTERS = 1 << 26

_NON_TEXT_SIGNATURES = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a workbook or a zip archive. Save it as CSV UTF-8",
    (b"PAR1", b"ARROW1"): 'a Parquet or Arrow file. Set format = "parquet"',
    (b"{\\rtf",): "rich text. Save it as plain text",
    (b"RIFF", b"fLaC", b"OggS"): "audio. Name the folder that holds it, or a manifest",
}
# Decoders work on blocks, so their errors have no line number. Bytes that do not decode are
# replaced with a marker instead, and the line is found from that.
_UNDECODABLE = "feeder.undecodable"
_BAD_BYTES = "\0\uffff"
codecs.register_error(_UNDECODABLE, lambda error: (_BAD_BYTES, getattr(error, "end", 0)))
_MANIFEST_REMEDY = 'Save it as UTF-8, or set the corpus\'s `encoding`, such as "gbk" or "cp1252".'


def read_text(path: str | Path) -> str:
    """Reads a small text file, without its byte order mark and with `\\n` for every line end."""
    return read_document(path, None, MAX_SMALL_FILE_CHARACTERS, remedy="Save it as UTF-8.")


def read_document(
    path: str | Path, encoding: str | None, limit: int, remedy: str = _MANIFEST_REMEDY
) -> str:
    """Reads a whole text file of at most `limit` characters."""
    with _open(path, encoding) as file:
        text = file.read(limit + 1)
        if len(text) > limit:
            raise DataError(f"{path} holds over {limit:,} characters, too many to read at once.")
        if "\0" in text:
            raise _not_text_error(path, text, 1, file, remedy)
    return text.lstrip("\ufeff").removesuffix("\x1a")


def read_lines(path: str | Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Yields the number (from 1) and the text of each line of a manifest that is not blank."""
    with _open(path, encoding) as file:
        number = characters = 0
        while line := file.readline(MAX_LINE_CHARACTERS + 1):
            number += 1
            characters += len(line)
            if "\0" in line:
                raise _not_text_error(path, line, number, file, _MANIFEST_REMEDY)
            if len(line) > MAX_LINE_CHARACTERS:
                raise DataError(
                    f"{path}, line {number} is longer than {MAX_LINE_CHARACTERS:,} characters. "
                    "A manifest has one clip on each line."
                )
            if characters > MAX_MANIFEST_CHARACTERS:
                raise DataError(
                    f"{path} holds over {MAX_MANIFEST_CHARACTERS:,} characters. "
                    "Split it into several corpora."
                )
            # Joined files have byte order marks inside, and Windows' `copy` ends them with Ctrl-Z.
            line = line.strip("\ufeff\x1a\n")
            if line and not line.isspace():
                yield number, line


def read_chunks(path: str | Path, encoding: str | None) -> Iterator[str]:
    """Yields the text of a file of any size, in parts of about a million characters."""
    with _open(path, encoding) as file:
        line = 1
        while text := file.read(1 << 20):
            if "\0" in text:
                raise _not_text_error(path, text, line, file, _MANIFEST_REMEDY)
            line += text.count("\n")
            yield text


def read_opening(path: str | Path, encoding: str | None) -> str:
    """Reads the first few thousand characters, to tell what a file is. Bad bytes are allowed."""
    with _open(path, encoding) as file:
        return file.read(1 << 14).lstrip("\ufeff")


def check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
    except (LookupError, ValueError):
        raise SettingsError(
            f'Unknown encoding "{encoding}". Use a name such as "gbk", "shift_jis" or "cp1252".'
        ) from None


@contextmanager
def _open(path: str | Path, encoding: str | None) -> Iterator[TextIO]:
    try:
        with raising_if_passing(path), open_file(path) as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            head = stream.peek(256)[:256]
            for magic, what in _NON_TEXT_SIGNATURES.items():
                if head.startswith(magic):
                    raise DataError(f"{path} is not plain text but {what}.")
            with io.TextIOWrapper(stream, _choose_encoding(head, encoding), _UNDECODABLE) as file:
                yield file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"{path} is a damaged gzip file ({error}). Copy it again.") from error
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise DataError(f"{path} is not {encoding} text: {error}. Correct `encoding`.") from error


def _choose_encoding(head: bytes, named: str | None) -> str:
    """Applies the `encoding` setting to files that do not show a Unicode encoding themselves."""
    if (marked := json.detect_encoding(head)) in ("utf-8-sig", "utf-16", "utf-32"):
        return marked
    # Without a byte order mark, that call goes by the first character alone, and would misread
    # UTF-16 that begins in Chinese. The zero halves of all its ASCII characters are safer.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) // 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return named or "utf-8"


def _not_text_error(path: str | Path, text: str, line: int, file: TextIO, remedy: str) -> DataError:
    at = text.index("\0")
    line += text.count("\n", 0, at)
    if not text.startswith(_BAD_BYTES, at):
        return DataError(
            f"{path}, line {line} holds a NUL character, which is not valid in text. Remove that "
            "character."
        )
    encoding = file.encoding.upper().removesuffix("-SIG")
    return DataError(f"{path}, line {line} is not {encoding} text. {remedy}")
