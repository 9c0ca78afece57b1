"""Video and image backbones, one architecture per module."""
