"""Finds how many frames each token lasts, and how well a text fits, from a CTC model's output.

A CTC model marks each token with a spike and says "blank" in between, so its probabilities tell
little about the frames that lie there. The score "spikes" therefore gives a frame to the nearest
spike, and one that is far from every spike to a pause. benchmarks/alignment.py compares it with
other scores. The score "shifted" suits aligners that were trained to cover every frame.
"""

import unicodedata
from collections.abc import Sequence
from typing import Literal

import numpy as np

from feeder._core.arrays import Doubles, Floats, Ints, Mask

VERSION = 1  # Raise it when values change, so that stored durations are made again.

Score = Literal["spikes", "shifted"]

_GAP_QUANTILE = 0.9  # This fraction of the gaps between spikes is assumed to hold no pause.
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
    """Return durations [tokens] that add up to `frames`, and the CTC loss.

    `logits` [steps, model's classes] span the same time as the frames, at any rate. `classes` is
    -1 where the model has no class for a token, and the loss leaves those tokens out. The tokens in
    the mask `zero` get no frame, and all others get at least one. The tokens in the mask `pauses`
    get the silences and little else. By default, they are those in `zero` or without a class.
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
        scores = _shifted_scores(logits[:, np.where(known, classes, blank)[~zero]], frames)
    else:
        scores = _spike_scores(logits, classes, blank, pauses, frames)[:, ~zero]
    durations = np.zeros(len(classes), np.int64)
    durations[~zero] = monotonic_durations(scores)
    return durations, loss


def find_unspoken(symbols: Sequence[str]) -> Mask:
    """Return a mask of the symbols that are not spoken: spaces, punctuation, marks like `<s>`."""
    return np.array([_is_unspoken(symbol) for symbol in symbols], bool)


def monotonic_durations(scores: Floats) -> Ints:
    """Return each token's number of frames on the best path through `scores` [frames, tokens].

    The path skips no token. On a tie, the earlier token keeps the frame.
    """
    frames, tokens = scores.shape
    if not 0 < tokens <= frames:
        raise ValueError(
            f"{tokens} tokens cannot share {frames} frames, because each token needs at least one "
            "frame"
        )
    if not np.isfinite(scores).all():
        raise ValueError("the alignment's scores hold NaN or infinity")
    totals = np.full(tokens + 1, -np.inf, scores.dtype)
    previous, current = totals[:-1], totals[1:]
    current[0] = scores[0, 0]
    entered = np.zeros((frames, tokens), bool)
    for frame in range(1, frames):
        np.greater_equal(previous, current, out=entered[frame])
        np.add(np.maximum(previous, current), scores[frame], out=current)
    durations, token = np.zeros(tokens, np.int64), tokens - 1
    for frame in range(frames - 1, -1, -1):
        durations[token] += 1
        token -= int(entered[frame, token])
    return durations


def ctc_loss(logits: Floats, ids: Ints, blank: int) -> float:
    """Return the negative log-likelihood per token of `ids` under `logits` [steps, classes]."""
    emissions, skips, totals = _make_trellis(logits, ids, blank)
    for emission in emissions[1:]:
        arriving = np.logaddexp(totals[2:], totals[1:-1])
        totals[2:] = np.logaddexp(arriving, totals[:-2] + skips) + emission
    return float(-np.logaddexp(totals[-1], totals[-2]) / len(ids))


def find_spikes(logits: Floats, ids: Ints, blank: int) -> tuple[Ints, Ints]:
    """Return the steps at which the best CTC path enters each token, and leaves it."""
    emissions, skips, totals = _make_trellis(logits, ids, blank)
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


def _is_unspoken(symbol: str) -> bool:
    is_mark = symbol.startswith("<") and symbol.endswith(">")
    return is_mark or not any(unicodedata.category(c)[0] in "LMN" for c in symbol)


def _frame_times(steps: int, frames: int) -> Doubles:
    """Return the middle of each frame, in units where the model's step i spans i to i + 1."""
    return (np.arange(frames) + 0.5) * steps / max(frames, 1)


def _shifted_scores(logits: Floats, frames: int) -> Floats:
    rows = logits[_frame_times(len(logits), frames).astype(np.int64)]
    scores: Floats = np.log(rows + (np.abs(logits).max(initial=0) + np.float32(1)))
    return scores


def _spike_scores(logits: Floats, classes: Ints, blank: int, pauses: Mask, frames: int) -> Floats:
    """Return scores [frames, tokens] that fall by 1 for each usual gap from a token's spike."""
    known = np.flatnonzero(classes != -1)
    starts, ends = find_spikes(logits, classes[known], blank)
    gaps = np.diff(starts[~pauses[known]])
    usual_gap = gaps[gaps <= np.quantile(gaps, _GAP_QUANTILE)].mean() if len(gaps) else len(logits)

    # Tokens that the model lacks, such as digits, share the time between their neighbours' spikes.
    positions = np.concatenate(
        [[-1], np.column_stack([known, known + 1]).ravel(), [len(classes) + 1]]
    )
    times = np.concatenate([[0], np.column_stack([starts, ends]).ravel(), [len(logits)]])
    edges = np.interp(np.arange(len(classes) + 1), positions.clip(0, len(classes)), times)
    first, last = edges[:-1].astype(np.float32), edges[1:].astype(np.float32)
    first[known], last[known] = starts, ends

    now = _frame_times(len(logits), frames).astype(np.float32)[:, None]
    scores: Floats = np.minimum(np.minimum(now - first, last - now), 0) / np.float32(usual_gap)
    scores[:, pauses] = -1 + _PUNCTUATION_BONUS * (classes[pauses] == -1)
    return scores


def _make_trellis(logits: Floats, ids: Ints, blank: int) -> tuple[Doubles, Doubles, Doubles]:
    """Set up the search over the paths by which a CTC model can spell `ids`.

    A path goes through states: the even ones are the blanks around the tokens, and the odd ones are
    the tokens. The results are the log-probabilities [steps, states], the score for skipping the
    blank before each state, and the totals after the first step. The totals begin with two extra
    entries that stay at -inf.
    """
    _check_ctc_input(logits, ids, blank)
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    states = np.full(2 * len(ids) + 1, blank)
    states[1::2] = ids
    emissions = np.take(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)), states, 1)
    skips = np.full(len(states), -np.inf)
    skips[3::2][ids[1:] != ids[:-1]] = 0
    totals = np.full(len(states) + 2, -np.inf)
    totals[2:4] = emissions[0, :2]
    return emissions, skips, totals


def _check_ctc_input(logits: Floats, ids: Ints, blank: int) -> None:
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
