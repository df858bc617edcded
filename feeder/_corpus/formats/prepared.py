"""The formats of corpora that trainers prepared as pickles or torch files."""

from feeder._corpus.formats import patterns, sovits, toucan
from feeder._corpus.formats.source import Format

FORMATS: tuple[Format, ...] = (sovits.FORMAT, patterns.FORMAT, toucan.FORMAT)
