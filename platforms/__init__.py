"""Compares the results of one job across platforms. See docs/reference/platforms.md."""
