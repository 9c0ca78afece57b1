"""Baseline implementations in other libraries, optimized as far as those allow."""
