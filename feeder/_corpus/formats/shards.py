"""The formats of record shards, and of lists and scores for inference."""

from feeder._corpus.formats import conversion_list, glow_list, scores, tfrecord
from feeder._corpus.formats.source import Format

FORMATS: tuple[Format, ...] = (
    tfrecord.FORMAT,
    scores.FORMAT,
    conversion_list.FORMAT,
    glow_list.FORMAT,
)
