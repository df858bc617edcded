"""Reads LibriTTS: `<speaker>/<chapter>/<id>.wav`, each with an `<id>.normalized.txt`."""

from feeder._corpus.entry import Entries
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.folders import stem

_TRANSCRIPT = r"\d+_\d+_.+\.normalized\.txt"


def recognises(corpus: CorpusFiles) -> bool:
    return corpus.has_file(_TRANSCRIPT)


def read(corpus: CorpusFiles) -> Entries:
    for folder in corpus.folders():
        for name in folder.audio:
            clip = stem(name)
            transcript = folder.find(f"{clip}.normalized.txt")
            speaker = clip.partition("_")[0]
            yield folder.entry(name, transcript, corpus.settings.encoding, id=clip, speaker=speaker)
        yield from folder.orphan_transcripts(_TRANSCRIPT, folder.clips)


FORMAT = CorpusFormat("libritts", recognises, read)
