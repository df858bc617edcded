"""Builds the index of a corpus, keeps it in the cache, and reads clips through it."""
