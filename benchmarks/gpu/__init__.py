"""The most important GPU rows, within a time limit."""
