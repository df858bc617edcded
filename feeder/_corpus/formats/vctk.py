"""Reads VCTK: `wav48/<speaker>/<id>.wav` or `<id>_mic1.flac`, with `txt/<speaker>/<id>.txt`."""

from feeder._corpus.entry import Entries
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.folders import stem, walk


def recognises(corpus: CorpusFiles) -> bool:
    speakers = (path for path in corpus.path.glob("wav*/*") if path.is_dir())
    has_both = (corpus.path / "txt").is_dir() and any(speakers)
    return has_both and corpus.manifest is None


def read(corpus: CorpusFiles) -> Entries:
    texts = {folder.parts: folder for folder in walk(corpus.path / "txt", corpus.watcher)}
    with_audio = set()
    for folder in corpus.folders():
        transcripts = texts.get(folder.parts[1:])
        clips = set(map(stem, folder.audio))
        for name in folder.audio:
            clip = stem(name).removesuffix("_mic1").removesuffix("_mic2")
            # Release 0.92 has most utterances twice, from two microphones.
            if stem(name).endswith("_mic2") and f"{clip}_mic1" in clips:
                continue
            with_audio.add(clip.lower())
            transcript = transcripts.find(f"{clip}.txt") if transcripts else None
            speaker = folder.path.name
            yield folder.entry(name, transcript, corpus.settings.encoding, id=clip, speaker=speaker)
    for folder in texts.values():
        yield from folder.orphan_transcripts(r".+\.txt", with_audio)


FORMAT = CorpusFormat("vctk", recognises, read)
