"""The table of built-in corpus formats.

To add a format, write a module here that defines `FORMAT`, and list it in `FORMATS`. This is the
only module outside `trainers` that may import from there. `user.py` adapts users' own readers.
"""

from feeder._corpus.formats import (
    arrays,
    delimited,
    folder,
    gigaspeech,
    kaldi,
    lhotse,
    librispeech,
    libritts,
    ljspeech,
    nemo,
    nemo_tarred,
    parquet,
    shar,
    timit,
    vctk,
    webdataset,
)
from feeder._corpus.formats.trainers import (
    conversion_list,
    glow_list,
    llasa,
    patterns,
    scores,
    sovits,
    sovits_semantic,
    toucan,
    vits_list,
    waveglow,
)

# These hold features that were prepared from recordings. They are detected only in a corpus that
# has no recordings.
PREPARED_FORMATS = (
    patterns.FORMAT,
    toucan.FORMAT,
    waveglow.FORMAT,
    scores.FORMAT,
    conversion_list.FORMAT,
    llasa.FORMAT,
    arrays.FORMAT,
)
# These show that a folder has recordings, even if it has no manifest and no audio file is found.
RECORDING_FORMATS = (
    sovits.FORMAT,
    kaldi.FORMAT,
    parquet.FORMAT,
    webdataset.FORMAT,
    nemo_tarred.FORMAT,
)
# Detection tries the formats in this order, so specific formats come before general ones.
FORMATS = (
    *PREPARED_FORMATS,
    sovits.FORMAT,
    parquet.FORMAT,
    sovits_semantic.FORMAT,
    kaldi.FORMAT,
    shar.FORMAT,
    nemo_tarred.FORMAT,
    webdataset.FORMAT,
    librispeech.FORMAT,
    libritts.FORMAT,
    vctk.FORMAT,
    timit.FORMAT,
    gigaspeech.FORMAT,
    lhotse.FORMAT,
    nemo.FORMAT,
    ljspeech.FORMAT,
    delimited.FORMAT,
    glow_list.FORMAT,
    vits_list.FORMAT,
    folder.FORMAT,
)
