"""Reads LibriSpeech: `<speaker>/<chapter>/<id>.flac`, with a `.trans.txt` for each chapter."""

from feeder._corpus.entry import ClipEntry, Entries, SkippedClip
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.folders import stem


def recognises(corpus: CorpusFiles) -> bool:
    return corpus.has_file(r".+\.trans\.txt")


def read(corpus: CorpusFiles) -> Entries:
    for folder in corpus.folders():
        files = {stem(name): name for name in folder.audio}
        unlisted = set(folder.audio)
        for transcripts in (folder.path / name for name in folder.files if _is_transcripts(name)):
            for line, name, text in corpus.key_value_lines(transcripts):
                audio = files.get(name, f"{name}.flac")
                unlisted.discard(audio)
                yield ClipEntry(
                    file=str(transcripts),
                    line=line,
                    audio=str(folder.path / audio),
                    id=name,
                    text=text,
                    speaker=name.partition("-")[0],
                )
        for name in sorted(unlisted):
            yield SkippedClip(str(folder.path / name), 0, "no transcript")


def _is_transcripts(name: str) -> bool:
    return name.lower().endswith(".trans.txt")


FORMAT = CorpusFormat("librispeech", recognises, read)
