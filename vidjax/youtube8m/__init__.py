"""The YouTube-8M model family: evaluation, inference, export and feature extraction."""
