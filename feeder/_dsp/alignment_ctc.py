"""The paths by which a CTC model can spell a text: their sum, and the best one.

A path goes through states: the even ones are the blanks around the tokens, the odd ones the tokens.
"""

import numpy as np
from numpy.typing import NDArray

from feeder._dsp.arrays import Floats, Ints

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
