"""Splits the Hangul syllables of a score into jamo, and divides their durations among them."""

import unicodedata
from collections.abc import Sequence

REST = "<X>"

_FIRST_SYLLABLE = 0xAC00
_ONSETS = "ㄱㄲㄴㄷㄸㄹㅁㅂㅃㅅㅆㅇㅈㅉㅊㅋㅌㅍㅎ"
_VOWELS = "ㅏㅐㅑㅒㅓㅔㅕㅖㅗㅘㅙㅚㅛㅜㅝㅞㅟㅠㅡㅢㅣ"
_CODAS = ("", *"ㄱㄲㄳㄴㄵㄶㄷㄹㄺㄻㄼㄽㄾㄿㅀㅁㅂㅄㅅㅆㅇㅈㅊㅋㅌㅍㅎ")
SYMBOLS = ("<S>", "<E>", REST, *sorted([*_ONSETS, *_VOWELS, *(f"{coda}_" for coda in _CODAS)]))
"""TacoSinger's symbol table."""


def split_score(
    durations: Sequence[int], syllables: Sequence[str], notes: Sequence[int]
) -> tuple[list[str], list[int], list[int]]:
    """Returns the symbol, duration and note of each token. Raises `ValueError` for other text.

    A rest stays one token. A syllable becomes onset, vowel and coda, all on the syllable's note.
    """
    symbols: list[str] = []
    token_durations: list[int] = []
    token_notes: list[int] = []
    for duration, syllable, note in zip(durations, syllables, notes, strict=True):
        if syllable == REST:
            symbols.append(REST)
            token_durations.append(duration)
            token_notes.append(note)
        else:
            third, spare = divmod(duration, 3)
            symbols += _jamo(syllable)
            token_durations += third + (spare == 2), third + (spare > 0), third
            token_notes += note, note, note
    return symbols, token_durations, token_notes


def _jamo(syllable: str) -> tuple[str, str, str]:
    # macOS spells a syllable as two or three code points.
    composed = unicodedata.normalize("NFC", syllable)
    if len(composed) != 1 or not "가" <= composed <= "힣":
        raise ValueError(f'"{syllable}" is neither one Hangul syllable nor the rest {REST}')
    onset, rest = divmod(ord(composed) - _FIRST_SYLLABLE, len(_VOWELS) * len(_CODAS))
    vowel, coda = divmod(rest, len(_CODAS))
    return _ONSETS[onset], _VOWELS[vowel], f"{_CODAS[coda]}_"
