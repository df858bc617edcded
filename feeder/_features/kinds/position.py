"""The `position` kind of field."""

import numpy as np

from feeder._core.arrays import Ints
from feeder._features.base import ValueField
from feeder._features.examples import Examples
from feeder._features.spec import FingerprintRule, ValueSpec


class PositionSpec(ValueSpec):
    """A `position` field holds each row's position before `sort_rows_by`, as int64 `[B]`."""

    kind = "position"
    fingerprint = FingerprintRule("Position")

    def make_field(self) -> ValueField:
        return PositionField()


class PositionField(ValueField):
    """Numbers the rows of a batch in their order before `sort_rows_by`."""

    def values(self, examples: Examples) -> Ints:
        return np.arange(len(examples), dtype=np.int64)
