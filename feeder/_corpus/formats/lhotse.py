"""Reads Lhotse manifests: cuts, or recordings with supervisions. Each supervision is one clip."""

import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from feeder._codecs.audio_info import (
    MAX_CHANNELS,
    MAX_RECORDING_SECONDS,
    MAX_SAMPLE_RATE,
    STATED,
    AudioHeader,
)
from feeder._core.errors import SettingsError
from feeder._corpus.entry import ClipEntry, Entries, SkippedClip
from feeder._corpus.formats.kaldi import COMMANDS_ARE_NOT_RUN
from feeder._corpus.numbers import parse_time
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.folders import one_line
from feeder._corpus.parsing.json_records import (
    JsonObject,
    Records,
    json_to_text,
    looks_like_json,
    parse_renames,
    read_records,
    transcript_error,
)
from feeder._corpus.parsing.manifests import SEVERAL_AUDIO_FILES
from feeder._corpus.parsing.schema import IGNORED, role_of

_KEYS = re.compile(r'"(supervisions|sources|tracks)":\s*\[|"recording_id":.*"channel":', re.DOTALL)


class UnusableRecordError(Exception):
    """A Lhotse cut or supervision cannot be used as a clip. The message says why."""


def recognises(corpus: CorpusFiles) -> bool:
    opening = corpus.opening
    is_nemo = '"audio_filepath"' in opening
    return looks_like_json(opening) and not is_nemo and _KEYS.search(opening) is not None


def read(corpus: CorpusFiles) -> Entries:
    manifest = corpus.require_manifest()
    supervisions = _paired_manifest(corpus, manifest, "recordings", "supervisions") or manifest
    recordings = _paired_manifest(corpus, manifest, "supervisions", "recordings") or manifest
    if supervisions == recordings:
        yield from convert_records(corpus, manifest, read_records(corpus, manifest), cut_entries)
        return
    by_id = {}
    for record in read_records(corpus, recordings):
        if isinstance(record, SkippedClip):
            yield record
        else:
            by_id[json_to_text(record[1].get("id"))] = record[1]
    records = read_records(corpus, supervisions)
    yield from convert_records(corpus, supervisions, records, partial(_supervision_entries, by_id))


def _paired_manifest(
    corpus: CorpusFiles, manifest: Path, word: str, other_word: str
) -> Path | None:
    if word not in manifest.name or '"supervisions":' in corpus.opening:
        return None
    paired = manifest.with_name(manifest.name.replace(word, other_word))
    corpus.watcher.add(paired)
    return paired if paired.exists() else None


def convert_records(
    corpus: CorpusFiles,
    file: Path | str,
    records: Records,
    convert: Callable[[JsonObject], list[ClipEntry]],
) -> Entries:
    renames = parse_renames(corpus, file)
    unused = set(renames)
    for record in records:
        if isinstance(record, SkippedClip):
            yield record
            continue
        line, values = record
        try:
            entries = convert(values)
        except UnusableRecordError as error:
            yield SkippedClip(str(file), line, str(error))
        except KeyError as error:
            yield SkippedClip(str(file), line, f"not a Lhotse cut with audio: it has no {error}")
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            yield SkippedClip(str(file), line, f"not a Lhotse cut: {error}")
        else:
            for entry in entries:
                entry.file, entry.line = str(file), line
                if renames:
                    unused -= _rename(entry, renames)
                yield entry
    if unused:
        raise SettingsError(
            f'`columns` refers to "{min(unused)}", which is not a column in {file}.'
        )


def _rename(entry: ClipEntry, renames: dict[str, str]) -> set[str]:
    """Applies the `columns` setting to the extra columns. Returns the names that it found."""
    found = {name: entry.extras.pop(name) for name in list(entry.extras) if name.lower() in renames}
    for name, cell in found.items():
        new = renames[name.lower()]
        if (role := role_of(new)) in ("text", "speaker", "language"):
            setattr(entry, role, one_line(cell))
        elif new != IGNORED:
            entry.extras[new] = cell
    return set(map(str.lower, found))


