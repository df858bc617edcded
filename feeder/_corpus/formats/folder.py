"""Any folder of audio. A `.txt` or `.lab` beside a file is its text; subfolders are speakers."""

from feeder._corpus.entry import Entries
from feeder._corpus.formats.manifests import candidates
from feeder._corpus.formats.source import Format, Source
from feeder._corpus.formats.tree import stem
from feeder._errors import DataError

_NOT_SPEAKERS = frozenset(
    {"audio", "clips", "data", "flac", "mp3", "recordings", "wav", "wavs"}
    | {"dev", "eval", "test", "train", "val", "valid", "validation"}
)


def recognises(source: Source) -> bool:
    return source.path.is_dir()


def read(source: Source) -> Entries:
    encoding = source.settings.encoding
    for folder in source.folders():
        # Passing over a manifest unasked would silently drop its transcripts.
        if source.settings.format is None and (manifests := candidates(folder, encoding)):
            raise DataError(
                f"{source.path} has a manifest further down: {manifests[0]}. Let the corpus's "
                '`path` name it, or set format = "folder" to take the audio without it.'
            )
        speaker = next((part for part in folder.parts if part.lower() not in _NOT_SPEAKERS), "")
        for name in folder.audio:
            clip = stem(name)
            transcript = folder.find(
                f"{clip}.normalized.txt", f"{clip}.txt", f"{clip}.lab", f"{name}.txt"
            )
            yield folder.entry(name, transcript, encoding, speaker=speaker)


FORMAT = Format("folder", recognises, read)
