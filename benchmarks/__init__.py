"""Benchmarks that compare loaders within one run. See docs/reference/performance.md."""
