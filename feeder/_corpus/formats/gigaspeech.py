"""Reads GigaSpeech's one JSON object, in which each recording lists its segments."""

import re
from collections.abc import Iterator
from pathlib import Path

from feeder._corpus.entry import Entries, SkippedClip
from feeder._corpus.formats import nemo
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.folders import clip_key, walk
from feeder._corpus.parsing.json_records import JsonObject, Records, json_to_text, read_long_list

_RECORDINGS = re.compile(r'"audios"\s*:\s*\[')
_RECORDING_KEY = re.compile(r'"aid"\s*:')
_LANGUAGE = re.compile(r'"language"\s*:\s*"([\w-]*)"')
_NOT_SPEECH = re.compile(r"(\s*<(SIL|MUSIC|NOISE|OTHER)>)+\s*")
_NAMES = {"sid": "id", "text_tn": "text"}
# These describe the whole file, and would be wrong or useless for a segment.
_NOT_COLUMNS = {"segments", "subsets", "duration", "sample_rate", "channels", "format", "md5"}


def recognises(corpus: CorpusFiles) -> bool:
    opening = corpus.opening
    return bool(_RECORDINGS.search(opening) and _RECORDING_KEY.search(opening))


def read(corpus: CorpusFiles) -> Entries:
    manifest = corpus.require_manifest()
    return nemo.convert_records(corpus, manifest, _segments(corpus, manifest))


def _segments(corpus: CorpusFiles, manifest: Path) -> Records:
    """Yields a flat record for each segment, with the line on which its recording begins."""
    language = _LANGUAGE.search(_RECORDINGS.split(corpus.opening)[0])
    downloaded = _downloaded(corpus, manifest)
    for line, recording in read_long_list(corpus, manifest, _RECORDINGS):
        try:
            segments = list(_flatten(recording, language[1] if language else ""))
        except (AttributeError, KeyError, TypeError):
            cause = "not a recording with a `path` and `segments`, each with its times"
            yield SkippedClip(str(manifest), line, cause)
            continue
        path = json_to_text(recording.get("path"))
        # The file lists all subsets, so those who download a small one lack millions of segments.
        if segments and downloaded and clip_key(path.rpartition("/")[2]) not in downloaded:
            cause = f"audio file not found: {path}, which has {len(segments):,} segments"
            yield SkippedClip(str(manifest), line, cause)
            continue
        for segment in segments:
            if _NOT_SPEECH.fullmatch(text := json_to_text(segment.get("text"))):
                yield SkippedClip(str(manifest), line, f"not speech: {segment.get('id')} is {text}")
            else:
                yield line, segment


def _flatten(recording: JsonObject, language: str) -> Iterator[JsonObject]:
    shared = {key: value for key, value in recording.items() if key not in _NOT_COLUMNS}
    shared = {"language": language, "path": recording["path"]} | shared
    for segment in recording["segments"]:
        record = shared | {_NAMES.get(key, key): value for key, value in segment.items()}
        if "begin_time" not in record or "end_time" not in record:
            raise KeyError("begin_time")
        if record.get("speaker") == "N/A":
            record["speaker"] = ""
        for subset in record.pop("subsets", ()):
            record[subset.strip("{}")] = "1"
        yield record


def _downloaded(corpus: CorpusFiles, manifest: Path) -> set[str]:
    """Names the recordings in the usual folder. It is empty if the audio is elsewhere."""
    root = manifest.parent / "audio"
    if corpus.settings.audio_root or not root.is_dir():
        return set()
    return {clip_key(name) for folder in walk(root, corpus.watcher) for name in folder.audio}


FORMAT = CorpusFormat("gigaspeech", recognises, read, ("columns", "audio_root"), has_manifest=True)
