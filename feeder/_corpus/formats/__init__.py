"""One reader for each corpus format. A new format is a file here, and a line in `FORMATS`."""

from feeder._corpus.formats import (
    arrays,
    delimited,
    detection,
    folder,
    kaldi,
    lhotse,
    librispeech,
    libritts,
    ljspeech,
    nemo,
    prepared,
    shards,
    timit,
    vctk,
    webdataset,
)
from feeder._corpus.formats.source import Format, Source
from feeder._errors import SettingsError

__all__ = ["FORMATS", "Source", "choose_format"]

# In the order of detection: the particular before the general.
FORMATS = (
    *prepared.FORMATS,
    *shards.FORMATS,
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
    arrays.FORMAT,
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
    return next(each for each in FORMATS if each.recognises(source))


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
