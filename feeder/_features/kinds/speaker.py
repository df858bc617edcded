"""TODO."""

from feeder._core.arrays import Ints
from feeder._features.base import ValueField
from feeder._features.examples import Examples


class SpeakerField(ValueField):
    def values(self, examples: Examples) -> Ints:
        return examples.table.speakers[examples.clips]
