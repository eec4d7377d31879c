"""Measurements of speed and memory. Each runs as `python -m benchmarks.NAME`; docs/performance.md has the figures."""
