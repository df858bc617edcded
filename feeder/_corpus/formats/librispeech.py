"""LibriSpeech: `<speaker>/<chapter>/<id>.flac`, with a `.trans.txt` for each chapter."""

from feeder._corpus.entry import Entries, Entry, Skipped
from feeder._corpus.formats.source import Format, Source
from feeder._corpus.formats.tree import stem


def recognises(source: Source) -> bool:
    return source.has_file(r".+\.trans\.txt")


def read(source: Source) -> Entries:
    for folder in source.folders():
        files = {stem(name): name for name in folder.audio}
        unlisted = set(folder.audio)
        for transcripts in (folder.path / name for name in folder.files if _is_transcripts(name)):
            for line, name, text in source.keyed_lines(transcripts):
                audio = files.get(name, f"{name}.flac")
                unlisted.discard(audio)
                yield Entry(
                    file=str(transcripts),
                    line=line,
                    audio=str(folder.path / audio),
                    id=name,
                    text=text,
                    speaker=name.partition("-")[0],
                )
        for name in sorted(unlisted):
            yield Skipped(str(folder.path / name), 0, "no transcript")


def _is_transcripts(name: str) -> bool:
    return name.lower().endswith(".trans.txt")


FORMAT = Format("librispeech", recognises, read)
