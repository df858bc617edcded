"""One reader for each corpus format. A new format is a file here, and a line in `FORMATS`."""

from feeder._corpus.formats import (
    arrays,
    conversion_list,
    delimited,
    detection,
    folder,
    glow_list,
    kaldi,
    lhotse,
    librispeech,
    libritts,
    ljspeech,
    manifests,
    nemo,
    patterns,
    scores,
    sovits,
    tfrecord,
    timit,
    toucan,
    vctk,
    webdataset,
)
from feeder._corpus.formats.source import Format, Source
from feeder._errors import SettingsError

__all__ = ["FORMATS", "Source", "choose_format"]

# In the order of detection: the particular before the general.
_PREPARED = (
    patterns.FORMAT,
    toucan.FORMAT,
    tfrecord.FORMAT,
    scores.FORMAT,
    conversion_list.FORMAT,
    arrays.FORMAT,
)
FORMATS = (
    *_PREPARED,
    sovits.FORMAT,
    kaldi.FORMAT,
    webdataset.FORMAT,
    librispeech.FORMAT,
    libritts.FORMAT,
    vctk.FORMAT,
    timit.FORMAT,
    lhotse.FORMAT,
    nemo.FORMAT,
    ljspeech.FORMAT,
    delimited.FORMAT,
    glow_list.FORMAT,
    folder.FORMAT,
)


def choose_format(source: Source) -> Format:
    """The format that the settings name, or else the first that recognises the corpus."""
    name = source.settings.format
    if name is None:
        chosen = _detect_in_folder(source) if source.path.is_dir() else _detect(source)
    elif named := [each for each in FORMATS if each.name == name.lower()]:
        chosen = named[0]
        if chosen.has_manifest and source.manifest is None:
            source.manifest = detection.find_transcripts(source, lambda _: chosen)
    else:
        known = ", ".join(sorted(each.name for each in FORMATS))
        raise SettingsError(f'Unknown corpus format "{name}". Use one of: {known}.')
    for setting in ("columns", "audio_root"):
        if getattr(source.settings, setting) and setting not in chosen.settings:
            raise SettingsError(
                f'{source.path} is a "{chosen.name}" corpus, which has no use for `{setting}`. '
                "Remove that setting, or let `path` name a manifest."
            )
    return chosen


def _detect(source: Source) -> Format:
    """A corpus of recordings stays one when what was prepared from it is saved into it."""
    ruled_out = _PREPARED if _has_recordings(source) else ()
    return next(each for each in FORMATS if each not in ruled_out and each.recognises(source))


def _has_recordings(source: Source) -> bool:
    settings = source.settings
    if not source.path.is_dir():
        is_described = bool(settings.columns or settings.audio_root)
        return manifests.is_manifest(source.path, settings.encoding, is_described)
    return (
        any(each.recognises(source) for each in (sovits.FORMAT, kaldi.FORMAT, webdataset.FORMAT))
        or source.manifest is not None
        or any(each.audio for each in source.folders())
    )


def _detect_in_folder(source: Source) -> Format:
    """Raises where the guess would silently drop transcripts or clips."""
    chosen = _detect(source)
    if chosen is folder.FORMAT:
        detection.refuse_deeper_manifests(source)
        if transcripts := detection.find_transcripts(source, _detect):
            source.manifest = transcripts
            chosen = _detect(source)
    if chosen.has_manifest:
        detection.refuse_stray_list(source, chosen)
    return chosen
