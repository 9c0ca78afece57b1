"""The speed benchmarks. The module of each group defines `measure_rows(options)`."""
