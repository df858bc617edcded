"""Loads and validates config files and recipes."""
