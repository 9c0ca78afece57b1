"""Layers that the backbones share, with implementations optimized per platform."""
