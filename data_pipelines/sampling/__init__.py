"""Selects the frames of clips, fixed-rate sequences and sliding windows."""
