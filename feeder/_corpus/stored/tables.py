"""Makes the index's columns of the gathered arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._corpus.columns import Arrays, split_paths
from feeder._corpus.stored.gathering import INLINE, PLACE_FIELDS, Column, Gathered
from feeder._corpus.stored.refs import AUDIO, DTYPES, Facts, served_dtype


def odd_shapes(gathered: Gathered, keep: NDArray[np.bool_]) -> Iterator[tuple[int, str]]:
    """The rows whose arrays could not share a batch with most others, each with the cause."""
    for name, column in gathered.columns.items():
        kept = keep[column.rows]
        if len(column.inner_shapes) > 1 and kept.any():
            usual = int(np.bincount(column.shape_codes[kept]).argmax())
            for at in np.flatnonzero(kept & (column.shape_codes != usual)).tolist():
                own, others = (
                    ", ".join(map(str, (*column.inner_shapes[code], "T")))
                    for code in (column.shape_codes[at], usual)
                )
                cause = f"its array `{name}` is [{own}], but most are [{others}]"
                yield column.rows.item(at), cause


def lengths_of(column: Column, rows: int) -> NDArray[np.int64]:
    """For each of all `rows`; -1 where it has no such array."""
    lengths = np.full(rows, -1, np.int64)
    lengths[column.rows] = column.lengths
    return lengths


def tabulate(
    gathered: Gathered, facts: Facts, keep: NDArray[np.bool_]
) -> tuple[dict[str, Any], Arrays, Arrays]:
    """Of the rows kept: notes on each array, the columns that decide batches, and the others."""
    notes: dict[str, Any] = {}
    deciding: Arrays = {}
    others: Arrays = {}
    for name, column in gathered.columns.items():
        kept = keep[column.rows]
        if not kept.any():
            continue
        places = np.zeros(len(keep), PLACE_FIELDS)
        places["file"] = INLINE
        places[column.rows] = column.places
        checksums = np.zeros(len(keep), np.uint32)
        checksums[column.rows] = column.checksums
        dtypes = [served_dtype(DTYPES[code]) for code in np.unique(column.places["dtype"][kept])]
        rate, hop = facts.timing.get(name) or (None, 1 if name == AUDIO else None)
        notes[name] = {
            "dtype": np.result_type(*dtypes).str,
            "inner_shape": list(map(int, column.inner_shapes[column.shape_codes[kept][0]])),
            "sample_rate": rate and int(rate),
            "hop_length": hop and int(hop),
            "made_with": facts.made_with.get(name, {}),
        }
        deciding[f"arrays.{name}.lengths"] = lengths_of(column, len(keep))[keep]
        deciding[f"arrays.{name}.checksums"] = checksums[keep]
        others[f"arrays.{name}.places"] = places[keep].view(np.uint8)
        others[f"arrays.{name}.inline"] = column.inline
    if notes:
        others |= split_paths(gathered.paths, "array_files.")
        others["array_files.stamps"] = gathered.stamps
    return notes, deciding, others
