"""Generates the synthetic demo datasets."""
