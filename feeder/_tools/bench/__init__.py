"""What `feeder bench` computes.

`measure` runs up to three trials. Each `trial` times batches from a `daemon` of its own. `sizing`
turns the results into settings for a training job.
"""