def cut_entries(cut: JsonObject) -> list[ClipEntry]:
    if "tracks" in cut or cut.get("type") == "PaddingCut":
        raise UnusableRecordError(
            "a mixed or padding cut; save its audio with Lhotse's `save_audios`"
        )
    if "sources" in cut:  # a bare recording
        return [_clip(cut, {"id": cut["id"]}, 0.0)]
    whole = {"id": cut["id"], "duration": cut["duration"], "channel": cut.get("channel")}
    supervisions = cut.get("supervisions") or [whole]
    # A mono cut uses its own channel, whichever channels its supervisions name.
    mono = {"channel": cut["channel"]} if isinstance(cut.get("channel"), int | float) else {}
    entries = [
        _clip(cut["recording"], whole | each | mono, _seconds(cut["start"]), cut.get("custom"))
        for each in supervisions
    ]
    if len(entries) == 1:
        entries[0].id = json_to_text(cut["id"])
    return entries


def _supervision_entries(
    recordings: dict[str, JsonObject], supervision: JsonObject
) -> list[ClipEntry]:
    name = json_to_text(supervision["recording_id"])
    if name not in recordings:
        raise UnusableRecordError(f"the recording {name} is not in the manifest of recordings")
    return [_clip(recordings[name], supervision, 0.0)]


def _clip(
    recording: JsonObject, supervision: JsonObject, origin: float, custom: JsonObject | None = None
) -> ClipEntry:
    if changes := {each["name"] for each in recording.get("transforms") or ()} - {"Resample"}:
        raise UnusableRecordError(
            f"its audio is transformed ({min(changes)}); save it with `save_audios`"
        )
    audio, channel, channel_count = _file_and_channel(recording, supervision.get("channel"))
    extras = {"gender": supervision.get("gender")} | (custom or {})
    extras |= supervision.get("custom") or {}
    text = extras.pop("normalized_text", None) or supervision.get("text")
    if not text and isinstance(texts := extras.get("texts"), list) and "pre_texts" in extras:
        # Libriheavy has the book's wording, and then a recogniser's result.
        text, extras["asr_text"] = texts[0], texts[-1]
    if error := transcript_error(text):
        raise UnusableRecordError(error)
    entry = ClipEntry(
        file="",
        audio=audio,
        id=json_to_text(supervision["id"]),
        text=one_line(json_to_text(text)),
        speaker=json_to_text(supervision.get("speaker")),
        language=json_to_text(supervision.get("language")),
        start=origin + _seconds(supervision.get("start", 0)),
        duration=_seconds(supervision["duration"]) if "duration" in supervision else None,
        channel=channel,
        extras={name: json_to_text(value) for name, value in extras.items()},
    )
    samples, rate = recording.get("num_samples"), recording.get("sampling_rate")
    # After a `Resample`, these numbers are no longer those of the file.
    if (
        audio
        and not recording.get("transforms")
        and isinstance(samples, int)
        and isinstance(rate, int)
        and 0 < rate <= MAX_SAMPLE_RATE
        and 0 < samples <= MAX_RECORDING_SECONDS * rate
        and 0 < channel_count <= MAX_CHANNELS
    ):
        entry.header = AudioHeader(STATED, rate, channel_count, samples)
    return entry


def _seconds(value: object) -> float:
    seconds = parse_time(json_to_text(value))
    if math.isnan(seconds):
        raise UnusableRecordError(f"{value!r} is not a time")
    return seconds


def _file_and_channel(
    recording: JsonObject, wanted: int | list[int] | None
) -> tuple[str, int, int]:
    """Returns the file, the channel to use in it, and its number of channels."""
    channels = [wanted] if isinstance(wanted, int | float) else wanted or []
    if not channels and len(recording["sources"]) > 1:
        raise UnusableRecordError(SEVERAL_AUDIO_FILES)
    for file in recording["sources"]:
        file_channels = file["channels"]
        takes_all = not channels or sorted(channels) == sorted(file_channels)
        if takes_all or (len(channels) == 1 and channels[0] in file_channels):
            if file["type"] == "command":
                raise UnusableRecordError(COMMANDS_ARE_NOT_RUN)
            if file["type"] != "file":
                raise UnusableRecordError(
                    f"its audio is of the type {file['type']}; only files are read"
                )
            channel = -1 if takes_all else file_channels.index(channels[0])
            return json_to_text(file["source"]), channel, len(file_channels)
    raise UnusableRecordError(f"no single file holds exactly the channels {channels}")


FORMAT = CorpusFormat("lhotse", recognises, read, ("columns", "audio_root"), has_manifest=True)
