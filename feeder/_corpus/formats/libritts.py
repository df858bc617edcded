"""LibriTTS: `<speaker>/<chapter>/<id>.wav`, each with an `<id>.normalized.txt`."""

from feeder._corpus.entry import Entries
from feeder._corpus.formats.source import Format, Source
from feeder._corpus.formats.tree import stem

_TRANSCRIPT = r"\d+_\d+_.+\.normalized\.txt"


def recognises(source: Source) -> bool:
    return source.has_file(_TRANSCRIPT)


def read(source: Source) -> Entries:
    for folder in source.folders():
        for name in folder.audio:
            clip = stem(name)
            transcript = folder.find(f"{clip}.normalized.txt")
            speaker = clip.partition("_")[0]
            yield folder.entry(name, transcript, source.settings.encoding, id=clip, speaker=speaker)
        yield from folder.orphans(_TRANSCRIPT, folder.clips)


FORMAT = Format("libritts", recognises, read)
