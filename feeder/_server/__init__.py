"""The daemon, which builds batches and sends them to trainers.

A batch request passes through `router` (the socket), `handler`, `plan_cache` (which clips are in
the batch), `scheduler` (when to build it), `worker_pool` and `worker_threads`. With many workers,
`process_pool` passes it on to the threads of a `build_process`. The batch is built in the `arena`,
and leaves by the socket or through `shared_memory`. `daemon` connects these parts.
"""
