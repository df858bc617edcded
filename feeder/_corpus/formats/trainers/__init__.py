"""Readers for the formats that only one trainer uses."""
