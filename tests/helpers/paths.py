"""Paths in the checkout."""

from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).parents[2]
