"""Computes the values of each field for one clip.

A field's table in a config becomes a `FieldSpec` of its kind (`registry.py`, `kinds/`). The spec
adds `Feature`s to a `FeatureGraph`, and each feature computes one array for an `Example`.
"""
