"""One reader for each corpus format. A new format is a file here, and a line in `FORMATS`."""

from feeder._corpus.formats import (
    arrays,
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
from feeder._corpus.formats.trainers import (
    conversion_list,
    glow_list,
    patterns,
    scores,
    sovits,
    toucan,
    waveglow,
)

# In the order of detection: the particular before the general.
PREPARED_FORMATS = (
    patterns.FORMAT,
    toucan.FORMAT,
    waveglow.FORMAT,
    scores.FORMAT,
    conversion_list.FORMAT,
    arrays.FORMAT,
)
FORMATS = (
    *PREPARED_FORMATS,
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
