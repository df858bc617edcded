"""Benchmarks of speed and memory, which compare loaders within one run. See docs/performance.md."""
