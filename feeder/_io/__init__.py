"""Reads and writes bytes. Only this package opens the data files of a corpus: see source.py."""
