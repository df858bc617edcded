"""Kaldi data directories: `wav.scp`, and optionally `text`, `utt2spk`, `utt2lang`, `segments`."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from feeder._corpus.entry import Entries, Entry, Skipped
from feeder._corpus.formats.schema import parse_time
from feeder._corpus.formats.source import Format, Source

COMMANDS_ARE_NOT_RUN = "its audio is a piped command, and those are never run; list a file instead"

_ARCHIVE = re.compile(r"\.ark:\d+$")


def recognises(source: Source) -> bool:
    return source.path.name == "wav.scp" or (source.path / "wav.scp").is_file()


def read(source: Source) -> Entries:
    folder = source.path if source.path.is_dir() else source.path.parent
    source.watch.add(folder)
    faults: list[Skipped] = []
    texts, speakers, languages, genders = (
        _table(source, folder / name, faults) if (folder / name).is_file() else {}
        for name in ("text", "utt2spk", "utt2lang", "spk2gender")
    )
    unheard = dict(texts)
    for entry, name in _utterances(source, folder, faults):
        unheard.pop(name, None)
        if isinstance(entry, Skipped):
            yield entry
        elif entry.audio.endswith("|"):
            yield Skipped(entry.file, entry.line, COMMANDS_ARE_NOT_RUN)
        elif _ARCHIVE.search(entry.audio):
            yield Skipped(entry.file, entry.line, "its audio is in a Kaldi archive; list a file")
        else:
            entry.text = _value(texts, name)
            entry.speaker = _value(speakers, name)
            entry.language = _value(languages, name)
            entry.extras = {"gender": _value(genders, entry.speaker)}
            yield entry
    yield from faults
    for name, (line, _) in unheard.items():
        yield Skipped(str(folder / "text"), line, f"no audio is listed for {name}")


_Table = dict[str, tuple[int, str]]


def _table(source: Source, file: Path, faults: list[Skipped]) -> _Table:
    table: _Table = {}
    for line, key, value in source.keyed_lines(file):
        first, _ = table.setdefault(key, (line, value))
        if first != line:
            faults.append(Skipped(str(file), line, f"duplicate id: line {first} has {key} already"))
    return table


def _value(table: _Table, key: str) -> str:
    return table[key][1] if key in table else ""


def _utterances(
    source: Source, folder: Path, faults: list[Skipped]
) -> Iterator[tuple[Entry | Skipped, str]]:
    recordings = _table(source, folder / "wav.scp", faults)
    if not (folder / "segments").is_file():
        file = str(folder / "wav.scp")
        for name, (line, audio) in recordings.items():
            yield Entry(file=file, line=line, id=name, audio=audio.strip('"')), name
        return
    file = str(folder / "segments")
    for line, name, rest in source.keyed_lines(folder / "segments"):
        yield _segment(Entry(file=file, line=line, id=name, audio=""), rest, recordings), name


def _segment(entry: Entry, fields: str, recordings: _Table) -> Entry | Skipped:
    match = re.fullmatch(r"(\S+)\s+(\S+)\s+(\S+)(?:\s+(\d{1,3}))?", fields)
    if not match or math.isnan((start := parse_time(match[2])) + (end := parse_time(match[3]))):
        return Skipped(entry.file, entry.line, "not an id, a recording, a start and an end")
    if match[1] not in recordings:
        return Skipped(entry.file, entry.line, f"the recording {match[1]} is not in wav.scp")
    entry.audio = _value(recordings, match[1]).strip('"')
    entry.start = start
    entry.duration = None if end == -1 else end - start
    entry.channel = int(match[4] or -1)
    return entry


FORMAT = Format("kaldi", recognises, read, ("audio_root",))
