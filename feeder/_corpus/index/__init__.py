"""Builds the index of a corpus, saves it in the cache, and reads clips through it.

cache.py runs the steps: listing.py collects a format's entries, probing.py probes their audio, and
build.py filters them and makes the columns. index.py reads the result.
"""
