"""Runs one job on other platforms, and compares it with this one. See docs/platforms.md."""
