"""Clips -> padded arrays: fields, crops and padding."""
