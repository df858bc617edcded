"""Feeder keeps GPUs fed while speech models train."""
