"""Joins corpora, a sampler and a batch builder into a stream, which turns an address into a batch.

Start with `stream.py`. `catalog.py` makes the streams of a config, `clips.py` joins a stream's
corpora into one table, and `filtering.py` decides which of its clips the stream serves. The daemon
and the commands both use this package.
"""
