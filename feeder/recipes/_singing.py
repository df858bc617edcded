"""The symbols and the batch functions of the TacoSinger recipes."""

from typing import Any

import numpy as np

from feeder._core.errors import DataError


def symbols(text: str) -> list[str]:
    return text.split()


def add_filler(batch: dict[str, Any], generator: np.random.Generator) -> None:
    """Add a rest in the last column, so that all rows last as long as the longest."""
    if "durations" not in batch:
        raise DataError(
            "This recipe needs notes and durations, which plain text does not have. Serve score "
            "files as a corpus instead."
        )
    frames = batch["durations"].sum(axis=1)
    batch["durations"][:, -1] += frames.max() - frames
    for name in ("tokens_lengths", "notes_lengths", "durations_lengths"):
        batch[name] = batch[name] + 1


def add_filler_and_rows(batch: dict[str, Any], generator: np.random.Generator) -> None:
    """`rows[i]` is the row that sorting has moved score i to."""
    add_filler(batch, generator)
    batch["rows"] = np.argsort(batch["position"])
