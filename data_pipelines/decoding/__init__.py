"""Decodes video files and image sequences into frames."""
