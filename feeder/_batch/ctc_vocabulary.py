"""A stream's symbols -> the classes of a CTC model that was trained on other spellings."""

import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from feeder._dsp.alignment import Mask, soundless
from feeder._dsp.arrays import Ints

_APOSTROPHES = str.maketrans("\u2019\u02bc", "''")
_LONGEST_PHONEME = 3  # code points


def find_classes(
    symbols: Sequence[str], vocabulary: Mapping[str, int], delimiter: int | None
) -> Ints:
    """The class of each symbol, or -1. `vocabulary` leaves out the blank and the delimiter."""
    classes = np.array([_look_up(symbol, vocabulary) for symbol in symbols], np.int64)
    pauses = soundless(symbols)
    missing = ~pauses & (classes < 0) & ~_join_phonemes(symbols, vocabulary, classes)
    spoken = np.flatnonzero(~pauses)
    if 2 * missing.sum() > len(spoken):
        examples = sorted({symbols[i] for i in np.flatnonzero(missing).tolist()})[:8]
        raise ValueError(
            f"the aligner lacks most of the text's symbols, such as {' '.join(examples)}. "
            "Use a model of this language and kind of symbol, and write numbers as words"
        )
    for i, symbol in enumerate(symbols):
        in_word = 0 < i < len(symbols) - 1 and not (pauses[i - 1] or pauses[i + 1])
        if symbol.translate(_APOSTROPHES) == "'" and not in_word:
            classes[i] = -1  # It is a quotation mark.
    if delimiter is not None:
        # The model says it once between two words, however they are parted.
        for before in np.flatnonzero(np.diff(spoken) > 1):
            between = range(spoken[before] + 1, spoken[before + 1])
            breaks = [i for i in between if classes[i] < 0 and _parts_words(symbols[i])]
            if breaks:
                classes[breaks[-1]] = delimiter
    return classes


def _look_up(symbol: str, vocabulary: Mapping[str, int]) -> int:
    spellings = [symbol, unicodedata.normalize("NFC", symbol).translate(_APOSTROPHES)]
    if len(spellings[1]) == 1 and symbol.isalpha():
        spellings.append(unicodedata.normalize("NFKD", symbol.casefold())[0])  # É -> e, ß -> s
    spellings.append(symbol.strip("\u02c8\u02cc012"))  # without IPA's or ARPAbet's stress
    for spelling in spellings:
        for cased in (spelling, spelling.upper(), spelling.lower()):
            if cased in vocabulary:
                return vocabulary[cased]
    return -1


def _join_phonemes(symbols: Sequence[str], vocabulary: Mapping[str, int], classes: Ints) -> Mask:
    """Where IPA comes by the code point, give a diphthong's or long vowel's class to its first.

    Returns which symbols are now part of such a phoneme.
    """
    joined = np.zeros(len(symbols), bool)
    for first in range(len(symbols)):
        for count in range(_LONGEST_PHONEME, 1, -1):
            parts = symbols[first : first + count]
            text = "".join(parts)
            fits = len(parts) == len(text) == count and not text.isascii() and text in vocabulary
            if fits and not joined[first]:
                classes[first : first + count] = [vocabulary[text]] + [-1] * (count - 1)
                joined[first : first + count] = True
    return joined


def _parts_words(symbol: str) -> bool:
    return len(symbol) == 1 and (
        symbol.isspace() or symbol in "|/" or unicodedata.category(symbol) == "Pd"
    )
