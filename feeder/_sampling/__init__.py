"""Decides which clips are in the batch of each step and rank. It does no I/O."""
