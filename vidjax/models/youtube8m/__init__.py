"""Networks over frame-level and video-level features."""
