"""Benchmarks of vidjax against peer libraries. See docs/benchmarks/performance.md."""
