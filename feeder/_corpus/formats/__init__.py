"""One reader for each corpus format. A new format is a file here, and a line in `FORMATS`."""

from feeder._corpus.formats import (
    delimited,
    folder,
    kaldi,
    lhotse,
    librispeech,
    libritts,
    ljspeech,
    nemo,
    timit,
    vctk,
    webdataset,
)
from feeder._corpus.formats.source import Format, Source
from feeder._errors import SettingsError

__all__ = ["FORMATS", "Source", "choose_format"]

# In the order of detection: the particular before the general.
FORMATS = (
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
    folder.FORMAT,
)


def choose_format(source: Source) -> Format:
    """The format that the settings name, or else the first that recognises the corpus."""
    name = source.settings.format
    if name is None:
        chosen = next(each for each in FORMATS if each.recognises(source))
    elif named := [each for each in FORMATS if each.name == name.lower()]:
        chosen = named[0]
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
