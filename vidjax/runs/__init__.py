"""Stored runs: the run directory, checkpoints, exports, and checks for resuming and leakage."""
