"""Fills the feature store, for `feeder prepare`.

`job.py` runs the whole job. `tasks.py` finds the missing entries and divides them into tasks,
`workers.py` computes them, and `progress.py` counts the results. `losses.py` then ranks the clips
by how well they align.
"""
