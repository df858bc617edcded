"""Reads TIMIT: `<speaker>/<sentence>.WAV`, with a `.TXT` that begins with two sample numbers."""

import re

from feeder._corpus.entry import ClipEntry, Entries
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.folders import stem

_TRANSCRIPT = r"(sa[12]|s[ix]\d+)\.txt"
_SAMPLE_NUMBERS = re.compile(r"\A\d+\s+\d+\s*")


def recognises(corpus: CorpusFiles) -> bool:
    return corpus.has_file(_TRANSCRIPT)


def read(corpus: CorpusFiles) -> Entries:
    for folder in corpus.folders():
        names = set(folder.audio)
        for name in folder.audio:
            if stem(name) in names:  # some copies have a converted SA1.WAV.wav beside SA1.WAV
                continue
            transcript = folder.find(f"{name.partition('.')[0]}.txt")
            entry = folder.entry(
                name, transcript, corpus.settings.encoding, speaker=folder.path.name
            )
            if isinstance(entry, ClipEntry):
                entry.text = _SAMPLE_NUMBERS.sub("", entry.text)
            yield entry
        yield from folder.orphan_transcripts(
            _TRANSCRIPT, {clip.partition(".")[0] for clip in folder.clips}
        )


FORMAT = CorpusFormat("timit", recognises, read)
