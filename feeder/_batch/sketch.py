"""What is known of batches before anything is read."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from feeder._batch.items import Integers, Items


class Cuts(NamedTuple):
    """What each item takes of a field. All but `lengths` count positions of its `cut_from`."""

    wholes: Integers
    starts: Integers
    spans: Integers
    lengths: Integers


@dataclass(frozen=True)
class Sheet:
    """Several batches' items end to end: NumPy takes hardly longer for twenty than for one."""

    items: Items
    edges: list[int]  # batch b has the items from edges[b] to edges[b + 1]
    cuts: dict[str, Cuts]
    # Counted within each batch: the item in each row, and the row of each item.
    order: Integers
    places: Integers
    # What builders work out for all the batches, when they come to the first.
    made: dict[Hashable, Any] = field(default_factory=dict)


class Sketch(NamedTuple):
    """One batch of a sheet. Where lengths are not known yet, it has estimates."""

    sheet: Sheet
    number: int
    rows: slice
    items: Items
    widths: dict[str, int]  # less the context
    least_widths: Mapping[str, int]
    nbytes: int

    def cuts(self, name: str) -> Cuts:
        return Cuts(*(column[self.rows] for column in self.sheet.cuts[name]))

    def lengths(self, name: str) -> Integers:
        return self.sheet.cuts[name].lengths[self.rows]
