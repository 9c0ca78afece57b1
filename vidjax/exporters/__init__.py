"""Writes and verifies a model's weights and standalone functions."""
