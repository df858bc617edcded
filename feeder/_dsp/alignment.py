"""A CTC model's output -> how many frames each token lasts, and how well the text fits.

A CTC model marks each token with a spike and says "blank" in between, so its probabilities tell
little about the frames that lie there. The score "spikes" therefore gives a frame to the nearest
spike, and one that is far from every spike to a pause. benchmarks/alignment.py compares it with
other scores. The score "shifted" suits aligners that were trained to cover every frame.
"""

import unicodedata
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Floats, Ints, Mask

VERSION = 1  # Raise it when values change, so that stored durations are made again.

Score = Literal["spikes", "shifted"]


_USUAL_GAPS = 0.9  # the share of the gaps between spikes that is taken to hold no pause
_PUNCTUATION_BONUS = 1e-3  # A pause goes to a comma rather than to the space after it.


def align(
    logits: Floats,
    classes: Ints,
    *,
    blank: int,
    frames: int,
    zero: Mask | None = None,
    pauses: Mask | None = None,
    score: Score = "spikes",
) -> tuple[Ints, float]:
    """Durations [tokens] that add up to `frames`, and the CTC loss of the tokens with a class.

    `logits` [steps, model's classes] span the same time as the frames, at any rate. `classes` is
    -1 where the model has no class for a token. The tokens in `zero` get no frame, and all others
    at least one. Those in `pauses` (see `soundless`) get the silences and little else; without it,
    the tokens in `zero` or without a class are taken for them.
    """
    logits, classes = np.asarray(logits, np.float32), np.asarray(classes)
    zero = np.zeros(classes.shape, bool) if zero is None else np.asarray(zero, bool)
    if classes.ndim != 1 or zero.shape != classes.shape:
        raise ValueError(f"the aligner gave {classes.size} classes for {zero.size} tokens")
    known = classes != -1
    pauses = zero | ~known if pauses is None else np.asarray(pauses, bool)
    if pauses.shape != classes.shape:
        raise ValueError(f"the aligner gave {classes.size} classes for {pauses.size} tokens")
    loss = ctc_loss(logits, classes[known], blank)
    if score == "shifted":
        scores = _shifted_logits(logits[:, np.where(known, classes, blank)[~zero]], frames)
    else:
        scores = _nearness(logits, classes, blank, pauses, frames)[:, ~zero]
    durations = np.zeros(len(classes), np.int64)
    durations[~zero] = monotonic_durations(scores)
    return durations, loss


def soundless(symbols: Sequence[str]) -> Mask:
    """Which symbols are not spoken: spaces, punctuation, and marks such as `<s>`."""
    return np.array([_is_soundless(symbol) for symbol in symbols], bool)


def monotonic_durations(scores: Floats) -> Ints:
    """Each token's frames on the best path through `scores` [frames, tokens] that skips no token.

    On a tie, the earlier token keeps the frame.
    """
    frames, tokens = scores.shape
    if not 0 < tokens <= frames:
        raise ValueError(f"{tokens} tokens cannot share {frames} frames, as each needs one")
    if not np.isfinite(scores).all():
        raise ValueError("the alignment's scores hold NaN or infinity")
    totals = np.full(tokens + 1, -np.inf, scores.dtype)
    previous, own = totals[:-1], totals[1:]
    own[0] = scores[0, 0]
    entered = np.zeros((frames, tokens), bool)
    for frame in range(1, frames):
        np.greater_equal(previous, own, out=entered[frame])
        np.add(np.maximum(previous, own), scores[frame], out=own)
    durations, token = np.zeros(tokens, np.int64), tokens - 1
    for frame in range(frames - 1, -1, -1):
        durations[token] += 1
        token -= int(entered[frame, token])
    return durations


def _is_soundless(symbol: str) -> bool:
    is_mark = symbol.startswith("<") and symbol.endswith(">")
    return is_mark or not any(unicodedata.category(c)[0] in "LMN" for c in symbol)


def _times(steps: int, frames: int) -> NDArray[np.float64]:
    """The middle of each frame, on a scale on which the model's step `i` spans `i` to `i + 1`."""
    return (np.arange(frames) + 0.5) * steps / max(frames, 1)


def _shifted_logits(logits: Floats, frames: int) -> Floats:
    rows = logits[_times(len(logits), frames).astype(np.int64)]
    scores: Floats = np.log(rows + (np.abs(logits).max(initial=0) + np.float32(1)))
    return scores


