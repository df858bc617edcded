"""The work of `feeder bench`.

`measuring` gives each `trial` a `daemon` and its share of the `batches`; `sizing` does the sums.
"""
