"""Finds videos, labels and splits in directories, tables and official lists."""