def _nearness(logits: Floats, classes: Ints, blank: int, pauses: Mask, frames: int) -> Floats:
    """Scores [frames, tokens] that fall by 1 with each usual gap from a token's spike."""
    known = np.flatnonzero(classes != -1)
    starts, ends = find_spikes(logits, classes[known], blank)
    gaps = np.diff(starts[~pauses[known]])
    usual_gap = gaps[gaps <= np.quantile(gaps, _USUAL_GAPS)].mean() if len(gaps) else len(logits)

    # Tokens that the model lacks, such as digits, share the time between their neighbours' spikes.
    places = np.concatenate([[-1], np.column_stack([known, known + 1]).ravel(), [len(classes) + 1]])
    times = np.concatenate([[0], np.column_stack([starts, ends]).ravel(), [len(logits)]])
    edges = np.interp(np.arange(len(classes) + 1), places.clip(0, len(classes)), times)
    first, last = edges[:-1].astype(np.float32), edges[1:].astype(np.float32)
    first[known], last[known] = starts, ends

    now = _times(len(logits), frames).astype(np.float32)[:, None]
    scores: Floats = np.minimum(np.minimum(now - first, last - now), 0) / np.float32(usual_gap)
    scores[:, pauses] = -1 + _PUNCTUATION_BONUS * (classes[pauses] == -1)
    return scores


# MERGED: The paths by which a CTC model can spell a text: their sum, and the best one.
# MERGED:
# MERGED: A path goes through states: the even ones are the blanks around the tokens, the odd ones the tokens.
# MERGED:


_Doubles = NDArray[np.float64]


def ctc_loss(logits: Floats, ids: Ints, blank: int) -> float:
    """The negative log-likelihood of `ids` under `logits` [steps, classes], for each token."""
    emissions, skips, totals = _trellis(logits, ids, blank)
    for emission in emissions[1:]:
        arriving = np.logaddexp(totals[2:], totals[1:-1])
        totals[2:] = np.logaddexp(arriving, totals[:-2] + skips) + emission
    return float(-np.logaddexp(totals[-1], totals[-2]) / len(ids))


def find_spikes(logits: Floats, ids: Ints, blank: int) -> tuple[Ints, Ints]:
    """For each token, the step at which the best path enters it and the one at which it leaves."""
    emissions, skips, totals = _trellis(logits, ids, blank)
    moves = np.zeros(emissions.shape, np.uint8)
    for step in range(1, len(emissions)):
        staying, advancing, skipping = totals[2:], totals[1:-1], totals[:-2] + skips
        best = np.maximum(staying, advancing)
        moves[step] = np.where(skipping > best, 2, advancing > staying)
        totals[2:] = np.maximum(best, skipping) + emissions[step]
    state = len(skips) - 1 - int(totals[-2] > totals[-1])
    path = np.empty(len(emissions), np.int64)
    for step in range(len(path) - 1, -1, -1):
        path[step] = state
        state -= int(moves[step, state])
    token_states = np.arange(1, len(skips), 2)
    return np.searchsorted(path, token_states), np.searchsorted(path, token_states, "right")


def _trellis(logits: Floats, ids: Ints, blank: int) -> tuple[_Doubles, _Doubles, _Doubles]:
    """Log-probabilities [steps, states]; what it adds to skip the blank before each state; and
    the totals after the first step, behind two that stay impossible."""
    _check(logits, ids, blank)
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    states = np.full(2 * len(ids) + 1, blank)
    states[1::2] = ids
    emissions = np.take(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)), states, 1)
    skips = np.full(len(states), -np.inf)
    skips[3::2][ids[1:] != ids[:-1]] = 0
    totals = np.full(len(states) + 2, -np.inf)
    totals[2:4] = emissions[0, :2]
    return emissions, skips, totals


def _check(logits: Floats, ids: Ints, blank: int) -> None:
    if logits.ndim != 2:
        raise ValueError(f"the aligner's logits are {list(logits.shape)}, not [steps, classes]")
    steps, count = logits.shape
    if not np.isfinite(logits).all():
        raise ValueError("the aligner's logits hold NaN or infinity")
    if not len(ids):
        raise ValueError("the aligner has a class for none of the text's symbols")
    if ids.dtype.kind not in "iu":
        raise ValueError(f"the aligner's classes are {ids.dtype}, not integers")
    for value in (blank, ids.min(), ids.max()):
        if not 0 <= value < count:
            raise ValueError(f"the aligner names class {value}, but its logits have {count}")
    if blank in ids:
        raise ValueError(f"the aligner gave a token the blank's class, {blank}, instead of -1")
    # A token that repeats needs a blank in between.
    needed = len(ids) + np.count_nonzero(ids[1:] == ids[:-1])
    if steps < needed:
        raise ValueError(
            f"the text is too long for the audio: its {len(ids)} tokens need {needed} of the "
            f"aligner's steps, and there are {steps}"
        )
