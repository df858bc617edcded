"""The daemon: a socket loop, a scheduler, worker threads and metrics."""
