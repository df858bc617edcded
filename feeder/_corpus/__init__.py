"""Turns the files of a corpus into an index of its clips."""
