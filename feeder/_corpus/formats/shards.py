"""The formats of record shards, and of lists for inference."""

from feeder._corpus.formats.source import Format

FORMATS: tuple[Format, ...] = ()
