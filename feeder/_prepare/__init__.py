"""Fills the feature store, for `feeder prepare`.

`job.py` runs the whole job. `tasks.py` finds the missing entries and divides them into tasks,
`workers.py` computes them, and `progress.py` counts the results. `batches.py` runs the functions
that take batches, on the devices of `devices.py`. `failures.py` decides which errors stop the run.
At the end, `losses.py` ranks the clips by how well they align.
"""
