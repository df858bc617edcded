"""TODO."""

import numpy as np

from feeder._core.arrays import Ints
from feeder._features.base import ValueField
from feeder._features.examples import Examples


class PositionField(ValueField):
    """Where each row stood before the rows were sorted."""

    def values(self, examples: Examples) -> Ints:
        return np.arange(len(examples), dtype=np.int64)
