"""Collates examples into the padded or cropped arrays of a batch.

A `BatchSpec` holds a stream's fields. For a table of clips it makes a `BatchBuilder`, which first
plans each batch's shapes from the index, and then fills its arrays.
"""
