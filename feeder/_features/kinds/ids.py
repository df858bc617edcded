"""What the `sequence`, `labels` and `mask` kinds share: they work on a whole chunk's ids."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Ints
from feeder._core.errors import SettingsError
from feeder._features.base import Feature
from feeder._features.examples import Chunk, Example
from feeder._features.graph import FeatureGraph
from feeder._features.kinds.array import PlaceholderArray
from feeder._features.spec import FieldSpec


class JoinedFeature(Feature):
    """A feature that is computed for a whole chunk. One example is a chunk of one row."""

    dtype = np.dtype(np.int64)

    @property
    def is_vectorised(self) -> bool:
        return True

    @abstractmethod
    def compute_joined(self, chunk: Chunk) -> NDArray[Any]: ...

    def compute(self, example: Example) -> NDArray[Any]:
        return self.get_joined(example.alone())


def exact_lengths(feature: Feature, chunk: Chunk) -> Ints:
    """The length of each of a chunk's rows in `feature.get_joined`."""
    lengths: Ints | None = chunk.cache.get(key := (feature, "lengths"))
    if lengths is None:
        if feature.has_known_length:
            lengths = feature.lengths(chunk.examples.slice(chunk.rows))
        else:
            lengths = np.array(chunk.map(feature.exact_length), np.int64)
        chunk.cache[key] = lengths
    return lengths


def known_dtype(feature: Feature) -> np.dtype[Any] | None:
    """None if only the corpora or the values can tell."""
    is_placeholder = any(isinstance(each, PlaceholderArray) for each in feature.walk())
    return None if is_placeholder else feature.dtype


def check_integers(dtype: np.dtype[Any] | None, name: str | None, place: str) -> None:
    if dtype is not None and dtype.kind not in "iu":
        raise SettingsError(
            f"{place} needs ids, and `{name}` holds {dtype} values. Name a field of integers."
        )


def resolve_ids(graph: FeatureGraph, spec: FieldSpec, ids: Iterable[int | str]) -> tuple[int, ...]:
    """Replace each symbol with its id in the stream's table."""

    def symbol_id(symbol: str) -> int:
        if not any(other.kind == "tokens" for other in graph.specs.values()):
            raise SettingsError(
                f"{spec.place} uses the symbol {symbol!r}, but only a stream with a `tokens` field "
                "has a symbol table. Give the symbol's id as a number."
            )
        return graph.symbol_id(spec, symbol)

    return tuple(symbol_id(id) if isinstance(id, str) else id for id in ids)
