"""Reads a VITS file list exactly as VITS's own dataset does.

VITS shuffles its list once, with a fixed seed, before its sampler numbers the clips. So
`sampler = "vits"` chooses upstream's clips for each step only if the corpus has that order. VITS
also keeps a space at the start of a text, which some lines of its own lists have.
"""

import random
from collections import Counter

from feeder._core.errors import DataError
from feeder._corpus.entry import ClipEntry, Entries, SkippedClip
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat

_SEED = 1234
_LAYOUTS = {2: "path|text", 3: "path|speaker|text"}


def recognises(corpus: CorpusFiles) -> bool:
    return False  # such a file is detected as a plain list, which keeps its order


def read(corpus: CorpusFiles) -> Entries:
    file = corpus.require_manifest()
    rows = [(number, line.strip().split("|")) for number, line in corpus.lines(file)]
    if not rows:
        return
    ((width, _),) = Counter(len(fields) for _, fields in rows).most_common(1)
    if width not in _LAYOUTS:
        raise DataError(
            f"Most lines of {file} are neither {' nor '.join(_LAYOUTS.values())}, as in a VITS "
            "list. Remove the corpus's `format` to have its columns detected."
        )
    # Bad lines are shuffled too, so that correcting one moves no other clip.
    random.Random(_SEED).shuffle(rows)
    for number, fields in rows:
        if len(fields) != width:
            cause = (
                f"a line needs {width} fields ({_LAYOUTS[width]}), and this line has {len(fields)}"
            )
            yield SkippedClip(str(file), number, cause)
        elif not fields[0]:
            yield SkippedClip(str(file), number, "no audio path")
        else:
            audio, speaker = fields[0].strip(), fields[1].strip() if width == 3 else ""
            yield ClipEntry(
                file=str(file), line=number, audio=audio, speaker=speaker, text=fields[-1]
            )


FORMAT = CorpusFormat("vits-list", recognises, read, ("audio_root",), has_manifest=True)
