"""Builds the index of a corpus, saves it in the cache, and reads clips through it.

cache.py runs the steps: parts.py packs a format's entries, shards.py does that for each shard and
caches it, listing.py joins the parts, probing.py probes their audio, and build.py filters them and
makes the columns. index.py reads the result.
"""
