"""Reads Kaldi data directories: `wav.scp`, and optional files such as `text` and `segments`."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from feeder._corpus.entry import ClipEntry, Entries, SkippedClip
from feeder._corpus.numbers import parse_time
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat

COMMANDS_ARE_NOT_RUN = "its audio is a piped command, and those are never run; list a file instead"

_ARCHIVE = re.compile(r"\.ark:\d+$")

_Table = dict[str, tuple[int, str]]
"""Maps each key of a file to its line number and value."""


def recognises(corpus: CorpusFiles) -> bool:
    return corpus.path.name == "wav.scp" or (corpus.path / "wav.scp").is_file()


def read(corpus: CorpusFiles) -> Entries:
    folder = corpus.path if corpus.path.is_dir() else corpus.path.parent
    corpus.watcher.add(folder)
    skipped: list[SkippedClip] = []
    texts, speakers, languages, genders = (
        _read_table(corpus, folder / name, skipped) if (folder / name).is_file() else {}
        for name in ("text", "utt2spk", "utt2lang", "spk2gender")
    )
    without_audio = dict(texts)
    for entry, name in _utterances(corpus, folder, skipped):
        without_audio.pop(name, None)
        if isinstance(entry, SkippedClip):
            yield entry
        elif entry.audio.endswith("|"):
            yield SkippedClip(entry.file, entry.line, COMMANDS_ARE_NOT_RUN)
        elif _ARCHIVE.search(entry.audio):
            yield SkippedClip(
                entry.file,
                entry.line,
                "its audio is in a Kaldi archive; list an audio file instead",
            )
        else:
            entry.text = _value(texts, name)
            entry.speaker = _value(speakers, name)
            entry.language = _value(languages, name)
            entry.extras = {"gender": _value(genders, entry.speaker)}
            yield entry
    yield from skipped
    for name, (line, _) in without_audio.items():
        yield SkippedClip(str(folder / "text"), line, f"no audio is listed for {name}")


def _read_table(corpus: CorpusFiles, file: Path, skipped: list[SkippedClip]) -> _Table:
    table: _Table = {}
    for line, key, value in corpus.key_value_lines(file):
        first, _ = table.setdefault(key, (line, value))
        if first != line:
            skipped.append(
                SkippedClip(str(file), line, f"duplicate id: line {first} has {key} already")
            )
    return table


def _value(table: _Table, key: str) -> str:
    return table[key][1] if key in table else ""


def _utterances(
    corpus: CorpusFiles, folder: Path, skipped: list[SkippedClip]
) -> Iterator[tuple[ClipEntry | SkippedClip, str]]:
    recordings = _read_table(corpus, folder / "wav.scp", skipped)
    if not (folder / "segments").is_file():
        file = str(folder / "wav.scp")
        for name, (line, audio) in recordings.items():
            yield ClipEntry(file=file, line=line, id=name, audio=audio.strip('"')), name
        return
    file = str(folder / "segments")
    for line, name, rest in corpus.key_value_lines(folder / "segments"):
        yield _segment(ClipEntry(file=file, line=line, id=name, audio=""), rest, recordings), name


def _segment(entry: ClipEntry, fields: str, recordings: _Table) -> ClipEntry | SkippedClip:
    match = re.fullmatch(r"(\S+)\s+(\S+)\s+(\S+)(?:\s+(\d{1,3}))?", fields)
    if not match or math.isnan((start := parse_time(match[2])) + (end := parse_time(match[3]))):
        return SkippedClip(entry.file, entry.line, "not an id, a recording, a start and an end")
    if match[1] not in recordings:
        return SkippedClip(entry.file, entry.line, f"the recording {match[1]} is not in wav.scp")
    entry.audio = _value(recordings, match[1]).strip('"')
    entry.start = start
    entry.duration = None if end == -1 else end - start
    entry.channel = int(match[4] or -1)
    return entry


FORMAT = CorpusFormat("kaldi", recognises, read, ("audio_root",))
