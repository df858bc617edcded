"""Says how long clips are in the tools' reports: in seconds where those are known, or in tokens."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Ints
from feeder._corpus.index.array_reader import ArrayReader
from feeder._corpus.index.index import CorpusIndex
from feeder._features.examples import BatchRng, Examples
from feeder._stream.stream import Stream

# Beside audio, other lists of integers are usually phonemes or durations.
_SPEECH_TOKENS = re.compile(r"(?i)code|input_ids|(speech|audio)_?token|semantic|units|^values$")


class TokenCounts(NamedTuple):
    """A length for each clip that is not a time, and the array or field that it is counted in."""

    name: str
    unit: str
    """Either "tokens", "frames" or "characters"."""
    values: Ints


def known_seconds(index: CorpusIndex) -> NDArray[np.float64]:
    """Returns each clip's duration, or zeros if the corpus states no timing."""
    return np.zeros(len(index)) if index.has_nominal_lengths else index.seconds


def corpus_tokens(index: CorpusIndex) -> TokenCounts | None:
    """Counts a corpus's speech tokens, or else whatever gives its clips a length without timing."""
    arrays = [
        array
        for array in index.arrays.values()
        if index.has_nominal_lengths or _holds_speech_tokens(array)
    ]
    if arrays:
        array = max(arrays, key=_rank)
        return TokenCounts(array.name, length_unit(array.dtype), np.maximum(array.lengths, 0))
    if index.has_nominal_lengths:
        return TokenCounts("text", "characters", np.fromiter(map(len, index.texts), np.int64))
    return None


def stream_seconds(stream: Stream) -> NDArray[np.float64]:
    """Returns what each served clip adds to a batch, or 0 where its corpus states no timing."""
    is_nominal = np.array([each.index.has_nominal_lengths for each in stream.table.corpora])
    corpora = stream.table.corpus_numbers(stream.filter_result.clips)
    return np.where(is_nominal[corpora], 0.0, stream.seconds)


def stream_tokens(stream: Stream) -> TokenCounts | None:
    """Counts each served clip without padding: in `budget_field`, or in corpora without timing."""
    clips, table = stream.filter_result.clips, stream.table
    if budget := stream.filter_result.budget_lengths:
        values = budget.values[clips]
        feature = stream.builder.features[budget.name]
        if not budget.is_measured:
            # The budget counts the longest related clip. Here each has one, as in the first epoch.
            rng = BatchRng(stream.config.settings.seed, 0, np.arange(len(clips)), 0 * clips)
            values = np.minimum(values, feature.lengths(Examples(table, clips, rng)))
        return TokenCounts(budget.name, length_unit(feature.dtype), values)
    if not all(each.index.has_nominal_lengths for each in table.corpora):
        return None
    counts = list(filter(None, (corpus_tokens(each.index) for each in table.corpora)))
    whole = np.concatenate([each.values for each in counts])[clips]
    cropped = np.rint(whole * stream.seconds / table.seconds(clips)).astype(np.int64)
    return TokenCounts(counts[0].name, common_unit(counts), cropped)


def common_unit(counts: Iterable[TokenCounts]) -> str:
    return " or ".join(dict.fromkeys(each.unit for each in counts))


def length_unit(dtype: "np.dtype[np.generic] | None") -> str:
    return "frames" if dtype is not None and np.dtype(dtype).kind == "f" else "tokens"


def _holds_speech_tokens(array: ArrayReader) -> bool:
    is_named = _SPEECH_TOKENS.search(array.name) is not None
    return array.dtype.kind in "iu" and _is_common(array) and (is_named or bool(array.inner_shape))


def _is_common(array: ArrayReader) -> bool:
    return 2 * int(np.count_nonzero(array.lengths > 0)) > len(array.lengths)


def _rank(array: ArrayReader) -> tuple[bool, bool, bool, float, int]:
    """An array of one length, such as an embedding, says least about a clip."""
    lengths = array.lengths[array.lengths >= 0]
    varies = bool(lengths.min() < lengths.max())
    is_input = array.name == "input_ids"
    return _is_common(array), is_input, varies, float(lengths.mean()), len(array.inner_shape)
