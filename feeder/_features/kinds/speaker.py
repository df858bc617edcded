"""The `speaker` kind of field."""

from feeder._core.arrays import Ints
from feeder._features.base import ValueField
from feeder._features.examples import Examples
from feeder._features.spec import FingerprintRule, ValueSpec


class SpeakerSpec(ValueSpec):
    """A `speaker` field holds the id of each clip's speaker, as int64 `[B]`."""

    kind = "speaker"
    fingerprint = FingerprintRule("Speaker")

    def make_field(self) -> ValueField:
        return SpeakerField()


class SpeakerField(ValueField):
    """Gives each clip's speaker as an id from the stream's speaker table."""

    def values(self, examples: Examples) -> Ints:
        return examples.table.speakers[examples.clips]
