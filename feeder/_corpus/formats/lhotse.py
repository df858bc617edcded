"""Lhotse manifests: cuts, or recordings with supervisions. Each supervision is one clip."""

import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from feeder._corpus.entry import ClipEntry, Entries, SkippedClip
from feeder._corpus.formats.kaldi import COMMANDS_ARE_NOT_RUN
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.folders import one_line
from feeder._corpus.parsing.json_records import (
    Record,
    as_text,
    looks_like_json,
    read_records,
    text_fault,
)
from feeder._corpus.parsing.schema import parse_time

_KEYS = re.compile(r'"(supervisions|sources|tracks)":\s*\[|"recording_id":.*"channel":', re.DOTALL)


class _Unusable(Exception):
    """Why a record gives no clip."""


def recognises(source: CorpusFiles) -> bool:
    opening = source.opening
    is_nemo = '"audio_filepath"' in opening
    return looks_like_json(opening) and not is_nemo and _KEYS.search(opening) is not None


def read(source: CorpusFiles) -> Entries:
    manifest = source.require_manifest()
    supervisions = _partner(source, manifest, "recordings", "supervisions") or manifest
    recordings = _partner(source, manifest, "supervisions", "recordings") or manifest
    if supervisions == recordings:
        yield from _each(source, manifest, _cut)
        return
    by_id = {}
    for record in read_records(source, recordings):
        if isinstance(record, SkippedClip):
            yield record
        else:
            by_id[as_text(record[1].get("id"))] = record[1]
    yield from _each(source, supervisions, partial(_supervision, by_id))


def _partner(source: CorpusFiles, manifest: Path, word: str, other_word: str) -> Path | None:
    if word not in manifest.name or '"supervisions":' in source.opening:
        return None
    partner = manifest.with_name(manifest.name.replace(word, other_word))
    source.watcher.add(partner)
    return partner if partner.exists() else None


def _each(source: CorpusFiles, file: Path, convert: Callable[[Record], list[ClipEntry]]) -> Entries:
    for record in read_records(source, file):
        if isinstance(record, SkippedClip):
            yield record
            continue
        line, values = record
        try:
            entries = convert(values)
        except _Unusable as error:
            yield SkippedClip(str(file), line, str(error))
        except KeyError as error:
            yield SkippedClip(str(file), line, f"not a Lhotse cut with audio: it has no {error}")
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            yield SkippedClip(str(file), line, f"not a Lhotse cut: {error}")
        else:
            for entry in entries:
                entry.file, entry.line = str(file), line
                yield entry


def _cut(cut: Record) -> list[ClipEntry]:
    if "tracks" in cut or cut.get("type") == "PaddingCut":
        raise _Unusable("a mixed or padding cut; save its audio with Lhotse's `save_audios`")
    if "sources" in cut:  # a bare recording
        return [_clip(cut, {"id": cut["id"]}, 0.0)]
    whole = {"id": cut["id"], "duration": cut["duration"], "channel": cut.get("channel")}
    supervisions = cut.get("supervisions") or [whole]
    # A cut of one channel has that one, whichever its supervisions cover.
    mono = {"channel": cut["channel"]} if isinstance(cut.get("channel"), int) else {}
    entries = [
        _clip(cut["recording"], whole | each | mono, _seconds(cut["start"]), cut.get("custom"))
        for each in supervisions
    ]
    if len(entries) == 1:
        entries[0].id = as_text(cut["id"])
    return entries


def _supervision(recordings: dict[str, Record], supervision: Record) -> list[ClipEntry]:
    name = as_text(supervision["recording_id"])
    if name not in recordings:
        raise _Unusable(f"the recording {name} is not in the manifest of recordings")
    return [_clip(recordings[name], supervision, 0.0)]


def _clip(
    recording: Record, supervision: Record, origin: float, custom: Record | None = None
) -> ClipEntry:
    if changes := {each["name"] for each in recording.get("transforms") or ()} - {"Resample"}:
        raise _Unusable(f"its audio is transformed ({min(changes)}); save it with `save_audios`")
    audio, channel = _file_and_channel(recording, supervision.get("channel"))
    extras = {"gender": supervision.get("gender")} | (custom or {})
    extras |= supervision.get("custom") or {}
    text = extras.pop("normalized_text", None) or supervision.get("text")
    if fault := text_fault(text):
        raise _Unusable(fault)
    return ClipEntry(
        file="",
        audio=audio,
        id=as_text(supervision["id"]),
        text=one_line(as_text(text)),
        speaker=as_text(supervision.get("speaker")),
        language=as_text(supervision.get("language")),
        start=origin + _seconds(supervision.get("start", 0)),
        duration=_seconds(supervision["duration"]) if "duration" in supervision else None,
        channel=channel,
        extras={name: as_text(value) for name, value in extras.items()},
    )


def _seconds(value: object) -> float:
    seconds = parse_time(as_text(value))
    if math.isnan(seconds):
        raise _Unusable(f"{value!r} is not a time")
    return seconds


def _file_and_channel(recording: Record, wanted: int | list[int] | None) -> tuple[str, int]:
    channels = [wanted] if isinstance(wanted, int) else wanted or []
    for file in recording["sources"]:
        held = file["channels"]
        takes_all = not channels or sorted(channels) == sorted(held)
        if takes_all or (len(channels) == 1 and channels[0] in held):
            if file["type"] == "command":
                raise _Unusable(COMMANDS_ARE_NOT_RUN)
            if file["type"] != "file":
                raise _Unusable(f"its audio is of the type {file['type']}; only files are read")
            channel = -1 if takes_all else held.index(channels[0])
            return as_text(file["source"]), channel
    raise _Unusable(f"no one file holds just the channels {channels}")


FORMAT = CorpusFormat("lhotse", recognises, read, ("audio_root",), has_manifest=True)
