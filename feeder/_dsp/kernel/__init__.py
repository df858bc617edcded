"""Holds only the CRC tables, until flac.py takes them from its own kernel."""
